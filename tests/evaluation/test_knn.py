from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors
from torch.utils._python_dispatch import TorchDispatchMode

from selfsup.errors import SelfsupError
from selfsup.evaluation import neighbours
from selfsup.evaluation.base import Features
from selfsup.evaluation.knn import KNN, PerClass, Retrieval
from selfsup.evaluation.neighbours import join, nearest
from tests.blobs import blobs


def oracle(data, k, temperature=0.07):
    model = KNeighborsClassifier(
        k, metric="cosine", weights=lambda d: np.exp((1 - d) / temperature)
    )
    return model.fit(data.bank.double().numpy(), data.bank_labels.numpy())


def sharded(evaluator, data, cuts):
    edges = pairwise([0, *sorted(cuts), len(data.bank)])
    parts = [evaluator.search(data.queries, data.bank[a:b], a, "cpu") for a, b in edges]
    return evaluator.merge(parts, replace(data, bank=None))


def test_several_k_agree_with_scikit_learn():
    data = blobs(bank=9000, queries=1100, classes=9, noise=2.5)  # several tiles each way
    scores = KNN(k=[20, 1, 200])(data)
    queries, truth = data.queries.numpy(), data.query_labels.numpy()
    for k, key in [(20, "knn_top1"), (1, "knn_top1_k1"), (200, "knn_top1_k200")]:
        assert scores[key] == pytest.approx(100 * oracle(data, k).score(queries, truth))
    top5 = metrics.top_k_accuracy_score(truth, oracle(data, 200).predict_proba(queries), k=5)
    assert scores["knn_top5_k200"] == pytest.approx(100 * top5)
    assert 20 < scores["knn_top1"] < 80


@given(st.integers(1, 40), st.lists(st.integers(0, 600), max_size=4), st.integers(0, 99))
def test_ties_go_to_the_lower_row_however_the_bank_is_cut(k, cuts, seed):
    generator = torch.Generator().manual_seed(seed)
    distinct = torch.randn(25, 6, generator=generator)
    copies = torch.randint(25, (600,), generator=generator)
    queries = torch.randn(9, 6, generator=generator)
    cosines = torch.cosine_similarity(queries[:, None].double(), distinct.double(), dim=2)
    expected = np.argsort(-cosines[:, copies].numpy(), axis=1, kind="stable")[:, :k]
    bank = distinct[copies]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(neighbours, "BANK_TILE", 128)
        patch.setattr(neighbours, "SLAB_VALUES", 2 * 128 * 256)  # two tiles
        parts = [nearest(queries, bank[a:b], k, a) for a, b in pairwise([0, *sorted(cuts), 600])]
    assert join(parts, k).rows.tolist() == expected.tolist()


@pytest.mark.parametrize("slab", [2**20, neighbours.SLAB_VALUES])
def test_shards_give_the_same_bits_for_nearly_equal_features(monkeypatch, slab):
    monkeypatch.setattr(neighbours, "SLAB_VALUES", slab)
    data = blobs(bank=9000, queries=4200, width=40)
    queries, bank = data.queries + 3000, data.bank + 3000
    whole = nearest(queries, bank, 20)
    edges = pairwise([0, 1, 1, 8500, 9000])
    parts = join([nearest(queries, bank[a:b], 20, a) for a, b in edges], 20)
    assert torch.equal(parts.cosines, whole.cosines) and torch.equal(parts.rows, whole.rows)


@pytest.mark.parametrize("evaluator", [KNN([5, 50]), KNN(1, shots=3), PerClass(), Retrieval()])
def test_scores_do_not_depend_on_shards(evaluator):
    data = blobs()
    assert sharded(evaluator, data, [0, 2, 150, 300]) == evaluator(data)


def test_half_precision_bank_is_never_widened_whole(monkeypatch):
    monkeypatch.setattr(neighbours, "SLAB_VALUES", 2**21)

    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.dtype != torch.float16:
                self.size = max(self.size, result.numel())
            return result

    data = blobs(bank=30_000, queries=50, width=64, noise=4)
    half = replace(data, bank=data.bank.half())
    with Largest() as largest:
        scores = KNN()(half)
    assert largest.size <= 8192 * 64 < data.bank.numel() / 3
    assert scores == KNN()(replace(data, bank=half.bank.float()))


