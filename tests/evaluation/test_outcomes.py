import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import average_precision_score, balanced_accuracy_score
from sklearn.model_selection import LeaveOneGroupOut, cross_val_score
from sklearn.neighbors import KNeighborsClassifier

from selfsup.evaluation import arrays
from selfsup.evaluation.base import Features
from selfsup.evaluation.build import build_evaluators
from selfsup.evaluation.knn import KNN
from selfsup.evaluation.leave_one_out import LeaveOneOut
from selfsup.evaluation.names import main_keys
from selfsup.evaluation.outcomes import (
    accuracy,
    balanced_accuracy,
    compare,
    mean_ratio,
    with_intervals,
)
from tests.blobs import blobs


@given(st.lists(st.booleans(), min_size=2, max_size=300))
def test_an_accuracy_has_wilsons_interval(right):
    expected = stats.binomtest(sum(right), len(right)).proportion_ci(method="wilson")
    assert accuracy(right).interval() == pytest.approx(100 * np.array(expected), abs=1e-6)


def left_out(score, count):
    return [score(np.arange(count)) - score(np.delete(np.arange(count), n)) for n in range(count)]


def test_effects_are_what_leaving_each_image_out_does():
    rng = np.random.default_rng(0)
    labels, guesses = rng.integers(3, size=(2, 60))
    expected = left_out(lambda n: 100 * balanced_accuracy_score(labels[n], guesses[n]), 60)
    assert balanced_accuracy(labels == guesses, labels).effects == pytest.approx(expected)

    parts = rng.integers(50, size=(60, 3))
    wholes = parts + rng.integers(50, size=(60, 3))
    expected = left_out(lambda n: 100 * (parts[n].sum(0) / wholes[n].sum(0)).mean(), 60)
    assert mean_ratio(parts, wholes).effects == pytest.approx(expected)

    truth = rng.random((200, 1)) < 0.3
    scores = (truth + rng.normal(size=truth.shape)).round(1)
    expected = left_out(lambda n: 100 * average_precision_score(truth[n], scores[n]), 200)
    found = arrays.mean_average_precision(torch.tensor(scores), torch.tensor(truth).int(), False)
    assert found.score == pytest.approx(100 * average_precision_score(truth, scores))
    assert np.linalg.norm(found.effects - expected) < 0.15 * np.linalg.norm(expected)


def test_only_resampled_groups_cover_the_truth():
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(20), 15)
    draws = [rng.random(300) < rng.beta(2.4, 0.6, 20)[groups] for _ in range(500)]

    def coverage(groups):
        ends = np.array([accuracy(right, groups).interval() for right in draws])
        return np.mean((ends[:, 0] <= 80) & (ends[:, 1] >= 80))

    assert coverage(None) < 0.7 and 0.92 < coverage(groups) < 0.98


def test_pairs_tell_what_overlapping_intervals_cannot():
    worse = np.arange(200) < 140
    first, second = accuracy(np.arange(200) < 150), accuracy(worse)
    assert first.interval()[0] < second.interval()[1]
    found = compare(first, second)
    assert found.value == 5 and found.low > 0 and found.sureness() > 0.99
    assert compare(accuracy(np.arange(200) < 143), second).low < 0  # three images prove nothing


@pytest.mark.parametrize("size", [1, 4])
def test_leave_one_out_is_scikit_learns(size):
    data, groups = blobs(40, 20, classes=3), np.arange(60) // size
    if size > 1:
        data = dataclasses.replace(data, bank_groups=groups[:40], query_groups=groups[40:])
    oracle = KNeighborsClassifier(20, metric="cosine", weights=lambda d: np.exp(-d / 0.07))
    points, labels = (
        torch.cat(both).numpy()
        for both in ((data.bank, data.queries), (data.bank_labels, data.query_labels))
    )
    expected = cross_val_score(oracle, points, labels, groups=groups, cv=LeaveOneGroupOut())
    assert LeaveOneOut()(data)["knn_loo_top1"] == pytest.approx(100 * expected.mean())


@pytest.mark.parametrize("truth", range(1, 6))
def test_a_class_without_a_vote_is_no_top_five_hit(truth):
    bank = torch.cat([torch.ones(20, 2), -torch.ones(5, 2)])
    labels = torch.tensor([0] * 20 + [1, 2, 3, 4, 5])
    assert KNN()(Features(bank[:1], torch.tensor([truth]), bank, labels))["knn_top5"] == 0


def test_no_score_depends_on_the_order_of_the_classes():
    data, order = blobs(classes=9, noise=0.7), torch.arange(9).flip(0)
    renamed = Features(data.queries, order[data.query_labels], data.bank, order[data.bank_labels])
    for evaluator in build_evaluators([dict(type="KNN", k=3), "LeaveOneOut", "Retrieval"]):
        assert evaluator(data) == evaluator(renamed)


def test_every_accuracy_has_an_interval():
    kinds = ["KNN", "LeaveOneOut", "PerClass", "Retrieval", "LinearProbe", "FewShot", "LinearSVM"]
    for evaluator in build_evaluators(kinds):
        scores = with_intervals(evaluator(blobs(60, 60, classes=6)))
        bare = ("linear_cost", "fewshot_top1_std", "linear_majority", "linear_recall_")
        for key in (key for key in main_keys(scores) if not key.startswith(bare)):
            assert 0 <= scores[f"{key}_low"] <= scores[key] <= scores[f"{key}_high"] <= 100
            assert 1 < scores[f"{key}_high"] - scores[f"{key}_low"] < 35


def test_cross_validation_keeps_a_group_in_one_fold():
    twins = torch.randn(30, 40, generator=torch.Generator().manual_seed(0)).repeat(3, 1)
    labels, groups = torch.arange(90) % 30 % 3, np.arange(90) % 30
    data = Features(twins[60:], labels[60:], twins[:60], labels[:60])
    (evaluator,) = build_evaluators([dict(type="LinearCV", costs=1.0)])
    assert evaluator(data)["linear_cv_top1"] > 90
    data = dataclasses.replace(data, bank_groups=groups[:60], query_groups=groups[60:])
    assert evaluator(data)["linear_cv_top1"] < 55


def test_the_fitted_probe_takes_raw_features():
    data, (probe,) = blobs(60, 60, classes=6), build_evaluators("LinearProbe")
    head = probe.fit(3 + 5 * data.bank, data.bank_labels, 6)
    right = head(3 + 5 * data.queries).argmax(1) == data.query_labels
    assert accuracy(right).score == pytest.approx(probe(data)["linear_top1"])
