import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torchvision.datasets import ImageFolder

from selfsup.data.images import ArraySet
from selfsup.data.opening import open_images, open_splits, resolve_settings, with_open_source
from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError
from tests.data.pictures import class_folders, class_names, numbered, paths, write_images


def splits_of(source, **settings):
    return open_splits(DataSettings(source=source, **settings))


def test_hidden_files_are_passed_over(tmp_path):
    write_images(tmp_path, ["._a.jpg", "b.JPG", ".cache/c.jpg", "__MACOSX/d.jpg", "notes.txt"])
    splits = splits_of(tmp_path)
    assert paths(splits.train, tmp_path) == paths(splits.queries, tmp_path) == ["b.JPG"]
    assert splits.bank is None and splits.query_split == "train"


def test_class_folders_agree_with_torchvision(tmp_path):
    write_images(tmp_path, [*class_folders({"dog": 3, "Zebra": 2, "train": 11}), "dog/deep/x.jpg"])
    ours, theirs = open_images(tmp_path), ImageFolder(tmp_path)
    assert list(ours.classes) == theirs.classes
    assert list(zip(paths(ours), ours.labels.tolist())) == theirs.samples
    assert np.array_equal(ours.load(4), theirs[4][0])


def test_links_are_followed_but_not_in_circles(tmp_path):
    write_images(tmp_path, ["set/a/1.png", "elsewhere/2.png"])
    (tmp_path / "set/b").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "set/a/up").symlink_to(tmp_path / "set")
    assert paths(open_images(tmp_path / "set"), tmp_path) == ["set/a/1.png", "set/b/2.png"]


def test_a_wrapping_folder_is_looked_into(tmp_path):
    write_images(tmp_path, class_folders({"10": 2, "9": 2}, "unzipped/images/"))
    assert splits_of(tmp_path).bank.classes == ("9", "10")


def test_images_beside_class_folders(tmp_path):
    write_images(tmp_path, [*class_folders({"a": 3, "b": 3}), "cover.png"])
    splits = splits_of(tmp_path)
    assert len(splits.train) + len(splits.queries) == 6 and "cover.png" in splits.notes[0]
    assert len(open_images(tmp_path)) == 7
    write_images(tmp_path, ["1.png", "2.png"])
    splits = splits_of(tmp_path)
    assert len(splits.train) == 9 and splits.bank is None and "without labels" in splits.notes[0]


@pytest.mark.parametrize(
    ("present", "chosen"),
    [("val valid test", "val"), ("valid test", "valid"), ("test", "test"), ("Validation", "val")],
)
def test_which_split_validates(tmp_path, present, chosen):
    for split in ["train", *present.split()]:
        write_images(tmp_path, class_folders({"a": 1, "b": 1}, f"{split}/"))
    splits = splits_of(tmp_path, watch_test=True)
    assert (splits.query_split, splits.chooses) == (chosen, chosen != "test")
    assert paths(splits.queries, tmp_path)[0] == f"{present.split()[0]}/a/0.png"
    assert paths(splits.train, tmp_path) == ["train/a/0.png", "train/b/0.png"]


@pytest.mark.parametrize(
    ("train", "held"), [("seg_train/seg_train", "seg_test/seg_test"), ("train2017", "val2017")]
)
def test_decorated_split_folders_are_not_taken_for_classes(tmp_path, train, held):
    for split in (train, held):
        write_images(tmp_path, class_folders({"a": 1, "b": 1}, f"{split}/"))
    splits = splits_of(tmp_path, watch_test=True)
    assert splits.bank.classes == ("a", "b")
    assert paths(splits.queries, tmp_path) == [f"{held}/a/0.png", f"{held}/b/0.png"]


@pytest.mark.parametrize("folders", ["train2014 train2017 val2017", "a_train a_val b_train b_val"])
def test_two_folders_for_one_split_are_refused(tmp_path, folders):
    write_images(tmp_path, [f"{folder}/0.png" for folder in folders.split()])
    with pytest.raises(SelfsupError, match=r"for one split.*--val-data"):
        splits_of(tmp_path)


