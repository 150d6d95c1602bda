"""Packs: a whole source as a few memory-mapped shards, with its splits, names and labels."""

from __future__ import annotations

import functools
import hashlib
import io
import itertools
import json
import os
import shutil
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg

from selfsup.console import logger
from selfsup.data.dataset import HELD_OUT, Dataset
from selfsup.data.fingerprints import Fingerprint, digest, file_state
from selfsup.data.formats import find_format
from selfsup.data.identity import image_keys
from selfsup.data.images import Chain, ImageSet
from selfsup.data.names import NameTable
from selfsup.data.pixels.decode import UnreadableImage, blamed_on
from selfsup.data.pixels.levels import choose_bands, missing, refuse_blank, to_picture
from selfsup.data.pixels.raster import Bands
from selfsup.data.pixels.resize import shrink
from selfsup.data.settings import DataSettings
from selfsup.data.store.cache import raw_size
from selfsup.data.store.shard import DamagedShard, Shard, ShardWriter
from selfsup.data.targets.labels import Labels
from selfsup.data.threads import for_each_image, thread_count
from selfsup.errors import SelfsupError
from selfsup.storage.atomic import CannotWrite, atomic_path, scratch_folder, write_json
from selfsup.storage.pixel_format import PixelFormat

MANIFEST = "pack.json"
_FORMAT = "selfsup-pack"
_RGB_BYTES, _ANY_BANDS = 1, 2  # versions

_Record = tuple[bytes, int, int]  # a stored image, its height and its width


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
        return Bands(values, window=tuple(window) or None, may_be_blank=True)

    def is_plain(self, index: int) -> bool:
        return self._shard.header["encoding"] != "npy"

    def block(self, indices: np.ndarray) -> np.ndarray | None:
        return self._shard.block(indices)

    def size(self, index: int) -> tuple[int, int]:
        height, width = self._shard.table[index, 2:].tolist()
        return width, height

    def fingerprint(self, indices: np.ndarray) -> Fingerprint | None:
        if self._shard.raw:  # the cache would only hold a copy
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
            if zlib.crc32((path.parent / file).read_bytes()) != checksum:
                raise ValueError(f"{file} has changed")
        splits = {
            name: _read_split(path.parent, entry, tuple(manifest["classes"]), max_pixels)
            for name, entry in manifest["splits"].items()
        }
        return Dataset("pack", splits)
    except DamagedShard as error:
        raise SelfsupError(f"{error} Pack the images again.") from None
    except (OSError, ValueError, KeyError, TypeError, AttributeError, EOFError) as error:
        raise SelfsupError(f"The pack {folder} is damaged ({error}). Pack it again.") from None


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
    counts = {entry["count"], count, len(names), count if labels is None else len(labels)}
    if not parts or len(counts) > 1:
        raise ValueError(f"the files of {entry['names']} hold different numbers of images")
    images = Chain(parts)
    if labels is not None:
        images.targets = Labels.of(labels, classes)
    if entry.get("keys"):
        keys = np.load(folder / entry["keys"])
        for part in parts:
            part.stored_keys, keys = keys[: len(part)], keys[len(part) :]
    if entry.get("groups"):
        images.groups = np.load(folder / entry["groups"])
    return images


