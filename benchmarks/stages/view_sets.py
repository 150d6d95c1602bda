"""Our side of the view stages."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from selfsup.data.settings import DataSettings
from selfsup.data.views import ViewDataset

# The defaults of lightly's DINOTransform, with eight small crops.
_DINO = dict(jitter=(0.4, 0.4, 0.2, 0.1), interpolation="bicubic")
MULTICROP = [
    dict(_DINO, size=224, scale=(0.4, 1.0), blur_prob=1.0),
    dict(_DINO, size=224, scale=(0.4, 1.0), blur_prob=0.1, solarize_prob=0.2),
    dict(_DINO, size=96, scale=(0.05, 0.4), blur_prob=0.5, count=8),
]


def view_dataset(folder: Path, size: int, views: list[Any], **settings: Any) -> ViewDataset:
    data = DataSettings(source=str(folder), image_size=size, holdout=0, **settings)
    return ViewDataset(data=data, views=views)
