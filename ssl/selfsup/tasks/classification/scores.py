"""A classifier's scores on labelled images, with classes matched by name."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from selfsup.console import warn_once
from selfsup.data.dataset import class_counts
from selfsup.data.images import ImageSet
from selfsup.errors import SelfsupError
from selfsup.evaluation.arrays import average_precision, class_outcomes
from selfsup.evaluation.balance import auroc, majority
from selfsup.evaluation.calibration import calibration_error
from selfsup.evaluation.leave_one_out import widened
from selfsup.evaluation.outcomes import Measured, balanced_accuracy, with_intervals
from selfsup.tasks.classification.decisions import Decider, probabilities
from selfsup.tasks.classification.sheets import plot_confusion, write_sheet
from selfsup.tasks.classification.spreadsheet import text_cell, write_csv
from selfsup.tasks.results import Scores, Table

_MISTAKES = 48
_PRINTED_CLASSES, _PRINTED_CONFUSION = 40, 12


class Mistake(NamedTuple):
    """With several labels an image, `predicted` is empty for a miss and `label` for a false hit."""

    path: str
    label: str
    predicted: str
    score: float


class ClassifierScores(Scores):
    """Percentages.

    Attributes:
        per_class: `images`, `precision`, `recall`, `f1` and, with several labels, `AP` by class.
        confusion: Counts by (true, predicted) class, in the order of `classes`. With several
            labels an image it is None.
        mistakes: The most confident wrong answers, worst first.
    """

    images = 0
    classes: Sequence[str] = ()
    per_class: dict[str, dict[str, float]] = {}
    confusion: np.ndarray | None = None
    mistakes: Sequence[Mistake] = ()
    _wrong: ImageSet

    def tables(self) -> list[Table]:
        columns = ["precision", "recall", "f1", *(["AP"] if self.confusion is None else [])]
        names = list(self.per_class)
        title = "class"
        if len(names) > _PRINTED_CLASSES:
            names = sorted(names, key=lambda name: self.per_class[name]["f1"])[:_PRINTED_CLASSES]
            title = f"the {_PRINTED_CLASSES} worst classes"
        by_class = [[title, "images", *columns]]
        for name in names:
            own = self.per_class[name]
            cells = [f"{own[key]:.1f}" if key in own else "-" for key in columns]
            by_class.append([name, f"{own['images']:.0f}", *cells])
        tables = [self.rows([key for key in self if not key.startswith("class_")]), by_class]
        if self.confusion is not None and len(self.classes) <= _PRINTED_CONFUSION:
            numbers = [str(number + 1) for number in range(len(self.classes))]
            rows = zip(numbers, self.classes, self.confusion.tolist())
            body = [[f"{number} {name}", *map(str, row)] for number, name, row in rows]
            tables.append([["true \\ predicted", *numbers], *body])
        return tables

    def write_plots(self, folder: Path) -> list[Path]:
        """Write the confusion matrix, as a picture and a table, and the worst mistakes."""
        written = []
        if self.confusion is not None:
            table = Path(folder, "confusion.csv")
            rows = zip(map(text_cell, self.classes), self.confusion.tolist())
            write_csv(table, ["true", *self.classes], ([name, *row] for name, row in rows))
            picture = plot_confusion(self.confusion, self.classes, Path(folder, "confusion.png"))
            written += [picture, table]
        if self.mistakes:
            captions = [
                f"{Path(path).name}\nis {label or 'not ' + said}\n"
                f"said {said or 'not ' + label} {score:.2f}"
                for path, label, said, score in self.mistakes
            ]
            written.append(write_sheet(self._wrong, captions, Path(folder, "mistakes.png")))
        return written


class Accuracy:
    """Matches the classes of `images` to a model's by name, and scores its logits.

    The answers are those of `decider`, if it has thresholds.
    """

    def __init__(
        self, images: ImageSet, classes: Sequence[str], decider: Decider | None = None
    ) -> None:
        assert images.labels is not None
        self._images, self._labels = images, images.labels
        self._decider = decider if decider and decider.thresholds else None
        self._classes = list(dict.fromkeys([*classes, *images.classes]))
        places = {name: index for index, name in enumerate(self._classes)}
        self._table = np.array([places[name] for name in images.classes])
        present = np.flatnonzero(class_counts(images))
        if unknown := [images.classes[c] for c in present if self._table[c] >= len(classes)]:
            text = f"The classifier does not know {', '.join(unknown[:10])}"
            if len(unknown) == len(present):
                raise SelfsupError(
                    f"{text}. Its classes, matched by name: {', '.join(classes[:10])}."
                )
            single = self._labels.ndim == 1
            warn_once(f"{text}: {'their images count as wrong' if single else 'mAP omits them'}.")

    def explained(self, logits: Tensor, widen: bool = False) -> ClassifierScores:
        """The scores of the images' `logits`. Cross-validated ones need `widen`."""
        scores = ClassifierScores()
        scores.images, scores.classes, scores.per_class = len(logits), self._classes, {}
        explain = self._one_label if self._labels.ndim == 1 else self._several_labels
        overall, wrong = explain(scores, logits.float(), self._labels, self._images.groups)
        scores |= with_intervals(widened(overall) if widen else overall)
        wrong = sorted(wrong, key=lambda mistake: -mistake[3])[:_MISTAKES]
        scores._wrong = self._images.subset([row for row, *_ in wrong])
        scores.mistakes = [
            Mistake(scores._wrong.path(place), *rest) for place, (_, *rest) in enumerate(wrong)
        ]
        for name, own in scores.per_class.items():
            scores.update({f"class_{key}_{name}": own[key] for key in own if key != "images"})
        key = "recall" if self._labels.ndim == 1 else "AP"
        scores.class_metric = f"Each class's {key}"
        scores.class_scores = {
            name: own[key] for name, own in scores.per_class.items() if key in own
        }
        return scores

    def _one_label(
        self, scores: ClassifierScores, logits: Tensor, labels: np.ndarray, groups: Any
    ) -> tuple[Measured, list[Any]]:
        truth, names = self._table[labels], self._classes
        chances, ranked = probabilities(logits.numpy(), False), logits
        if self._decider:
            ranked = logits.masked_fill(torch.from_numpy(self._decider.given(chances)), math.inf)
        said = ranked.argmax(1).numpy()
        sure = chances[np.arange(len(said)), said]
        right = (said == truth) & ~np.isnan(sure)
        overall = Measured(class_outcomes(ranked, torch.from_numpy(truth), groups))
        overall |= {"majority": majority(truth)}
        overall |= {"balanced_accuracy": balanced_accuracy(right, truth, groups)}
        if logits.shape[1] == 2 and set(truth) == {0, 1}:
            overall |= {"auroc": auroc(logits[:, 1] - logits[:, 0], truth == 1, groups)}
        matrix = scores.confusion = np.zeros((len(names), len(names)), np.int64)
        np.add.at(matrix, (truth, said), 1)
        hits = np.bincount(truth[right], minlength=len(names)).tolist()
        for name, *counts in zip(names, hits, matrix.sum(1).tolist(), matrix.sum(0).tolist()):
            if any(counts):
                scores.per_class[name] = _class_scores(*counts)
        overall["macro_f1"] = _mean_f1(scores)
        overall["calibration_error"] = calibration_error(sure, right)
        return overall, [
            (row, names[truth[row]], names[said[row]], float(sure[row]))
            for row in np.flatnonzero(~right)
        ]

    def _several_labels(
        self, scores: ClassifierScores, logits: Tensor, labels: np.ndarray, groups: Any
    ) -> tuple[Measured, list[Any]]:
        known = self._table < logits.shape[1]
        columns, truth = self._table[known], labels[:, known]
        names = [self._classes[column] for column in columns]
        chances = probabilities(logits.numpy(), True)
        given = self._decider.given(chances) if self._decider else chances >= 0.5
        chances, present, counted = chances[:, columns], truth == 1, truth >= 0
        said = given[:, columns] & counted
        totals = (part.sum(0).tolist() for part in (said & present, present, said))
        for place, (name, *counts) in enumerate(zip(names, *totals)):
            if any(counts):
                scores.per_class[name] = _class_scores(*counts)
            if counts[1]:
                own, wanted = logits[:, columns[place]], torch.from_numpy(truth[:, place])
                area = average_precision(own, wanted, False) if own.isfinite().all() else math.nan
                scores.per_class[name]["AP"] = 100 * area
        overall = Measured(class_outcomes(logits[:, columns], torch.from_numpy(truth), groups))
        overall["macro_f1"] = _mean_f1(scores)
        overall["calibration_error"] = calibration_error(chances[counted], present[counted])
        errors = np.abs(chances - present) * (said != present)
        return overall, [
            (row, *((names[c], "") if present[row, c] else ("", names[c])), float(errors[row, c]))
            for row, c in enumerate(errors.argmax(1))
            if errors[row, c] > 0
        ]


def _class_scores(hits: int, present: int, said: int) -> dict[str, float]:
    """Without images of the class there is no recall, and without predictions no precision."""
    shares = {
        "precision": (hits, said),
        "recall": (hits, present),
        "f1": (2 * hits, present + said),
    }
    return {"images": present} | {key: 100 * a / b for key, (a, b) in shares.items() if b}


def _mean_f1(scores: ClassifierScores) -> float:
    values = [own["f1"] for own in scores.per_class.values()]
    return sum(values) / len(values) if values else math.nan
