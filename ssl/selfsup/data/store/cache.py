"""Decoded pixels, kept in one mapped file that every worker and process on a machine shares.

A cached image is a pure function of its file: `_fetch`. The file on disk only saves computing
it, so a cold cache, a warm one and one that could not be written all give the same pixels.
"""

from __future__ import annotations

import contextlib
import weakref
from pathlib import Path
from typing import Any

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

# Raise the number when decoding or resizing changes.
_DECODERS = (4, simplejpeg.__version__, PIL.__version__, torch.__version__)
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

_in_use: weakref.WeakSet[Shard] = weakref.WeakSet()


def _fetch(images: ImageSet, index: int, side: int | None) -> np.ndarray:
    return shrink(images.load(index, side), side)


class CachedSet(Wrapper):
    """`images` with shorter sides of at most `side`, whatever `min_side` is asked for later."""

    def __init__(self, images: ImageSet, side: int | None, shard: Shard | None) -> None:
        super().__init__(images)
        self._side, self.shard = side, shard

    def load(self, index: int, min_side: int | None = None) -> np.ndarray:
        try:
            pixels = None if self.shard is None else self.shard.pixels(index)
        except DamagedShard as error:
            pixels = self._abandon(error)
        return _fetch(self._images, index, self._side) if pixels is None else pixels

    def block(self, indices: np.ndarray) -> np.ndarray | None:
        try:
            return None if self.shard is None else self.shard.block(indices)
        except DamagedShard as error:
            return self._abandon(error)

    def _abandon(self, error: DamagedShard) -> Any:
        """The files give the same pixels. The entry stays for now, since others watch its size."""
        assert self.shard is not None
        with contextlib.suppress(OSError):
            _verdict(Path(self.shard.path)).touch()
        warn_once(f"{error} The images are decoded instead, and the next run caches them anew.")
        self.shard = None

    def __reduce__(self) -> tuple[object, ...]:
        entry = None if self.shard is None else (self.shard.path, self.shard.header["state"])
        return _reopen, (self._images, self._side, entry)


def _reopen(images: ImageSet, side: int | None, entry: tuple[str, str] | None) -> CachedSet:
    """For a spawned worker. Another run may have deleted or replaced the entry meanwhile."""
    return CachedSet(images, side, entry and _open(Path(entry[0]), entry[1], side))


def memory_budget(settings: DataSettings) -> float:
    """Bytes that decoded pixels may take on this machine."""
    if settings.cache_mb is not None:
        if not isinstance(settings.cache_mb, int | float) or settings.cache_mb < 0:
            raise SelfsupError(f"data.cache_mb must be 0 or more, but is {settings.cache_mb!r}.")
        return settings.cache_mb * 2**20
    memory = psutil.virtual_memory().total
    for limit in _MEMORY_LIMITS:  # a container sees the host's total
        with contextlib.suppress(OSError, ValueError):
            memory = min(memory, int(Path(limit).read_text()))
    return memory / 4


def raw_size(sizes: np.ndarray, side: int | None, count: int, pixel_bytes: int = 3) -> float:
    """Bytes of `count` decoded images, judged by the (width, height) rows of a sample."""
    scale = np.minimum(1, (side or np.inf) / sizes.min(axis=1))
    return float((sizes.prod(axis=1) * scale**2).mean() * pixel_bytes * count)


def cached(images: ImageSet, min_side: int | None, settings: DataSettings) -> ImageSet:
    """`images` decoded once and shrunk to `min_side`, or `images` itself if that would not fit."""
    budget = memory_budget(settings)
    if not budget or not len(images) or images.fingerprint(np.arange(1)) is None:
        return images
    try:
        sizes = images.sample_sizes()
    except SelfsupError:  # loading them will say what is wrong with each
        return images
    depth = np.dtype(images.pixels.level_type).itemsize
    needed = raw_size(sizes, min_side, len(images), images.pixels.channels * depth)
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
    shard = _find(key, fingerprint.state, min_side)
    spare = budget - sum({other.path: other.nbytes for other in _in_use}.values())
    if shard is None and needed <= spare:
        with locked(key):
            shard = _find(key, fingerprint.state, min_side)
            if shard is None:
                threads = thread_count(float(np.median(sizes.min(axis=1))))
                _fill(images, min_side, key, fingerprint.state, needed, spare, threads)
                shard = _find(key, fingerprint.state, min_side)
    if shard is not None:
        _in_use.add(shard)
    return CachedSet(images, min_side, shard)


def _entry(key: str, side: int | None) -> Path:
    return cache_folder() / f"{key}-{side or 'full'}.shard"


def _verdict(entry: Path) -> Path:
    """The file that marks an entry as damaged."""
    return entry.with_suffix(".damaged")


def _open(entry: Path, state: str, side: int | None) -> Shard | None:
    if _verdict(entry).exists():
        return None
    try:
        shard = Shard(entry)
    except SelfsupError:
        return None
    # An entry in which no image was shrunk serves every side that would shrink none either.
    largest, made_for = shard.header.get("largest_side", 0), shard.header.get("side")
    untouched = made_for is None or largest < made_for
    fits = made_for == side or (untouched and (side is None or largest <= side))
    return shard if fits and shard.header.get("state") == state else None


def _find(key: str, state: str, side: int | None) -> Shard | None:
    for entry in (_entry(key, side), *sorted(cache_folder().glob(f"{key}-*.shard"))):
        shard = _open(entry, state, side)
        if shard is not None:
            mark_used(entry)
            return shard
    return None


def _fill(
    images: ImageSet,
    side: int | None,
    key: str,
    state: str,
    needed: float,
    budget: float,
    threads: int,
) -> None:
    entry = _entry(key, side)
    try:
        entry.unlink(missing_ok=True)  # made from files that have changed since
        _verdict(entry).unlink(missing_ok=True)
        room = min(budget, make_room(1.1 * needed, budget))
        if room < needed:
            raise SelfsupError(f"It needs {needed / 2**20:,.0f} MB more than it has room for.")
        with atomic_path(entry) as scratch, open(scratch, "wb", buffering=2**20) as file:
            writer, largest = ShardWriter(file), 0
            for pixels in for_each_image(
                lambda index: _fetch(images, index, side), len(images), "Caching images", threads
            ):
                # What is not stored is decoded when asked for, and fails then if it must.
                if isinstance(pixels, UnreadableImage) or writer.size + pixels.nbytes > room:
                    writer.add(b"", 0, 0)
                else:
                    writer.add(pixels.tobytes(), *pixels.shape[:2])
                    largest = max(largest, min(pixels.shape[:2]))
            writer.finish(
                encoding="raw",
                channels=images.pixels.channels,
                dtype=np.dtype(images.pixels.level_type).str,
                state=state,
                side=side,
                largest_side=largest,
            )
    except (OSError, SelfsupError) as error:
        warn_once(
            f"The image cache in {cache_folder()} is not used, so loading is slower. {error} "
            "SELFSUP_CACHE moves the cache, and SELFSUP_CACHE_MB sets its size on disk."
        )