def test_classes_named_like_splits_stay_classes(tmp_path):
    write_images(tmp_path / "x", class_folders({"test_tube": 2, "train": 2, "train_station": 2}))
    assert splits_of(tmp_path / "x").bank.classes == ("test_tube", "train", "train_station")
    write_images(tmp_path / "y", [*class_folders({"a": 2, "b": 2}, "train/"), "figures/plot.png"])
    splits = splits_of(tmp_path / "y")
    assert splits.bank.classes == ("a", "b") and "figures/" in splits.notes[0]


@pytest.mark.parametrize("held", [["dog"], ["ant", "dog"]])
def test_splits_with_different_classes_are_matched_by_name(tmp_path, held):
    write_images(tmp_path, class_folders({"cat": 1, "dog": 1, "eel": 1}, "train/"))
    write_images(tmp_path, class_folders(dict.fromkeys(held, 1), "val/"))
    splits = splits_of(tmp_path)
    assert splits.bank.classes == splits.queries.classes
    assert splits.bank.labels.tolist() == [0, 1, 2] and splits.queries.labels[-1] == 1
    assert class_names(splits.queries) == held
    assert any("missed: ant" in note for note in splits.notes) == ("ant" in held)


@pytest.mark.parametrize(
    "val", [["val/0.png"], ["val/images/0.png"], ["val/x/0.png", "val/y/0.png"]]
)
def test_a_val_split_that_cannot_score_gives_way_to_a_holdout(tmp_path, val):
    write_images(tmp_path, class_folders({"a": 4, "b": 4}, "train/") + val)
    splits = splits_of(tmp_path)
    assert splits.query_split == "holdout" and "The val split" in splits.notes[0]
    assert (len(splits.train), len(splits.queries)) == (6, 2)


def test_unlabelled_training_images_with_other_splits(tmp_path):
    write_images(tmp_path, ["train/0.png", "val/0.png"])
    splits = splits_of(tmp_path)
    assert splits.bank is None and paths(splits.queries, tmp_path) == ["val/0.png"]
    write_images(tmp_path, class_folders({"a": 2, "b": 2}, "test/"))
    assert splits_of(tmp_path).bank is None
    splits = splits_of(tmp_path, watch_test=True)
    assert not splits.chooses
    assert (len(splits.train), len(splits.bank), len(splits.queries)) == (1, 2, 2)


def test_an_unlabelled_split_joins_pretraining_only(tmp_path):
    write_images(tmp_path, [*class_folders({"a": 2, "b": 2}, "train/"), "unlabeled/u.png"])
    splits = splits_of(tmp_path)
    assert paths(splits.train) == [*paths(splits.bank), f"{tmp_path}/unlabeled/u.png"]


@given(
    st.lists(st.integers(1, 40), min_size=2, max_size=6), st.floats(0.01, 0.9), st.integers(0, 9)
)
def test_the_holdout_is_stratified_seeded_and_never_trained_on(counts, share, seed):
    counts[0] += 1
    labels = np.random.default_rng(seed).permutation(np.repeat(range(len(counts)), counts))
    images = ArraySet(numbered(len(labels)), labels, "abcdef"[: len(counts)])
    splits = splits_of(images, holdout=share, split_seed=seed)
    assert sorted(paths(splits.train) + paths(splits.queries)) == sorted(paths(images))
    assert paths(splits.bank) == paths(splits.train)
    for count, held in zip(counts, np.bincount(splits.queries.labels, minlength=len(counts))):
        assert min(1, count - 1) <= held < count and abs(held - share * count) <= 1
    assert paths(splits_of(images, holdout=share, split_seed=seed).queries) == paths(splits.queries)


def test_the_holdout_follows_its_seed_and_keeps_rare_multi_labels():
    labels = np.zeros((200, 2), np.int8)
    labels[:150, 0] = labels[:4, 1] = 1
    images = ArraySet(numbered(200), labels, ["common", "rare"])
    first, second = (splits_of(images, split_seed=seed).queries for seed in (0, 1))
    assert paths(first) != paths(second)
    assert first.labels[:, 1].sum() == second.labels[:, 1].sum() == 1


