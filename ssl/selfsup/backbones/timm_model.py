"""Any timm model behind the backbone contract."""

from __future__ import annotations

import contextlib
import importlib.util
import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from selfsup.backbones.base import Backbone, Stage, TokenBackbone
from selfsup.backbones.tokens import hide, pad_to_patches, pick
from selfsup.backbones.unused import tie_to_graph
from selfsup.errors import SelfsupError, missing_extra, suggest
from selfsup.ops.device import is_out_of_memory
from selfsup.registry import BACKBONES, check_keys

# Specs also come from untrusted files, so timm gets only these, which shape the network.
# Others, such as `checkpoint_path` and `pretrained_cfg`, would make it open or fetch things.
OPTIONS = (
    *("img_size", "patch_size", "window_size", "output_stride", "global_pool", "fc_norm"),
    *("embed_dim", "depth", "depths", "dims", "num_heads", "mlp_ratio", "init_values"),
    *("class_token", "reg_tokens", "dynamic_img_size", "dynamic_img_pad", "strict_img_size"),
    *("drop_rate", "drop_path_rate", "patch_drop_rate", "use_fc_norm", "num_reg_tokens"),
)


def import_timm() -> Any:
    try:
        import timm
    except ModuleNotFoundError as error:
        raise missing_extra("timm", "timm") from error
    return timm


def timm_names() -> list[str]:
    return import_timm().list_models() if importlib.util.find_spec("timm") else []


def is_timm_model(name: str) -> bool:
    """Whether `name` is ARCHITECTURE or ARCHITECTURE.TAG. A hub address or a path is not."""
    if not re.fullmatch(r"\w+(\.[\w.-]+)?", name) or not importlib.util.find_spec("timm"):
        return False
    return import_timm().is_model(name)


def timm_config(name: str) -> dict[str, Any]:
    """timm's own record of what a model's pretrained weights expect."""
    timm = import_timm()
    if not isinstance(name, str) or not is_timm_model(name):
        raise SelfsupError(f"timm has no model '{name}'. {suggest(name, timm_names())}")
    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError:
        tagged = timm.list_pretrained(f"{name.partition('.')[0]}.*")
        raise SelfsupError(f"timm has no weights '{name}'. {suggest(name, tagged)}") from None
    return config.to_dict() if config else {}


def _is_plain_vit(model: Any) -> bool:
    """Whether the model is square patches, positions, blocks and a norm, and nothing else."""
    from timm.layers import PatchEmbed
    from timm.models.eva import Eva
    from timm.models.vision_transformer import VisionTransformer

    if not isinstance(model, VisionTransformer | Eva) or type(model.patch_embed) is not PatchEmbed:
        return False
    height, width = model.patch_embed.patch_size
    return height == width and not (isinstance(model, Eva) and model.patch_drop)


