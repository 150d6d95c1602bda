"""Do the 95% intervals cover 95%, and how often is a run that did not change called better?

    python benchmarks/intervals.py

Everything is simulated, so the truth is known: it is the score on a very large sample.
"""

import argparse

import numpy as np
import torch

from selfsup.data.targets.boxes import Box, Boxes, LabelledImage
from selfsup.data.targets.detections import Detections
from selfsup.engine.validation.gain import Start
from selfsup.evaluation import outcomes
from selfsup.evaluation.arrays import mean_average_precision
from selfsup.evaluation.base import Features
from selfsup.evaluation.coco import CocoMAP
from selfsup.evaluation.detections import DetectionResults
from selfsup.evaluation.knn import KNN
from selfsup.evaluation.leave_one_out import LeaveOneOut
from selfsup.reports.content import RunContent
from selfsup.reports.verdict import judge

rng = np.random.default_rng(0)
CENTRES = rng.normal(size=(5, 16))
VALIDATIONS = 10


def accuracy(count):
    return outcomes.accuracy(rng.random(count) < 0.87)


def grouped_accuracy(count):
    groups = np.arange(count) // 10
    return outcomes.accuracy(rng.random(count) < rng.beta(4, 1, count)[groups], groups)


def tag_map(count):
    truth = rng.random((count, 5)) < 0.3
    scores = torch.tensor(1.5 * truth + rng.normal(size=truth.shape))
    return mean_average_precision(scores, torch.tensor(truth).int(), eleven_points=False)


def mean_iou(count):
    unions = rng.lognormal(5, 1, (count, 3))
    quality = rng.normal(0.8, 1, (count, 1)) + rng.normal(0, 0.5, (count, 3))
    return outcomes.mean_ratio(unions / (1 + np.exp(-quality)), unions)


def box_map(count):
    """Two classes and five boxes an image. Some images are hard, for all their boxes at once."""
    images, found = [], []
    for number in range(count):
        boxes = rng.uniform(0, 400, (1 + rng.poisson(4), 2))
        boxes, labels = np.hstack([boxes, boxes + 50]), rng.integers(2, size=len(boxes))
        images.append(LabelledImage.of("", number, (500, 500), list(map(Box, labels, boxes))))
        errors = rng.normal(0, rng.uniform(1, 6), (2 * len(boxes), 4))
        errors[len(boxes) :] *= 3
        sure = 1 / (1 + np.abs(errors).mean(1) * rng.lognormal(0, 0.5, len(errors)))
        guesses = np.tile(boxes, (2, 1)) + errors.clip(-24, 24)
        found.append(Detections(guesses, sure, np.tile(labels, 2)))
    truth = Boxes(images, ("a", "b"), (1, 2))
    return CocoMAP()(DetectionResults(truth, found)).outcomes["bbox_mAP"]


def points(count):
    labels = np.arange(count) % len(CENTRES)
    return CENTRES[labels] + 1.5 * rng.normal(size=(count, 16)), torch.tensor(labels)


def knn(evaluator, features, labels, bank):
    features = torch.tensor(features).float()
    data = Features(features[bank:], labels[bank:], features[:bank], labels[:bank])
    return next(iter(evaluator(data).outcomes.values()))


def leave_one_out(count):
    return knn(LeaveOneOut(), *points(count), count // 2)


def coverage(draw, count, trials):
    if draw is leave_one_out:  # it estimates what a bank of this size scores on new images
        truth = np.mean([knn(KNN(), *points(count + 1000), count).score for _ in range(100)])
    else:
        truth = draw(10_000 if draw is box_map else 200_000).score
    low, high = np.array([draw(count).interval() for _ in range(trials)]).T
    return np.mean((low <= truth) & (truth <= high))


def unchanged_run(kind, count):
    """The outcomes of a run whose weights keep changing, but stay equally good."""
    if kind == "leave-one-out kNN":
        features, labels = points(count)
        noisy = (features + 0.7 * rng.normal(size=features.shape) for _ in range(VALIDATIONS + 1))
        return [knn(LeaveOneOut(), each, labels, count // 2) for each in noisy]
    groups = np.arange(count) // (10 if "groups" in kind else 1)
    luck = rng.normal(size=count) + rng.normal(size=(VALIDATIONS + 1, count))[:, groups]
    return [outcomes.accuracy(each < 1, groups) for each in luck]


def false_claims(kind, count, trials):
    """The shares of runs that are called better, and that are either that or told to use best."""
    verdicts = []
    for _ in range(trials):
        found, rows = unchanged_run(kind, count), []
        start = Start.of("knn_top1", found[0])
        for step, each in enumerate(found):
            scores = outcomes.with_intervals({"knn_top1": each})
            scores |= start.gain(scores.outcomes) if step else {}
            rows.append({"epoch": step, "iter": step, **{f"val/{k}": scores[k] for k in scores}})
        verdicts.append(judge(RunContent("run", rows)))
    better = np.array([verdict.outcome == "better" for verdict in verdicts])
    return better.mean(), (better | [verdict.use_best for verdict in verdicts]).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=500)
    parser.add_argument("--images", type=int, nargs="+", default=[50, 200])
    options = parser.parse_args()
    sizes, trials = options.images, options.trials
    head = "".join(f" {count} images |" for count in sizes) + "\n|" + "---|" * (len(sizes) + 1)
    print(f"| Coverage |{head}")
    for draw in (accuracy, grouped_accuracy, leave_one_out, tag_map, box_map, mean_iou):
        cells = (f"{coverage(draw, count, trials):.1%}" for count in sizes)
        print(f"| {draw.__name__} | {' | '.join(cells)} |", flush=True)
    print(f"\n| Called better (or best.pth advised) |{head}")
    for kind in ("accuracy", "accuracy in groups of 10", "leave-one-out kNN"):
        cells = ("{:.1%} ({:.1%})".format(*false_claims(kind, count, trials)) for count in sizes)
        print(f"| {kind} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
