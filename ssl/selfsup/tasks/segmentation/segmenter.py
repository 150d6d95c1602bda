"""The models that give a class to each pixel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from selfsup.data.geometry import checked_scale
from selfsup.errors import SelfsupError
from selfsup.models.freeze import checked_thaw
from selfsup.models.model import Model
from selfsup.ops.distributed import all_reduce_sum
from selfsup.ops.precision import full_precision
from selfsup.registry import MODELS
from selfsup.tasks.segmentation.decoder import MaskDecoder

_TRANSFORMER_RATE = 0.1


@full_precision
def pixel_losses(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Cross-entropy, and 1 minus the mean soft Dice of the classes that occur.

    Both are over the pixels of all processes whose label (N, H, W) is not negative.
    """
    classes = torch.arange(logits.shape[1], device=logits.device).view(1, -1, 1, 1)
    true, counted = labels[:, None] == classes, labels[:, None] >= 0
    logs = logits.contiguous().log_softmax(1)
    chances = logs.exp()
    terms = (logs * true, chances * true, chances * counted, true)
    sums = all_reduce_sum(torch.stack([term.sum((0, 2, 3)).float() for term in terms]))
    log_likelihood, shared, predicted, pixels = sums
    misses = (1 - 2 * shared / (predicted + pixels).clamp_min(1)) * (pixels > 0)
    entropy = -log_likelihood.sum() / pixels.sum().clamp_min(1)
    return entropy, misses.sum() / (pixels > 0).sum().clamp_min(1)


class PixelClassifier(Model):
    """What segmenters share. Subclasses write `logits`.

    Args:
        classes, scale, ignore_index: Filled in from the data. See `SegmentationDataset`.
        shares: Each class's share of the pixels, also from the data. The output starts at these
            shares, so that rare classes are learned much sooner.
        dice_weight: Of the Dice loss, which is added to the cross-entropy.

    Attributes:
        size_divisor: What the sides of the input of `logits` must be multiples of.
    """

    task_name = "segmentation"

    def __init__(
        self,
        *,
        classes: Sequence[str],
        shares: Sequence[float] | None = None,
        scale: float | str = 1.0,
        ignore_index: int | None = 255,
        dice_weight: float = 0.0,
        **model: Any,
    ) -> None:
        super().__init__(**model)
        self.classes, self.scale = tuple(classes), checked_scale(scale)
        self.ignore_index, self.dice_weight = ignore_index, dice_weight
        self.size_divisor = math.lcm(*self.backbone.strides)
        if shares is not None and len(shares) != len(self.classes):
            raise SelfsupError(
                f"model.classes has {len(self.classes)} names, and the data {len(shares)} classes. "
                "Leave it out, and name the classes in classes.txt."
            )
        logits = torch.tensor(shares or [1.0] * len(self.classes)).clamp_min(1e-3).log()
        self._prior = logits - logits.mean()

    def logits(self, images: Tensor) -> Tensor:
        """(N, classes, H, W) for normalised images (N, C, H, W)."""
        raise NotImplementedError

    def predict(self, inputs: Tensor, **extras: Any) -> dict[str, Tensor]:
        height, width = inputs.shape[2:]
        padded = F.pad(inputs, (0, -width % self.size_divisor, 0, -height % self.size_divisor))
        return {"logits": self.logits(padded)[..., :height, :width]}

    def loss(self, inputs: Any, labels: Any = None, **extras: Any) -> dict[str, Tensor]:
        if not isinstance(labels, Tensor) or labels.ndim != 3:
            raise SelfsupError("A segmenter needs masks: use the data set SegmentationDataset.")
        entropy, dice = pixel_losses(self.predict(inputs)["logits"], labels)
        logged = {"cross_entropy": entropy.detach(), "dice": dice.detach()}
        return {"loss": entropy + self.dice_weight * dice, **logged}


@MODELS.register_module()
class Segmenter(PixelClassifier):
    """A backbone that is fine-tuned under a light decoder.

    Args:
        channels: The decoder's width at its finest level. None: 32, or 64 for over 32 classes.
        thaw: The share of the run before the backbone begins to learn. A step without it takes
            under half the time, and a new head needs many steps.
    """

    def __init__(self, *, channels: int | None = None, thaw: float = 0.0, **model: Any) -> None:
        super().__init__(**model)
        self.thaw = checked_thaw(thaw)
        if channels is not None and (not isinstance(channels, int) or channels < 1):
            raise SelfsupError(f"model.channels must be a positive whole number, not {channels!r}.")
        backbone, count = self.backbone, len(self.classes)
        width = channels or (32 if count <= 32 else 64)
        self.decoder = MaskDecoder(
            backbone.in_channels, backbone.channels, backbone.strides, width, self._prior
        )
        self.size_divisor = math.lcm(self.size_divisor, *self.decoder.strides)

    def logits(self, images: Tensor) -> Tensor:
        return self.decoder(images, self.feature_maps(images))

    def rate_factor(self, name: str) -> float:
        """A transformer backbone needs a lower learning rate than a convolutional one."""
        slow = name.startswith("backbone.") and self.backbone.has_tokens
        return super().rate_factor(name) * (_TRANSFORMER_RATE if slow else 1.0)


@MODELS.register_module()
class LinearSegmenter(PixelClassifier):
    """The protocol of DINOv2: BatchNorm and a 1x1 convolution on frozen features, upsampled.

    Args:
        levels: Which of the backbone's maps it sees, side by side. None: all. A ViT has one.
        frozen: False lets the backbone learn too.
    """

    def __init__(
        self, *, levels: Sequence[int] | None = None, frozen: bool = True, **model: Any
    ) -> None:
        super().__init__(**model)
        self.levels = chosen_levels(self.backbone.strides, levels)
        self.frozen = frozen
        widths = [self.backbone.channels[level] for level in self.levels]
        self.norms = nn.ModuleList(nn.BatchNorm2d(width) for width in widths)
        self.heads = nn.ModuleList()
        for width in widths:
            self.heads.append(head := nn.Conv2d(width, len(self.classes), 1))
            nn.init.zeros_(head.weight)
            head.bias = nn.Parameter(self._prior / len(widths))
        if frozen:
            self.backbone.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> LinearSegmenter:
        super().train(mode)
        if self.frozen:
            self.backbone.eval()
        return self

    def logits(self, images: Tensor) -> Tensor:
        maps = self.backbone.feature_maps(images)
        # The layer is linear, so its logits are upsampled and added, and not the wide features.
        parts = (
            F.interpolate(head(norm(maps[level])), images.shape[2:], mode="bilinear")
            for level, norm, head in zip(self.levels, self.norms, self.heads)
        )
        return sum(parts, next(parts))


def chosen_levels(strides: Sequence[int], levels: Sequence[int] | None) -> list[int]:
    """`levels` as places among a backbone's maps, finest first. None: all."""
    count = len(strides)
    if levels is None:
        return list(range(count))
    listed = isinstance(levels, list | tuple) and len(levels) > 0
    if not listed or not all(level in range(-count, count) for level in levels):
        raise SelfsupError(
            f"levels must be a list such as [-1], from the backbone's {count} feature maps, not "
            f"{levels!r}."
        )
    return sorted({level % count for level in levels})
