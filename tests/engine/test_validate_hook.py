import math
import random

import numpy as np
import pytest
import torch
from mmengine.hooks import Hook
from mmengine.logging import MessageHub
from mmengine.model import BaseModel
from mmengine.runner import Runner as StockRunner
from sklearn.neighbors import KNeighborsClassifier
from torch.utils.data import Dataset

import selfsup
from selfsup import SelfsupError, ValidateHook
from selfsup.api.evaluate import evaluate
from selfsup.engine.validation.best import BestScore
from tests.tiny import assert_same_state, train_tiny, validated_at, write_classes


def with_hooks(*hooks):
    return {"custom_hooks": [{"type": "ValidateHook", **hook} for hook in hooks]}


def scripted(*values):
    """An evaluator that reports these values in turn."""
    remaining = iter(values)
    return lambda features: {"score": next(remaining)}


@pytest.mark.parametrize(
    ("iters", "interval", "initial", "expected"),
    [
        (30, 15, False, [15, 30]),
        (31, 15, False, [15, 30, 31]),
        (7, 0, False, [7]),
        (4, 2, True, [0, 2, 4]),
    ],
)
def test_schedule_by_iteration(splits, tmp_path, iters, interval, initial, expected):
    calls = []
    counting = ["KNN", lambda features: calls.append(1) or {}]
    hook = dict(interval=interval, by_epoch=False, initial=initial, evaluators=counting)
    run = train_tiny(splits, tmp_path, iters=iters, options=with_hooks(hook))
    assert validated_at(run.history) == expected
    assert len(calls) == len(expected)


def test_schedule_by_epoch_ends_with_the_last(splits, tmp_path, capsys):
    run = train_tiny(splits, tmp_path, epochs=5, val_interval=2)
    assert [row["epoch"] for row in run.history if "val/knn_top1" in row] == [0, 2, 4, 5]
    assert [row["iter"] for row in run.history] == [0, 6, 12, 18, 24, 30]
    assert "train/loss" not in run.history[0]
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("validation")]
    assert all("nearest-neighbour accuracy" in line and "top" not in line for line in lines[1:])
    assert "nearest-neighbour accuracy (knn_top1)" in lines[0] and "top5" not in lines[0]


def test_knn_is_what_scikit_learn_finds_on_the_saved_backbone(splits, tmp_path):
    run = train_tiny(splits, tmp_path)
    sets = {}
    for split in ("train", "val"):
        features, paths = selfsup.embed(run, splits / split)
        sets[split] = features, [path.split("/")[-2] for path in paths]
    weights = lambda distance: np.exp((1 - distance) / 0.07)  # noqa: E731
    oracle = KNeighborsClassifier(20, metric="cosine", weights=weights).fit(*sets["train"])
    assert run.scores["knn_top1"] == pytest.approx(100 * oracle.score(*sets["val"]))


def test_several_hooks_keep_their_own_names(splits, tmp_path):
    other = write_classes(tmp_path / "other", [10, 10], seed=5)
    second = dict(name="other", data=dict(source=str(other)), interval=2, save_best=True)
    run = train_tiny(splits, tmp_path / "run", options=with_hooks({}, second))
    assert validated_at(run.history) == [0, 6, 12]
    assert validated_at(run.history, "val/other/knn_top1") == [0, 12]
    assert (run.work_dir / "best_other.pth").exists()
    with pytest.raises(SelfsupError, match="different values of `name`"):
        train_tiny(splits, tmp_path / "twins", options=with_hooks({}, {}))


@pytest.mark.parametrize("recipe", ["simclr", "mocov2"])
def test_validating_changes_nothing(splits, tmp_path, recipe):
    def meddling(features):
        return {"noise": torch.rand(1).item() + np.random.rand() + random.random()}

    hook = dict(interval=1, by_epoch=False, evaluators=["KNN", meddling], workers_per_gpu=1)
    train_tiny(splits, tmp_path / "with", recipe, with_hooks(hook), iters=4)
    train_tiny(splits, tmp_path / "without", recipe, with_hooks(), iters=4)
    assert_same_state(tmp_path / "with", tmp_path / "without")


