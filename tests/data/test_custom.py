import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Dataset, TensorDataset
from torchvision.datasets import ImageFolder

from selfsup.data.batches.training import load_training_images
from selfsup.data.images import ImageSet
from selfsup.data.opening import open_images, open_splits
from selfsup.data.settings import DataSettings
from selfsup.data.targets.labels import Labels
from selfsup.errors import SelfsupError
from selfsup.registry import DATASETS
from tests.data.pictures import class_folders, class_names, encoded, picture, write_images


class Items(Dataset):
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


class Generated(ImageSet):
    def __init__(self, count=20):
        self.targets = Labels(np.arange(count) % 2, ("even", "odd"))

    def __len__(self):
        return len(self.labels)

    def load(self, index, min_side=None):
        return picture(index)


@pytest.fixture
def registered():
    DATASETS.register_module("Generated", module=Generated)
    yield
    del DATASETS.module_dict["Generated"]


@pytest.mark.parametrize(
    ("source", "held"), [("Generated", 2), (dict(type="Generated", count=40), 4)]
)
def test_a_registered_image_set(registered, source, held):
    splits = open_splits(DataSettings(source=source))
    assert len(splits.queries) == held and splits.bank.classes == ("even", "odd")
    index = int(splits.queries.path(0).removeprefix("Generated[")[:-1])
    assert np.array_equal(splits.queries.load(0), picture(index))


def test_every_usual_kind_of_item(tmp_path):
    pixels = picture(0)
    planes = torch.from_numpy(pixels).permute(2, 0, 1)
    items = [pixels, Image.fromarray(pixels), planes, planes / 255, planes.numpy(), pixels / 255]
    items += [encoded(pixels), write_images(tmp_path, ["a.png"]) / "a.png", {"image": pixels}]
    items += [(pixels,), np.dstack([pixels, np.full((16, 24), 255, np.uint8)])]
    images = open_images(Items(items))
    assert images.labels is None
    for index in range(len(items)):
        assert np.array_equal(images.load(index), pixels), index
    assert open_images(Items([pixels[..., 0]])).load(0).shape == (16, 24, 3)


def test_labels_as_numbers_names_or_rows():
    planes = torch.zeros(3, 3, 8, 8)
    assert class_names(open_images(TensorDataset(planes, torch.tensor([7, 2, 7])))) == list("727")
    assert class_names(open_images(Items(list(zip(planes, "bab"))))) == list("bab")
    assert open_images(TensorDataset(planes, torch.eye(3))).labels.tolist() == np.eye(3).tolist()
    assert open_images(TensorDataset(planes, torch.full((3,), -1))).labels is None


def test_targets_spare_loading_every_image_unless_they_are_not_the_labels(tmp_path):
    write_images(tmp_path, class_folders({"a": 15, "b": 15}))
    loads = []
    folder = ImageFolder(tmp_path, transform=lambda image: loads.append(1) or image)
    assert class_names(open_images(folder)) == ["a"] * 15 + ["b"] * 15 and len(loads) < 15
    flipped = ImageFolder(tmp_path, target_transform=lambda label: 1 - label)
    assert open_images(flipped).labels.tolist() == [1] * 15 + [0] * 15
    (tmp_path / "a/1.png").write_bytes(b"")
    assert len(load_training_images(open_images(folder), [0, 1])[2]) == 1


def test_a_dict_gives_splits():
    source = {
        "train": Items([(picture(0), "x"), (picture(1), "y")]),
        "val": Items([(picture(2), "y")]),
    }
    splits = open_splits(DataSettings(source=source))
    assert splits.query_split == "val" and splits.queries.labels.tolist() == [1]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (Items([torch.full((3, 8, 8), -2.0)]), "leave normalisation"),
        (Items([torch.zeros(7)]), r"Items\[0\] has shape \(7,\)"),
        (Items([3.5]), "is a float"),
        (Items([(picture(0), 0.5)]), "not a whole number"),
        (Items([(picture(0), {"boxes": []})]), "must have a label"),
        (Items([]), "has no images"),
        (iter([picture(0)]), "__len__"),
        ({"rest": Items([picture(0)])}, "not 'rest'"),
        (dict(type="ImageLsit"), "Did you mean 'ImageList'"),
    ],
)
def test_mistakes_are_explained(source, message):
    with pytest.raises(SelfsupError, match=message):
        open_images(source)


def test_items_with_other_bands_keep_their_values():
    planes = torch.arange(7 * 40 * 40.0).reshape(7, 40, 40)
    images = open_images(Items([planes]))
    assert not images.is_plain(0)
    assert np.array_equal(images.bands(0).values, planes.permute(1, 2, 0))
