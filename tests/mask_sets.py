"""Generated segmentation sets: a red and a blue rectangle on grey noise."""

from pathlib import Path

import numpy as np
from PIL import Image

from tests.tiny import train_tiny

CLASSES = ("background", "red", "blue")
COLOURS = np.array([(110, 110, 110), (220, 40, 40), (40, 40, 220)])


def scene(seed, size=(32, 40)):
    """A picture and its mask."""
    rng, mask = np.random.default_rng(seed), np.zeros(size, np.uint8)
    for label in (1, 2):
        height, width = rng.integers(8, 17, 2)
        top, left = rng.integers(size[0] - height), rng.integers(size[1] - width)
        mask[top : top + height, left : left + width] = label
    return rng.normal(COLOURS[mask], 12).clip(0, 255).astype(np.uint8), mask


def save(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        Path(path).write_text(content)
    else:
        (content if isinstance(content, Image.Image) else Image.fromarray(content)).save(path)


def mask_set(root, train=12, val=5):
    """Every other picture is upright, and each mask's first row is to be ignored."""
    for split, seeds in (("train", range(train)), ("val", range(100, 100 + val))):
        for seed in seeds:
            picture, mask = scene(seed, (45, 34) if seed % 2 else (32, 40))
            mask[0] = 255
            save(root / split / "images" / f"{seed}.png", picture)
            save(root / split / "masks" / f"{seed}.png", mask)
    save(root / "classes.txt", "\n".join(CLASSES))
    return root


def train_segmenter(data, work_dir, options=None, recipe="segment", **arguments):
    small = (
        {"model.channels": 12, "optim_wrapper.optimizer.lr": 0.03} if recipe == "segment" else {}
    )
    arguments = {"iters": 40, "workers": 0, **arguments}
    return train_tiny(str(data), work_dir, recipe, small | (options or {}), **arguments)
