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


@pytest.mark.parametrize("cost", [1e-3, 1.0])
def test_solver_finds_scikit_learns_weights(cost):
    data = blobs()
    standardise = Standardiser(data.bank, "cpu")
    solver = Solver(data.bank, 7, standardise)
    samples = Samples(data.bank, data.bank_labels, torch.arange(300), standardise)
    model = solver.fit([samples], cost, solver.zero(), 500, 1e-6)
    x = StandardScaler().fit_transform(data.bank.double().numpy())
    theirs = LogisticRegression(C=cost, tol=1e-9, max_iter=5000).fit(x, data.bank_labels)
    np.testing.assert_allclose(model.weight, theirs.coef_, atol=0.005 * abs(theirs.coef_).max())


def test_sweep_agrees_with_scikit_learns():
    data = blobs(bank=600, queries=2000, width=24, noise=2.5)
    probe = LinearProbe()
    scaler = StandardScaler().fit(data.bank.numpy())
    x, y = scaler.transform(data.bank.double().numpy()), data.bank_labels.numpy()
    fitted, held = (rows.numpy() for rows in probe.split(data.bank_labels))

    def fit(cost, rows):
        return LogisticRegression(C=cost, max_iter=1000).fit(x[rows], y[rows])

    cost = max(probe.costs, key=lambda cost: fit(cost, fitted).score(x[held], y[held]))
    theirs = fit(cost, slice(None)).score(scaler.transform(data.queries.numpy()), data.query_labels)
    scores = probe(data)
    assert scores["linear_cost"] == cost
    assert scores["linear_top1"] == pytest.approx(100 * theirs, abs=0.3)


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
