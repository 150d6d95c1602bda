"""The one rule for the size at which a backbone sees images, in every command."""

from __future__ import annotations

from dataclasses import dataclass, replace

from selfsup.backbones.base import Backbone
from selfsup.console import logger
from selfsup.data.opening import LARGEST_DEFAULT_SIZE, resolve_settings
from selfsup.data.settings import DataSettings


@dataclass(frozen=True)
class TrainedSize:
    """The size that some weights were trained at.

    Attributes:
        binding: Whether selfsup chose it, or the backbone takes no other size.
    """

    side: int
    binding: bool

    @classmethod
    def of(cls, backbone: Backbone) -> TrainedSize:
        known = backbone.preprocessing
        return cls(known.image_size, known.is_ours or getattr(backbone, "takes_one_size", False))

    def applied_to(self, data: DataSettings) -> DataSettings:
        """`data` with the size that was asked for, else a binding one, else the images' own."""
        if data.image_size is not None or self.binding:
            size = self.side if data.image_size is None else data.image_size
            return resolve_settings(replace(data, image_size=size))
        largest = min(self.side, LARGEST_DEFAULT_SIZE)
        data = resolve_settings(data, largest)
        if data.image_size != largest:
            logger.info(
                f"The images are used at their own size, {data.image_size} px. These weights "
                f"were trained at {self.side}, so a larger --image-size may score higher."
            )
        return data
