"""Packs: a whole source as a few memory-mapped shards, with its splits, names and labels."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import hashlib
import io
import itertools
import json
import os
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg

from selfsup.console import logger
from selfsup.data.dataset import HELD_OUT, Dataset
from selfsup.data.fingerprints import Fingerprint, digest, file_state
from selfsup.data.formats import find_format
from selfsup.data.images import Chain, ImageSet
from selfsup.data.names import NameTable
from selfsup.data.pixels.decode import UnreadableImage, blamed_on
from selfsup.data.pixels.levels import choose_bands, missing, to_picture
from selfsup.data.pixels.raster import Bands
from selfsup.data.pixels.resize import shrink
from selfsup.data.settings import DataSettings
from selfsup.data.store.cache import raw_size
from selfsup.data.store.shard import DamagedShard, Shard, ShardWriter
from selfsup.data.targets.labels import Labels
from selfsup.data.threads import for_each_image, thread_count
from selfsup.errors import SelfsupError
from selfsup.storage.atomic import PARTIAL, atomic_path, write_json
from selfsup.storage.pixel_format import PixelFormat

MANIFEST = "pack.json"
_FORMAT = "selfsup-pack"
_RGB_BYTES, _ANY_BANDS = 1, 2  # versions

_Record = tuple[bytes, int, int]


class _ShardSet(ImageSet):
    def __init__(self, shard: Shard, names: NameTable, start: int, max_pixels: int) -> None:
        self._shard, self._names, self._start, self.max_pixels = shard, names, start, max_pixels

    def __len__(self) -> int:
        return len(self._shard)

    def path(self, index: int) -> str:
        return self._names[self._start + index]

    def encoded(self, index: int) -> bytes | None:
        return self._shard.data(index) if self._shard.header["encoding"] == "jpeg" else None

    def load(self, index: int, min_side: int | None = None) -> np.ndarray:
        if self._shard.header["encoding"] == "npy":
            return to_picture(self.bands(index))
        pixels = self._shard.pixels(index) if self._shard.raw else None
        return super().load(index, min_side) if pixels is None else pixels

    def bands(self, index: int) -> Bands:
        if self._shard.header["encoding"] != "npy":
            return super().bands(index)
        record = io.BytesIO(self._shard.data(index))
        values, window = np.load(record), np.load(record).tolist()
        return Bands(values, window=tuple(window) or None)

    def is_plain(self, index: int) -> bool:
        return self._shard.header["encoding"] != "npy"

    def block(self, indices: np.ndarray) -> np.ndarray | None:
        return self._shard.block(indices)

    def size(self, index: int) -> tuple[int, int]:
        height, width = self._shard.table[index, 2:].tolist()
        return width, height

    def fingerprint(self, indices: np.ndarray) -> Fingerprint | None:
        if self._shard.raw:  # already what the cache would hold
            return None
        which = digest([self._shard.path, hashlib.sha256(indices.tobytes()).hexdigest()])
        return Fingerprint(which, file_state(self._shard.path))


def read_pack(folder: str, max_pixels: int) -> Dataset:
    path = Path(folder, MANIFEST)
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["format"] != _FORMAT:
            raise ValueError(f"its format is not '{_FORMAT}'")
        if manifest["version"] not in (_RGB_BYTES, _ANY_BANDS):
            raise SelfsupError(
                f"{folder} is a pack of version {manifest['version']}, and this selfsup reads "
                f"up to version {_ANY_BANDS}. Upgrade selfsup, or pack the images again."
            )
        for file, checksum in manifest.get("checksums", {}).items():
            if _checksum(path.parent / file) != checksum:
                raise ValueError(f"{file} has changed")
        splits = {
            name: _read_split(path.parent, entry, tuple(manifest["classes"]), max_pixels)
            for name, entry in manifest["splits"].items()
        }
        watched = [str(file) for file in (path.parent, *path.parent.iterdir())]
        return Dataset("pack", splits, watched=watched)
    except DamagedShard as error:
        raise SelfsupError(f"{error} Pack the images again.") from None
    except (OSError, ValueError, KeyError, TypeError, AttributeError, EOFError) as error:
        raise SelfsupError(f"The pack {folder} is damaged ({error}). Pack it again.") from None


def _checksum(path: Path) -> int:
    checksum = 0
    with open(path, "rb") as file:
        while chunk := file.read(2**20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _read_split(
    folder: Path, entry: dict[str, Any], classes: tuple[str, ...], max_pixels: int
) -> ImageSet:
    with open(folder / entry["names"], encoding="ascii") as lines:
        names = NameTable(map(json.loads, lines))
    parts, count = [], 0
    for file in entry["shards"]:
        parts.append(_ShardSet(Shard(folder / file), names, count, max_pixels))
        count += len(parts[-1])
    labels = np.load(folder / entry["labels"]) if entry["labels"] else None
    if not parts or {count, len(names), count if labels is None else len(labels)} != {
        entry["count"]
    }:
        raise ValueError(f"the files of {entry['names']} hold different numbers of images")
    images = Chain(parts)
    if labels is not None:
        images.targets = Labels.of(labels, classes)
    if entry.get("groups"):
        images.groups = np.load(folder / entry["groups"])
    return images


def write_pack(
    layout: Dataset,
    out: Path,
    side: int | None,
    jpeg_quality: int | None,
    shard_mb: float,
    settings: DataSettings,
) -> dict[str, Any]:
    """Write `layout` to the new folder `out`, which appears whole or not at all."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise SelfsupError(f"{out} already exists. Remove it, or choose another folder.")
    pixels = find_format(Chain(list(layout.splits.values())), settings).pixels
    if jpeg_quality is not None and not pixels.is_rgb:
        raise SelfsupError(f"JPEG holds 8-bit RGB, and the images are {pixels}. Leave out --jpeg.")
    try:
        with _scratch_folder(out.resolve()) as scratch:
            if jpeg_quality is None:
                _check_space(layout, scratch, side, pixels)
            manifest: dict[str, Any] = {
                "format": _FORMAT,
                "version": _RGB_BYTES if pixels.is_rgb else _ANY_BANDS,
                "shorter_side": side,
                "jpeg_quality": jpeg_quality,
                "classes": list(layout.classes),
                "splits": {},
            }
            for name, images in layout.splits.items():
                writer = _SplitWriter(scratch, name, images, side, jpeg_quality, settings, pixels)
                manifest["splits"][name] = writer.write(shard_mb * 2**20)
            lists = sorted(file for file in scratch.iterdir() if file.suffix != ".shard")
            manifest["checksums"] = {file.name: _checksum(file) for file in lists}
            write_json(scratch / MANIFEST, manifest)
    except OSError as error:
        raise SelfsupError(f"Cannot write {out}: {error.strerror}.") from None
    return manifest


