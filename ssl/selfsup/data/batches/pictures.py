"""Whole pictures for a model to run on, and the checks that precede a long pass over them."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from selfsup.console import progress
from selfsup.data.batches.base import BatchSet, Moment
from selfsup.data.images import ImageSet
from selfsup.data.pixels.decode import UnreadableImage
from selfsup.data.targets.boxes import Boxes
from selfsup.data.targets.masks import Masks
from selfsup.errors import SelfsupError

T = TypeVar("T")

_BATCH_PIXELS = 2**24


class Pictures(BatchSet):
    """Lists of (H, W, C) arrays under `inputs`, since sizes differ, and any masks under `labels`.

    `index` names the images that could be read.
    """

    def __init__(self, images: ImageSet, skip_unreadable: bool) -> None:
        self.images, self.skip_unreadable = images, skip_unreadable

    def __len__(self) -> int:
        return len(self.images)

    def fitting_batch(self, most: int) -> int:
        """How many pictures to hold at once: up to `most`, and large ones singly."""
        return max(1, min(most, _BATCH_PIXELS // int(self.images.sample_sizes(16).prod(1).max())))

    def batch(self, indices: Sequence[int], moment: Moment) -> dict[str, Any]:
        batch: dict[str, Any] = {"inputs": [], "labels": [], "index": [], "skipped": []}
        masks = self.images.targets if isinstance(self.images.targets, Masks) else None
        for index in map(int, indices):
            try:
                found = self.images.load(index), masks and masks.mask(index), index
            except UnreadableImage as error:
                if not self.skip_unreadable:
                    raise cannot_skip(error) from None
                batch["skipped"].append((str(error.path), error.reason))
            else:
                for key, value in zip(("inputs", "labels", "index"), found):
                    batch[key].append(value)
        return batch


def first_readable(
    load: Callable[[int], T], start: int, count: int, skipped: list[tuple[str, str]]
) -> T:
    """`load(start)`, or else the next of `count` images that is readable. Adds to `skipped`."""
    for step in range(count - 1):
        try:
            return load((start + step) % count)
        except UnreadableImage as error:
            skipped.append((str(error.path), error.reason))
    return load((start - 1) % count)


def verify(images: ImageSet, skip_unreadable: bool = True) -> None:
    """Stop before any work is done if boxes or masks do not fit their images."""
    if isinstance(images.targets, Masks):
        images.targets.verify()
    if not isinstance(boxes := images.targets, Boxes):
        return
    if len(boxes) and not any(map(os.path.isfile, boxes.paths)):
        raise SelfsupError(
            f"None of the {len(boxes)} images of {boxes.name} was found, such as "
            f"{boxes.paths[0]}. Put them beside the annotations or in an images/ folder."
        )
    problems = []
    for index, image in enumerate(progress(boxes.images, "checking image sizes", len(boxes))):
        try:
            if problem := image.size_problem(images.size(index)):
                problems.append(problem)
        except UnreadableImage as error:
            if not skip_unreadable:
                raise cannot_skip(error) from None
    if problems:
        more = f" `selfsup check` lists {len(problems) - 1} more." if len(problems) > 1 else ""
        raise SelfsupError(problems[0] + more)


def cannot_skip(error: UnreadableImage) -> SelfsupError:
    return SelfsupError(
        f"{error} Leaving it out would change the result. Repair or remove the file, or set "
        "data.skip_unreadable_val=True (--skip-unreadable for evaluate and embed)."
    )
