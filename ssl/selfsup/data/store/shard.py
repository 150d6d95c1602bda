"""One memory-mapped file of images: the format of both the cache and packs.

It holds, in order: the images; an (N, 4) little-endian int64 table of offset, length, height and
width; each image's CRC-32; a JSON header; the header's length in 8 bytes; and MAGIC. The header's
`checksum` covers the table and the CRCs. Older shards have no `checksum` and no CRCs.
"""

from __future__ import annotations

import json
import mmap
import os
import struct
import zlib
from array import array
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from selfsup.errors import SelfsupError

MAGIC = b"SSLSHARD"
VERSION = 1
_FOOTER = struct.Struct("<Q8s")


class DamagedShard(SelfsupError):
    """The shard's bytes are not those that were written."""


class ShardWriter:
    """Appends images to an open file."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._rows, self._sums = file, array("q"), array("L")
        self.size = 0

    def __len__(self) -> int:
        return len(self._sums)

    def add(self, data: bytes, height: int, width: int) -> None:
        """Add raw levels or an encoded image. Empty `data` is a placeholder for one left out."""
        self._rows.extend((self.size, len(data), height, width))
        self._sums.append(zlib.crc32(data))
        self.size += self._file.write(data)

    def finish(self, **header: Any) -> None:
        """`encoding` is required. Raw images other than RGB bytes state `channels` and `dtype`."""
        padding = -self.size % 8
        tables = np.array(self._rows, "<i8").tobytes() + np.array(self._sums, "<u4").tobytes()
        header.update(version=VERSION, count=len(self), table=self.size + padding)
        text = json.dumps({**header, "checksum": zlib.crc32(tables)}).encode()
        self._file.write(bytes(padding) + tables + text + _FOOTER.pack(len(text), MAGIC))


class Shard:
    """A shard opened for reading. All processes share its pages through the page cache.

    An image's CRC is checked on its first read, and again after the file has been modified.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = os.path.abspath(path)
        try:
            with open(path, "rb") as file:
                self._status = os.fstat(file.fileno())
                memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self._read_table(memory)
        except OSError as error:
            raise SelfsupError(f"Cannot read the shard {path}: {error.strerror}.") from None
        except (ValueError, KeyError, TypeError, OverflowError, struct.error):
            raise DamagedShard(f"The shard {path} is cut short or damaged.") from None
        # Forked workers share this anonymous mapping, so that each image is checked only once.
        self._checked = np.frombuffer(mmap.mmap(-1, len(self) + 1), bool)[1:]

    def _read_table(self, memory: mmap.mmap) -> None:
        length, magic = _FOOTER.unpack(memory[-_FOOTER.size :])
        if magic != MAGIC or length > 2**20:
            raise ValueError
        header = self.header = json.loads(memory[-_FOOTER.size - length : -_FOOTER.size])
        if header["version"] != VERSION:
            raise SelfsupError(f"The shard {self.path} is of another version. Upgrade selfsup.")
        count, self.nbytes = header["count"], header["table"]
        self._bytes = np.frombuffer(memory, np.uint8, self.nbytes)
        tables = memory[self.nbytes : -_FOOTER.size - length]
        self.table = np.frombuffer(tables, "<i8", 4 * count).reshape(count, 4)
        self._sums = None
        if "checksum" in header:
            if zlib.crc32(tables) != header["checksum"]:
                raise ValueError
            self._sums = np.frombuffer(tables, "<u4", count, self.table.nbytes)
        offsets, lengths, heights, widths = self.table.T
        self.raw = header["encoding"] == "raw"
        self._channels, self._dtype = header.get("channels", 3), np.dtype(header.get("dtype", "u1"))
        if (self.table < 0).any() or (offsets + lengths > self.nbytes).any():
            raise ValueError
        if self.raw and (lengths != heights * widths * self._channels * self._dtype.itemsize).any():
            raise ValueError
        stored = self.table[lengths > 0]
        self._stack = None  # all images as one array, if they have one size
        if self.raw and len(stored) and (stored[:, 2:] == stored[0, 2:]).all():
            shape = (len(stored), *stored[0, 2:], self._channels)
            self._stack = self._bytes[: stored[:, 1].sum()].view(self._dtype).reshape(shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return Shard, (self.path,)  # a spawned worker maps the file itself

    def __len__(self) -> int:
        return len(self.table)

    def _check_file(self) -> None:
        """Notice a modified file. Reading a truncated one would kill the process with SIGBUS."""
        try:
            now = os.stat(self.path)
        except OSError:
            return  # the mapping of a deleted or replaced file stays valid
        if now.st_ino == self._status.st_ino:
            if now.st_size < self._status.st_size:
                raise DamagedShard(f"The shard {self.path} was cut short while it was in use.")
            if now.st_mtime_ns != self._status.st_mtime_ns:
                self._status, self._checked[:] = now, False

    def _stored(self, index: int) -> np.ndarray:
        offset, length = self.table[index, :2].tolist()
        stored = self._bytes[offset : offset + length]
        if not self._checked[index]:
            if self._sums is not None and zlib.crc32(stored.data) != self._sums[index]:
                raise DamagedShard(f"The shard {self.path} is damaged: image {index} has changed.")
            self._checked[index] = True
        return stored

    def data(self, index: int) -> bytes:
        self._check_file()
        return self._stored(index).tobytes()

    def pixels(self, index: int) -> np.ndarray | None:
        """A read-only view of a raw image, or None if it was not stored."""
        self._check_file()
        stored, shape = self._stored(index), (*self.table[index, 2:].tolist(), self._channels)
        return stored.view(self._dtype).reshape(shape) if len(stored) else None

    def block(self, indices: np.ndarray) -> np.ndarray | None:
        """These raw images as one array, when all are stored and the shard has one size."""
        if self._stack is None:
            return None
        rows = self.table[indices]
        if not rows[:, 1].all():
            return None
        self._check_file()
        for index in indices[~self._checked[indices]].tolist():
            self._stored(index)
        return self._stack.take(rows[:, 0] // self._stack[0].nbytes, axis=0)
