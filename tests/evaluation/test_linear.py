from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from selfsup.evaluation import logistic
from selfsup.evaluation.base import Features
from selfsup.evaluation.linear import LinearProbe
from selfsup.evaluation.logistic import Samples, Solver, Standardiser
from selfsup.evaluation.svm import LinearSVM
from tests.blobs import blobs


@pytest.mark.parametrize("cost, weights", [(1e-3, None), (1.0, None), (0.1, "balanced")])
def test_solver_finds_scikit_learns_weights(cost, weights):
    data = blobs()
    labels = data.bank_labels.clamp_max(2) if weights else data.bank_labels
    standardise = Standardiser(data.bank, "cpu")
    solver = Solver(data.bank, len(labels.unique()), standardise, bool(weights))
    samples = Samples(data.bank, labels, torch.arange(300), standardise)
    model = solver.fit([samples], cost, solver.zero(), 500, 1e-6)
    x = StandardScaler().fit_transform(data.bank.double().numpy())
    theirs = LogisticRegression(C=cost, class_weight=weights, tol=1e-9, max_iter=5000)
    theirs.fit(x, labels)
    np.testing.assert_allclose(model.weight, theirs.coef_, atol=0.005 * abs(theirs.coef_).max())


def test_sweep_agrees_with_scikit_learns():
    data = blobs(bank=1200, queries=2000, width=24, noise=2.5)
    probe = LinearProbe(shrink=0, balanced=False)
    scaler = StandardScaler().fit(data.bank.numpy())
    x, y = scaler.transform(data.bank.double().numpy()), data.bank_labels.numpy()
    held = probe.split(data.bank_labels, None, 7) == 0

    def fit(cost, rows):
        return LogisticRegression(C=cost, max_iter=1000).fit(x[rows], y[rows])

    cost = max(probe.costs, key=lambda cost: fit(cost, ~held).score(x[held], y[held]))
    theirs = fit(cost, slice(None)).score(scaler.transform(data.queries.numpy()), data.query_labels)
    scores = probe(data)
    assert held.sum() == 240 and scores["linear_cost"] == cost
    assert scores["linear_top1"] == pytest.approx(100 * theirs, abs=0.3)


def test_cross_validation_is_scikit_learns_and_spares_learned_rows():
    data, groups = blobs(bank=90, classes=3), np.arange(90) // 3
    x, y = StandardScaler().fit_transform(data.bank.double().numpy()), data.bank_labels
    probe = LinearProbe(0.1, shrink=0, balanced=False, tolerance=1e-5)
    head = probe.fit(data.bank, y, 3, groups, learned=groups < 5)
    assert (head.folds[:15] == -1).all() and not np.diff(head.folds.reshape(-1, 3)).any()
    said = np.zeros(90, int)
    for held in (head.folds == fold for fold in range(5)):
        said[held] = LogisticRegression(C=0.1).fit(x[~held], y[~held]).predict(x[held])
    assert head.unseen.logits.argmax(1).tolist() == said[15:].tolist()


def test_a_rare_class_is_found_about_as_often_as_a_common_one():
    torch.manual_seed(0)
    labels, truth = (torch.arange(100) < 10).long(), (torch.arange(2000) < 400).long()
    bank, queries = (0.35 * y[:, None] + torch.randn(len(y), 100) for y in (labels, truth))
    data = Features(queries, truth, bank, labels, ["good", "defect"])
    plain, fair = (LinearProbe(balanced=balanced)(data) for balanced in (False, True))
    assert plain["linear_recall_defect"] < 60 and fair["linear_recall_defect"] > 78
    assert fair["linear_balanced"] > plain["linear_balanced"] and fair["linear_majority"] == 80


@pytest.mark.parametrize("sizes", [(8, 7), (8, 7, 7), (100, 10, 10)])
def test_unequal_classes_that_lie_apart_are_told_apart(sizes):
    torch.manual_seed(0)
    centres = torch.randn(len(sizes), 32)
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    truth = torch.arange(len(sizes)).repeat(20)
    bank, queries = (centres[y] + 0.5 * torch.randn(len(y), 32) for y in (labels, truth))
    data = Features(queries=queries, query_labels=truth, bank=bank, bank_labels=labels)
    assert LinearProbe()(data)["linear_top1"] == LinearSVM()(data)["svm_top1"] == 100


def test_the_queries_do_not_choose_the_cost():
    data = blobs()
    other = replace(data, queries=-data.queries, query_labels=data.query_labels.flip(0))
    assert LinearProbe()(other)["linear_cost"] == LinearProbe()(data)["linear_cost"]


def test_a_streamed_half_precision_bank_scores_the_same(monkeypatch):
    data = blobs()
    data = replace(data, bank=data.bank.half())
    resident = LinearProbe()(replace(data, bank=data.bank.float()))
    monkeypatch.setattr(logistic, "RESIDENT_BYTES", 0)
    assert LinearProbe()(data) == resident


def test_one_image_a_class_and_dead_dimensions():
    bank = torch.cat([torch.eye(3), torch.full((3, 1), 0.1), torch.zeros(3, 1)], 1)
    labels = torch.arange(3)
    data = replace(blobs(), bank=bank, bank_labels=labels, queries=bank + 0.1, query_labels=labels)
    with torch.inference_mode():
        assert LinearProbe()(data)["linear_top1"] == 100


def test_shrinking_tames_a_unit_that_rarely_fires():
    bank = torch.tensor([[3.0, 0.0, 1.0], [-3.0, 0.0, 1.0]]).repeat(15, 1)
    bank[0, 1] = 1e-3
    variances = bank.var(0, correction=0)
    expected = ((variances + variances.mean()) / 2).rsqrt() * torch.tensor([1, 1, 0])
    torch.testing.assert_close(Standardiser(bank, "cpu", 30).scale, expected)
    assert Standardiser(bank, "cpu").scale[1] > 1000
