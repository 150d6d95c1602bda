import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from selfsup.api.check import check
from selfsup.data.images import ArraySet
from selfsup.data.opening import open_splits
from selfsup.data.settings import DataSettings
from tests.data.pictures import class_folders, numbered, paths, write_images
from tests.mask_sets import save, scene


def grouped(labels, groups):
    labels = None if labels is None else np.array(labels)
    images = ArraySet(numbered(len(groups), 1000 * (labels is None)), labels, "abcd")
    return images.grouped(np.array(groups))


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 9)), min_size=2), st.integers(0, 9))
def test_a_holdout_parts_no_group_and_takes_no_class_from_the_bank(rows, seed):
    images = grouped(*zip(*rows))
    splits = open_splits(DataSettings(source=images, holdout=0.4, split_seed=seed))
    if splits.bank is None:
        assert "No class has two groups" in splits.notes[0]
        return
    assert not set(splits.bank.groups) & set(splits.queries.groups)
    assert set(splits.bank.labels) == set(images.labels)
    assert sorted(paths(splits.bank) + paths(splits.queries)) == sorted(paths(images))


def test_a_holdout_of_groups_has_its_share_of_each_class():
    patients = np.repeat(np.arange(100), np.arange(100) % 5 + 1)
    splits = open_splits(DataSettings(source=grouped(patients % 2, patients), holdout=0.2))
    assert np.abs(np.bincount(splits.queries.labels) - 30).max() <= 2


def test_unlabelled_images_of_a_held_out_group_are_not_trained_on():
    source = dict(train=grouped([0] * 4, [1, 2, 3, 4]), unlabelled=grouped(None, [1, 2, 3, 4, 5]))
    splits = open_splits(DataSettings(source=source))
    assert (len(splits.bank), len(splits.queries), len(splits.train)) == (3, 1, 3 + 4)


def test_roboflows_copies_of_a_picture_stay_on_one_side(tmp_path):
    for n in range(30):
        save(tmp_path / f"train/{'ab'[n // 15]}/p{n // 3}_jpg.rf.{n:032x}.jpg", scene(n)[0])
    splits = open_splits(DataSettings(tmp_path))
    bank, queries = ({p.split(".rf.")[0] for p in s.paths()} for s in (splits.bank, splits.queries))
    assert (len(bank), len(queries), len(splits.queries)) == (8, 2, 6)


@pytest.mark.parametrize(("folder", "columns"), [("patient", None), ("x", dict(group=".."))])
def test_the_masks_of_a_patient_stay_on_one_side(tmp_path, folder, columns):
    for n in range(30):
        for name, content in zip((f"s{n}.png", f"s{n}_mask.png"), scene(n)):
            save(tmp_path / f"{folder}{n // 6}" / name, content)
    splits = open_splits(DataSettings(tmp_path, columns=columns), "masks")
    train, held = ({p.split("/")[-2] for p in s.paths()} for s in (splits.train, splits.queries))
    assert (len(train), len(held), len(splits.queries)) == (4, 1, 6)


def test_a_table_of_only_paths_and_groups_has_no_classes(tmp_path):
    for n in range(4):
        save(tmp_path / f"{n}.png", scene(n)[0])
    save(tmp_path / "t.csv", "path,group\n0.png,a\n1.png,a\n2.png,b\n3.png,b")
    report = check(tmp_path / "t.csv")
    assert (report["classes"], report["splits"]["all"]["groups"]) == ([], 2)


def test_tiles_of_different_splits_share_no_group(tmp_path):
    for split in ("train/", "val/", "unlabelled/"):
        write_images(tmp_path, class_folders({"a": 2, "b": 2}, split))
    report = check(tmp_path, tile=8)
    assert report["splits"]["val"]["groups"] == 4
    assert not any("group" in problem for problem in report["problems"])
