"""The backbones of transformers' detectors behind the backbone contract."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from selfsup.backbones.base import Backbone, Stage
from selfsup.errors import SelfsupError, missing_extra, suggest
from selfsup.registry import BACKBONES

NAMES = ("rt_detr_resnet", "hgnet_v2")


def import_transformers() -> Any:
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise missing_extra("transformers", "detr") from error
    return transformers


def shape_keys(model_type: str) -> set[str]:
    """The keys of a transformers config that describe the network itself.

    Configs come from untrusted files, so transformers gets only these. Others, such as
    `auto_map`, `attn_implementation` and `backbone`, would make it fetch or run things.
    """
    library = import_transformers()
    own, common = (
        {field.name for field in dataclasses.fields(kind)}
        for kind in (library.CONFIG_MAPPING[model_type], library.PreTrainedConfig)
    )
    return {key for key in own - common - {"backbone_config"} if not key.startswith("_")}


def make_config(model_type: str, values: Mapping[str, Any], **fixed: Any) -> Any:
    """A transformers config from the `shape_keys` among `values`, and from `fixed`."""
    known = {key: values[key] for key in values.keys() & shape_keys(model_type)}
    try:
        return import_transformers().CONFIG_MAPPING[model_type](**{**known, **fixed})
    except Exception as error:  # its validation raises types of its own
        reason = " ".join(str(error).split())
        raise SelfsupError(f"transformers refuses this {model_type} config: {reason}") from error


@BACKBONES.register_module("transformers")
class TransformersModel(Backbone):
    """RT-DETR's ResNet or D-FINE's HGNetV2, with a feature map for each stage.

    Args:
        name: One of `NAMES`.
        config: Keys of transformers' config for it.
    """

    def __init__(
        self, name: str, config: Mapping[str, Any] | None = None, in_channels: int = 3
    ) -> None:
        super().__init__()
        if name not in NAMES:
            raise SelfsupError(f"Unknown backbone 'transformers:{name}'. {suggest(name, NAMES)}")
        self.config = make_config(name, config or {}, num_channels=in_channels)
        self.config.out_features = self.config.stage_names[1:]
        if name == "hgnet_v2":
            self.config.stem_channels = [in_channels, *self.config.stem_channels[1:]]
        self.model = import_transformers().AutoBackbone.from_config(self.config)
        self.channels = tuple(self.model.channels)
        first = 8 if getattr(self.config, "downsample_in_first_stage", False) else 4
        self.strides = tuple(first * 2**stage for stage in range(len(self.channels)))
        self.out_features = self.channels[-1]

    def feature_maps(self, images: Tensor) -> list[Tensor]:
        return list(self.model(images).feature_maps)

    def stages(self) -> list[Stage]:
        return [[self.model.embedder], *([stage] for stage in self.model.encoder.stages)]