@BACKBONES.register_module("timm")
class TimmModel(TokenBackbone):
    """A timm model without its classifier, with the last feature map of each stride.

    Args:
        name: timm's name. The weights are random: pretrained ones come from `--weights timm:NAME`.
        in_channels: Channels of an image.
        options: Any of `OPTIONS`, for `timm.create_model`.
    """

    def __init__(self, name: str, in_channels: int = 3, **options: Any) -> None:
        super().__init__()
        config = timm_config(name)
        check_keys(options, OPTIONS, "a timm model")
        self.name, self.options = name, {"num_classes": 0, **options}
        if in_channels != 3:
            self.options["in_chans"] = in_channels
        self.model = self._create(bool(config.get("fixed_input_size")))
        size = options.get("img_size") or config.get("input_size", (3, 224, 224))[1:]
        self.size = (size, size) if isinstance(size, int) else tuple(size)
        self.fixed_size = bool(config.get("fixed_input_size"))
        resizable = self.options.keys() & {"dynamic_img_size", "strict_img_size"}
        self.takes_one_size = self.fixed_size and not resizable
        self._norm = "hiera" not in name  # Hiera raises an error on norm=True
        with torch.no_grad():  # timm's tables of shapes are incomplete, so run the model
            blank = torch.zeros(1, in_channels, *self.size)
            self.out_features = self.eval().model(blank).shape[1]
            maps = self._all_maps(blank)
        ratios = [self.size[1] / one.shape[3] for one in maps]
        if len(set(ratios)) > 1:  # a pyramid, whose padding makes the ratios inexact
            ratios = [2 ** round(math.log2(ratio)) for ratio in ratios]
        last = {round(ratio): i for i, ratio in enumerate(ratios)}
        self.strides = tuple(sorted(last))
        self._picks = [last[stride] for stride in self.strides]
        self.channels = tuple(maps[i].shape[1] for i in self._picks)
        self.has_tokens = _is_plain_vit(self.model)
        self.prefix_tokens = self.model.num_prefix_tokens if self.has_tokens else 0
        self.train()

    def _create(self, fixed_size: bool) -> Any:
        create = import_timm().create_model
        if fixed_size:
            any_size = {"dynamic_img_size": True, "dynamic_img_pad": True}
            if self.name.startswith("swin"):
                any_size = {"strict_img_size": False}
            any_size |= self.options
            with contextlib.suppress(TypeError):  # only some transformers know these keys
                model = create(self.name, pretrained=False, **any_size)
                self.options = any_size
                return model
        try:
            return create(self.name, pretrained=False, **self.options)
        except (TypeError, ValueError, AssertionError) as error:
            raise SelfsupError(
                f"timm cannot build {self.name} with {self.options}: {error}"
            ) from error

    def _all_maps(self, images: Tensor) -> list[Tensor]:
        if hasattr(self.model, "forward_intermediates"):
            return self.model.forward_intermediates(
                images, norm=self._norm, intermediates_only=True
            )
        return self._hooked_maps(images)[1]

    def _hooked_maps(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        modules, maps = dict(self.model.named_modules()), []
        with contextlib.ExitStack() as hooks:
            for entry in getattr(self.model, "feature_info", [])[:-1]:
                if entry["module"] in modules:
                    module = modules[entry["module"]]
                    hooks.enter_context(module.register_forward_hook(lambda *a: maps.append(a[2])))
            maps.append(self.model.forward_features(images))
        return maps[-1], [m for m in maps if isinstance(m, Tensor) and m.ndim == 4]

    @contextlib.contextmanager
    def _explaining_size(self, images: Tensor) -> Iterator[None]:
        try:
            yield
        except (AssertionError, RuntimeError) as error:
            size = tuple(images.shape[2:])
            other_size = size != self.size if self.fixed_size else min(size) < min(self.size)
            if is_out_of_memory(error) or not other_size:
                raise
            remedy = "set model.backbone.img_size" if self.fixed_size else "use resnet18_small"
            raise SelfsupError(
                f"timm's {self.name} is built for images of {self.size}, and fails on {size}: "
                f"{error}\nChange --image-size, or {remedy}."
            ) from error

    def forward(self, images: Tensor) -> Tensor:
        with self._explaining_size(images):
            return self.model(images)

    def feature_maps(self, images: Tensor) -> list[Tensor]:
        if not self._picks:
            raise SelfsupError(f"timm's {self.name} gives no feature maps. Use another backbone.")
        with self._explaining_size(images):
            maps = self._all_maps(images)
        return tie_to_graph([maps[i] for i in self._picks], self)

    def features_and_maps(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Both from one pass. Models such as EfficientNet have layers after their last map."""
        with self._explaining_size(images):
            if hasattr(self.model, "forward_intermediates"):
                last, maps = self.model.forward_intermediates(images, norm=self._norm)
            else:
                last, maps = self._hooked_maps(images)
            pooled, *maps = tie_to_graph(
                [self.model.forward_head(last), *(maps[i] for i in self._picks)], self
            )
        return pooled, maps

    def tokens(
        self,
        images: Tensor,
        keep: Tensor | None = None,
        mask: Tensor | None = None,
        mask_token: Tensor | None = None,
    ) -> Tensor:
        if not self.has_tokens:
            raise SelfsupError(f"timm's {self.name} is not a plain ViT, so it has no tokens.")
        model = self.model
        with self._explaining_size(images):
            patches = model.patch_embed(pad_to_patches(images, self.strides[-1]))
            placed = model._pos_embed(hide(patches, mask, mask_token))
        x, rope = placed if isinstance(placed, tuple) else (placed, None)  # Eva has rotary ones
        x = model.norm_pre(pick(x, keep, self.prefix_tokens))
        for i, block in enumerate(model.blocks):
            if rope is None:
                x = block(x)
                continue
            turns = rope[i] if getattr(model, "rope_mixed", False) else rope[None]  # (heads, P, *)
            x = block(x, rope=turns if keep is None else turns[:, keep].transpose(0, 1))
        return tie_to_graph([model.norm(x)], self)[0]

    def pool_tokens(self, tokens: Tensor) -> Tensor:
        return self.model.forward_head(tokens)

    def use_mean_pooling(self) -> None:
        from timm.models.eva import Eva
        from timm.models.vision_transformer import VisionTransformer

        if type(self.model) in (VisionTransformer, Eva) and self.model.global_pool == "token":
            self.model.global_pool = "avg"
            # Left to itself, timm moves the last norm behind the mean, under another key.
            key = "use_fc_norm" if isinstance(self.model, Eva) else "fc_norm"
            pooling = {"global_pool": "avg", key: not isinstance(self.model.fc_norm, nn.Identity)}
            self.options |= pooling
            self.spec = {**getattr(self, "spec", {}), **pooling}

    def stages(self) -> list[Stage]:
        """timm's coarse layer groups, the stem first."""
        from timm.models import group_parameters

        if not hasattr(self.model, "group_matcher"):
            return Backbone.stages(self.model)
        matcher = self.model.group_matcher(coarse=True)
        groups = group_parameters(self.model, matcher, return_values=True)
        owners = {p: m for m in self.modules() for p in m.parameters(recurse=False)}
        # A norm layer is listed whole, so that freezing it also fixes its statistics.
        return [
            [owners[p] if hasattr(owners[p], "running_mean") else p for p in groups[group]]
            for group in sorted(groups)
        ]
