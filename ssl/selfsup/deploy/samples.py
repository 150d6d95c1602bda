"""Generated pictures, for tracing, checking and timing a model without data."""

from __future__ import annotations

import numpy as np
from PIL import Image

from selfsup.data.images import ImageSet
from selfsup.storage.pixel_format import RGB, PixelFormat


def sample_pictures(
    count: int, size: tuple[int, int], seed: int, pixels: PixelFormat = RGB
) -> list[np.ndarray]:
    """Coloured blotches at several scales. Plain noise would pool to the same features."""
    generator, pictures = np.random.default_rng(seed), []
    for _ in range(count):
        total = np.zeros((*size, 3), np.float32)
        for cells, weight in ((2, 0.45), (6, 0.35), (24, 0.2)):
            coarse = Image.fromarray(generator.integers(0, 256, (cells, cells, 3), np.uint8))
            total += weight * np.asarray(coarse.resize(size[::-1], Image.Resampling.BICUBIC))
        pictures.append(pixels.from_picture(total.astype(np.uint8)))
    return pictures


class SampleImage(ImageSet):
    """One such picture, as a set."""

    def __init__(self, size: tuple[int, int], pixels: PixelFormat) -> None:
        self.pixels, (self._picture,) = pixels, sample_pictures(1, size, 0, pixels)

    def __len__(self) -> int:
        return 1

    def load(self, index: int, min_side: int | None = None) -> np.ndarray:
        return self._picture