@pytest.mark.parametrize(("rule", "epoch"), [("max", 2), ("min", 3)])
def test_best_checkpoint_follows_the_rule_and_never_nan(splits, tmp_path, rule, epoch):
    hook = dict(evaluators=[scripted(math.nan, 2, 5, 1, math.nan)], rule=rule)
    run = train_tiny(splits, tmp_path, epochs=4, options=with_hooks(hook))
    best = torch.load(tmp_path / "best.pth", weights_only=True)
    then = torch.load(tmp_path / f"epoch_{epoch}.pth", weights_only=True)
    assert best["meta"]["epoch"] == epoch
    torch.testing.assert_close(best["state_dict"], then["state_dict"], rtol=0, atol=0)
    assert run.history[-1]["val/score"] is None


@pytest.mark.parametrize(
    ("key", "monitor", "epoch"),
    [("rankme", None, 2), ("rankme", "rankme", 1), ("teacher_agreement", None, 1)],
)
def test_when_adapting_rankme_picks_no_checkpoint_unless_asked(
    splits, tmp_path, key, monitor, epoch
):
    start, values = selfsup.export("random:convnet", tmp_path / "w.pth"), iter([5, 9, 3, 1])
    hook = dict(evaluators=[lambda _: {key: next(values)}], monitor=monitor)
    options = dict(weights=start, epochs=3, image_size=16, batch_size=24, amp=False)
    train_tiny(splits, tmp_path / "run", options=with_hooks(hook), **options)
    assert torch.load(tmp_path / "run/best.pth", weights_only=True)["meta"]["epoch"] == epoch


def test_a_run_folder_names_a_better_best(splits, tmp_path, capsys):
    train_tiny(splits, tmp_path, options=with_hooks(dict(evaluators=[scripted(1, 7, 3)])))
    capsys.readouterr()
    selfsup.load_backbone(tmp_path)
    assert "score 3" in (said := capsys.readouterr().out) and "best.pth scored 7" in said


def test_early_stopping_counts_across_a_resume(splits, tmp_path):
    options = with_hooks(dict(evaluators=[scripted(1, 3, 2, 2, 9)], patience=2))
    train_tiny(splits, tmp_path, epochs=9, options={**options, "train_cfg.stop_at_iter": 14})
    run = train_tiny(splits, tmp_path, epochs=9, options=options, resume=True)
    assert validated_at(run.history, "val/score") == [0, 6, 12, 18]
    assert train_tiny(splits, tmp_path, epochs=9, options=options, resume=True) == run


def test_mmengines_early_stopping_sees_the_scores(splits, tmp_path):
    options = with_hooks(dict(evaluators=[scripted(1, 3, 2, 2, 9)]))
    options["custom_hooks"].append(dict(type="EarlyStoppingHook", monitor="score", patience=2))
    options["custom_hooks"][1]["rule"] = "greater"
    train_tiny(splits, tmp_path, epochs=9, options={**options, "train_cfg.stop_at_iter": 14})
    assert (
        train_tiny(splits, tmp_path, epochs=9, options=options, resume=True).history[-1]["epoch"]
        == 3
    )


def test_scores_and_other_hooks_scalars_pass_through_the_message_hub(splits, tmp_path):
    class Reader(Hook):
        seen = []

        def after_val_epoch(self, runner, metrics):
            hub = MessageHub.get_current_instance()
            self.seen.append(hub.get_scalar("val/knn_top1").current())
            hub.update_scalar("val/mine", runner.iter)

    run = train_tiny(splits, tmp_path, hooks=[Reader()])
    assert Reader.seen == [row["val/knn_top1"] for row in run.history]
    assert [row["val/mine"] for row in run.history] == [0, 6, 12]


def test_unlabelled_images_get_a_curve_and_a_collapse_warning(splits, tmp_path, capsys):
    class Collapse(Hook):
        def after_train_iter(self, runner, **_):
            for parameter in runner.module.backbone.parameters():
                parameter.data.fill_(float(parameter.ndim == 1))

    run = train_tiny(splits / "train" / "class0", tmp_path, epochs=1, hooks=[Collapse()])
    assert validated_at(run.history, "val/rankme") == [0, 2]
    before, after = capsys.readouterr().out.split("validation  epoch 1")
    assert "collapse" in after and "collapse" not in before.split("validation")[-1]


def test_mistakes_are_named(splits, tmp_path):
    with pytest.raises(TypeError, match="Dataset or a dict"):
        ValidateHook(dataset="val/")
    with pytest.raises(SelfsupError, match="Did you mean 'rankme'"):
        train_tiny(splits, tmp_path / "a", options=with_hooks(dict(monitor="rank_me")))
    with pytest.raises(SelfsupError, match="needs labels"):
        unlabelled = splits / "train" / "class0"
        train_tiny(unlabelled, tmp_path / "b", options=with_hooks(dict(evaluators=["KNN"])))


