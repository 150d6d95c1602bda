import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from selfsup.api.check import check
from selfsup.data.opening import open_images, open_splits
from selfsup.data.settings import DataSettings
from selfsup.data.store.cache_folder import cache_folder
from selfsup.errors import SelfsupError
from tests.data.pictures import class_names, encoded, loaded, paths, picture, write_images

NAMES = ["tench, Tinca", "hot dog", "hot", "dog"]


def write_parquet(path, numbers, features=None, **columns):
    """As the `datasets` library writes it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    images = [{"bytes": encoded(picture(n)), "path": f"{n}.png"} for n in numbers]
    if not columns:
        columns = {"labels": [n % 4 for n in numbers]}
        features = {"labels": {"names": NAMES, "_type": "ClassLabel"}}
    info = {"info": {"features": {"image": {"_type": "Image"}, **(features or {})}}}
    table = pa.table({"image": images, **columns}, metadata={"huggingface": json.dumps(info)})
    pq.write_table(table, path, row_group_size=3)
    return path


@pytest.mark.parametrize("cache_mb", ["100", "0"])
def test_a_hugging_face_set_reads_in_any_order(tmp_path, monkeypatch, cache_mb):
    monkeypatch.setenv("SELFSUP_CACHE_MB", cache_mb)
    monkeypatch.setenv("SELFSUP_CACHE", str(tmp_path / "cache"))
    data = tmp_path / "set/data"
    write_parquet(data / "train-00000-of-00002.parquet", range(7))
    write_parquet(data / "train-00001-of-00002.parquet", range(7, 12))
    write_parquet(data / "validation-00000-of-00001.parquet", [13, 14])
    write_parquet(data / "test-00000-of-00001.parquet", [20], labels=[-1])
    splits = open_splits(DataSettings(source=tmp_path / "set"))
    order = np.random.default_rng(0).permutation(12).tolist()
    in_a_worker = pickle.loads(pickle.dumps(splits.train))
    assert np.array_equal(loaded(in_a_worker, order), [picture(n) for n in order])
    assert class_names(splits.bank) == NAMES * 3 and class_names(splits.queries) == NAMES[1:3]
    assert paths(splits.queries, data)[1] == "validation-00000-of-00001.parquet/1-14.png"
    assert any("whole row group" in note for note in splits.notes) == (cache_mb == "0")
    assert len(open_images(f"{data}/train-*.parquet")) == 12
    assert check(tmp_path / "set")["files"] == {"used": {"shards": 4, "images": 15}, "unused": {}}


def test_a_damaged_copy_gives_way_to_the_file_and_a_replaced_file_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("SELFSUP_CACHE", str(tmp_path / "cache"))
    images = open_images(path := write_parquet(tmp_path / "a.parquet", range(9)))
    (copy,) = cache_folder().glob("*.shard")
    copy.write_bytes(bytes(2000) + copy.read_bytes()[2000:])
    assert np.array_equal(images.load(0), picture(0))
    copy.unlink()
    write_parquet(path, range(1, 11))
    with pytest.raises(SelfsupError, match=r"a\.parquet was changed"):
        images.load(8)


def test_columns_are_chosen_as_in_any_table(tmp_path):
    columns = dict(fine=list("abab"), who=[1, 1, 2, 2], tags=[[0], [0, 1], [], [1]])
    features = {"tags": {"feature": {"names": ["x y", "z"], "_type": "ClassLabel"}}}
    path = write_parquet(tmp_path / "a.parquet", range(4), features, **columns)
    assert open_images(path).labels.tolist() == [[1, 0], [1, 1], [0, 0], [0, 1]]
    images = open_images(path, DataSettings(columns=dict(label="fine", group="who")))
    assert class_names(images) == list("abab") and len(set(images.groups)) == 2
    write_parquet(path, range(2), fine=[1, 2], coarse=[3, 4])
    with pytest.raises(SelfsupError, match=r"data\.columns=dict\(path='image', label='fine'\)"):
        open_images(path)


def test_bare_bytes_and_tables_of_paths(tmp_path):
    pq.write_table(pa.table({"png": [encoded(picture(0)), None]}), tmp_path / "bare.parquet")
    assert len(check(tmp_path / "bare.parquet")["unreadable"]) == 1
    write_images(tmp_path / "set", ["a.png", "b.png"])
    table = pa.table({"file_name": ["b.png", "a.png"], "label": ["x", "y"]})
    pq.write_table(table, tmp_path / "set/metadata.parquet")
    for source in (tmp_path / "set", tmp_path / "set/metadata.parquet"):
        images = open_images(source)
        assert (paths(images, tmp_path / "set")[0], class_names(images)[0]) == ("b.png", "x")
    (tmp_path / "cut.parquet").write_bytes((tmp_path / "bare.parquet").read_bytes()[:-20])
    with pytest.raises(SelfsupError, match=r"cut\.parquet is cut short"):
        open_images(tmp_path / "cut.parquet")


@pytest.mark.parametrize("several", [False, True])
def test_the_names_of_a_class_label_count_as_they_are_written(tmp_path, several):
    names = ["Cardigan", "cardigan", "0.5", "007", "nan"]
    kind = {"names": names, "_type": "ClassLabel"}
    labels = [[n, 0] if several else n for n in range(5)]
    features = {"label": [kind] if several else kind}
    file = write_parquet(tmp_path / "a.parquet", range(5), features, label=labels)
    assert open_images(file).classes == tuple(sorted(names))