def write_pack(
    dataset: Dataset,
    out: Path,
    side: int | None,
    jpeg_quality: int | None,
    shard_mb: float,
    settings: DataSettings,
) -> dict[str, Any]:
    """Write `dataset` to the new folder `out`, which appears whole or not at all."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise SelfsupError(f"{out} already exists. Remove it, or choose another folder.")
    pixels = find_format(Chain(list(dataset.splits.values())), settings).pixels
    if jpeg_quality is not None and not pixels.is_rgb:
        raise SelfsupError(f"JPEG holds 8-bit RGB, and the images are {pixels}. Leave out --jpeg.")
    try:
        with scratch_folder(target := out.resolve()) as scratch:
            (folder := scratch / "pack").mkdir()
            writer = _PackWriter(folder, side, jpeg_quality, shard_mb * 2**20, settings, pixels)
            if jpeg_quality is None:
                writer.check_space(dataset.splits.values())
            splits = {name: writer.write(name, part) for name, part in dataset.splits.items()}
            small_files = sorted(file for file in folder.iterdir() if file.suffix != ".shard")
            manifest = {
                "format": _FORMAT,
                "version": _RGB_BYTES if pixels.is_rgb else _ANY_BANDS,
                "shorter_side": side,
                "jpeg_quality": jpeg_quality,
                "classes": list(dataset.classes),
                "splits": splits,
                "checksums": {file.name: zlib.crc32(file.read_bytes()) for file in small_files},
            }
            write_json(folder / MANIFEST, manifest)
            target.parent.mkdir(parents=True, exist_ok=True)
            os.replace(folder, target)
    except OSError as error:
        raise CannotWrite.of(out, error) from None
    return manifest


@dataclass
class _PackWriter:
    folder: Path
    side: int | None
    jpeg_quality: int | None
    shard_bytes: float
    settings: DataSettings
    pixels: PixelFormat

    def check_space(self, splits: Iterable[ImageSet]) -> None:
        pixel_bytes = self.pixels.channels * np.dtype(self.pixels.dtype).itemsize
        needed = sum(raw_size(images, self.side, pixel_bytes) for images in splits)
        if needed > (free := shutil.disk_usage(self.folder).free):
            raise SelfsupError(
                f"The pack needs about {needed / 2**30:,.1f} GB, and the disk has "
                f"{free / 2**30:,.1f} GB free. Use --jpeg, or a smaller --size."
            )

    def write(self, split: str, images: ImageSet) -> dict[str, Any]:
        """Write the files of a split. Returns its entry in the manifest."""
        encoding = "jpeg" if self.jpeg_quality else "raw" if self.pixels.is_rgb else "npy"
        shards: list[str] = []
        skipped: list[int] = []
        records = self._records(split, images, skipped)
        for first in records:
            shards.append(f"{split}-{len(shards):05d}.shard")
            with atomic_path(self.folder / shards[-1]) as path, open(path, "wb", 2**20) as file:
                writer = ShardWriter(file)
                for record in itertools.chain([first], records):
                    writer.add(*record)
                    if writer.size >= self.shard_bytes:
                        break
                writer.finish(encoding=encoding)
        kept, names = np.delete(np.arange(len(images)), skipped), f"{split}-names.jsonl"
        with atomic_path(self.folder / names) as path, open(path, "w") as lines:
            lines.writelines(json.dumps(images.path(int(index))) + "\n" for index in kept)
        entry = {"count": len(kept), "skipped": len(skipped), "shards": shards, "names": names}
        # With the originals' keys, a shrunk image is still known to the models that learned it.
        columns = {"labels": images.labels, "groups": images.groups, "keys": image_keys(images)}
        for key, values in columns.items():
            entry[key] = None if values is None else f"{split}-{key}.npy"
            if values is not None:
                with atomic_path(self.folder / str(entry[key])) as path:
                    np.save(path, values[kept])
        return entry

    def _records(self, split: str, images: ImageSet, skipped: list[int]) -> Iterator[_Record]:
        """The readable images. The indices of the others are added to `skipped`."""
        encode = functools.partial(self._rgb if self.pixels.is_rgb else self._bands, images)
        threads = thread_count(images.typical_side())
        records = for_each_image(encode, len(images), f"Packing {split}", threads)
        for index, record in enumerate(records):
            if not isinstance(record, UnreadableImage):
                yield record
                continue
            if split in HELD_OUT and not self.settings.skip_unreadable_val:
                raise SelfsupError(
                    f"{record} Leaving it out would change scores on the {split} split. Repair "
                    "or remove the file, or pass --skip-unreadable."
                )
            logger.warning(f"{record} It is left out.")
            skipped.append(index)
            if len(skipped) > max(1, self.settings.max_unreadable * len(images)):
                raise SelfsupError(
                    f"More than {self.settings.max_unreadable:.0%} of the images are unreadable. "
                    "`selfsup check` lists them."
                )

    def _rgb(self, images: ImageSet, index: int) -> _Record:
        pixels = np.ascontiguousarray(shrink(images.load(index, self.side), self.side))
        height, width = pixels.shape[:2]
        if self.jpeg_quality is None:
            return pixels.tobytes(), height, width
        if max(height, width) > 65500:
            raise UnreadableImage(images.path(index), "it is too long for a JPEG")
        return simplejpeg.encode_jpeg(pixels, self.jpeg_quality, fastdct=False), height, width

    def _bands(self, images: ImageSet, index: int) -> _Record:
        """Two .npy arrays: the unscaled values, for a run to choose its range, and a window."""
        bands = images.bands(index)
        with blamed_on(images.path(index)):
            refuse_blank(bands)
            values = choose_bands(bands, self.pixels.bands, self.pixels.channels)
        if values.dtype != np.uint8 and (gaps := missing(bands, values)).any():
            values = np.where(gaps, np.float32("nan"), values)
        values, record = shrink(values, self.side), io.BytesIO()
        np.save(record, values)
        np.save(record, np.array(bands.window or ()))
        return record.getvalue(), values.shape[0], values.shape[1]
