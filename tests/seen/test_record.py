"""The record of seen images, and the keys that it is made of."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from selfsup.data.identity import among, image_keys, keys_of
from selfsup.data.images import ArraySet
from selfsup.data.opening import open_dataset, open_images, open_splits
from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError
from selfsup.storage.seen import Seen, as_keys, contains
from tests.data.pictures import encoded, numbered, paths, picture, write_images, write_tar

KEYS = st.sets(st.integers(0, 2**48 - 1) | st.integers(0, 9))


@given(KEYS, KEYS, KEYS)
def test_records_are_stored_and_merged_like_sets(one, other, asked):
    first, second = (Seen(as_keys(np.array(list(keys), np.int64))) for keys in (one, other))
    stored = Seen.from_dict(json.loads(json.dumps((first | second).to_dict())), "a file")
    assert stored.learned.tolist() == sorted(one | other)
    asked = list(asked | one)
    found = contains(stored.learned, np.array(asked, np.int64))
    assert found.tolist() == [key in one | other for key in asked]


def test_a_damaged_record_is_refused():
    values = Seen(np.arange(99)).to_dict()
    with pytest.raises(SelfsupError, match=r"in w\.pth is damaged"):
        Seen.from_dict({**values, "learned": values["learned"][:-8]}, "w.pth")


def test_keys_follow_the_pixels_through_formats(tmp_path):
    (tmp_path / "0.jpg").write_bytes(encoded(picture(0), "JPEG"))
    image = Image.open(tmp_path / "0.jpg")
    for name in ("1.png", "2.bmp", "3.tif"):
        image.save(tmp_path / name)
    image.convert("RGBA").save(tmp_path / "4.png")
    np.save(tmp_path / "5.npy", np.array(image))
    changed = np.array(image)
    changed[3, 3, 1] ^= 1
    Image.fromarray(changed).save(tmp_path / "6.png")
    keys = image_keys(open_images(sorted(tmp_path.iterdir())))
    assert len(set(keys[:6])) == 1 and keys[6] != keys[0]


def test_images_that_differ_in_a_late_band_differ():
    bands = np.zeros((2, 4, 4, 6), np.uint16)
    bands[1, 2, 2, 5] = 1
    keys = image_keys(ArraySet(bands))
    assert keys[0] != keys[1] and (image_keys(ArraySet(bands.astype("f4"))) == keys).all()


def test_a_scene_is_known_by_its_tiles_at_any_size(tmp_path):
    write_images(tmp_path, ["a.png", "b.png"], 32, 32)
    learned = keys_of(open_images(tmp_path / "a.png", DataSettings(tile=16)))
    assert among(open_images(tmp_path), learned).tolist() == [True, False]
    assert among(open_images(tmp_path, DataSettings(tile=8)), learned).sum() == 16


def test_an_image_gives_away_its_group_unless_it_is_blank_or_in_several():
    pixels = numbered(8, first=1)
    pixels[0], pixels[4] = 0, pixels[2]
    images = ArraySet(pixels).grouped(np.arange(8) // 2)
    found = among(images, keys_of(ArraySet(pixels[[0, 2, 6]])))
    assert found.tolist() == [1, 0, 1, 0, 1, 0, 1, 1]


def test_new_images_of_a_learned_patient_are_known_by_the_name():
    learned = keys_of(ArraySet(numbered(2)).grouped(np.array([7, 8])))
    later = ArraySet(numbered(2, first=5)).grouped(np.array([8, 9]))
    assert among(later, learned).tolist() == [True, False]


@given(st.permutations(range(30)), st.integers(0, 9))
def test_a_hold_out_follows_the_content_and_keeps_copies_together(order, seed):
    numbers = np.arange(30) % 20

    def held(numbers):
        images = ArraySet(numbered(20)[numbers], numbers % 2, "ab")
        splits = open_splits(DataSettings(images, holdout=0.3, split_seed=seed))
        assert len(splits.bank) + len(splits.queries) == 30
        bank, queries = (
            {part.load(i).max() for i in range(len(part))} for part in (splits.bank, splits.queries)
        )
        assert not bank & queries
        return queries

    assert held(numbers) == held(numbers[list(order)])


def test_a_source_that_augments_its_images_has_one_hold_out():
    class Noisy:
        def __len__(self):
            return 20

        def __getitem__(self, index):
            return np.random.default_rng().integers(0, 256, (4, 4, 3), np.uint8), index % 2

    one, other = (paths(open_splits(DataSettings(Noisy())).queries) for _ in range(2))
    assert one == other and len(one) == 2


def test_picks_of_one_video_stay_on_one_side(tmp_path):
    names = [f"{'ab'[t % 2]}/clips_{clip}.mp4_t_{t}.000.png" for clip in range(4) for t in range(4)]
    splits = open_splits(DataSettings(write_images(tmp_path, names)))
    assert len({path.split("clips_")[1][0] for path in paths(splits.queries)}) == 1
    assert len(splits.queries) == 4


def test_a_pattern_of_shards_keeps_their_splits(tmp_path):
    for number, name in enumerate(["train-0", "train-1", "test-0", "test_ood-0"]):
        write_tar(tmp_path / "val" / f"{name}.tar", {"0.png": encoded(picture(number))})
    for source in (tmp_path / "val", tmp_path / "val/*.tar"):
        splits = open_dataset(source, DataSettings()).splits
        assert {name: len(splits[name]) for name in splits} == dict(train=2, test=1, test_ood=1)