def test_min_delta_delays_patience_but_not_the_best():
    record = BestScore(min_delta=1.0)
    assert [record.update({"s": value}, 0, 0) for value in (1, 1.5, math.inf)] == [
        True,
        True,
        False,
    ]
    assert (record.best["score"], record.waited) == (1.5, 2)
    record.update({"s": 2.25}, 0, 0)  # small gains add up
    assert record.waited == 0


def test_another_set_s_classes_are_matched_by_name(splits, tmp_path):
    other = write_classes(tmp_path / "other", (0, 20, 20))
    hook = dict(dataset=dict(type="HeldOutImages", source=str(other)), interval=0)
    linear = dict(recipe="linear", weights="random:convnet", epochs=6)
    run = train_tiny(splits, tmp_path / "a", options=with_hooks(hook), **linear)
    assert run.scores["head0_top1"] == evaluate(run, other, split="holdout")["top1"] > 50
    with pytest.raises(SelfsupError, match="gives features, not class scores"):
        train_tiny(splits, tmp_path / "b", options=with_hooks(hook))
    with pytest.raises(SelfsupError, match="top_k"):
        typo = with_hooks(hook | {"eval_param": {"top_k": 1}})
        train_tiny(splits, tmp_path / "c", options=typo, **linear)


class Numbers(Dataset):
    def __init__(self):
        self.calls = []

    def __len__(self):
        return 5

    def __getitem__(self, index):
        return {"inputs": torch.full((3, 8, 8), float(index))}

    def evaluate(self, results, keyword, logger=None, topk=None):
        self.calls.append((keyword, results, topk))
        return {f"{keyword}_sum": results.sum()}


class Theirs(BaseModel):
    """Someone else's model, which drops out, counts its calls and keeps a norm frozen."""

    def __init__(self):
        super().__init__()
        self.frozen, self.norm = torch.nn.BatchNorm2d(3), torch.nn.BatchNorm2d(3)
        self.register_buffer("calls", torch.zeros(1))

    def train(self, mode=True):
        super().train(mode).frozen.eval()
        return self

    def forward(self, inputs, mode):
        self.calls += 1
        if mode == "test":
            return {"first": inputs[:, 0, 0, 0], "twice": 2 * inputs[:, 0, 0, :1]}
        maps = self.norm(self.frozen(inputs))
        if mode == "tensor":
            return (maps,)
        return {"loss": torch.nn.functional.dropout(maps, 0.5).square().mean()}


def stock_run(folder, hooks):
    runner = StockRunner(
        Theirs(),
        str(folder),
        train_dataloader=torch.utils.data.DataLoader(Numbers(), 2, shuffle=True),
        optim_wrapper=dict(optimizer=dict(type="SGD", lr=0.1)),
        train_cfg=dict(by_epoch=True, max_epochs=2),
        custom_hooks=hooks,
        randomness=dict(seed=0),
        experiment_name=folder.name,
    )
    runner.train()
    return runner


@pytest.mark.filterwarnings("ignore")
def test_in_a_stock_runner(splits, tmp_path):
    numbers = Numbers()
    openselfsup = ValidateHook(
        dataset=numbers,
        dist_mode=False,
        initial=True,
        interval=2,
        by_epoch=False,
        imgs_per_gpu=2,
        workers_per_gpu=0,
        eval_param=dict(topk=(1, 5)),
    )
    features = dict(type="ValidateHook", name="knn", data=dict(source=str(splits)))
    runner = stock_run(tmp_path / "with", [openselfsup, features])
    assert [call[0] for call in numbers.calls] == ["first", "twice"] * 4
    assert numbers.calls[0][1].tolist() == [0, 1, 2, 3, 4] and numbers.calls[0][2] == (1, 5)
    assert runner.message_hub.get_scalar("val/twice_sum").current() == 20
    assert runner.message_hub.get_scalar("val/knn/knn_top1").current() > 100 / 3
    assert "val/knn/knn_top1" in next(tmp_path.glob("with/*/vis_data/scalars.json")).read_text()
    assert (tmp_path / "with" / "best.pth").exists()
    assert runner.model.training and not runner.model.frozen.training
    alone = stock_run(tmp_path / "without", [])
    torch.testing.assert_close(runner.model.state_dict(), alone.model.state_dict(), rtol=0, atol=0)
