"""Pipelines from mmcv, mmselfsup and mmpretrain configs, as views.

The usual one (crop, flips, jitter, gray, blur, solarise, in that order) becomes a `View` and runs
compiled. Any other runs step by step on a dict with BGR pixels under `img`, as it does in mmcv.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from selfsup.console import warn_once
from selfsup.data.views.reference import DictTransform, reference_steps, transformed
from selfsup.data.views.view import View
from selfsup.errors import SelfsupError
from selfsup.registry import TRANSFORMS, check_arguments
from selfsup.storage.pixel_format import PixelFormat

# Steps that are skipped, because selfsup reads, normalises and batches by itself.
_DONE_ELSEWHERE = (
    *("LoadImageFromFile", "Normalize", "ToTensor", "ImageToTensor", "Collect"),
    *("PackInputs", "PackSelfSupInputs", "PackClsInputs"),
)
_STAGES = ("crop", "flip", "jitter", "gray", "blur", "solarize")
_CROP_ONLY = View(flip=0, jitter_prob=0, gray_prob=0, blur_prob=0, blur_min_size=0)
_BGR_LUMA = (0.114, 0.587, 0.299)

Stage = tuple[str, dict[str, Any]]  # its name, and the keys of View that it sets


def is_pipeline(steps: Any) -> bool:
    """Whether a list is a whole pipeline, and not a list of views."""
    return any(_kind(step) in ("MultiView", *_DONE_ELSEWHERE) for step in steps)


def build_transform(config: Any) -> Any:
    """Build from our registry or from mmcv's. mmcv is slow to import, so only when needed."""
    if _kind(config) and _kind(config) not in TRANSFORMS.names():
        import mmcv.transforms  # noqa: F401
    return TRANSFORMS.build(config)


def views_of(steps: Sequence[Any], pixels: PixelFormat) -> list[Any]:
    """A `View` or a transform for each view that a pipeline makes."""
    if any(_kind(step) == "Normalize" for step in steps):
        warn_once("A pipeline's Normalize is not run. model.preprocessing sets mean and std.")
    steps = [step for step in steps if _kind(step) not in _DONE_ELSEWHERE]
    kinds = list(map(_kind, steps))
    if "MultiView" not in kinds:
        return [_as_view(steps) or Steps([_step(step, pixels) for step in steps], pixels)]
    at = kinds.index("MultiView")
    arguments = _arguments(steps[at], _branches)
    return [
        view
        for branch in _branches(**arguments)
        for view in views_of([*steps[:at], *branch, *steps[at + 1 :]], pixels)
    ]


def _branches(transforms: Sequence[Any], num_views: int | Sequence[int]) -> list[Sequence[Any]]:
    counts = [num_views] if isinstance(num_views, int) else num_views
    if len(counts) != len(transforms) or not all(isinstance(t, list | tuple) for t in transforms):
        raise SelfsupError("MultiView needs a list of pipelines, and a number of views for each.")
    return [branch for branch, count in zip(transforms, counts) for _ in range(count)]


def _kind(step: Any) -> str:
    kind = step.get("type") if isinstance(step, Mapping) else step
    return kind.rpartition(".")[2] if isinstance(kind, str) else ""


def _arguments(step: Any, function: Callable[..., Any]) -> dict[str, Any]:
    given = step.items() if isinstance(step, Mapping) else ()
    arguments = {key: value for key, value in given if key not in ("type", "_scope_", "backend")}
    check_arguments(function, arguments, f"transform '{_kind(step)}'")
    return arguments


def _crop(
    size: Any = None,
    scale: Any = None,
    ratio: Any = None,
    crop_ratio_range: Any = (0.08, 1.0),
    aspect_ratio_range: Any = (3 / 4, 4 / 3),
    interpolation: str = "bilinear",
    max_attempts: int = 10,
) -> Stage:
    """mmselfsup's `scale` is a share of the area, and mmpretrain's is the size."""
    side, area = (scale, crop_ratio_range) if size is None else (size, scale or crop_ratio_range)
    side = side[0] if isinstance(side, list | tuple) and len(set(side)) == 1 else side
    shape = ratio or aspect_ratio_range
    return "crop", dict(size=side, scale=area, ratio=shape, interpolation=interpolation)


def _jitter(brightness: Any = 0, contrast: Any = 0, saturation: Any = 0, hue: Any = 0) -> Stage:
    return "jitter", dict(jitter=(brightness, contrast, saturation, hue), jitter_prob=1.0)


def _random_blur(sigma_min: float, sigma_max: float, prob: float = 0.5) -> Stage:
    return "blur", dict(blur_sigma=(sigma_min, sigma_max), blur_prob=prob)


def _blur(magnitude_range: Any, magnitude_std: Any, prob: float = 0.5) -> Stage:
    if magnitude_std != "inf":
        raise SelfsupError("GaussianBlur supports only a uniform sigma: set magnitude_std='inf'.")
    return "blur", dict(blur_sigma=magnitude_range, blur_prob=prob)


