"""The pixel format of a set: its channels, range, mean and std, found from a fixed sample."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from selfsup.console import logger, warn_once
from selfsup.data.images import ImageSet
from selfsup.data.pixels.decode import UnreadableImage
from selfsup.data.pixels.levels import choose_bands
from selfsup.data.pixels.ranges import ImageSample, exceeds, moments, robust_range, sample_image
from selfsup.data.pixels.raster import Refused
from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError
from selfsup.storage.pixel_format import RGB, WINDOW, PixelFormat
from selfsup.storage.preprocessing import Preprocessing

_HEADERS = 64  # images whose headers are read first
_FEWEST_IMAGES, _MOST_IMAGES, _MOST_VALUES = 16, 1000, 2**25  # limits on what is then decoded
_KEPT_PIXELS = 2**18
_STRAYS = 0.1  # the share of images that may be of another kind than the rest


class FoundFormat(NamedTuple):
    pixels: PixelFormat
    notes: list[str]


def find_format(images: ImageSet, settings: DataSettings) -> FoundFormat:
    """The format that the settings state, completed from the images."""
    chosen, display = (_indices(settings, key) for key in ("channels", "display"))
    stated = chosen or display or settings.value_range is not None
    if not stated and all(_plain(images)):
        return FoundFormat(RGB, [])
    sample = _sample(images)
    if not sample:
        return FoundFormat(RGB, [])  # loading them will say what is wrong with each
    notes: list[str] = []
    counts = _band_counts(sample, chosen, notes)
    others = [name for name, count in counts.items() if sample[name].is_deep or count not in (1, 3)]
    if not stated and len(others) <= _STRAYS * len(sample):
        if others:
            notes.append(
                f"A few images, such as {others[0]}, are not 8-bit grey or colour, and are used "
                "as a viewer shows them. data.channels and data.value_range state a format."
            )
        return FoundFormat(RGB, notes)
    channels = len(chosen) if chosen else _channels(counts, bool(others), notes)
    usable = _usable(sample, chosen, channels)
    deep = [each for each in usable if each.is_deep]
    types = Counter(each.sample.values.dtype.name for each in deep or usable)
    if deep and len(deep) < len(usable):
        notes.append("8-bit images are among deeper ones. Their 0 to 255 spans the whole range.")
    elif len(types) > 1:
        notes.append(f"The files hold {' and '.join(types)}, and one range serves them all.")
    value_range = settings.value_range
    if value_range is None:
        value_range = robust_range(deep, chosen, channels) if deep else RGB.value_range
        if window := next((each.sample.window for each in deep if each.sample.window), None):
            notes.append(
                f"The files state a window, such as {window[0]:g} to {window[1]:g}. All values "
                f"are kept: data.value_range={WINDOW} uses each file's window instead."
            )
    pixels = _checked(
        channels=channels,
        dtype=types.most_common(1)[0][0],
        value_range=value_range,
        bands=chosen,
        display=display,
    )
    if settings.value_range is None and (count := sum(exceeds(each, pixels) for each in deep)):
        notes.append(
            f"{count} of {len(usable)} sampled images have areas far outside the others' values, "
            "which are clipped. data.value_range states a wider range."
        )
    mean, std = moments(usable, pixels, inside=settings.value_range is None)
    return FoundFormat(dataclasses.replace(pixels, mean=mean, std=std), notes)


def with_format(settings: DataSettings, images: ImageSet) -> DataSettings:
    """`settings` with `pixels` found from these training images, unless it is already set."""
    if settings.pixels is not None:
        return settings
    pixels, notes = find_format(images, settings)
    for note in notes:
        warn_once(note)
    return dataclasses.replace(settings, pixels=pixels)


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
    if not _suits(known, found):
        logger.info(f"The weights took {known}, which does not suit these images.")
        return settings
    pixels = _checked(**{**known.to_dict(), "display": found.display or known.display})
    return dataclasses.replace(settings, pixels=pixels)


def _suits(known: PixelFormat, found: PixelFormat) -> bool:
    """Whether the two ranges share half of the found one, and a sixteenth of the known one."""
    if known.top != found.top or known.value_range == WINDOW:
        return known.top == found.top
    theirs, ours = known.limits, found.limits
    ours = ours if found.bands == known.bands else ours[:, list(known.bands or ())]
    shared = np.minimum(ours[1], theirs[1]) - np.maximum(ours[0], theirs[0])
    return bool((shared >= np.maximum(np.ptp(ours, 0) / 2, np.ptp(theirs, 0) / 16)).all())


def keeps_format(preprocessing: Preprocessing, settings: DataSettings) -> bool:
    """Whether a finished model reads any images in its own format, as one trained here does."""
    is_stated = settings.channels is not None or settings.value_range is not None
    return not is_stated and (preprocessing.settled or not preprocessing.pixels.is_rgb)


def _warn_of_mismatch(known: PixelFormat, images: ImageSet, settings: DataSettings) -> None:
    if known.is_rgb:
        if not (found := find_format(images, settings).pixels).is_rgb:
            warn_once(
                f"These weights take 8-bit RGB, so the images ({found}) are used as a viewer "
                "shows them. data.channels and data.value_range choose otherwise."
            )
        return
    with contextlib.suppress(SelfsupError):  # loading will name each image that does not fit
        found = find_format(images, DataSettings(channels=known.bands)).pixels
        comparable = found.top == known.top and found.channels == known.channels
        if comparable and not _suits(known, found):
            warn_once(
                f"The weights take {known}, and the images are {found}. If their units differ, "
                "state the matching range in data.value_range."
            )


def fitted(preprocessing: Preprocessing, images: ImageSet, settings: DataSettings) -> Preprocessing:
    """The preprocessing of a finished model for these images. Its channels, mean and std stay.

    A model that was trained here keeps its format, except for what the settings state. Other RGB
    models get the images' own range, and their first three bands.
    """
    known = preprocessing.pixels
    if keeps_format(preprocessing, settings):
        _warn_of_mismatch(known, images, settings)
        return preprocessing
    chosen = _indices(settings, "channels")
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


def _indices(settings: DataSettings, key: str) -> tuple[int, ...] | None:
    value = getattr(settings, key)
    if value is None:
        return None
    listed = list(value) if isinstance(value, list | tuple | range) else [value]
    if not listed or any(type(index) is not int or index < 0 for index in listed):
        raise SelfsupError(f"data.{key} must list indices from 0, as in [2, 1, 0], not {value!r}.")
    return tuple(listed)


def _checked(**values: Any) -> PixelFormat:
    try:
        return PixelFormat.from_dict(values)
    except (ValueError, TypeError) as error:
        raise SelfsupError(
            f"data.value_range={values['value_range']!r} and data.display={values['display']!r} "
            f"are not valid for {values['channels']} channel(s): {error}."
        ) from None


def _plain(images: ImageSet) -> Iterator[bool]:
    """For a sample, whether each header is that of an 8-bit picture."""
    for index in images.sample_indices(_HEADERS):
        with contextlib.suppress(UnreadableImage):
            yield images.is_plain(index)


def _sample(images: ImageSet) -> dict[str, ImageSample]:
    """A summary of each of some images, by path. It ends early if all are photographs."""
    chosen, spent = images.sample_indices(_MOST_IMAGES), 0
    sample: dict[str, ImageSample] = {}
    for index in chosen:
        with contextlib.suppress(UnreadableImage):
            bands = images.bands(index)
            sample[images.path(index)] = sample_image(bands, max(512, _KEPT_PIXELS // len(chosen)))
            spent += bands.values.size
        photographs = len(sample) == _HEADERS and all(map(_is_photograph, sample.values()))
        if photographs or (spent > _MOST_VALUES and len(sample) >= _FEWEST_IMAGES):
            break
    return sample


def _is_photograph(image: ImageSample) -> bool:
    masked = image.sample.alpha and image.transparent
    return not image.is_deep and (masked or image.sample.values.shape[2] in (1, 3))


def _band_counts(sample: dict[str, ImageSample], chosen: Any, notes: list[str]) -> dict[str, int]:
    """Bands per image, less transparency. Tools tag any fourth band as alpha, so values decide."""
    tagged = [each.transparent for each in sample.values() if each.sample.alpha]
    transparent = 2 * sum(tagged) >= len(tagged)
    if tagged and not chosen and transparent:
        notes.append("The last band is transparency, and no channel. data.channels can keep it.")
    elif tagged and not chosen:
        notes.append(
            "The last band is tagged as alpha, but its values are not those of a mask, so it is "
            "a channel like the others. data.channels can leave it out."
        )
    return {
        name: each.sample.values.shape[2] - (1 if each.sample.alpha and transparent else 0)
        for name, each in sample.items()
    }


def _channels(counts: dict[str, int], scientific: bool, notes: list[str]) -> int:
    example = {count: name for name, count in counts.items()}
    if not scientific or example.keys() == {1, 3}:
        if len(example) > 1:
            notes.append(f"Grey images, such as {example[1]}, are among colour ones and repeated.")
        return 3
    usual, most = Counter(counts.values()).most_common(1)[0]
    found = " and ".join(f"{count} ({name})" for count, name in sorted(example.items()))
    if most < (1 - _STRAYS) * len(counts):
        raise SelfsupError(
            f"The images differ in their number of bands: {found}. Choose bands that all have, "
            f"as with data.channels={list(range(min(example)))}, or keep the kinds apart."
        )
    if len(example) > 1:
        notes.append(f"Images have {found} bands. Those without {usual} count as unreadable.")
    return usual


def _usable(sample: dict[str, ImageSample], chosen: Any, channels: int) -> list[ImageSample]:
    usable, failure = [], ""
    for name, each in sample.items():
        try:
            choose_bands(each.sample, chosen, channels)
            usable.append(each)
        except Refused as error:
            failure = f"Cannot use {name}: {error}."
    if not usable:
        raise SelfsupError(failure)
    return usable
