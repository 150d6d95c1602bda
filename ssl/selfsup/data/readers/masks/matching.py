"""Which mask file belongs to which image."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

from selfsup.errors import SelfsupError

_MASK_WORDS = (
    "masks?|seg|segmentation|segmented|labels?|gt|anno?|annotation|ground_?truth|trimap"
    "|gt(?:fine|coarse)_labelids"
)
# A mask that lies among images: a_mask.png, or a further one such as a_mask_1.png.
MASK_FILE = re.compile(rf"[-_. ](?:{_MASK_WORDS})(?:[-_ ]\d+)?\.\w+$", re.I)
# A name with one mark at its end or start, such as CamVid's _L, DRIVE's _manual1 or mask_001.
_MARKED_MASK = re.compile(
    rf"^(.*?)[-_. ](?:{_MASK_WORDS}|l|m|p|lab|manual1|1stho)$|^(?:mask|label|seg|gt)[-_ ]?", re.I
)
_MARKED_IMAGE = re.compile(
    r"^(.*)[-_. ](?:leftimg8bit|image|img|sat|rgb|input|training|test|0000)$|^(?:image|img)[-_ ]?",
    re.I,
)


class Matched(NamedTuple):
    """The mask of each image, or None, and the masks that have no image."""

    pairs: dict[str, str | None]
    orphans: list[str]


def match(images: list[Path], image_folder: Path, masks: list[Path], mask_folder: Path) -> Matched:
    """Pair the files that have the same name, without their extensions.

    A name that the other side lacks is compared without its mark, such as `_mask`. A name that
    occurs more than once is paired within the same subfolder.
    """
    mask_names = _names(masks, {image.stem for image in images}, _MARKED_MASK)
    image_names = _names(images, set(mask_names.values()), _MARKED_IMAGE)
    counts = Counter(image_names.values()) | Counter(mask_names.values())

    def grouped(names: dict[Path, str], folder: Path) -> dict[Path, list[str]]:
        groups = defaultdict(list)
        for path, name in names.items():
            key = path.parent.relative_to(folder) / name if counts[name] > 1 else Path(name)
            groups[key].append(str(path))
        return groups

    found = Matched(dict.fromkeys(map(str, images)), [])
    image_groups = grouped(image_names, image_folder)
    for key, own_masks in grouped(mask_names, mask_folder).items():
        own_images = image_groups.get(key)
        if not own_images:
            found.orphans.extend(own_masks)
        elif len(own_images) == len(own_masks) == 1:
            found.pairs[own_images[0]] = own_masks[0]
        else:
            raise SelfsupError(
                f"Cannot tell which of these are an image and its mask: "
                f"{', '.join(own_images + own_masks)}. Keep one image and one mask of that name."
            )
    return found


def _names(paths: list[Path], other_side: set[str], marked: re.Pattern[str]) -> dict[Path, str]:
    return {p: p.stem if p.stem in other_side else marked.sub(r"\1", p.stem) for p in paths}
