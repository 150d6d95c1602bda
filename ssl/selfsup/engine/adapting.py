"""Which layers train, and at what rate, when pretraining starts from pretrained weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from selfsup.backbones.base import Backbone, parameters_of
from selfsup.console import logger
from selfsup.data.views.view import is_number
from selfsup.errors import SelfsupError
from selfsup.registry import check_arguments

# Adam moves a weight by about the learning rate, however large the weight is. The recipes' rates
# suit weights of this size. Those of public checkpoints range from 0.01 to 0.25.
_TYPICAL_WEIGHT = 0.2
_LARGE = 1.5  # images count as large from this many times `adapt.small_views`
_SPARING_SHARE, _TEACHER_SCALE = 0.25, 0.75


@dataclasses.dataclass(frozen=True)
class Adapt:
    """A config's `adapt` section. docs/adapting.md explains the keys."""

    enable: bool | str = True
    share: float | None = None
    fixed_norm: bool = True
    keep_start: float = 0.0
    stem: bool | None = None
    small_views: int | None = None
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, section: Any) -> Adapt:
        if not isinstance(section, Mapping):
            section = {"enable": False if section is None else section}
        check_arguments(cls, section, "adapt")
        return cls(**section)

    def __post_init__(self) -> None:
        for key, valid, wanted in (
            ("enable", self.enable in (True, False, "auto"), "True, False or 'auto'"),
            ("share", self.share is None or is_number(self.share, 1e-9, 1), "above 0, up to 1"),
            ("keep_start", is_number(self.keep_start, 0, 0.99), "a number from 0 to below 1"),
            ("fixed_norm", self.fixed_norm in (True, False), "True or False"),
            ("stem", self.stem in (True, False, None), "True, False or None"),
            ("small_views", is_number(self.small_views or 1, 1), "a number of pixels or None"),
        ):
            if not valid:
                raise SelfsupError(f"adapt.{key} must be {wanted}, not {getattr(self, key)!r}.")

    def training_keys(self, backbone: Backbone, sparing: bool = False) -> dict[str, Any]:
        """The keys to add to the backbone's spec. For `sparing`, see `spare_the_cpu`."""
        places = list(_weighted_stages(backbone))
        # A ViT gains far less if half of its blocks learn: see docs/adapting.md.
        share = self.share or (_SPARING_SHARE if sparing or backbone.has_tokens else 0.5)
        trained = max(1, round(share * (len(places) - 1)))
        frozen = 0 if self.share == 1 or trained >= len(places) else places[-trained]
        return {"frozen_stages": frozen, "norm_eval": self.fixed_norm}


def _weighted_stages(backbone: Backbone) -> dict[int, list[nn.Parameter]]:
    """The parameters by stage index, leaving out stages that have none."""
    stages = enumerate(map(parameters_of, backbone.stages()))
    return {place: parameters for place, parameters in stages if parameters}


def spare_the_cpu(config: dict[str, Any], image_size: int) -> bool:
    """Let the views of large images start small. Returns whether fewer stages should learn, too.

    A CPU would otherwise take so few steps that the new head's first gradients only do harm.
    Distillation's head starts fitted, and its cost lies in the teacher, whose input shrinks.
    """
    side, dataset = Adapt.of(config["adapt"]).small_views, config["train_dataloader"]["dataset"]
    if not side or image_size < _LARGE * side:
        return False
    views = dataset.get("views") or ()
    if all(isinstance(view, Mapping) and view.get("type") == "View" for view in views):
        dataset.setdefault("progressive", round(side / image_size, 3))
    if distils := config["model"]["type"] == "Distill":
        config["model"].setdefault("teacher_scale", _TEACHER_SCALE)
    return not distils


def settle(config: dict[str, Any], backbone: Backbone, start_channels: int | None) -> None:
    """Fill in the keys of `config` that depend on the weights loaded into `backbone`.

    Args:
        start_channels: The weights' input channels. None in a resumed run.
    """
    adapt, optimizing = config["adapt"], config["optim_wrapper"]
    if adapt["stem"] is None:  # weights for new channels start at 0, so the stem must train
        adapt["stem"] = backbone.in_channels > (start_channels or backbone.in_channels)
    convolutions = [module for module in backbone.modules() if isinstance(module, nn.Conv2d)]
    if adapt["stem"] and convolutions:
        convolutions[0].requires_grad_(True)
    if optimizing["pretrained_lr_mult"] is None:
        optimizing["pretrained_lr_mult"] = _rate_for(backbone, str(optimizing["optimizer"]["type"]))
    logger.info(_summary(config, backbone))


def _rate_for(backbone: Backbone, optimizer: str) -> float:
    """A `pretrained_lr_mult` in proportion to the size of the trainable weights."""
    matrices = [p.detach() for p in backbone.parameters() if p.requires_grad and p.ndim > 1]
    if "Adam" not in optimizer or not matrices:
        return 0.1
    size = torch.stack([matrix.square().mean().sqrt() for matrix in matrices]).median()
    return float(f"{float(size) / _TYPICAL_WEIGHT:.2g}")


def _summary(config: Mapping[str, Any], backbone: Backbone) -> str:
    """The log line that says which parts are trained."""
    adapt, stages = Adapt.of(config["adapt"]), list(_weighted_stages(backbone).values())
    stages = stages[1:] or stages  # the stem is not counted, unless it is all there is
    learning = sum(any(p.requires_grad for p in stage) for stage in stages)
    parts = [f"the last {learning} of {len(stages)} stages learn"]
    if adapt.stem:
        parts.append("so does the stem, for the new channels")
    if backbone.spec.get("norm_eval") and any("running_mean" in k for k in backbone.state_dict()):
        parts.append("BatchNorm's statistics are fixed")
    parts.append(f"the rate is {config['optim_wrapper']['pretrained_lr_mult']:g} times the head's")
    if config["views"]:
        parts.append(f"views are '{config['views']}'")
    if adapt.keep_start:
        parts.append(f"the result keeps {adapt.keep_start:.0%} of the start")
    return (
        f"Adapting {config['weights']}, so as not to lose what it knows: {', '.join(parts)}. "
        "--cfg-options adapt=False trains everything."
    )
