"""The boxes or masks of one split, as training and scoring get them."""

from dataclasses import replace

from selfsup.data.dataset import BOXES, MASKS
from selfsup.data.opening import open_dataset, supervised_splits
from selfsup.data.readers.boxes.read import read_boxes
from selfsup.data.readers.masks.read import read_masks
from selfsup.data.settings import DataSettings
from selfsup.tasks.scored_split import ScoredSplit


def box_images(path, split=None, settings=None):
    """`train` is what training sees, and None what it validates on. Also gives the notes."""
    settings = replace(settings or DataSettings(), source=path)
    if split in ("train", None):
        splits = supervised_splits(settings, BOXES)
        return splits.bank if split else splits.queries, splits.notes
    dataset = open_dataset(path, settings, BOXES)
    return ScoredSplit(dataset, split).choose(dataset)[0], dataset.notes


def open_detection(path, split=None, settings=None):
    images, notes = box_images(path, split, settings)
    return replace(images.boxes, notes=tuple(notes))


def split_names(path):
    return list(open_dataset(path, DataSettings(), BOXES).splits)


def is_detection_set(path):
    return read_boxes(path, DataSettings()) is not None


def is_mask_set(path):
    return read_masks(path, DataSettings()) is not None


def open_masks(source, **settings):
    return open_dataset(source, DataSettings(**settings), MASKS)


def scored(data, split, weights, targets):
    """The images that `evaluate` chooses, and their split's name."""
    choice = ScoredSplit(data, split, weights)
    return choice.scored(open_dataset(data, choice.settings, targets))