def test_large_k_and_few_classes_are_clamped_and_said_once(capsys):
    data = blobs(bank=12, classes=3)
    scores = [KNN(k=50)(data) for _ in range(3)][-1]
    said = capsys.readouterr().out
    assert said.count("12 images in the bank") == 1
    assert scores == {"knn_top1": KNN(k=12)(data)["knn_top1"], "knn_top5": 100}


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_scale_does_not_matter(scale):
    data = blobs()
    assert KNN()(replace(data, bank=data.bank * scale, queries=data.queries * scale)) == KNN()(data)


def test_a_tiny_temperature_is_the_nearest_neighbour():
    assert KNN(temperature=1e-7)(blobs())["knn_top1"] == KNN(k=1)(blobs())["knn_top1"]


def test_nan_in_one_shard_reaches_the_score():
    data = blobs()
    data.bank[299, 0] = torch.nan
    assert np.isnan(sharded(KNN(), data, [100, 298])["knn_top1"])


def test_shots_keep_that_many_of_each_class():
    # Every image is equally near, so the class with more of them in the bank wins, and a tie loses.
    labels = torch.tensor([0] * 9 + [1] * 2)
    data = Features(torch.ones(1, 2), torch.tensor([0]), torch.ones(11, 2), labels)
    assert [KNN(shots=shots)(data)["knn_top1"] for shots in (2, 3)] == [0, 100]


def test_per_class_agrees_with_scikit_learn():
    data = blobs()
    guesses = oracle(data, 20).predict(data.queries.numpy())
    scores = PerClass()(data)
    recalls = metrics.recall_score(data.query_labels, guesses, average=None)
    assert [scores[f"class_top1_{name}"] for name in data.classes] == pytest.approx(100 * recalls)
    balanced = metrics.balanced_accuracy_score(data.query_labels, guesses)
    assert PerClass(each_class=False)(data) == {"balanced_accuracy": pytest.approx(100 * balanced)}


def test_retrieval_agrees_with_scikit_learn():
    data = blobs()
    search = NearestNeighbors(metric="cosine").fit(data.bank.numpy())
    for k in (1, 5, 10):
        rows = search.kneighbors(data.queries.numpy(), k, return_distance=False)
        hits = [label in data.bank_labels[row] for label, row in zip(data.query_labels, rows)]
        assert Retrieval()(data)[f"recall_at_{k}"] == pytest.approx(100 * np.mean(hits))


def test_multi_label_votes():
    bank, labels = torch.eye(2), torch.tensor([[1, 0], [0, 1]], dtype=torch.int8)
    queries = torch.tensor([[1, 0.1], [0.1, 1]])
    assert KNN(k=2)(Features(queries, labels, bank, labels)) == {"knn_mAP": 100}
    assert KNN(k=2)(Features(queries, labels.flip(0), bank, labels)) == {"knn_mAP": 50}
    with pytest.raises(SelfsupError, match="one label an image"):
        Retrieval()(Features(queries, labels, bank, labels))


def test_approximate_index_reports_its_true_recall(capfd):
    data = blobs(bank=3000, queries=100, width=32, noise=3)
    exact = NearestNeighbors(metric="cosine").fit(data.bank.numpy())
    wanted = exact.kneighbors(data.queries.numpy(), 20, return_distance=False)
    rough = KNN(approximate=dict(probes=2, dimensions=8))
    found = rough.index.nearest(data.queries, data.bank, 20).rows.tolist()
    recall = 100 * np.mean([len(set(a) & set(b)) / 20 for a, b in zip(found, wanted)])
    assert 10 < recall < 90 and rough(data)["knn_index_recall"] == pytest.approx(recall)
    thorough = sharded(KNN(approximate=dict(probes=999)), data, [5, 1400])
    assert thorough == {**KNN()(data), "knn_index_recall": 100}
    assert capfd.readouterr() == ("", "")


def test_approximate_search_fills_rows_from_small_cells():
    data = blobs(bank=400)
    index = KNN(approximate=dict(lists=200, probes=1)).index
    found = index.nearest(data.queries, data.bank, 30, offset=7)
    assert torch.equal(found.rows, nearest(data.queries, data.bank, 30, offset=7).rows)
