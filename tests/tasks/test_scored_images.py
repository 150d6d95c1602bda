"""Which images the commands score, and what validation feeds a detector."""

import numpy as np
import pytest
import torch
from PIL import Image

from selfsup.data.dataset import BOXES, LABELS
from selfsup.data.images import ArraySet
from selfsup.data.opening import open_dataset
from selfsup.data.settings import DataSettings
from selfsup.data.targets.boxes import Boxes, LabelledImage
from selfsup.data.targets.detections import Detections
from selfsup.errors import SelfsupError
from selfsup.evaluation.build import build_evaluators
from selfsup.registry import MODELS
from selfsup.storage.preprocessing import Preprocessing
from selfsup.tasks.description import Description
from selfsup.tasks.detection.mistakes import side_by_side
from selfsup.tasks.detection.task import DetectionTask
from selfsup.tasks.features.task import FeatureTask
from selfsup.tasks.inference import infer
from selfsup.tasks.scored_split import ScoredSplit
from selfsup.tasks.validation import TaskPass
from tests.detection_sets import TINY_BACKBONE, scenes, write_coco
from tests.opened_sets import scored
from tests.tiny import write_classes, write_splits


def detector():
    torch.manual_seed(0)
    options = dict(channels=32, head_convs=1, score_threshold=0.0, max_detections=5)
    options |= dict(classes=["a", "b"], preprocessing=dict(image_size=64))
    return MODELS.build(dict(type="FCOS", backbone=TINY_BACKBONE, **options)).eval()


def test_no_split_is_made_up_for_a_model_that_may_have_seen_it(tmp_path):
    data = write_classes(tmp_path / "whole", (5, 5))
    with pytest.raises(SelfsupError, match=r"no split 'val'.*holdout"):
        scored(data, "val", None, LABELS)
    write_classes(tmp_path / "scored/val", (2, 2))
    with pytest.raises(SelfsupError, match="no split 'train'"):
        scored(tmp_path / "scored", "train", None, LABELS)


def test_split_all_is_the_only_labelled_split(tmp_path):
    write_classes(tmp_path / "train", (5, 5))
    (tmp_path / "test").mkdir()
    Image.new("RGB", (16, 16)).save(tmp_path / "test/0.png")
    assert len(scored(tmp_path, "all", None, LABELS)[0]) == 10


def test_split_all_includes_the_run_s_hold_out(tmp_path):
    write_coco(tmp_path / "annotations/instances_train.json", tmp_path / "train", scenes(10))
    choice = ScoredSplit(tmp_path, "all")
    assert len(choice.scored(open_dataset(tmp_path, choice.settings, BOXES))[0]) == 10


def test_bench_refuses_a_split_for_a_backbone_s_score(tmp_path):
    data, model = (
        ScoredSplit(write_splits(tmp_path), "val"),
        Description("backbone", Preprocessing()),
    )
    with pytest.raises(SelfsupError, match="--split does not apply"):
        FeatureTask().workload(model, data, scored=True)
    assert len(FeatureTask().workload(model, data, scored=False).images) == 12


def test_a_set_with_only_a_val_split_can_be_validated_on(tmp_path):
    write_coco(tmp_path / "annotations/instances_val2017.json", tmp_path / "val2017", scenes(3))
    data = DataSettings(source=str(tmp_path))
    assert list(open_dataset(data.source, data, BOXES).splits) == ["val"]
    assert len(TaskPass(DetectionTask(), build_evaluators("CocoMAP"), data).images) == 3


def test_validation_finds_what_evaluate_finds():
    task, model = DetectionTask(), detector()
    images = ArraySet(np.random.default_rng(0).integers(0, 256, (3, 40, 150, 3), np.uint8))
    predictors = task.validation_predictor(model, 2), task.predictor(task.load(model), batch_size=2)
    ours, theirs = ([each.result for each in infer(p, images, workers=0)] for p in predictors)
    assert len(ours) == 3 and all(map(len, ours))
    for one, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(one.boxes, other.boxes, atol=1e-3)
        np.testing.assert_allclose(one.scores, other.scores, atol=1e-5)


def test_a_report_s_boxes_fit_a_narrow_picture():
    truth = Boxes([LabelledImage.of("a.png", 0, (4000, 30), [])], ("ant",), (1,))
    found = Detections(np.array([[0.0, 0, 4000, 30]]), np.ones(1), np.zeros(1, np.int64))
    shown = side_by_side(np.zeros((30, 4000, 3), np.uint8), truth, 0, found, ("ant",))
    height, width = shown.pixels.shape[:2]
    np.testing.assert_allclose(shown.boxes, [[width - 320, 0, width, height]])
