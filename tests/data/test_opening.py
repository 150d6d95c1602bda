"""A source is read once, only as far as it is needed, and never with another's settings."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import selfsup
from selfsup.data import opening
from selfsup.data.batches.boxes import DetectionDataset
from selfsup.data.batches.held_out import HeldOutImages
from selfsup.data.batches.masks import SegmentationDataset
from selfsup.data.dataset import BOXES, MASKS
from selfsup.data.opening import open_dataset, open_splits, with_open_source
from selfsup.data.settings import DataSettings
from selfsup.data.views.dataset import ViewDataset
from selfsup.deploy.onnx.calibration import training_images
from tests.detection_sets import coco_set, scenes, tiny_options, write_coco, write_voc
from tests.mask_sets import mask_set, save
from tests.tiny import write_classes


@pytest.fixture
def reads(monkeypatch):
    sources, read_source = [], opening.read_source

    def counted(source, settings):
        sources.append(source)
        return read_source(source, settings)

    monkeypatch.setattr(opening, "read_source", counted)
    return sources


@pytest.mark.parametrize(
    "command",
    [
        lambda folder: selfsup.select("random:convnet", folder, 2, workers=0),
        lambda folder: selfsup.embed(
            "random:convnet", dict(type="ImageList", path=folder / "a.txt")
        ),
        training_images,
        HeldOutImages,
    ],
)
def test_a_source_is_read_once(tmp_path, reads, command):
    write_classes(tmp_path, (4, 4))
    (tmp_path / "a.txt").write_text("class0/0.png\nclass1/0.png\n")
    command(tmp_path)
    assert len(reads) == 1


def test_a_path_is_read_again_for_other_settings(tmp_path, reads):
    settings = with_open_source(DataSettings(write_classes(tmp_path, (2, 2))))
    assert open_dataset(tmp_path, replace(settings, holdout=0.5)) is settings.source
    assert len(open_dataset(tmp_path, replace(settings, tile=8)).splits["all"]) == 16
    assert len(reads) == 2


def test_splits_that_are_not_used_are_not_read(tmp_path):
    data = coco_set(tmp_path / "set")
    test = write_coco(data / "annotations/instances_test2017.json", data / "test2017", scenes(1))
    test.write_text(test.read_text()[:-1])
    assert open_splits(DataSettings(data)).query_split == "val"

    options = tiny_options(custom_hooks=[])
    run = selfsup.train("fcos", data=data, work_dir=tmp_path / "run", iters=1, cfg_options=options)
    data = data.rename(tmp_path / "other")
    train = data / "annotations/instances_train2017.json"
    train.write_text(train.read_text()[:-1])
    assert "bbox_mAP" in selfsup.evaluate(run.work_dir, data)


@pytest.mark.parametrize("write", [coco_set, mask_set])
def test_training_sets_can_be_sent_to_spawned_workers(tmp_path, write):
    data = DataSettings(write(tmp_path), image_size=32)
    kinds = {MASKS: SegmentationDataset, None: ViewDataset}
    kinds |= {BOXES: DetectionDataset} if write is coco_set else {}
    for targets, kind in kinds.items():
        opened = replace(data, source=open_dataset(tmp_path, data, targets))
        for batches in (kind(data=opened), HeldOutImages(data=opened)):
            again = pickle.loads(pickle.dumps(batches))
            assert np.array_equal(again.images.load(0), batches.images.load(0))


def test_check_names_an_image_that_is_in_two_splits(tmp_path):
    write_voc(tmp_path / "Annotations", tmp_path / "JPEGImages", scenes(3))
    save(tmp_path / "ImageSets/Main/train.txt", "img0\nimg1\n")
    save(tmp_path / "ImageSets/Main/test.txt", "img1\nimg2\n")
    leaks = [leak for leak in selfsup.check(tmp_path)["leaks"] if leak["identical"]]
    assert [leak["path"] for leak in leaks] == [f"{tmp_path}/JPEGImages/img1.png"]
