import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.hooks import Hook
from PIL import Image
from torch.nn import functional as F

import selfsup
from selfsup.errors import SelfsupError
from selfsup.evaluation.linear import LinearProbe
from selfsup.tasks.classification import spreading
from selfsup.tasks.classification.spreading import neighbours, spread, surest
from selfsup.tasks.classification.trials import Trials
from tests.processes import on_processes
from tests.tiny import assert_same_state, last_checkpoint, write_classes

WEIGHTS = "random:convnet"


def test_spreading_reaches_zhous_closed_form():
    torch.manual_seed(0)
    graph, labels = neighbours(torch.randn(40, 6), 4), torch.tensor([0, 1, 2, 1])
    opinions = torch.randn(40, 3).softmax(1)
    edges = torch.zeros(40, 40).scatter(1, graph.rows, graph.cosines.clamp_min(0) ** 3)
    edges = edges + edges.T
    edges /= (edges.sum(0) * edges.sum(1, keepdim=True)).sqrt()
    sources = torch.cat([10.0 * F.one_hot(labels), opinions[4:]])
    exact = F.normalize(torch.linalg.solve(torch.eye(40) - 0.6 * edges, sources), p=1)
    found = spread(graph, opinions, labels, 0.6)
    torch.testing.assert_close(found[4:], exact[4:], atol=1e-3, rtol=0)
    assert torch.equal(found[:4], F.one_hot(labels).float())


@pytest.mark.parametrize("exact", [1000, 10])
def test_no_image_is_its_own_neighbour_even_among_copies(exact, monkeypatch):
    monkeypatch.setattr(spreading, "_EXACT", exact)
    rows = neighbours(torch.randn(10, 8).repeat(12, 1), 5).rows
    own = torch.arange(120)[:, None]
    assert rows.shape == (120, 5) and (rows != own).all() and (rows % 10 == own % 10).all()


def test_unequal_classes_keep_their_sizes_and_strangers_are_left_out():
    torch.manual_seed(0)
    sizes = torch.tensor([500, 80, 20, 100])
    truth = torch.cat([torch.arange(3).repeat(5), torch.repeat_interleave(sizes)])
    features = torch.eye(32)[truth] + 0.2 * torch.randn(len(truth), 32)
    labels, truth = truth[:15], truth[15:]
    opinions = LinearProbe().fit(features[:15], labels, 3)(features).softmax(1)
    chances = spread(neighbours(features, 10), opinions, labels, 0.85)
    said, known = chances[15:].argmax(1), truth < 3
    assert (said == truth)[known].float().mean() > 0.95
    assert said[known].bincount().tolist() == pytest.approx([500, 80, 20], rel=0.4)
    chosen = surest(chances[15:], 0.7)
    assert chosen[known].float().mean() > 2 * chosen[~known].float().mean()


def test_each_class_gives_its_own_surest_share():
    first = torch.tensor([0.99, 0.4, 0.9, 0.95, 0.45, 0.8])
    assert surest(torch.stack([first, 1 - first], 1), 0.5).tolist() == [1, 1, 0, 1, 0, 0]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("few")
    write_classes(root / "pool", [20, 20, 20], seed=2)
    write_classes(root / "labelled/train", [4, 4, 4])
    write_classes(root / "labelled/val", [8, 8, 8], seed=1)
    return root


def selftrain(root, work_dir, options=None, **arguments):
    arguments = {"data": root / "pool", "val_data": root / "labelled", "epochs": 3, **arguments}
    return selfsup.train(
        "selftrain",
        work_dir=work_dir,
        weights=WEIGHTS,
        batch_size=16,
        workers=0,
        device="cpu",
        cfg_options={"report": False, **(options or {})},
        **arguments,
    )


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    return selftrain(data, tmp_path_factory.mktemp("run"))


def test_it_starts_as_the_probe_and_delivers_the_better_model(run, data, tmp_path):
    probe = selfsup.probe(WEIGHTS, data / "labelled", evaluators=["LinearProbe"])["linear_top1"]
    assert run.history[0]["val/head0_top1"] == run.scores["probe_top1"] == pytest.approx(probe)
    assert run.history[-1]["val/selftrain_top1"] == run.scores["selftrain_top1"]
    better = probe if run.scores["probe_kept"] else run.scores["selftrain_top1"]
    for model in (run, selfsup.export(run, tmp_path / "model.onnx")):
        assert selfsup.evaluate(model, data / "labelled")["top1"] == pytest.approx(better)


