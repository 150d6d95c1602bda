"""transformers' detectors: building one without its backbone, and reading a repository of one."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from selfsup.backbones import transformers_model
from selfsup.backbones.transformers_model import import_transformers, make_config, shape_keys
from selfsup.errors import SelfsupError
from selfsup.registry import check_keys
from selfsup.weights.foreign import some
from selfsup.weights.layouts import State

DETECTORS = ("detr", "rt_detr", "rt_detr_v2", "d_fine")
NEW_HEAD = "rt_detr_v2"  # from random weights it learns far sooner than the original DETR
_BACKBONE = re.compile(r"model\.backbone\.(conv_encoder\.)?model\.")
_PROJECTION = re.compile(r"model\.(input_projection|encoder_input_proj\.\d\.0)\.weight")


def detector_values(
    head: str | None, config: Mapping[str, Any] | None, options: Mapping[str, Any] | None
) -> dict[str, Any]:
    """The keys of transformers' config that these keys of a `DETR` model stand for."""
    kind = config.get("model_type") if config else head or NEW_HEAD
    if kind not in DETECTORS:
        raise SelfsupError(f"'{kind}' is none of the detectors {', '.join(DETECTORS)}.")
    check_keys(options or {}, shape_keys(kind), f"model.options of {kind}")
    return {"model_type": kind, **(config or {}), **(options or {})}


def strides_of(values: Mapping[str, Any]) -> tuple[int, ...]:
    """The strides of the maps that a detector takes. Empty for DETR, which takes the last map."""
    return () if values["model_type"] == "detr" else tuple(values.get("feat_strides", (8, 16, 32)))


def detector_config(
    values: Mapping[str, Any], classes: Sequence[str], backbone: Any | Sequence[int]
) -> Any:
    """transformers' config. `backbone` is a config too, or the channels of a placeholder's maps."""
    kind = values["model_type"]
    if isinstance(backbone, Sequence):
        stages = range(1, len(backbone) + 1)
        sizes = {"hidden_sizes": list(backbone), "depths": [1 for _ in stages]}
        backbone = make_config("resnet", sizes, out_indices=list(stages))
    any_size = {"anchor_image_size": None, "eval_size": None}
    ids = {name: number for number, name in enumerate(classes)}
    names = {"id2label": dict(enumerate(classes)), "label2id": ids}
    return make_config(kind, {**values, **any_size}, backbone_config=backbone, **names)


def build_network(config: Any) -> Any:
    # These models have few tokens, and on a CPU the fused attention's gradient is far slower.
    library = import_transformers().AutoModelForObjectDetection
    return library.from_config(config, attn_implementation="eager")


def own_backbone(config: Mapping[str, Any], state: State) -> tuple[dict[str, Any], State] | None:
    """The spec and the tensors of a detector's backbone, if only transformers has its code."""
    values = config.get("backbone_config") or {}
    if (name := values.get("model_type")) not in transformers_model.NAMES:
        return None
    shape = {key: values[key] for key in sorted(values.keys() & shape_keys(name))}
    channels = shape.pop("num_channels", 3)
    spec = {"type": "transformers", "name": name, "config": shape}
    tensors = {_BACKBONE.sub("model.", k): v for k, v in state.items() if _BACKBONE.match(k)}
    return (spec if channels == 3 else {**spec, "in_channels": channels}), tensors


def read_network(
    config: Mapping[str, Any], state: State, source: str
) -> tuple[dict[str, Any], list[str], State]:
    """A repository's config, classes and tensors, without the backbone and under today's keys."""
    kind = config["model_type"]
    values = {key: config[key] for key in ("model_type", *sorted(config.keys() & shape_keys(kind)))}
    names = config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}  # which transformers omits
    classes = [str(names[key]) for key in sorted(names, key=int)]
    channels = [state[key].shape[1] for key in sorted(state) if _PROJECTION.fullmatch(key)]
    if not channels:
        raise SelfsupError(f"{source} holds no object detector, although it is a '{kind}' model.")
    built = detector_config(values, classes, channels)
    with quietly(), torch.random.fork_rng(devices=[]):
        # Only transformers knows how it has renamed the keys since the file was written.
        library = import_transformers().MODEL_FOR_OBJECT_DETECTION_MAPPING[type(built)]
        network, report = library.from_pretrained(
            None,
            config=built,
            state_dict={key: state[key] for key in state if not _BACKBONE.match(key)},
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    faulty = [*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])]
    if faulty := sorted(key for key in faulty if not _BACKBONE.match(key)):
        raise SelfsupError(f"{source} does not match its config.json in {some(faulty)}.")
    tensors = {k: v for k, v in network.state_dict().items() if not _BACKBONE.match(k)}
    return values, classes, tensors


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' progress bars and reports."""
    logs = import_transformers().logging
    level, bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield
    finally:
        logs.set_verbosity(level)
        if bars:
            logs.enable_progress_bar()
