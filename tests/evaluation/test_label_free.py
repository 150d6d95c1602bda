import numpy as np
import pytest
import scipy.linalg
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import pdist
from scipy.stats import entropy
from sklearn.datasets import load_digits
from sklearn.preprocessing import normalize

import selfsup
from selfsup.evaluation.base import Features
from selfsup.evaluation.collapse import collapse_warning
from selfsup.evaluation.label_free import Alignment, LiDAR, RankMe, Spread, Uniformity, ViewMatch
from selfsup.models.build import build_backbone


def default_scores(features):
    return {**RankMe()(Features(features)), **Spread()(Features(features))}


@given(st.integers(5, 700), st.integers(1, 40), st.integers(0, 99))
def test_scores_follow_their_formulas(count, width, seed):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(0.5, rng.random(width), (2, count, width)).astype(np.float32)
    data = Features(torch.from_numpy(x), views=(torch.from_numpy(x), torch.from_numpy(y)))
    singular = np.linalg.svd(x.astype(float), compute_uv=False)
    x, y = normalize(x.astype(float)), normalize(y.astype(float))
    expected = {
        "rankme": np.exp(entropy(singular)),
        "spread": x.std(0).mean() * width**0.5,
        "uniformity": np.log(np.exp(-2 * pdist(x, "sqeuclidean")).mean()),
        "alignment": ((x - y) ** 2).sum(1).mean(),
    }
    scores = RankMe()(data) | Spread()(data) | Uniformity()(data) | Alignment()(data)
    assert scores == pytest.approx(expected, rel=1e-4, abs=1e-5)


def test_rankme_counts_equal_directions():
    assert RankMe()(Features(torch.eye(64)[:5].repeat(1000, 1)))["rankme"] == pytest.approx(5, 1e-3)


@pytest.mark.parametrize(
    "features",
    [
        torch.zeros(50, 8),
        torch.arange(512.0).expand(50, 512),
        1 + 1e-4 * torch.eye(50),
        torch.linspace(-1, 1, 50)[:, None] * torch.ones(8),
    ],
    ids=["zero", "constant", "nearly constant", "a line"],
)
def test_collapse_is_warned_of(features):
    scores = default_scores(features)
    assert "collapsed" in collapse_warning(scores)
    assert collapse_warning({f"val/mine/{key}": value for key, value in scores.items()})


@pytest.mark.parametrize("name", ["convnet", "resnet18", "resnet50", "vit_tiny"])
def test_an_untrained_net_has_not_collapsed(name):
    torch.manual_seed(0)
    digits = torch.from_numpy(load_digits().images[:24]).float()[:, None] / 16
    images = torch.nn.functional.interpolate(digits, size=32).expand(-1, 3, -1, -1)
    with torch.no_grad():
        scores = default_scores(build_backbone(name).eval()((images - 0.45) / 0.225))
    assert collapse_warning(scores) is None, scores


def test_one_image_is_not_a_collapse():
    scores = default_scores(torch.ones(1, 8))
    assert np.isnan(list(scores.values())).all() and collapse_warning(scores) is None


def test_lidar_is_the_papers_formula():
    rng = np.random.default_rng(0)
    views = rng.normal(size=(1, 30, 12)) * np.arange(12) + rng.normal(size=(8, 30, 12))
    within = np.mean([np.cov(views[:, n].T) for n in range(30)], 0)
    whiten = scipy.linalg.fractional_matrix_power(within, -0.5)
    values = np.linalg.eigvalsh(whiten @ np.cov(views.mean(0).T) @ whiten)

    def lidar(views):
        return LiDAR(delta=1e-9)(Features(views[0], many_views=views))["lidar"]

    expected = np.exp(scipy.stats.entropy(values))
    assert lidar(torch.tensor(views)) == pytest.approx(expected, rel=1e-4)
    assert lidar(torch.tensor(views) * 1e-8) == pytest.approx(expected, rel=1e-4)
    assert lidar(torch.ones(8, 30, 12)) == 0


def test_views_and_teachers_reach_their_evaluators(splits):
    def shapes(data):
        same = (data.many_views[:, None] == data.many_views).all(3).all(2).sum()
        return {"views": len(data.many_views), "images": data.many_views.shape[1], "same": same}

    def scores(weights):
        teacher = dict(type="TeacherAgreement", teacher="random:convnet", image_size=16, k=3)
        chosen = ["LiDAR", "ViewMatch", teacher, shapes]
        options = dict(workers=0, cfg_options={"data.crop_ratio": 1.0})
        return selfsup.probe(weights, splits, evaluators=chosen, **options)

    own, other = scores("random:convnet"), scores("random:resnet18")
    assert (own["views"], own["images"], own["same"]) == (8, 12, 8)
    assert own["teacher_agreement"] == 100 > other["teacher_agreement"]
    assert 1 < own["lidar"] <= 11 and 0 < own["view_match"] < 100


def test_view_match_counts_ties_as_misses():
    views = torch.eye(4).repeat(8, 1, 1)
    views[:, 3] = views[:, 2]
    assert ViewMatch()(Features(views[0], many_views=views)) == {"view_match": 50}