def test_val_data_supplies_bank_and_queries_and_its_queries_leave_the_pool(tmp_path):
    write_images(tmp_path, [*class_folders({"a": 5, "b": 5}, "some/"), "0.png", "1.png", "2.png"])
    splits = splits_of(tmp_path, val_source=f"{tmp_path}/some/../some")
    assert (len(splits.train), len(splits.bank), len(splits.queries)) == (11, 8, 2)
    held = {path.replace("some/../", "") for path in paths(splits.queries)}
    assert not held & set(paths(splits.train))


def test_a_detection_set_gives_its_images_without_labels(tmp_path):
    for split, count in (("train", 3), ("val", 2)):
        write_images(tmp_path, [f"images/{split}/{n}.png" for n in range(count)])
        (tmp_path / "labels" / split).mkdir(parents=True)
        for n in range(count):
            (tmp_path / f"labels/{split}/{n}.txt").write_text("0 0.5 0.5 0.4 0.4\n")
    splits = splits_of(str(tmp_path))
    assert (len(splits.train), splits.bank, len(splits.queries)) == (3, None, 2)
    assert len(open_images(tmp_path)) == 5


def test_images_that_have_no_boxes_yet_are_pretrained_on(tmp_path):
    write_images(tmp_path, [f"{n}.png" for n in range(9)])
    box = "<bndbox><xmin>2</xmin><ymin>2</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    for n in range(3):
        (tmp_path / f"{n}.xml").write_text(
            f"<annotation><filename>{n}.png</filename><object><name>a</name>{box}</object>"
            "</annotation>"
        )
    splits = splits_of(tmp_path)
    assert (len(splits.train), len(splits.queries), len(open_images(tmp_path))) == (8, 1, 9)
    assert not set(paths(splits.train)) & set(paths(splits.queries))


def test_open_images_takes_files_too(tmp_path):
    write_images(tmp_path, ["a.png", "more/b.png"])
    assert paths(open_images(tmp_path / "a.png"), tmp_path) == ["a.png"]
    both = open_images([tmp_path / "a.png", tmp_path / "more"])
    assert paths(both, tmp_path) == ["a.png", "more/b.png"]


def test_an_open_source_is_not_read_again(tmp_path):
    write_images(tmp_path, class_folders({"a": 1, "b": 1}))
    settings = with_open_source(DataSettings(source=tmp_path))
    write_images(tmp_path, ["b/deep/new.png"])
    assert len(open_images(tmp_path, settings)) == len(open_splits(settings).train) == 2
    assert len(open_images(tmp_path)) == 3
    assert pickle.loads(pickle.dumps(settings)).source == str(tmp_path)


@pytest.mark.parametrize(("side", "expected"), [(28, 28), (100, 96), (300, 224)])
def test_the_image_size_follows_the_images(side, expected):
    images = ArraySet(np.zeros((2, side, side + 9), np.uint8))
    settings = resolve_settings(DataSettings(source=images))
    assert (settings.image_size, settings.crop_ratio) == (expected, None)


def test_mistakes_are_explained(tmp_path):
    write_images(
        tmp_path, ["photos/a/0.png", "photos/b/0.png", "held/val/0.png", "held/test/0.png"]
    )
    (tmp_path / "empty").mkdir()
    (tmp_path / "set.zip").touch()
    for source, message in {
        None: "--data",
        tmp_path / "fotos": "Did you mean '.*/photos'",
        "cifar1O": "Did you mean 'cifar10",
        tmp_path / "empty": "has no images",
        tmp_path / "held": "no train split",
        tmp_path / "set.zip": "Unpack it",
    }.items():
        with pytest.raises(SelfsupError, match=message):
            splits_of(source)
    with pytest.raises(SelfsupError, match=r"data\.holdout"):
        splits_of(tmp_path / "photos", holdout=10)
    with pytest.raises(SelfsupError, match="image size"):
        resolve_settings(DataSettings(source=tmp_path / "photos", image_size=0))
