"""The backbone of an Ultralytics YOLO model, where the user has installed that AGPL package."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from selfsup.backbones.base import Backbone, Stage
from selfsup.errors import SelfsupError
from selfsup.registry import BACKBONES
from selfsup.storage.preprocessing import Preprocessing

# The last layer's name, less any version number: Ultralytics' task, and its class.
_TASKS = {
    "Detect": ("detect", "DetectionModel"),
    "Segment": ("segment", "SegmentationModel"),
    "Pose": ("pose", "PoseModel"),
    "OBB": ("obb", "OBBModel"),
    "Classify": ("classify", "ClassificationModel"),
}


def _ultralytics() -> Any:
    try:
        import ultralytics.nn.tasks
    except ModuleNotFoundError as error:
        raise SelfsupError(
            "YOLO models need Ultralytics, which is under the AGPL and is never installed with "
            "selfsup. If that suits you: pip install ultralytics"
        ) from error
    return ultralytics.nn


def read_layout(name: str) -> dict[str, Any]:
    """The content of a model's YAML file: one that comes with Ultralytics, or the user's."""
    if name.endswith(".pt") or "://" in name:
        raise SelfsupError(
            f"ultralytics:{name} must name an architecture, as in ultralytics:yolo11n. Pass "
            "trained weights as a file: --weights yolo11n.pt"
        )
    try:
        return _ultralytics().tasks.yaml_model_load(
            name if name.endswith((".yaml", ".yml")) else f"{name}.yaml"
        )
    except FileNotFoundError:
        raise SelfsupError(f"Ultralytics has no model '{name}'. Try yolo11n or yolov8s.") from None


def task_of(layout: Mapping[str, Any]) -> tuple[str, str]:
    head = layout["head"][-1][2]
    if (kind := re.sub(r"v?\d+", "", head)) not in _TASKS:
        raise SelfsupError(
            f"selfsup takes YOLO models that end in {', '.join(_TASKS)}, not {head}."
        )
    return _TASKS[kind]


def _check_inert(layout: Mapping[str, Any]) -> None:
    """Layouts also come from untrusted files, and Ultralytics calls whatever they name."""
    if not re.fullmatch(r"((torch\.)?nn\.[A-Z]\w+\([\d.]*\))?", layout.get("activation") or ""):
        raise SelfsupError(f"The YOLO model's activation is no plain layer: {layout['activation']}")
    for _, _, name, _ in (*layout["backbone"], *layout["head"]):
        home = nn if name.startswith("nn.") else _ultralytics().modules
        layer = getattr(home, name.removeprefix("nn."), None)
        if not (isinstance(layer, type) and issubclass(layer, nn.Module)) or name == "TorchVision":
            raise SelfsupError(f"The YOLO model has a {name}, which is no layer of Ultralytics'.")


def build_whole(
    layout: Mapping[str, Any], in_channels: int = 3, class_width: int | None = None
) -> Any:
    """Ultralytics' own model, with its neck and head."""
    try:
        _check_inert(layout)
        kind = getattr(_ultralytics().tasks, task_of(layout)[1])
        layout = {
            k: v for k, v in copy.deepcopy(dict(layout)).items() if k not in ("ch", "channels")
        }
        whole = kind(copy.deepcopy(layout), ch=in_channels, verbose=False)
        head = whole.model[-1]
        if class_width and class_width != head.cv3[0][-1].in_channels:
            # The width follows the number of classes, so take the branches of a model with more.
            wide = kind({**layout, "nc": class_width}, ch=in_channels, verbose=False).model[-1]
            for name in {"cv3", "one2one_cv3"} & dict(wide.named_children()).keys():
                setattr(head, name, getattr(wide, name))
                for branch in getattr(head, name):
                    branch[-1] = nn.Conv2d(class_width, head.nc, 1)
        return whole
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise SelfsupError(f"Ultralytics cannot build this model: {error!r}") from error


def stored_state(state: Mapping[str, Tensor], layout: Mapping[str, Any]) -> dict[str, Tensor]:
    """A whole model's state under the keys of `Yolo`."""
    inside = tuple(f"model.{i}." for i in range(len(layout["backbone"])))
    return {
        key if key.startswith(inside) else f"rest.{key.replace('.', '/')}": value
        for key, value in state.items()
    }


@BACKBONES.register_module("ultralytics")
class Yolo(Backbone):
    """The layers that a YOLO layout lists under `backbone`, by Ultralytics' own keys.

    The neck and head never run. They are carried as buffers, so that an export has them again.

    Args:
        name: Such as yolo11n.
        layout: The content of the model's YAML file. None: it is looked up by `name`.
        classes: The names that the head was trained for.
        class_width: Of the head's class branches, which fine-tuning leaves as wide as they were.
    """

    preprocessing = Preprocessing(mean=(0.0,) * 3, std=(1.0,) * 3)

    def __init__(
        self,
        name: str,
        layout: Mapping[str, Any] | None = None,
        classes: Sequence[str] | None = None,
        class_width: int | None = None,
        in_channels: int = 3,
    ) -> None:
        super().__init__()
        self.name, self.layout, self.classes = name, layout or read_layout(name), classes
        self.class_width = class_width
        whole = build_whole(self.layout, in_channels, class_width)
        self.model: Any = nn.ModuleList(whole.model[: len(self.layout["backbone"])])
        self.rest = nn.Module()
        for key, value in stored_state(whole.state_dict(), self.layout).items():
            if key.startswith("rest."):
                self.rest.register_buffer(key.removeprefix("rest."), value)
        with torch.no_grad():
            outputs = self.eval()._outputs(torch.zeros(1, in_channels, 128, 128))
        self._strides = [128 // x.shape[3] if isinstance(x, Tensor) else 0 for x in outputs]
        last = {stride: i for i, stride in enumerate(self._strides) if stride >= 4}
        self.strides = tuple(sorted(last))
        self._picks = [last[stride] for stride in self.strides]
        self.channels = tuple(outputs[i].shape[1] for i in self._picks)
        self.out_features = self.channels[-1]
        self.train()

    def _outputs(self, images: Tensor) -> list[Any]:
        outputs: list[Any] = []
        for layer in self.model:
            if isinstance(layer.f, int):  # the layer or layers that it reads
                outputs.append(layer(outputs[layer.f] if outputs else images))
            else:
                outputs.append(layer([outputs[i] for i in layer.f]))
        return outputs

    def feature_maps(self, images: Tensor) -> list[Tensor]:
        outputs = self._outputs(images)
        return [outputs[i] for i in self._picks]

    def stages(self) -> list[Stage]:
        stages: list[Stage] = [[]]
        reached = 2
        for layer, stride in zip(self.model, self._strides):
            if stride > reached and stages[-1]:
                stages.append([])
            reached = max(reached, stride)
            stages[-1].append(layer)
        return stages

    def whole_state(self) -> dict[str, Tensor]:
        state = self.state_dict()
        return {key.removeprefix("rest.").replace("/", "."): value for key, value in state.items()}


def yolo_spec(name: str) -> dict[str, Any]:
    """With the layout inside, so that a run opens without the YAML file."""
    return {"type": "ultralytics", "name": Path(name).stem, "layout": read_layout(name)}
