"""Ask release 4495d5f which images it chooses. This uses its internals: do not modernise it.

Reads `questions.json` in the current folder, and writes `answers.json`.
"""

import json
from pathlib import Path

from selfsup.api.pack import pack
from selfsup.data.detection import splits as boxes
from selfsup.data.segmentation import splits as masks
from selfsup.data.settings import DataSettings
from selfsup.data.splits import open_splits, supervised_splits
from selfsup.data.views.labelled import labelled_images
from selfsup.errors import SelfsupError


def paths(images):
    return None if images is None else [images.path(index) for index in range(len(images))]


def chosen(model, data):
    if model == "pretraining":
        splits = open_splits(data)
        return {part: paths(getattr(splits, part)) for part in ("train", "bank", "queries")}
    if model == "classifier":
        return dict(train=paths(labelled_images(data)), val=paths(supervised_splits(data).queries))
    if model == "detector":
        splits, subset = boxes.DetectionSplits(data.source, data), boxes.label_subset
    else:
        splits, subset = masks.SegmentationSplits(data.source, data), masks.label_subset
    train = subset(splits.training(), data.label_fraction, data.split_seed)
    return dict(train=list(train.paths), val=list(splits.validation().paths))


def answer(model, keys):
    try:
        return chosen(model, DataSettings(**keys))
    except SelfsupError as error:
        return {"refused": str(error)}


if __name__ == "__main__":
    asked = json.loads(Path("questions.json").read_text())
    for out, keys in asked["packs"].items():
        pack(keys.pop("source"), out, **keys)
    answers = {name: answer(*question) for name, question in asked["questions"].items()}
    Path("answers.json").write_text(json.dumps(answers))