def test_its_backbone_is_never_scored_on_the_labels_that_it_learned(run, data):
    assert "knn_loo_top1" in selfsup.probe(WEIGHTS, data / "labelled")
    assert not {"knn_loo_top1", "linear_cv_top1"} & selfsup.probe(run, data / "labelled").keys()


class Spoil(Hook):
    def after_train_iter(self, runner, *_, **__):
        runner.module.head.weight.detach().zero_()


@pytest.mark.parametrize("more", [[], [{"type": "EMAHook", "decay": 0.1}]])
def test_a_better_probe_is_what_the_user_gets(data, tmp_path, caplog, more):
    run = selftrain(data, tmp_path, {"report": not more}, epochs=1, hooks=[Spoil(), *more])
    assert run.scores["selftrain_top1"] < run.scores["probe_top1"] == run.scores["head0_top1"]
    assert selfsup.evaluate(run, data / "labelled")["top1"] == run.scores["probe_top1"]
    assert "the result is the probe" in caplog.text
    assert run.verdict.last == run.scores["selftrain_top1"]  # the curve does not recover
    assert more or "selftrain_top1" in (tmp_path / "report.html").read_text()


def test_neither_held_out_labels_nor_the_pools_own_reach_training(run, data, tmp_path):
    changed = Path(shutil.copytree(data, tmp_path / "data"))
    for number in range(3):
        (changed / f"pool/class{number}").rename(changed / f"pool/other{number}")
    (changed / "labelled/val/class0").rename(changed / "swap")
    (changed / "labelled/val/class1").rename(changed / "labelled/val/class0")
    (changed / "swap").rename(changed / "labelled/val/class1")
    other = selftrain(changed, tmp_path / "run")
    assert other.scores["probe_top1"] != run.scores["probe_top1"]
    moments = [last_checkpoint(each)["optimizer"]["state"] for each in (run, other)]
    torch.testing.assert_close(*moments, rtol=0, atol=0)


def test_a_resumed_run_ends_the_same(run, data, tmp_path):
    selftrain(data, tmp_path, {"train_cfg.stop_at_iter": 6})
    assert selftrain(data, tmp_path, resume=True).scores == run.scores
    assert_same_state(run, tmp_path)


@pytest.fixture(scope="module")
def few(data):
    """Labels inside a pool that has an unreadable image. One class is rare."""
    pool = Path(shutil.copytree(data / "pool", data / "few/pool"))
    (pool / "class0/broken.png").write_bytes(b"no picture")
    rows = [f"pool/class{c}/{i}.png,kind{c}" for c, n in enumerate([14, 10, 6]) for i in range(n)]
    (pool.parent / "labelled.csv").write_text("\n".join(["path,label", *rows]))
    return pool.parent


def cross_validated(few, work_dir, options=None, **arguments):
    arguments = {"val_data": few / "labelled.csv", "epochs": None, "iters": 25, **arguments}
    return selftrain(few, work_dir, options, **arguments)


class Watch(Hook):
    """Notes, for each step, which labels it can learn and the weights that it starts from."""

    def before_run(self, runner):
        self.given, self.weights = [], []

    def before_train_iter(self, runner, *_, **__):
        self.given.append(runner.module.targets[:30].any(1))
        self.weights.append(next(runner.module.backbone.parameters()).detach().clone())


@pytest.fixture(scope="module")
def watched(few, tmp_path_factory):
    options, watch = {"adapt": False, "report": True}, Watch()
    return cross_validated(few, tmp_path_factory.mktemp("cv"), options, hooks=[watch]), watch


def test_each_label_is_hidden_from_one_trial_and_then_all_are_learned(watched):
    given, weights = torch.stack(watched[1].given), watched[1].weights
    assert ((~given[:10:2]).sum(0) == 1).all() and given[10:].all()
    restarts = [step for step in range(25) if torch.equal(weights[step], weights[0])]
    assert restarts == [0, 2, 4, 6, 8]


