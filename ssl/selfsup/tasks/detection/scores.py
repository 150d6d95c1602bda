"""Detections scored against the ground truth, with the tables and plots that explain the scores."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from selfsup.data.targets.boxes import Boxes
from selfsup.data.targets.detections import Detections
from selfsup.errors import SelfsupError
from selfsup.evaluation.base import Evaluator
from selfsup.evaluation.build import build_evaluators
from selfsup.evaluation.detections import ClassScores, DetectionResults
from selfsup.evaluation.outcomes import Measured, with_intervals
from selfsup.tasks.detection.precision_recall import plot_precision_recall
from selfsup.tasks.results import Scores, Table

_SHORT_NAMES = {"coco": "CocoMAP", "voc": "VocMAP"}
_TITLES = {"bbox": "Boxes at IoU 0.5", "segm": "Masks at IoU 0.5", "voc": "Boxes, by VOC's rules"}
_COLUMNS = (
    ("AP", "mAP"), ("AP50", "mAP_50"), ("AP75", "mAP_75"),
    ("AP small", "mAP_s"), ("medium", "mAP_m"), ("large", "mAP_l"),
)  # fmt: skip


class DetectionScores(Scores):
    """Scores from 0 to 1. COCO's are -1 where there is nothing to find.

    Attributes:
        per_class: `per_class[metric][class name]`.
        boxes: The number of ground-truth boxes of each class.
    """

    per_class: dict[str, dict[str, ClassScores]] = {}
    boxes: dict[str, int] = {}

    def tables(self) -> list[Table]:
        tables, rest = [], dict(self)
        if kinds := [kind for kind in ("bbox", "segm") if f"{kind}_mAP" in self]:
            recalls = [key[5:] for key in self if key.startswith(f"{kinds[0]}_AR_")]
            sizes = {"AR_s": "AR small", "AR_m": "medium", "AR_l": "large"}
            columns = [*_COLUMNS, *((sizes.get(key, key.replace("_", "")), key) for key in recalls)]
            rows = [[kind, *(_cell(rest.pop(f"{kind}_{k}")) for _, k in columns)] for kind in kinds]
            tables.append([["", *(title for title, _ in columns)], *rows])
        shown = [key for key in self if key in rest or f"{key}_low" in self]
        if others := self.rows(shown, digits=3):
            tables.append(others)
        if self.per_class:
            header = ["class", "boxes"]
            lines = {name: [name, f"{count:,}"] for name, count in self.boxes.items() if count}
            for kind, classes in self.per_class.items():
                for key in next(iter(classes.values())).scores if classes else ():
                    header.append(f"{kind} {key.replace('_11', ' 11-').replace('_', '')}")
                    for name, line in lines.items():
                        line.append(_cell(classes[name].scores[key] if name in classes else -1))
            tables.append([header, *lines.values()])
        return tables

    def write_plots(self, folder: Path) -> list[Path]:
        """Write one precision-recall plot for each metric."""
        return [
            plot_precision_recall(
                classes, _TITLES.get(kind, kind), Path(folder, f"precision_recall_{kind}.png")
            )
            for kind, classes in self.per_class.items()
        ]


def metrics_for(metrics: Any, truth: Boxes, limit: int | None = None) -> list[Evaluator]:
    if metrics is None:
        metrics = ["coco", "voc"] if truth.format == "voc" else ["coco"]
    specs = metrics if isinstance(metrics, list | tuple) else [metrics]
    names = dict[str, Any](_SHORT_NAMES)
    if limit is not None:
        names["coco"] = names["CocoMAP"] = {"type": "CocoMAP", "max_detections": limit}
    built = build_evaluators([names.get(s, s) if isinstance(s, str) else s for s in specs])
    for spec, evaluator in zip(specs, built):
        if evaluator.task != "detections":
            raise SelfsupError(
                f"{getattr(spec, '__name__', spec)} does not score detections. Use coco or voc, "
                "or give your own metric the attribute task = 'detections'."
            )
    if any("labels" in evaluator.needs for evaluator in built):
        truth.require_boxes("score")
    return built


def score_detections(
    truth: Boxes, detections: Sequence[Detections], metrics: Any = None
) -> DetectionScores:
    """Score one `Detections` for each image of `truth`, with labels that index its classes.

    `metrics` are evaluators as in ValidateHook. By default COCO's, and for a VOC set VOC's too.
    """
    results, measured = DetectionResults(truth, detections), Measured()
    for evaluator in metrics_for(metrics, truth):
        measured |= evaluator(results)
    scores = DetectionScores(with_intervals(measured))
    scores.about = f"{len(truth):,} images of {truth.name}"
    scores.per_class, scores.class_metric = results.per_class, "Box AP"
    scores.class_scores = {k: v.scores["AP"] for k, v in results.per_class.get("bbox", {}).items()}
    scores.boxes = dict(zip(truth.classes, truth.class_counts().tolist()))
    return scores


def _cell(value: float) -> str:
    return "-" if value == -1 else f"{value:.3f}"
