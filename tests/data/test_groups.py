import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from selfsup.api.check import check
from selfsup.data.images import ArraySet
from selfsup.data.opening import open_splits
from selfsup.data.settings import DataSettings
from tests.data.pictures import class_folders, paths, write_images


def grouped(labels, groups):
    labels = None if labels is None else np.array(labels)
    images = ArraySet(np.zeros((len(groups), 1, 1), np.uint8), labels, "abcd")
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


def test_tiles_of_different_splits_share_no_group(tmp_path):
    for split in ("train/", "val/", "unlabelled/"):
        write_images(tmp_path, class_folders({"a": 2, "b": 2}, split))
    report = check(tmp_path, tile=8)
    assert report["splits"]["val"]["groups"] == 4
    assert not any("group" in problem for problem in report["problems"])
