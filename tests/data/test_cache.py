import errno
import multiprocessing
import os
import pickle

import numpy as np
import pytest

from selfsup.data.images import ArraySet, FileSet
from selfsup.data.opening import open_images
from selfsup.data.pixels.decode import UnreadableImage
from selfsup.data.settings import DataSettings
from selfsup.data.store import cache
from selfsup.data.store.cache import cached
from selfsup.data.store.shard import ShardWriter
from tests.data.pictures import encoded, loaded, picture, write_images

SETTINGS = DataSettings()


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("SELFSUP_CACHE", str(tmp_path / "cache"))
    return lambda: sorted((tmp_path / "cache").glob("*/*.shard"))


@pytest.fixture
def folder(tmp_path):
    return write_images(tmp_path / "set", [f"{n:02}.jpg" for n in range(20)], 120, 80)


@pytest.fixture
def reads(monkeypatch):
    seen, read = [], FileSet.encoded
    monkeypatch.setattr(FileSet, "encoded", lambda self, i: seen.append(i) or read(self, i))
    return seen


def everything(images):
    return np.stack([images.load(index) for index in range(len(images))])


def test_cold_and_warm_are_identical_and_warm_reads_no_image(folder, reads):
    cold = everything(cached(open_images(folder), 30, SETTINGS))
    assert cold.shape == (20, 30, 45, 3) and sorted(reads) == list(range(20))
    warm = cached(open_images(folder), 30, SETTINGS)
    assert np.array_equal(everything(warm), cold) and len(reads) == 20
    assert np.array_equal(loaded(warm, [7, 2, 7]), cold[[7, 2, 7]])
    assert warm.block(np.array([7])) is not None and warm.encoded(0) is None


@pytest.mark.parametrize("trouble", ["no folder", "disk limit", "full disk", "one thread"])
def test_pixels_do_not_depend_on_whether_or_how_it_was_filled(
    folder, tmp_path, monkeypatch, capsys, trouble
):
    monkeypatch.setattr(cache, "thread_count", lambda _: 3)
    expected = everything(cached(open_images(folder), 30, SETTINGS))
    other = tmp_path / "other"
    monkeypatch.setenv("SELFSUP_CACHE", str(other))

    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if trouble == "no folder":
        other.touch()
    elif trouble == "disk limit":
        monkeypatch.setenv("SELFSUP_CACHE_MB", "0.01")
    elif trouble == "full disk":
        monkeypatch.setattr(ShardWriter, "add", fail)
    else:
        monkeypatch.setattr(cache, "thread_count", lambda _: 1)
    assert np.array_equal(everything(cached(open_images(folder), 30, SETTINGS)), expected)
    if trouble != "one thread":
        assert "cache" in capsys.readouterr().out and not list(tmp_path.glob("other/*/*shard"))


def test_a_changed_file_is_noticed_even_with_its_old_size_and_date(tmp_path, entries):
    path = tmp_path / "a.bmp"
    path.write_bytes(encoded(picture(0), "BMP"))
    old, before = cached(open_images(path), None, SETTINGS), path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(encoded(picture(1), "BMP"))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert np.array_equal(cached(open_images(path), None, SETTINGS).load(0), picture(1))
    assert np.array_equal(old.load(0), picture(0)) and len(entries()) == 1


def test_sizes_that_shrink_nothing_share_an_entry(folder, entries):
    images = open_images(folder)
    for side in (100, None, 80):
        assert np.array_equal(everything(cached(images, side, SETTINGS)), everything(images))
    assert len(entries()) == 1
    assert cached(images, 40, SETTINGS).load(0).shape == (40, 60, 3)
    assert cached(images, 50, SETTINGS).load(0).shape == (50, 75, 3)


def test_what_does_not_fit_or_need_it_is_left_alone(folder, entries):
    images, in_memory = open_images(folder), ArraySet(np.zeros((2, 4, 4), np.uint8))
    assert cached(images, None, DataSettings(cache_mb=0.1)) is images
    assert cached(images, None, DataSettings(cache_mb=0)) is images
    assert cached(in_memory, None, SETTINGS) is in_memory and not entries()


def test_an_image_that_the_estimate_missed_is_decoded_on_demand(folder, monkeypatch, entries):
    (folder / "05.jpg").write_bytes(encoded(picture(5, 900, 900), "JPEG"))
    images = open_images(folder)
    monkeypatch.setattr(cache, "raw_size", lambda *_: 1000)
    monkeypatch.setenv("SELFSUP_CACHE_MB", "1")
    stored = cached(images, None, SETTINGS)
    assert entries()[0].stat().st_size < 2**20
    for ours, index in zip(loaded(stored, [4, 5, 6]), [4, 5, 6]):
        assert np.array_equal(ours, images.load(index))


def test_an_unreadable_file_stays_unreadable_and_the_rest_in_place(folder):
    (folder / "03.jpg").write_bytes(b"")
    images = open_images(folder)
    stored = cached(images, None, SETTINGS)
    assert np.array_equal(stored.block(np.array([2, 4])), [images.load(2), images.load(4)])
    with pytest.raises(UnreadableImage, match=r"03\.jpg"):
        loaded(stored, [2, 3])


def test_a_damaged_entry_is_made_again(folder, entries):
    expected = everything(cached(open_images(folder), 30, SETTINGS))
    size = entries()[0].stat().st_size
    os.truncate(entries()[0], size // 2)
    assert np.array_equal(everything(cached(open_images(folder), 30, SETTINGS)), expected)
    assert entries()[0].stat().st_size == size


def test_the_least_recently_used_entry_makes_room(folder, entries, monkeypatch):
    monkeypatch.setenv("SELFSUP_CACHE_MB", "0.22")
    images = open_images(folder)
    for side in (30, 31):
        cached(images, side, SETTINGS)
    for age, entry in enumerate(entries()):
        os.utime(entry, (age, age))
    for side in (30, 32):
        cached(images, side, SETTINGS)
    assert [entry.stem[-2:] for entry in entries()] == ["30", "32"]


def test_a_spawned_worker_is_sent_no_pixels(folder, entries):
    stored = cached(open_images(folder), None, SETTINGS)
    message = pickle.dumps(stored)
    assert len(message) < 5000 and pickle.loads(message).shard is not None
    entries()[0].unlink()
    assert np.array_equal(everything(pickle.loads(message)), everything(stored))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_eight_processes_at_once_decode_each_image_once(folder, entries, reads):
    context = multiprocessing.get_context("fork")
    images, barrier, results = open_images(folder), context.Barrier(8), context.Queue()

    def member():
        barrier.wait(120)
        total = int(everything(cached(images, None, SETTINGS)).sum())
        results.put((total, len(reads)))

    members = [context.Process(target=member, daemon=True) for _ in range(8)]
    for process in members:
        process.start()
    totals, counts = zip(*(results.get(timeout=120) for _ in members))
    for process in members:
        process.join()
    assert set(totals) == {int(everything(images).sum())}
    assert sum(counts) == 20 and len(entries()) == 1
