"""The image cache: decoded pixels in one memory-mapped file that all processes on a machine share.

The file only saves calls of `_decode`. So the pixels are the same whether the cache is cold, warm
or damaged, or could not be written.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import PIL
import psutil
import simplejpeg
import torch

from selfsup.console import logger, warn_once
from selfsup.data.fingerprints import digest
from selfsup.data.images import ImageSet, Wrapper
from selfsup.data.pixels.decode import UnreadableImage
from selfsup.data.pixels.resize import shrink
from selfsup.data.settings import DataSettings
from selfsup.data.store.cache_folder import cache_folder, locked, make_room, mark_used
from selfsup.data.store.shard import DamagedShard, Shard, ShardWriter
from selfsup.data.threads import for_each_image, thread_count
from selfsup.errors import SelfsupError
from selfsup.storage.atomic import atomic_path

# Part of every entry's key. Raise the number when our decoding or resizing changes.
_DECODERS = (5, simplejpeg.__version__, PIL.__version__, torch.__version__)
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

_in_use: weakref.WeakSet[Shard] = weakref.WeakSet()  # these share one memory budget


def _decode(images: ImageSet, side: int | None, index: int) -> np.ndarray:
    return shrink(images.load(index, side), side)


def _damage_marker(path: Path) -> Path:
    return path.with_suffix(".damaged")


@dataclass(frozen=True)
class _Entry:
    """The images `key`, from files in the state `state`, shrunk to the shorter side `side`."""

    key: str
    state: str
    side: int | None

    def open(self) -> Shard | None:
        """An intact shard with these pixels, if the cache has one."""
        for path in sorted(cache_folder().glob(f"{self.key}-*.shard")):
            with contextlib.suppress(SelfsupError):
                if not _damage_marker(path).exists() and self._matches(shard := Shard(path)):
                    return shard
        return None

    def _matches(self, shard: Shard) -> bool:
        made_for, largest = shard.header.get("side"), shard.header.get("largest_side", 0)
        # Two sides give the same pixels if neither of them shrinks any image.
        unshrunk = largest < (made_for or np.inf) and largest <= (self.side or np.inf)
        return shard.header.get("state") == self.state and (made_for == self.side or unshrunk)

    def fill(self, images: ImageSet, needed: float, budget: float) -> None:
        path = cache_folder() / f"{self.key}-{self.side or 'full'}.shard"
        path.unlink(missing_ok=True)  # an outdated or damaged one
        _damage_marker(path).unlink(missing_ok=True)
        room = min(budget, make_room(1.1 * needed, budget))
        if room < needed:
            raise SelfsupError(f"It has no room for {needed / 2**20:,.0f} MB.")
        decode = functools.partial(_decode, images, self.side)
        threads = thread_count(images.typical_side())
        with atomic_path(path) as scratch, open(scratch, "wb", buffering=2**20) as file:
            writer, largest = ShardWriter(file), 0
            for pixels in for_each_image(decode, len(images), "Caching images", threads):
                if isinstance(pixels, UnreadableImage) or writer.size + pixels.nbytes > room:
                    writer.add(b"", 0, 0)  # `CachedSet.load` then goes to the image's file
                else:
                    writer.add(pixels.tobytes(), *pixels.shape[:2])
                    largest = max(largest, min(pixels.shape[:2]))
            writer.finish(
                encoding="raw",
                channels=images.pixels.channels,
                dtype=np.dtype(images.pixels.level_type).str,
                state=self.state,
                side=self.side,
                largest_side=largest,
            )


class CachedSet(Wrapper):
    """`images` shrunk to the entry's side, whatever `min_side` is passed to `load`."""

    def __init__(self, images: ImageSet, entry: _Entry) -> None:
        super().__init__(images)
        self._entry, self.shard = entry, entry.open()

    def __reduce__(self) -> tuple[object, ...]:
        return CachedSet, (self._images, self._entry)  # a spawned worker opens the file itself

    def load(self, index: int, min_side: int | None = None) -> np.ndarray:
        try:
            if self.shard is not None and (pixels := self.shard.pixels(index)) is not None:
                return pixels
        except DamagedShard as error:
            self._stop_using_shard(error)
        return _decode(self._images, self._entry.side, index)

    def block(self, indices: np.ndarray) -> np.ndarray | None:
        try:
            return None if self.shard is None else self.shard.block(indices)
        except DamagedShard as error:
            self._stop_using_shard(error)
            return None

    def _stop_using_shard(self, error: DamagedShard) -> None:
        # Mark the file rather than delete it: other processes need it to notice the damage too.
        assert self.shard is not None
        with contextlib.suppress(OSError):
            _damage_marker(Path(self.shard.path)).touch()
        warn_once(f"{error} The images are decoded instead, and the next run caches them again.")
        self.shard = None


def _memory_budget(settings: DataSettings) -> float:
    """Bytes that decoded pixels may take on this machine."""
    if settings.cache_mb is not None:
        if not isinstance(settings.cache_mb, int | float) or settings.cache_mb < 0:
            raise SelfsupError(f"data.cache_mb must be 0 or more, but is {settings.cache_mb!r}.")
        return settings.cache_mb * 2**20
    memory = psutil.virtual_memory().total
    for limit in _MEMORY_LIMITS:  # in a container, psutil reports the host's memory
        with contextlib.suppress(OSError, ValueError):
            memory = min(memory, int(Path(limit).read_text()))
    return memory / 4


def raw_size(images: ImageSet, side: int | None, pixel_bytes: int) -> float:
    """The bytes that `images` take when decoded and shrunk to `side`, estimated from a sample."""
    sizes = images.sample_sizes()
    scale = np.minimum(1, (side or np.inf) / sizes.min(axis=1))
    return float((sizes.prod(axis=1) * scale**2).mean() * pixel_bytes * len(images))


def cached(images: ImageSet, min_side: int | None, settings: DataSettings) -> ImageSet:
    """`images` decoded once and shrunk to `min_side`, or `images` itself if that would not fit."""
    budget, pixels = _memory_budget(settings), images.pixels
    if not budget or not len(images) or images.fingerprint(np.arange(1)) is None:
        return images
    try:
        needed = raw_size(images, min_side, pixels.channels * np.dtype(pixels.level_type).itemsize)
    except SelfsupError:  # no sampled image is readable, which loading will report
        return images
    if needed > budget:
        logger.info(
            f"Decoding {len(images):,} images on every pass: caching them would take "
            f"{needed / 2**20:,.0f} MB, and data.cache_mb is {budget / 2**20:,.0f}."
        )
        return images
    fingerprint = images.fingerprint(np.arange(len(images)))
    if fingerprint is None:
        return images
    key = digest([fingerprint.which, images.max_pixels, *_DECODERS])
    entry = _Entry(key, fingerprint.state, min_side)
    spare = budget - sum({shard.path: shard.nbytes for shard in _in_use}.values())
    result = CachedSet(images, entry)
    if result.shard is None and needed <= spare:
        try:
            with locked(key):
                if entry.open() is None:  # another process may have filled it during the wait
                    entry.fill(images, needed, spare)
        except (OSError, SelfsupError) as error:
            warn_once(
                f"The image cache in {cache_folder()} is not used, so loading is slower. {error} "
                "SELFSUP_CACHE moves the cache, and SELFSUP_CACHE_MB sets its size on disk."
            )
        result.shard = entry.open()
    if result.shard is not None:
        mark_used(Path(result.shard.path))
        _in_use.add(result.shard)
    return result
