"""How evaluators are built, and what every feature evaluator promises."""

import math
import pickle
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from selfsup.errors import SelfsupError
from selfsup.evaluation.base import Features, Teacher
from selfsup.evaluation.build import build_evaluators, default_evaluators
from selfsup.registry import EVALUATORS
from tests.blobs import blobs

SPECS = [name for name in EVALUATORS.names() if EVALUATORS.lookup(name).task == "features"]
SPECS[SPECS.index("TeacherAgreement")] = dict(type="TeacherAgreement", teacher="given")
SPECS += [dict(type="KNN", shots=2), dict(type="KNN", k=3, approximate=True)]
every_evaluator = pytest.mark.parametrize("spec", SPECS, ids=str)


def sample(**options):
    data = blobs(**{"bank": 60, "queries": 30, "classes": 5, **options})
    many = torch.stack([data.queries, data.queries + 1, data.queries.flip(1)])
    teachers = {Teacher("given"): data.queries.square()}
    # The queries are the first of the views, so that a test which spoils them spoils both.
    return replace(data, queries=many[0], views=tuple(many[:2]), many_views=many, teachers=teachers)


def random_state():
    return random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().tolist()


@every_evaluator
def test_repeatable_and_without_side_effects(spec):
    (evaluator,), data, before = build_evaluators(spec), sample(), random_state()
    scores = evaluator(data)
    assert random_state() == before
    assert torch.equal(data.bank, sample().bank) and torch.equal(data.queries, sample().queries)
    assert scores == evaluator(data)
    assert all(type(value) is float and math.isfinite(value) for value in scores.values())


@every_evaluator
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_features_that_are_not_finite_give_nan(spec, value):
    (evaluator,), data = build_evaluators(spec), sample()
    keys = evaluator(data).keys()
    data.queries[3, 2] = value
    scores = evaluator(data)
    assert scores.keys() == keys and all(map(math.isnan, scores.values()))


@every_evaluator
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", ["constant", "one class", "tiny"])
def test_degenerate_sets_are_scored(spec, case):
    data = sample(**{"one class": dict(classes=1), "tiny": dict(bank=4, queries=3)}.get(case, {}))
    if case == "constant":
        data = replace(data, bank=torch.ones(60, 16), queries=torch.ones(30, 16))
        data.many_views.fill_(1)
    scores = build_evaluators(spec)[0](data)
    assert scores and all(map(math.isfinite, scores.values()))


def test_defaults():
    keys = [key for evaluator in default_evaluators(True) for key in evaluator(sample())]
    assert keys == ["knn_balanced", "knn_top1", "knn_top5", "rankme", "spread"]
    assert [evaluator.needs for evaluator in default_evaluators(False)] == [frozenset()] * 2


def test_plain_functions():
    def count(data, times=1):
        return {"count": torch.tensor(len(data.queries) * times)}

    plain, configured = build_evaluators([count, dict(type=count, times=2)])
    assert (plain(sample()), configured(sample())) == ({"count": 30}, {"count": 60})
    assert plain.needs == {"labels", "bank"} and not build_evaluators(count, False)[0].needs
    with pytest.raises(SelfsupError, match="must return a dict of numbers"):
        build_evaluators(lambda data: 3)[0](sample())


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("knm", "Did you mean 'KNN'"),
        (3, "An evaluator is"),
        (dict(type="KNN", temprature=1), "Did you mean 'temperature'"),
        (dict(type="KNN", k=0), "'k' of KNN"),
        (dict(type="KNN", k=[]), "'k' of KNN"),
        (dict(type="KNN", approximate=dict(probe=1)), "Did you mean 'probes'"),
        (dict(type="LinearProbe", holdout=1), "below 1"),
        (dict(type="LinearProbe", costs=[1, math.nan]), "'costs'"),
        (lambda: {}, "Cannot call"),
    ],
)
def test_mistakes_are_named(spec, message):
    with pytest.raises(SelfsupError, match=message):
        build_evaluators([spec])


def test_missing_labels_are_explained():
    with pytest.raises(SelfsupError, match="--val-data"):
        build_evaluators("LinearProbe")[0](Features(torch.ones(3, 2)))


def test_a_name_takes_arguments():
    written, stated = build_evaluators(["KNN(k=[1, 3])", dict(type="KNN", k=[1, 3])])
    assert vars(written) == vars(stated) != vars(build_evaluators("KNN")[0])
    for text in ["KNN(", "KNN(3)", "KNN(k=1) + 1", "KNN(**k)"]:
        with pytest.raises(SelfsupError, match="Write it like"):
            build_evaluators(text)