@contextlib.contextmanager
def _scratch_folder(target: Path) -> Iterator[Path]:
    """A folder that becomes `target` if the block succeeds. Those of killed packs are removed.

    A live pack holds a lock on its folder, which the system frees when it dies.
    """
    for leftover in target.parent.glob(f"{PARTIAL}*-{glob.escape(target.name)}"):
        with contextlib.suppress(OSError), _held(leftover) as dead:
            if dead:
                shutil.rmtree(leftover)
    scratch = target.with_name(f"{PARTIAL}{os.getpid()}-{target.name}")
    scratch.mkdir(parents=True)
    try:
        with _held(scratch):
            yield scratch
            os.replace(scratch, target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def _held(folder: Path) -> Iterator[bool]:
    """Whether the folder's lock could be taken."""
    descriptor, taken = os.open(folder, os.O_RDONLY), False
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            taken = True
        yield taken
    finally:
        os.close(descriptor)


def _check_space(layout: Dataset, folder: Path, side: int | None, pixels: PixelFormat) -> None:
    each = pixels.channels * np.dtype(pixels.dtype).itemsize
    parts = layout.splits.values()
    needed = sum(raw_size(part.sample_sizes(), side, len(part), each) for part in parts)
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise SelfsupError(
            f"The pack needs about {needed / 2**30:,.1f} GB, and the disk has "
            f"{free / 2**30:,.1f} GB free. Use --jpeg, or a smaller --size."
        )


class _SplitWriter:
    def __init__(
        self,
        folder: Path,
        name: str,
        images: ImageSet,
        side: int | None,
        jpeg_quality: int | None,
        settings: DataSettings,
        pixels: PixelFormat,
    ) -> None:
        self._folder, self._name, self._images, self._pixels = folder, name, images, pixels
        self._side, self._quality, self._settings = side, jpeg_quality, settings
        self._encoding = "npy" if not pixels.is_rgb else "raw" if jpeg_quality is None else "jpeg"
        self._kept = np.ones(len(images), dtype=bool)
        self._skipped = 0

    def _record(self, index: int) -> _Record:
        if self._encoding == "npy":
            return self._own_values(index)
        pixels = np.ascontiguousarray(shrink(self._images.load(index, self._side), self._side))
        height, width = pixels.shape[:2]
        if self._quality is None:
            return pixels.tobytes(), height, width
        if max(height, width) > 65500:
            raise UnreadableImage(self._images.path(index), "it is too long for a JPEG")
        return simplejpeg.encode_jpeg(pixels, self._quality, fastdct=False), height, width

    def _own_values(self, index: int) -> _Record:
        """Two .npy arrays: the values unscaled, so that any range can be chosen, and a window."""
        bands = self._images.bands(index)
        with blamed_on(self._images.path(index)):
            values = choose_bands(bands, self._pixels.bands, self._pixels.channels)
        if values.dtype != np.uint8 and (gaps := missing(bands, values)).any():
            values = np.where(gaps, np.float32("nan"), values)
        values, record = shrink(values, self._side), io.BytesIO()
        np.save(record, values)
        np.save(record, np.array(bands.window or ()))
        return record.getvalue(), values.shape[0], values.shape[1]

    def _records(self) -> Iterator[_Record]:
        images, label = self._images, f"Packing {self._name}"
        threads = thread_count(images.typical_side())
        for index, record in enumerate(for_each_image(self._record, len(images), label, threads)):
            if isinstance(record, UnreadableImage):
                self._skip(index, record)
            else:
                yield record

    def _skip(self, index: int, error: UnreadableImage) -> None:
        if self._name in HELD_OUT and not self._settings.skip_unreadable_val:
            raise SelfsupError(
                f"{error} Leaving it out would change scores on the {self._name} split. Repair "
                "or remove the file, or pass --skip-unreadable."
            )
        logger.warning(f"{error} It is left out.")
        self._kept[index] = False
        self._skipped += 1
        if self._skipped > max(1, self._settings.max_unreadable * len(self._kept)):
            raise SelfsupError(
                f"More than {self._settings.max_unreadable:.0%} of the images are unreadable. "
                "`selfsup check` lists them."
            )

    def write(self, shard_bytes: float) -> dict[str, Any]:
        shards: list[str] = []
        records = self._records()
        for first in records:
            shards.append(f"{self._name}-{len(shards):05d}.shard")
            with atomic_path(self._folder / shards[-1]) as path, open(path, "wb", 2**20) as file:
                writer = ShardWriter(file)
                for record in itertools.chain([first], records):
                    writer.add(*record)
                    if writer.size >= shard_bytes:
                        break
                writer.finish(encoding=self._encoding)
        kept, names_file = np.flatnonzero(self._kept), f"{self._name}-names.jsonl"
        with atomic_path(self._folder / names_file) as path, open(path, "w") as lines:
            lines.writelines(json.dumps(self._images.path(int(index))) + "\n" for index in kept)
        return {
            "count": len(kept),
            "skipped": self._skipped,
            "shards": shards,
            "names": names_file,
            "labels": self._save("labels", self._images.labels),
            "groups": self._save("groups", self._images.groups),
        }

    def _save(self, what: str, values: np.ndarray | None) -> str | None:
        if values is None:
            return None
        file = f"{self._name}-{what}.npy"
        with atomic_path(self._folder / file) as path:
            np.save(path, values[self._kept])
        return file
