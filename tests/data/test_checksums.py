"""Stored pixels that are damaged are decoded again or refused, and never used."""

import json
import os
import struct

import numpy as np
import pytest
from filelock import FileLock

from selfsup.api.pack import pack
from selfsup.data.opening import open_images
from selfsup.data.settings import DataSettings
from selfsup.data.store.cache import cached
from selfsup.data.store.shard import MAGIC, Shard
from selfsup.errors import SelfsupError
from tests.data.pictures import class_folders, loaded, picture, write_images


@pytest.fixture
def folder(tmp_path):
    return write_images(tmp_path / "set", class_folders({"a": 6, "b": 6}), 64, 64)


def zero(path, at=20_000):
    with open(path, "r+b") as file:
        file.seek(at)
        file.write(bytes(16))
    os.utime(path, ns=(1, 1))  # a clock's tick may be longer than this test


def cut(path):
    os.truncate(path, 5000)


@pytest.mark.parametrize("damage", [zero, cut])
@pytest.mark.parametrize("read_before", [False, True])
def test_a_damaged_cache_gives_the_right_pixels_and_is_refilled(
    folder, damage, read_before, capsys
):
    expected = np.stack(loaded(open_images(folder), range(12)))
    images = cached(open_images(folder), None, DataSettings())
    if read_before:
        loaded(images, range(12))
    damage(images.shard.path)
    assert np.array_equal(loaded(images, range(12)), expected)
    assert "decoded instead" in capsys.readouterr().out
    assert np.array_equal(
        cached(open_images(folder), None, DataSettings()).block(np.arange(12)), expected
    )


@pytest.mark.parametrize(
    "damage", [lambda path: zero(path, 700), lambda path: os.truncate(path, 9)]
)
@pytest.mark.parametrize("jpeg", [None, 90])
def test_a_pack_damaged_in_use_is_an_error(folder, tmp_path, damage, jpeg):
    images = open_images(pack(folder, tmp_path / "pack", jpeg=jpeg))
    images.load(0)
    damage(next((tmp_path / "pack").glob("*.shard")))
    with pytest.raises(SelfsupError, match=r"00000\.shard"):
        images.load(0)


def test_a_packs_tables_and_labels_are_checked(folder, tmp_path):
    out = pack(folder, tmp_path / "pack")
    shard, labels = next(out.glob("*.shard")), next(out.glob("*labels.npy"))
    zero(shard, Shard(shard).nbytes + 32)
    with pytest.raises(SelfsupError, match="damaged"):
        Shard(shard)
    zero(labels, labels.stat().st_size - 16)
    with pytest.raises(SelfsupError, match=r"labels\.npy has changed"):
        open_images(out)


def test_a_shard_without_checksums_opens(tmp_path):
    pixels = picture(0)
    header = json.dumps(dict(encoding="raw", version=1, count=1, table=pixels.size)).encode()
    table, footer = struct.pack("<4q", 0, pixels.size, 16, 24), struct.pack("<Q", len(header))
    (tmp_path / "a.shard").write_bytes(pixels.tobytes() + table + header + footer + MAGIC)
    assert np.array_equal(Shard(tmp_path / "a.shard").pixels(0), pixels)


def test_a_killed_packs_folder_is_removed_and_a_live_ones_is_not(folder, tmp_path):
    dead, live = (write_images(tmp_path / f".partial-{pid}-out", ["a.png"]) for pid in ("x", "y"))
    with FileLock(live / "lock"):
        pack(folder, tmp_path / "out")
    assert live.exists() and not dead.exists()
