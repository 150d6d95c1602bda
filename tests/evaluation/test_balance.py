import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from selfsup.evaluation import names
from selfsup.evaluation.balance import auroc, balanced_scores
from selfsup.evaluation.base import Features
from selfsup.evaluation.knn import KNN
from selfsup.evaluation.leave_one_out import LeaveOneOut
from selfsup.evaluation.outcomes import balanced_accuracy


@given(st.lists(st.integers(0, 5), min_size=6, max_size=30))
def test_auroc_and_its_effects_are_scikit_learns(values):
    scores, present = np.array(values), np.arange(len(values)) % 3 == 0
    found = auroc(scores, present)
    assert found.score == pytest.approx(100 * metrics.roc_auc_score(present, scores))
    without = 100 * metrics.roc_auc_score(present[1:], scores[1:])
    assert found.effects[0] == pytest.approx(found.score - without, abs=1e-9)


def test_only_unequal_classes_get_balanced_scores():
    torch.manual_seed(0)
    logits, labels = torch.randn(50, 2), (torch.arange(50) < 10).long()
    scores, said = balanced_scores("head0", logits, labels, None, "ab"), logits.argmax(1)
    assert dict(scores) == pytest.approx(
        {
            "head0_balanced": 100 * metrics.balanced_accuracy_score(labels, said),
            "head0_auroc": 100 * metrics.roc_auc_score(labels, logits.softmax(1)[:, 1]),
            "head0_majority": 80,
            "head0_recall_a": 100 * metrics.recall_score(labels, said, pos_label=0),
            "head0_recall_b": 100 * metrics.recall_score(labels, said),
        }
    )
    assert not balanced_scores("head0", logits, torch.arange(50) % 2)


@pytest.mark.parametrize("rare", [0.6, 0.85])
def test_the_interval_holds_when_a_class_has_six_images(rare):
    rng, labels = np.random.default_rng(0), np.arange(100) < 6
    draws = rng.random((400, 100)) < np.where(labels, rare, 0.95)
    ends = np.array([balanced_accuracy(right, labels).interval() for right in draws])
    truth = 50 * (rare + 0.95)
    assert ((ends[:, 0] <= truth) & (truth <= ends[:, 1])).mean() > 0.92


@pytest.mark.parametrize("evaluator, key", [(KNN(), "knn"), (LeaveOneOut(), "knn_loo")])
def test_neighbours_of_a_common_class_do_not_outvote_a_rare_one(evaluator, key):
    torch.manual_seed(0)
    labels = (torch.arange(200) % 20 == 0).long()
    points = 20 + 1.5 * labels[:, None] * torch.tensor([1, -1] * 4) + torch.randn(200, 8)
    scores = evaluator(Features(points[:100], labels[:100], points[100:], labels[100:]))
    assert scores[f"{key}_top1"] == 95 and scores[f"{key}_balanced"] > 80
    assert min(scores, key=names.importance) == f"{key}_balanced"
