"""A trained model's pixel format for new images, and the refusal of those on another scale."""

from __future__ import annotations

import dataclasses

from selfsup.console import logger, warn_once
from selfsup.data.dataset import BOXES, Dataset
from selfsup.data.formats import checked_format, find_format, range_option, stated_indices
from selfsup.data.images import ImageSet
from selfsup.data.pixels.decode import UnreadableImage
from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError
from selfsup.storage.pixel_format import PixelFormat
from selfsup.storage.preprocessing import Preprocessing

# Images are on another scale if all are this many times darker or brighter than in training. Fewer
# than _SEVERAL files may well be dark by chance.
_SEVERAL, _FACTOR, _FACTOR_OF_FEW = 4, 2.5, 100
_DARK = 65  # of 255: where 14 bits end in a 16-bit file
_COUNTED, _DECODED = 64, 16  # images whose files are counted, and that are tried in the format


def continuing(settings: DataSettings, known: PixelFormat) -> DataSettings:
    """For training from weights in the format `known`: keep that format if it suits the data."""
    found = settings.pixels
    if found is None or found.is_rgb or known.is_rgb or settings.value_range is not None:
        return settings
    if found.bands is None and known.bands is not None:
        same_bands = max(known.bands) < found.channels
    else:
        same_bands = (found.bands, found.channels) == (known.bands, known.channels)
    if not same_bands:
        return settings
    seen = found.narrowed_to(known)
    if not (known.suits(seen) and 1 / _FACTOR < known.scale_of(seen) < _FACTOR):
        logger.info(f"The weights took {known}, which does not suit these images.")
        return settings
    own = {"display": found.display or known.display, "typical": seen.typical}
    pixels = checked_format(**known.to_dict() | own)
    return dataclasses.replace(settings, pixels=pixels)


def keeps_format(preprocessing: Preprocessing, settings: DataSettings) -> bool:
    """Whether a finished model reads any images in its own format, as one trained here does."""
    is_stated = settings.channels is not None or settings.value_range is not None
    return not is_stated and (preprocessing.settled or not preprocessing.pixels.is_rgb)


def check_scale(known: PixelFormat, images: ImageSet, remedy: str | None = None) -> None:
    """Refuse images on another scale than a model's. `remedy` is for where none can be stated."""
    try:
        found = find_format(images, DataSettings(channels=known.bands)).pixels
    except SelfsupError:  # loading will name each image that does not fit
        return
    if found.is_rgb:
        return
    tried = images.sample_indices(_COUNTED)
    is_few = len({images.path(index).partition("#")[0] for index in tried}) < _SEVERAL
    scale, factor = known.scale_of(found), _FACTOR_OF_FEW if is_few else _FACTOR
    may_be_dark = is_few and not found.dtype.startswith("float")
    if scale > factor or (scale < 1 / factor and not may_be_dark):
        theirs, ours = (range_option(each * known.limits.T) for each in (scale, 1))
        stating = (
            f"State the range in their units, which may be: {theirs}\n"
            f"If they are only darker or brighter, state the model's: {ours}"
        )
        raise SelfsupError(
            f"Images such as {images.path(tried[0])} are on another scale than the model's, which "
            f"takes {known}. Their values are about {scale:.2g} times those of training. "
            + (remedy or stating)
        )
    peak = _peak(images.in_format(known), tried[:_DECODED])
    if known.is_rgb and not is_few and peak < _DARK and found.top > known.top:
        raise SelfsupError(
            f"Images such as {images.path(tried[0])} ({found}) are nearly black to this model, "
            "which takes 8-bit RGB. "
            + (remedy or f"State their range, which may be: {range_option(found.limits.T)}")
        )
    if known.is_rgb:
        warn_once(
            f"These weights take 8-bit RGB, so the images ({found}) are used as a viewer "
            "shows them. data.channels and data.value_range choose otherwise."
        )
    elif not known.typical and found.channels == known.channels and not known.suits(found):
        warn_once(
            f"The weights take {known}, and the images are {found}. If their units differ, "
            "state the matching range in data.value_range."
        )


def _peak(images: ImageSet, indices: list[int]) -> int:
    """The highest level of these images. If none of them can be used, the cause is raised."""
    peaks, failure = [], None
    for index in indices:
        try:
            peaks.append(int(images.load(index).max()))
        except UnreadableImage as error:
            failure = error
    if failure and not peaks:
        raise failure
    return max(peaks)


def fitted(preprocessing: Preprocessing, images: ImageSet, settings: DataSettings) -> Preprocessing:
    """The preprocessing of a finished model for these images. Its channels, mean and std stay.

    A model that was trained here keeps its format, except for what the settings state. Other RGB
    models get the images' own range, and their first three bands.
    """
    known = preprocessing.pixels
    if keeps_format(preprocessing, settings):
        source = settings.source  # one split of it may be on another scale than the rest
        has_splits = isinstance(source, Dataset) and source.targets != BOXES
        for part in source.splits.values() if has_splits else [images]:
            check_scale(known, part)
        return preprocessing
    chosen = stated_indices(settings, "channels")
    if chosen is None and settings.value_range is None:
        if (found := find_format(images, settings).pixels).is_rgb:
            return preprocessing
        chosen = (0, 1, 2) if found.channels >= 3 else (0,)
        if found.channels > len(chosen):
            warn_once(
                f"These weights take RGB, so of {found.channels} bands they see the first "
                f"{len(chosen)}. data.channels chooses others."
            )
    chosen = chosen or known.bands
    chosen = chosen * known.channels if chosen and len(chosen) == 1 else chosen
    if known.top > 255 and settings.value_range is None and len(chosen or ()) == known.channels:
        check_scale(dataclasses.replace(known, bands=chosen), images)
    stated = settings.value_range or (None if known.is_rgb else known.value_range)
    asked = dataclasses.replace(settings, channels=chosen, value_range=stated, display=None)
    pixels = find_format(images, asked).pixels
    if pixels.channels == 1 and chosen is None:
        asked = dataclasses.replace(asked, channels=(0,) * known.channels)
        pixels = find_format(images, asked).pixels
    if pixels.channels != known.channels:
        raise SelfsupError(
            f"The weights take {known.channels} channel(s), not {pixels.channels}. Give "
            "data.channels that many bands, or train from these weights, which adapts them."
        )
    return dataclasses.replace(preprocessing, pixels=pixels)
