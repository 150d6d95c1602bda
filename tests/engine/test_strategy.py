"""DDP and FSDP2 on CPU processes. One job does all the runs, since starting it costs most."""

import os

import pytest
import torch
from mmengine.hooks import Hook

import selfsup
from selfsup import SelfsupError
from selfsup.ops import shards
from selfsup.ops.distributed import world_size
from tests.processes import on_processes
from tests.tiny import BACKBONE, assert_same_state, last_checkpoint, timeless, train_tiny

VIT = {"type": "vit_tiny", "depth": 2, "dim": 24, "patch_size": 8}
HEADS = {"model.hidden_dim": 16, "model.out_dim": 8}
SGD = dict(type="SGD", lr=0.1, momentum=0.9)
CASES = {
    "dino": {
        **HEADS,
        "model.backbone": VIT,
        "model.head_norm": False,
        "optim_wrapper.optimizer": SGD,
        "optim_wrapper.clip_grad.max_norm": 0.5,
        "activation_checkpointing": True,
    },
    "distill": {"model.backbone": BACKBONE, "model.teacher": "random:convnet"},
    "mocov2": {
        **HEADS,
        "model.backbone": BACKBONE,
        "optim_wrapper.optimizer": dict(type="LARS", lr=10, weight_decay=1e-3),
        "optim_wrapper.accumulative_counts": 2,
    },
}
# No BatchNorm and no randomness in the model, so that its steps do not depend on the processes.
SPLITTABLE = {
    "model.backbone": VIT,
    "train_dataloader.total_batch": 8,
    "optim_wrapper.optimizer": dict(type="AdamW", lr=1e-2, eps=1e-3),
    "model.feature_norm": False,
    "adapt": False,
}


class Held(Hook):
    """The share of the weights and optimiser moments that this process holds after a step."""

    def after_train_iter(self, runner, **_):
        moments = runner.optim_wrapper.optimizer.state.values()
        state = [*runner.module.parameters(), *(t for own in moments for t in own.values())]
        self.share = sum(shards.local(t).numel() for t in state) / sum(t.numel() for t in state)


def method(splits, folder, name, strategy, stop=None, **arguments):
    options = {**CASES[name], "strategy": strategy, "train_cfg.stop_at_iter": stop}
    hooks = [{"type": "EMAHook", "decay": 0.5}, *arguments.pop("hooks", ())]
    arguments |= dict(iters=4, batch_size=4, resume=True, hooks=hooks, val_interval=0)
    return train_tiny(splits, folder, name, options, **arguments)


def classifier(splits, folder, strategy, stop=None, **arguments):
    options = {**SPLITTABLE, "strategy": strategy, "train_cfg.stop_at_iter": stop}
    arguments = {"iters": 4, "batch_size": 2, "resume": True, "val_interval": 0, **arguments}
    return train_tiny(splits, folder, "finetune", options, **arguments)


def on_four(splits, root):
    held, by_machine = Held(), Held()
    classifier(splits, root / "four", "fsdp", stop=2, hooks=[held])
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    classifier(splits, root / "machines", "hsdp", hooks=[by_machine])
    return held.share, by_machine.share


def on_two(splits, root):
    held, histories = Held(), {}
    for name in CASES:
        method(splits, root / f"{name}_ddp", name, "ddp")
        whole = method(splits, root / f"{name}_fsdp", name, "fsdp", hooks=[held])
        method(splits, root / f"{name}_parts", name, "fsdp", stop=2)
        parts = method(splits, root / f"{name}_parts", name, "fsdp")
        histories[name] = timeless(whole.history), timeless(parts.history)
    for strategy in ("fsdp", "ddp"):
        classifier(splits, root / f"then_{strategy}", strategy, resume=root / "four/iter_2.pth")
    assert world_size() == 2
    return held.share, histories


@pytest.fixture(scope="module")
def runs(splits, tmp_path_factory):
    root = tmp_path_factory.mktemp("strategies")
    return root, on_processes(4, on_four, splits, root), on_processes(2, on_two, splits, root)


def assert_close(one, other):
    one, other = last_checkpoint(one), last_checkpoint(other)
    torch.testing.assert_close(one["state_dict"], other["state_dict"], atol=1e-4, rtol=1e-3)
    moments = (checkpoint["optimizer"]["state"] for checkpoint in (one, other))
    torch.testing.assert_close(*moments, atol=1e-4, rtol=1e-2)
    assert one["meta"]["scores"] == pytest.approx(other["meta"]["scores"], rel=1e-2, abs=1e-3)


@pytest.mark.parametrize("name", CASES)
def test_sharded_students_teachers_and_scores_follow_ddp(runs, name):
    assert_close(runs[0] / f"{name}_ddp", runs[0] / f"{name}_fsdp")


@pytest.mark.parametrize("name", CASES)
def test_a_sharded_run_resumes_exactly(runs, name):
    root, _, ((_, histories), _) = runs
    assert_same_state(root / f"{name}_fsdp", root / f"{name}_parts")
    assert histories[name][0] == histories[name][1]


def test_the_state_of_a_process_falls_with_their_number(runs):
    _, four, two = runs
    assert [share for share, _ in two] == pytest.approx([1 / 2] * 2, abs=0.02)
    assert [share for share, _ in four] == pytest.approx([1 / 4] * 4, abs=0.02)
    assert [share for _, share in four] == pytest.approx([1 / 2] * 4, abs=0.02)


def test_a_run_of_four_goes_on_as_two_or_as_one(runs, splits, capsys):
    root = runs[0]
    alone = classifier(splits, root / "alone", None, batch_size=8)
    on_one = classifier(splits, root / "on_one", "fsdp", resume=root / "four/iter_2.pth")
    assert "batch 2 x 1 x 4 passes" in capsys.readouterr().out
    for other in (on_one, root / "then_fsdp", root / "then_ddp", root / "machines"):
        assert last_checkpoint(other)["meta"]["iter"] == 4
        assert_close(alone, other)


def test_the_export_of_a_sharded_run_is_an_ordinary_file(runs, tmp_path):
    selfsup.export(runs[0] / "dino_fsdp", tmp_path / "backbone.pth")
    assert {type(t) for t in torch.load(tmp_path / "backbone.pth")["state_dict"].values()} == {
        torch.Tensor
    }
    images = torch.rand(2, 3, 16, 16)
    exported, replicated = map(
        selfsup.load_backbone, (tmp_path / "backbone.pth", runs[0] / "dino_ddp")
    )
    torch.testing.assert_close(exported(images), replicated(images), atol=1e-3, rtol=1e-3)


def test_an_unknown_strategy(splits, tmp_path):
    with pytest.raises(SelfsupError, match="Did you mean 'fsdp'"):
        train_tiny(splits, tmp_path, options={"strategy": "fsdp2"})
