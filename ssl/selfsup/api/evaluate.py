"""Score a trained model on a data set, or saved detections on their own."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from selfsup.api.arguments import data_keys
from selfsup.data.dataset import BOXES
from selfsup.data.opening import open_dataset
from selfsup.data.targets.detections import read_results
from selfsup.deploy.loading import open_for
from selfsup.storage.outputs import check_output, output_file
from selfsup.storage.run_folder import resolve_checkpoint
from selfsup.tasks.base import task_of
from selfsup.tasks.detection.scores import metrics_for, score_detections
from selfsup.tasks.results import Scores
from selfsup.tasks.scored_split import ScoredSplit
from selfsup.weights.load import weights_name


def score(
    ground_truth: str | Path,
    predictions: str | Path,
    *,
    split: str | None = None,
    metrics: Any = None,
    max_detections: int | None = None,
    cfg_options: Mapping[str, Any] | None = None,
) -> Scores:
    """Score a COCO results file against a COCO, VOC or YOLO set."""
    choice = ScoredSplit(ground_truth, split, None, data_keys(cfg_options))
    truth = choice.scored(open_dataset(choice.data, choice.settings, BOXES))[0].boxes
    evaluators = metrics_for(metrics, truth, max_detections)
    return score_detections(truth, read_results(predictions, truth, choice.settings), evaluators)


def evaluate(
    weights: str | Path,
    data: str | Path,
    *,
    split: str | None = None,
    image_size: int | None = None,
    skip_unreadable: bool = False,
    device: str | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Scores:
    """Accuracy of a classifier, mAP of a detector or mIoU of a segmenter.

    The default split is `val`, else `test`. Of a set with neither, a checkpoint that was trained
    on it is scored on the images that its run held out, and any other model on all of them.

    Args:
        weights: A run, its folder, a checkpoint or an ONNX file.
        cfg_options: Keys of a config's `data` section, such as `{"data.channels": [2, 1, 0]}`.
        options: `batch_size`, and those of the model's task. A detector has `metrics`,
            `save_predictions`, `slicing` and `max_detections`.
    """
    if (target := options.get("save_predictions")) is not None:
        check_output(target, "boxes", data)
    if Path(weights := weights_name(weights)).is_dir():
        weights = resolve_checkpoint(weights)
    stated = {"skip_unreadable_val": skip_unreadable, **data_keys(cfg_options)}
    choice = ScoredSplit(data, split, weights, stated)
    model = open_for(weights, choice.settings, device, image_size)
    task, choice.settings = task_of(model), model.data
    with contextlib.ExitStack() as held:
        if target is not None:
            options["save_predictions"] = held.enter_context(output_file(target, "boxes"))
        return task.evaluate(model, choice, **task.options(task.evaluate, **options))
