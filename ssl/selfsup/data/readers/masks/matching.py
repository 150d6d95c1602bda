"""Which mask file belongs to which image."""

from __future__ import annotations

import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from selfsup.data.images import FileSet
from selfsup.data.names import is_image_name
from selfsup.data.targets.mask_files import mask_likeness
from selfsup.errors import SelfsupError

_MASK_WORDS = (
    "masks?|seg|segmentation|segmented|labels?|gt|anno?|annotation|ground_?truth|trimap"
    "|gt(?:fine|coarse)_labelids"
)
# Names of folders: those that hint at masks, and those that say nothing else.
MASK_FOLDER = re.compile(
    r"mask|annot|label|segm|ground.?truth|trimap|1st_manual"
    r"|(?<![a-z])(gts?|gtfine|gtcoarse|anns?|segs?|semantic)(?![a-z])",
    re.I,
)
MASK_WORD = re.compile(r"masks?|gt|ground.?truths?|labels?|annotations?|segmentations?", re.I)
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

    A name that the other side lacks is compared in any case, and without a mark such as `_mask`.
    A name that occurs more than once is paired within the same subfolder.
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
    spellings = {name.lower(): name for name in sorted(other_side)}

    def name(stem: str) -> str:
        bare = marked.sub(r"\1", without_extension(stem))  # `a.jpg.png` is the mask of `a.jpg`
        return bare if bare in other_side else spellings.get(bare.lower(), bare)

    return {p: p.stem if p.stem in other_side else name(p.stem) for p in paths}


def without_extension(name: str) -> str:
    """A name without any ending of an image file."""
    return name.rpartition(".")[0] if is_image_name(name) else name


def unmarked(stem: str) -> str:
    """A mask's name without a mark such as `_mask`."""
    return _MARKED_MASK.sub(r"\1", without_extension(stem))


def likeness(paths: Iterable[str | Path]) -> list[int]:
    """The `mask_likeness` of the first few files."""
    files = FileSet(itertools.islice(paths, 3))
    return [mask_likeness(files, row) for row in range(len(files))]


def twin_masks(folder: str | Path, listed: list[str]) -> dict[str, str]:
    """Each image's mask, if `a.png` beside `a.jpg` is a mask. In some sets it is a copy."""
    stems: dict[str, dict[str, str]] = defaultdict(dict)
    for name in filter(is_image_name, listed):
        stem, _, suffix = name.rpartition(".")
        stems[suffix.lower()][stem] = name
    for ours, theirs in itertools.permutations(stems.values(), 2):
        twins = {name: theirs[stem] for stem, name in ours.items() if stem in theirs}
        images, masks = (
            likeness(os.path.join(folder, name) for name in own) for own in (twins, twins.values())
        )
        if twins and min(masks) > min(images):
            return twins
    return {}
