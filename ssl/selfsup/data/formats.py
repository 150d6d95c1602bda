"""The pixel format of a set: its channels, range, mean and std, found from a fixed sample."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator
from statistics import mode
from typing import Any, NamedTuple

import numpy as np

from selfsup.console import quoted, warn_once
from selfsup.data.images import ImageSet
from selfsup.data.pixels.decode import UnreadableImage
from selfsup.data.pixels.levels import choose_bands
from selfsup.data.pixels.ranges import (
    ImageSample,
    exceeds,
    far_larger,
    moments,
    robust_range,
    sample_image,
    typical_sizes,
)
from selfsup.data.pixels.raster import Refused
from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError
from selfsup.storage.pixel_format import RGB, WINDOW, PixelFormat

_HEADERS = 64  # images whose headers are read first
_FEWEST_IMAGES, _MOST_IMAGES, _MOST_VALUES = 16, 1000, 2**25  # limits on what is then decoded
_KEPT_PIXELS = 2**18
_STRAYS = 0.1  # the share of images that may be of another kind than the rest


class FoundFormat(NamedTuple):
    pixels: PixelFormat
    notes: list[str]


def find_format(images: ImageSet, settings: DataSettings) -> FoundFormat:
    """The format that the settings state, completed from the images."""
    chosen, display = (stated_indices(settings, key) for key in ("channels", "display"))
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
    usual = deep and list(itertools.compress(deep, ~far_larger(deep, chosen, channels)))
    types = Counter(each.sample.values.dtype.name for each in usual or usable)
    if deep and len(deep) < len(usable):
        notes.append("8-bit images are among deeper ones. Their 0 to 255 spans the whole range.")
    elif len(types) > 1:
        notes.append(f"The files hold {' and '.join(types)}, and one range serves them all.")
    value_range = settings.value_range
    if value_range is None:
        value_range = robust_range(usual, chosen, channels) if deep else RGB.value_range
        if window := next((each.sample.window for each in deep if each.sample.window), None):
            notes.append(
                f"The files state a window, such as {window[0]:g} to {window[1]:g}. All values "
                f"are kept: data.value_range={WINDOW} uses each file's window instead."
            )
    pixels = checked_format(
        channels=channels,
        dtype=types.most_common(1)[0][0],
        value_range=value_range,
        bands=chosen,
        display=display,
        typical=typical_sizes(usual, chosen, channels) if deep and value_range != WINDOW else (),
    )
    if settings.value_range is None and (count := sum(exceeds(each, pixels) for each in deep)):
        notes.append(
            f"{count} of {len(usable)} sampled images have areas far outside the others' values, "
            "which are clipped. data.value_range states a wider range."
        )
    mean, std = moments(usable, pixels, inside=settings.value_range is None)
    return FoundFormat(dataclasses.replace(pixels, mean=mean, std=std), notes)


def flattening(images: ImageSet, settings: DataSettings) -> str | None:
    """The problem, if a few files of a sample span a range in which the others would be flat."""
    if settings.value_range is not None or all(_plain(images)):
        return None
    chosen = stated_indices(settings, "channels")
    sample = _sample(images, _HEADERS)
    counts = _band_counts(sample, chosen, [])
    usual = mode(counts.values()) if counts else 0
    channels = len(chosen) if chosen else usual
    deep = {name: x for name, x in sample.items() if x.is_deep and counts[name] == usual}
    if not deep or (chosen and max(chosen) >= usual):  # `find_format` refuses the latter
        return None
    if not (is_larger := far_larger([*deep.values()], chosen, channels)).any():
        return None
    names = list(itertools.compress(deep, is_larger))
    others = robust_range([deep[name] for name in deep if name not in names], chosen, channels)
    return (
        f"{len(names)} of {len(sample)} sampled images, such as {' and '.join(names[:2])}, have "
        "far larger values than the others, which one range for all would make flat. Convert or "
        f"remove them, or state the range. That of the others is: {range_option(np.array(others))}"
    )


def range_option(pairs: np.ndarray) -> str:
    """The option for a range, or for one a channel."""
    texts = [f"[{low:.7g},{high:.7g}]" for low, high in pairs.reshape(-1, 2)]
    value = texts[0] if len(set(texts)) == 1 else f"[{','.join(texts)}]"
    return "--cfg-options " + quoted(f"data.value_range={value}")


def with_format(settings: DataSettings, images: ImageSet) -> DataSettings:
    """`settings` with `pixels` found from these training images, unless it is already set."""
    if settings.pixels is not None:
        return settings
    pixels, notes = find_format(images, settings)
    for note in notes:
        warn_once(note)
    return dataclasses.replace(settings, pixels=pixels)


def stated_indices(settings: DataSettings, key: str) -> tuple[int, ...] | None:
    value = getattr(settings, key)
    if value is None:
        return None
    listed = list(value) if isinstance(value, list | tuple | range) else [value]
    if not listed or any(type(index) is not int or index < 0 for index in listed):
        raise SelfsupError(f"data.{key} must list indices from 0, as in [2, 1, 0], not {value!r}.")
    return tuple(listed)


def checked_format(**values: Any) -> PixelFormat:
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


def _sample(images: ImageSet, count: int = _MOST_IMAGES) -> dict[str, ImageSample]:
    """A summary of each of some images, by path. It ends early if all are photographs."""
    chosen, spent = images.sample_indices(count), 0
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
