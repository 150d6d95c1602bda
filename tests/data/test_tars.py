import gzip
import io
import json
import tarfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from selfsup.api.check import check
from selfsup.data.batches.training import load_training_images
from selfsup.data.opening import open_images, open_splits
from selfsup.data.settings import DataSettings
from selfsup.data.store import tars
from selfsup.data.store.cache import cached
from selfsup.errors import SelfsupError
from tests.data.pictures import class_names, encoded, loaded, paths, picture, write_tar


def samples(numbers, labelled=True):
    members = {}
    for n in numbers:
        members[f"{n:03}.cls" if labelled else f"{n:03}.txt"] = f"{n % 3 * 5}\n".encode()
        members[f"{n:03}.png"] = encoded(picture(n))
    return members


@pytest.fixture
def shards(tmp_path):
    for shard in range(3):
        write_tar(tmp_path / f"in-train-{shard:02}.tar", samples(range(4 * shard, 4 * shard + 4)))
    write_tar(tmp_path / "in-validation-00.tar", samples([14]))
    return tmp_path


@pytest.mark.parametrize("pattern", ["{00..02}", "*", "{00,01,02}"])
def test_images_come_in_any_order_with_their_labels(shards, pattern):
    images = open_images(f"{shards}/in-train-{pattern}.tar")
    order = np.random.default_rng(0).permutation(12).tolist()
    assert np.array_equal(loaded(images, order), [picture(n) for n in order])
    assert class_names(images) == ["0", "5", "10"] * 4 and images.classes == ("0", "5", "10")
    assert paths(images, shards)[5] == "in-train-01.tar/005.png"


def test_samples_of_one_name_keep_their_own_labels(tmp_path):
    with tarfile.open(tmp_path / "all.tar", "w") as archive:
        for label, ending in (("cat", "png"), ("dog", "png"), ("owl", "jpg")):
            for n in range(2):
                for part, data in ((ending, encoded(picture(n))), ("cls", label.encode())):
                    member = tarfile.TarInfo(f"{n}.{part}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))
    found = class_names(open_images(tmp_path / "all.tar"))
    assert found == ["cat", "cat", "dog", "dog", "owl", "owl"]
    with tarfile.open(tmp_path / "all.tar", "a") as archive:
        archive.addfile(tarfile.TarInfo("0.png"))
    with pytest.raises(SelfsupError, match=r"4 image\(s\) and 3 label\(s\) named 0"):
        open_images(tmp_path / "all.tar")


def test_a_folder_of_shards_is_split_by_their_names(shards):
    splits = open_splits(DataSettings(source=shards))
    assert (len(splits.train), splits.query_split, splits.queries.labels.tolist()) == (
        12,
        "val",
        [2],
    )
    write_tar(shards / "extra.tar", samples([20]))
    with pytest.raises(SelfsupError, match=r"extra\.tar is not"):
        open_images(shards)


def test_split_folders_of_unlabelled_shards(tmp_path):
    write_tar(tmp_path / "train/0.tar", samples([0, 1], labelled=False))
    write_tar(tmp_path / "val/0.tar", samples([2], labelled=False))
    splits = open_splits(DataSettings(source=tmp_path))
    assert (len(splits.train), splits.bank, len(splits.queries)) == (2, None, 1)


def test_long_names_companions_litter_and_json_labels(tmp_path):
    key = "./v1.0/" + "é" * 120
    members = {
        f"{key}.mask.png": encoded(picture(1)),
        f"{key}.png": encoded(picture(0)),
        f"{key}.json": json.dumps({"label": "cat"}).encode(),
        "./._x.png": b"litter",
        "./b.rgb.png": encoded(picture(2)),
        "./b.json": b"[1, 2]",
        "./b.cls": b"dog",
    }
    images = open_images(write_tar(tmp_path / "a.tar", members))
    assert np.array_equal(loaded(images, [0, 1]), [picture(0), picture(2)])
    assert class_names(images) == ["cat", "dog"]


def test_a_shard_is_scanned_once_and_again_when_it_changes(tmp_path, monkeypatch):
    scans, scan = [], tars._scan
    monkeypatch.setattr(tars, "_scan", lambda path: scans.append(path) or scan(path))
    path = write_tar(tmp_path / "a.tar", samples([0]))
    for _ in range(2):
        assert np.array_equal(cached(open_images(path), None, DataSettings()).load(0), picture(0))
    assert len(scans) == 1
    write_tar(path, samples(range(1, 9)))
    assert np.array_equal(cached(open_images(path), None, DataSettings()).load(0), picture(1))


@pytest.mark.parametrize(
    "damage", [lambda d: d[:1024], lambda d: d[:1700], lambda d: b"", gzip.compress]
)
def test_a_cut_or_compressed_shard_is_named(tmp_path, damage):
    path = write_tar(tmp_path / "a.tar", samples(range(4)))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(SelfsupError, match=r"a\.tar is compressed, cut short"):
        open_images(path)


def test_missing_shards_and_labels_are_named(shards):
    with pytest.raises(SelfsupError, match=r"in-train-03\.tar"):
        open_images(f"{shards}/in-train-{{00..03}}.tar")
    write_tar(shards / "in-train-03.tar", samples([50], labelled=False))
    with pytest.raises(SelfsupError, match=r"050\.png has no label"):
        open_images(shards)


def test_a_shard_that_is_replaced_in_mid_run_is_named(tmp_path):
    images = open_images(path := write_tar(tmp_path / "a.tar", samples(range(4))))
    images.load(0)
    write_tar(tmp_path / "b.tar", samples(range(4, 8))).replace(path)
    with pytest.raises(SelfsupError, match=r"a\.tar was changed or replaced") as caught:
        load_training_images(images, [1])
    assert type(caught.value) is SelfsupError


@pytest.mark.parametrize("stems", [["cat.1", "cat.2", "cat"], ["a.v1.0", "a.v1.1", "a.rf.7f"]])
def test_names_with_dots_keep_their_own_labels(tmp_path, stems):
    members = {}
    for n, stem in enumerate(stems):
        members |= {f"{stem}.png": encoded(picture(n)), f"{stem}.cls": b"%d" % n}
    images = open_images(write_tar(tmp_path / "a.tar", members))
    assert paths(images, tmp_path / "a.tar") == [f"{stem}.png" for stem in stems]
    assert class_names(images) == ["0", "1", "2"]


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["", "x/", ".git/"]),
            st.sampled_from(["a", "a.1", "a.mask", "a.left", "b", "b.png", "caf\udce9"]),
            st.sampled_from([".png", ".JPG", ".txt", ".json", ".psd", ""]),
        ).map("".join),
        max_size=8,
    )
)
def test_check_accounts_for_every_member(tmp_path, names):
    members = dict.fromkeys(["first.png", *names], encoded(picture(0, 4, 4)))
    report = check(path := write_tar(tmp_path / "a.tar", members))
    left = [name for names in report["files"]["unused"].values() for name in names]
    assert sorted(paths(open_images(path)) + left) == sorted(f"{path}/{name}" for name in members)
    dropped = [name for name in left if name.endswith((".png", ".JPG")) and ".git" not in name]
    assert not dropped or any(f"Left out {len(dropped)} " in note for note in report["notes"])


@pytest.mark.parametrize("pattern", ["a-{0..99999}-{0..99999}.tar", "{a,b}-{1..600000}.tar"])
def test_a_pattern_is_counted_before_it_is_expanded(pattern):
    with pytest.raises(SelfsupError, match="more than 1,000,000 shards"):
        open_images(pattern)