def _solarize(threshold: int = 128, thr: int = 128, prob: float = 0.5) -> Stage:
    if (threshold, thr) != (128, 128):
        raise SelfsupError("Solarize supports only threshold=128. Register your own transform.")
    return "solarize", dict(solarize_prob=prob)


# mmselfsup and mmpretrain have these steps, but mmcv does not, so we supply them.
_OWN_STEPS: dict[str, Callable[..., Stage]] = {
    "RandomResizedCrop": _crop,
    "ColorJitter": _jitter,
    "RandomGaussianBlur": _random_blur,
    "GaussianBlur": _blur,
    "RandomSolarize": _solarize,
    "Solarize": _solarize,
}


def _stage(step: Any) -> Stage | None:
    """The step as keys of `View`, or None if a `View` cannot do the same."""
    kind = _kind(step)
    if kind in TRANSFORMS.names():
        return None
    if kind in _OWN_STEPS:
        return _OWN_STEPS[kind](**_arguments(step, _OWN_STEPS[kind]))
    keys = dict(step) if isinstance(step, Mapping) else {}
    keys.pop("type", None)
    chance = keys.pop("prob", None)
    if not isinstance(chance, int | float):
        return None
    if kind == "RandomFlip" and keys in ({}, {"direction": "horizontal"}):
        return "flip", dict(flip=chance)
    if kind == "RandomFlip" and keys == {"direction": "vertical"}:
        return "flip", dict(vertical_flip=chance)
    if kind == "RandomGrayscale" and keys.keys() == {"keep_channels", "channel_weights"}:
        luma = np.allclose(keys["channel_weights"], _BGR_LUMA, atol=1e-3)
        return ("gray", dict(gray_prob=chance)) if luma and keys["keep_channels"] else None
    inner = keys.pop("transforms", ()) if kind == "RandomApply" else ()
    if isinstance(inner, list | tuple) and len(inner) == 1 and not keys:
        stage = _stage(inner[0])
        if stage and stage[0] == "jitter":
            return "jitter", {**stage[1], "jitter_prob": chance}
    return None


def _as_view(steps: Sequence[Any]) -> View | None:
    """The steps as one `View`, if they start with a crop and follow the order of _STAGES."""
    keys: dict[str, Any] = {}
    reached = 0
    for stage in map(_stage, steps):
        if stage is None or _STAGES.index(stage[0]) < reached or keys.keys() & stage[1].keys():
            return None
        reached = _STAGES.index(stage[0])
        keys.update(stage[1])
    return dataclasses.replace(_CROP_ONLY, **keys) if "size" in keys else None


def _step(step: Any, pixels: PixelFormat) -> Any:
    kind = _kind(step)
    if kind in _OWN_STEPS and (stage := _stage(step)):
        view = dataclasses.replace(_CROP_ONLY, **stage[1]).resolve(224)
        return _TorchvisionStep(reference_steps(view, pixels)[stage[0]], pixels)
    if isinstance(step, Mapping) and "transforms" in step:  # one of mmcv's wrappers
        step = {**step, "transforms": _nested(step["transforms"], pixels)}
    built = build_transform(step) if isinstance(step, Mapping | str) else step
    if not callable(built):
        raise SelfsupError(f"A pipeline's step must be a transform, not {step!r}.")
    return built


def _nested(steps: Any, pixels: PixelFormat) -> Any:
    if isinstance(steps, list | tuple):
        return [_nested(step, pixels) for step in steps]
    return _step(steps, pixels)


def _swap_rb(image: np.ndarray, pixels: PixelFormat) -> np.ndarray:
    """RGB to BGR, or back."""
    return np.ascontiguousarray(image[..., ::-1]) if pixels.is_colour else image


@dataclasses.dataclass
class _TorchvisionStep:
    """One of torchvision's transforms as a step."""

    transform: Callable[[Any], Any]
    pixels: PixelFormat

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        image = transformed(self.transform, _swap_rb(results["img"], self.pixels), self.pixels)
        return {
            **results,
            "img": _swap_rb(image, self.pixels),
            "img_shape": image.shape[:2],
        }


@dataclasses.dataclass
class Steps(DictTransform):
    """A pipeline that runs step by step. It takes and gives RGB, and its steps see BGR."""

    steps: Sequence[Any]
    pixels: PixelFormat

    def __call__(self, results: Any) -> Any:
        results["img"] = _swap_rb(results["img"], self.pixels)
        for step in self.steps:
            results = step(results)
            if not isinstance(results, dict):
                raise SelfsupError(f"The step {step} must give its dict back, with the key 'img'.")
            results["img"] = np.atleast_3d(results["img"])  # OpenCV drops the axis of one channel
        return {**results, "img": _swap_rb(results["img"], self.pixels)}
