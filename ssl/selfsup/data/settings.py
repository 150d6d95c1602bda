"""The `data` section of a config."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from selfsup.data.pixels.raster import BANDS, SLICES
from selfsup.errors import SelfsupError
from selfsup.storage.pixel_format import PixelFormat
from selfsup.storage.seen import Seen

EMPTY, UNLABELLED = "empty", "unlabelled"

_CHOICES = {"missing_annotations": (EMPTY, UNLABELLED), "pages": (BANDS, SLICES)}
_READING = (
    *("encoding", "columns", "tile", "frame_interval", "ignore_index"),
    *("max_pixels", "max_annotation_mb", "missing_annotations", "mask_values", "pages"),
)


@dataclass(frozen=True)
class DataSettings:
    """Where the images are and how to read them.

    Attributes:
        source: A path, a named set such as `cifar10`, or the config of a registered source. A
            command opens it once, and then passes the `Dataset` on in its place.
        val_source: A labelled set that supplies the kNN bank and the queries instead.
        image_size: Side of the model's input. None follows the images, up to 224.
        crop_ratio: Share of the shorter side kept for evaluation. None keeps the whole image.
        holdout: Share held out of a labelled set that has no validation split.
        split_seed: Seed of that split and of label subsets. It is not the run's seed, so that
            runs with different seeds are scored on the same images.
        watch_test: Score on `test` where there is no `val`, and draw no hold-out. Nothing is then
            chosen by the scores.
        unseen_by: Further WEIGHTS whose learned images are not validated on, to compare runs.
        label_fraction: Share of the labelled training images that supervised training sees.
        cache_mb: Memory for decoded pixels on each machine. None: a quarter of it. 0: no cache.
        max_unreadable: Share of unreadable training images past which a run stops.
        skip_unreadable_val: Leave unreadable validation images out, which changes the score.
        max_pixels: Largest image, checked before decoding.
        max_annotation_mb: Largest list or annotation file, checked before reading.
        channels: The bands that the model sees, by index and in this order. None: all.
        value_range: The (low, high) that the model's input spans, or one such pair a channel.
            'window': each DICOM file's own. None: found from the images.
        display: The one or three channels that pictures show. None: the first ones.
        tile: Cut every image into tiles of this side, at its own resolution.
        encoding: The text encoding of lists and tables that are not UTF-8.
        columns: A table's columns by role: `path`, `label`, `mask`, `split` and `group`.
        ignore_index: The value in masks that is neither trained on nor scored.
        mask_values: The class of each value, range or colour in masks. None ignores a value.
        pages: Whether the pages of a file are `bands` of one image, or `slices`. None: as it says.
        confirmed: The doubts about the set that the user has answered, such as `classes`.
        missing_annotations: What an image without an annotation file is: `empty` or `unlabelled`.
            None: empty in YOLO, and unlabelled in every other format.
        frame_interval: Seconds between the frames taken from a video. None: 1, where there are
            only videos.
        pixels: The format that follows from `channels`, `value_range`, `display` and the images.
            It is worked out, and not set in a config.
        seen: The record of the models at hand. It comes from their weights, and not from a config.
    """

    source: Any = None
    val_source: Any = None
    image_size: int | None = None
    crop_ratio: float | None = None
    holdout: float = 0.1
    split_seed: int = 0
    label_fraction: float = 1.0
    cache_mb: float | None = None
    max_unreadable: float = 0.1
    skip_unreadable_val: bool = False
    max_pixels: int = 500_000_000
    max_annotation_mb: float = 4096
    channels: Sequence[int] | None = None
    value_range: Sequence[Any] | str | None = None
    display: Sequence[int] | None = None
    tile: int | None = None
    encoding: str | None = None
    columns: Mapping[str, Any] | None = None
    ignore_index: int | None = 255
    mask_values: Mapping[Any, Any] | None = None
    pages: str | None = None
    confirmed: Sequence[str] = ()
    missing_annotations: str | None = None
    frame_interval: float | None = None
    pixels: PixelFormat | None = None
    watch_test: bool = False
    unseen_by: Sequence[str] = ()
    seen: Seen = field(default_factory=Seen, compare=False, repr=False)

    def __post_init__(self) -> None:
        for key, choices in _CHOICES.items():
            if (value := getattr(self, key)) not in (None, *choices):
                raise SelfsupError(f"data.{key} must be {' or '.join(choices)}, not {value!r}.")

    @classmethod
    def from_config(cls, values: Mapping[str, Any]) -> DataSettings:
        # The registry imports torch, which reading a detection set must not need.
        from selfsup.registry import check_arguments

        check_arguments(cls, values, "data")
        if not isinstance(values.get("unseen_by", ()), list | tuple):
            raise SelfsupError("data.unseen_by must be a list of weights, such as [runs/first].")
        return cls(**values)

    @property
    def reading(self) -> tuple[Any, ...]:
        """The values that decide how a source is read."""
        return tuple(getattr(self, key) for key in _READING)

    def plain(self) -> DataSettings:
        """These settings with the sources as the user gave them, and not opened."""
        return replace(self, source=unopened(self.source), val_source=unopened(self.val_source))

    def __getstate__(self) -> dict[str, Any]:
        # A worker process needs only the images that it is handed.
        return {**vars(self.plain()), "seen": Seen()}


def unopened(source: Any) -> Any:
    """What a `Dataset` was opened from. Any other source is left as it is."""
    opened_from = getattr(source, "opened_from", None)
    return source if opened_from is None else opened_from


def is_same_path(first: Any, second: Any) -> bool:
    are_paths = all(isinstance(each, str | os.PathLike) for each in (first, second))
    return are_paths and os.path.realpath(first) == os.path.realpath(second)


def absolute(source: Any) -> Any:
    """Make a local path or a pattern of shards absolute. Any other source is left as it is."""
    if not isinstance(source, str | os.PathLike):
        return source
    path = os.path.expanduser(source)
    is_pattern = path.lower().endswith((".tar", ".parquet")) and "://" not in path
    return os.path.abspath(path) if is_pattern or os.path.exists(path) else source