def test_few_labels_are_reported_by_their_cross_validated_scores(watched, few, tmp_path):
    run, labels = watched[0], few / "labelled.csv"
    probe = selfsup.probe(WEIGHTS, labels, evaluators=["LinearCV"])
    start, _ = (row for row in run.history if "val/head0_balanced" in row)
    assert start["val/head0_balanced"] == run.scores["probe_balanced"]
    assert run.scores["probe_balanced"] == pytest.approx(probe["linear_cv_balanced"])
    assert run.verdict.monitor == "head0_balanced"
    for words in ("learned from all 30 labels", "% of kind2", "commonest answer would score 47%"):
        assert words in str(run.verdict)
    assert "Predictions" in (run.work_dir / "report.html").read_text()
    scores = selfsup.evaluate(run, labels)
    assert "cross-validated" in scores.about
    assert scores["balanced_accuracy"] == pytest.approx(run.scores["head0_balanced"])
    with pytest.raises(SelfsupError, match="cross_validate=False"):
        cross_validated(few, tmp_path, {"custom_hooks": [{"type": "ValidateHook"}]})


def test_a_run_that_resumes_inside_a_trial_ends_the_same(watched, few, tmp_path):
    cross_validated(few, tmp_path, {"adapt": False, "train_cfg.stop_at_iter": 5})
    assert cross_validated(few, tmp_path, {"adapt": False}, resume=True).scores == watched[0].scores
    assert_same_state(watched[0], tmp_path)


@pytest.mark.parametrize("step", [3, 8])
def test_a_run_resumes_after_its_pool_has_grown(few, tmp_path, step):
    few = Path(shutil.copytree(few, tmp_path / "data"))
    cross_validated(few, tmp_path / "run", {"train_cfg.stop_at_iter": step}, iters=13)
    write_classes(few / "pool/a_new", [1], seed=7)
    run = cross_validated(few, tmp_path / "run", iters=13, resume=True)
    pool = last_checkpoint(run)["resume"]["hooks"]["SelfTrainHook.1"]["pool"]
    assert run.history[-1]["iter"] == 13 and pool["seen"][30:].any(1).sum() == 58
    assert run.scores["head0_balanced"] > 50


def test_a_trials_scores_keep_their_rank_in_the_pool():
    margins = torch.linspace(-3, 1, 50)[:, None] * torch.tensor([0, 1])
    trials = Trials(torch.arange(3), torch.zeros(3), torch.zeros(3, 2), torch.zeros(3, 2))
    trials.record(margins[[5, 30, 45]], margins)
    surer = 4 * margins + torch.tensor([0, 2])
    expected = surer[[5, 30, 45]].softmax(1)
    torch.testing.assert_close(trials.as_if_from(surer).softmax(1), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("recipe", ["detect", "segment"])
def test_boxes_and_masks_are_sent_to_their_own_recipes(data, tmp_path, recipe):
    images = shutil.copytree(data / "pool/class0", tmp_path / "set/images")
    names = sorted(path.name for path in images.iterdir())
    if recipe == "segment":
        (tmp_path / "set/masks").mkdir()
        for name in names:
            Image.fromarray(np.eye(16, dtype=np.uint8)).save(tmp_path / "set/masks" / name)
    else:
        coco = {
            "images": [dict(id=n, file_name=f, width=16, height=16) for n, f in enumerate(names)],
            "annotations": [dict(id=1, image_id=0, category_id=1, bbox=[1, 1, 8, 8])],
            "categories": [dict(id=1, name="cell")],
        }
        (tmp_path / "set/annotations.json").write_text(json.dumps(coco))
    with pytest.raises(SelfsupError, match=f"selfsup train {recipe} --data .*set --pool .*pool$"):
        selftrain(data, tmp_path / "run", val_data=tmp_path / "set")


def test_labels_that_it_cannot_use(data, tmp_path):
    with pytest.raises(SelfsupError, match="labels of two classes"):
        selftrain(data, tmp_path / "none", data=data / "pool/class0", val_data=None)
    rows = [f"{data}/pool/class0/{i}.png,{i % 2},1" for i in range(20)]
    (tmp_path / "tags.csv").write_text("\n".join(["path,cat,dog", *rows]))
    with pytest.raises(SelfsupError, match="one label an image"):
        selftrain(data, tmp_path / "tags", val_data=tmp_path / "tags.csv")


def _sharded(few, work_dir):
    return cross_validated(few, work_dir, {"strategy": "fsdp"}, iters=13, hooks=[Spoil()]).scores


def test_two_processes_go_back_to_the_probe_together(few, tmp_path):
    first, second = on_processes(2, _sharded, few, tmp_path)
    assert first == second and first["selftrain_top1"] < first["probe_top1"]
    assert first["probe_kept"] and last_checkpoint(tmp_path)["state_dict"]["head.weight"].any()
