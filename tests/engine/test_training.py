import math
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.hooks import Hook
from mmengine.optim import OptimWrapper

from selfsup import SelfsupError
from selfsup.data.batches.base import BatchSet
from selfsup.data.batches.loading import TrainLoader
from selfsup.engine.logs import Hub
from selfsup.engine.optimization import build_optimizer, rate_factor
from selfsup.engine.schedules import advance, build_schedules
from selfsup.ops.distributed import world_size
from selfsup.weights.whole_model import load_model
from tests.processes import on_processes
from tests.tiny import assert_same_state, last_checkpoint, train_tiny

PLAIN_SGD = {
    "optim_wrapper.optimizer": dict(type="SGD", lr=0.1),
    "auto_scale_lr.enable": False,
    "param_scheduler": [],
    "custom_hooks": [],
}


class Sized(BatchSet):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size


@given(st.integers(24, 90), st.integers(1, 4), st.integers(1, 3), st.integers(1, 2), st.data())
def test_an_epoch_visits_no_sample_twice_and_can_start_anywhere(size, batch, world, counts, data):
    loaders = [TrainLoader(Sized(size), batch, 0, 1, r, world, counts) for r in range(world)]
    steps = len(loaders[0])
    seen = [i for loader in loaders for indices, _ in loader.requests(0, steps) for i in indices]
    assert len(set(seen)) == len(seen) > size - batch * world * counts
    assert steps % counts == 0
    start, whole = data.draw(st.integers(0, 2 * steps)), list(loaders[-1].requests(0, 2 * steps))
    assert list(loaders[-1].requests(start, 2 * steps)) == whole[start:]


def rates(config, steps, start=0):
    wrapper = OptimWrapper(torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=2.0))
    schedules = build_schedules([config], wrapper, 10, steps)
    advance(schedules, start, 10)
    for _ in range(start, steps):
        yield wrapper.param_groups[0]["lr"]
        schedules[0].step()


def test_schedules_follow_their_formulas():
    cosine = dict(type="WarmupCosine", warmup=0.2)
    expected = [0.5, 1, 1.5, 2] + [1 + math.cos(math.pi * step / 16) for step in range(16)]
    assert list(rates(cosine, 20)) == pytest.approx(expected)
    assert list(rates(cosine, 20, start=7)) == list(rates(cosine, 20))[7:]
    steps = dict(type="WarmupSteps", milestones=[0.6, 0.8])
    assert list(rates(steps, 5)) == pytest.approx([2, 2, 2, 0.2, 0.02])


def test_norms_and_biases_do_not_decay_and_rates_scale():
    model = torch.nn.Sequential(
        torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 3)
    )
    settings = dict(
        optimizer=dict(type="SGD", lr=0.1, weight_decay=0.5),
        paramwise_cfg=dict(custom_keys={"2.": dict(lr_mult=10)}),
        decay_norm_and_bias=False,
    )
    factor = rate_factor(dict(enable=True, rule="sqrt", base_batch_size=256), 1024)
    groups = build_optimizer(model, settings, factor).param_groups
    found = [
        next((g["lr"], g["weight_decay"]) for g in groups if any(p is q for q in g["params"]))
        for p in model.parameters()
    ]
    assert found == [(0.2, 0.5), (0.2, 0), (0.2, 0), (0.2, 0), (2, 0.5), (2, 0)]


def test_clipping_bounds_the_step(splits, tmp_path):
    options = {**PLAIN_SGD, "optim_wrapper.clip_grad.max_norm": 0.01}
    train_tiny(splits, tmp_path, iters=1, options=options)
    before = torch.load(tmp_path / "initial.pth")["state_dict"]
    after = dict(load_model(tmp_path).named_parameters())
    moved = torch.cat([(after[key] - before[key]).flatten() for key in before if key in after])
    assert 0 < moved.norm() <= 0.1 * 0.01 * 1.001


def test_accumulating_two_batches_equals_one_of_twice_the_size(splits, tmp_path):
    pretrained = train_tiny(splits, tmp_path / "pretrained", epochs=1)
    options = {**PLAIN_SGD, "model.feature_norm": False}
    whole = train_tiny(splits, tmp_path / "a", "linear", options, weights=pretrained, batch_size=16)
    options["optim_wrapper.accumulative_counts"] = 2
    halves = train_tiny(splits, tmp_path / "b", "linear", options, weights=pretrained)
    torch.testing.assert_close(*(last_checkpoint(run)["state_dict"] for run in (whole, halves)))


def synced(splits, folder):
    options = {**PLAIN_SGD, "sync_bn": True, "find_unused_parameters": True}
    run = train_tiny(splits, folder, options=options, iters=2, batch_size=8 // world_size())
    return run.history[-1]["train/loss"]


def test_two_processes_learn_what_one_learns(splits, tmp_path):
    loss, _ = on_processes(2, synced, splits, tmp_path / "two")
    assert loss == pytest.approx(synced(splits, tmp_path / "one"), rel=1e-5)
    states = (last_checkpoint(tmp_path / name)["state_dict"] for name in ("one", "two"))
    torch.testing.assert_close(*states, atol=1e-4, rtol=1e-3)


def test_amp_keeps_chosen_parts_in_fp32(splits, tmp_path):
    seen = {}

    class Watch(Hook):
        def before_train(self, runner):
            for name in ("backbone", "projector"):
                part = getattr(runner.module, name)
                part.register_forward_hook(lambda m, i, out, n=name: seen.update({n: out.dtype}))

    options = {"amp.keep_fp32": ["projector"], "custom_hooks": []}
    train_tiny(splits, tmp_path, iters=1, amp=True, options=options, hooks=[Watch()])
    assert seen == {"backbone": torch.bfloat16, "projector": torch.float32}


@pytest.mark.parametrize(
    ("enable", "instructions", "dtype", "warned"),
    [
        ("auto", True, torch.bfloat16, False),
        ("auto", False, torch.float32, False),
        ("bfloat16", True, torch.bfloat16, False),
        ("bfloat16", False, torch.float32, False),
        (True, True, torch.bfloat16, False),
        (True, False, torch.bfloat16, True),
    ],
)
def test_amp_follows_the_cpu(
    splits, tmp_path, monkeypatch, capsys, enable, instructions, dtype, warned
):
    monkeypatch.delenv("SELFSUP_BFLOAT16")
    monkeypatch.setattr(torch.cpu, "_is_avx512_supported", lambda: True)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: instructions)
    seen = []

    class Watch(Hook):
        def before_train(self, runner):
            runner.module.projector.register_forward_hook(lambda m, i, out: seen.append(out.dtype))

    options = {"amp.enable": enable, "custom_hooks": []}
    train_tiny(splits, tmp_path, iters=1, options=options, hooks=[Watch()])
    assert set(seen) == {dtype}
    assert ("no bfloat16 instructions" in capsys.readouterr().out) == warned


def test_augmentations_differ_by_epoch_and_not_by_workers(splits, tmp_path):
    class Record(Hook):
        sums = []

        def before_train_iter(self, runner, batch_idx, data_batch):
            self.sums.append(int(data_batch["inputs"][0].sum()))

    train_tiny(splits, tmp_path / "a", batch_size=48, workers=2, hooks=[Record()])
    assert Record.sums[0] != Record.sums[1]
    assert_same_state(tmp_path / "a", train_tiny(splits, tmp_path / "b", batch_size=48, workers=0))


def test_console_and_run_folder(splits, tmp_path, capsys):
    train_tiny(splits, tmp_path)
    line = [line for line in capsys.readouterr().out.splitlines() if "ETA" in line][-1]
    for part in ("epoch 2/2", "iter 12/12", "loss", "lr", "images/s", "data wait", "ETA 0:00:00"):
        assert part in line
    assert line in (tmp_path / "train.log").read_text()
    checkpoint = last_checkpoint(tmp_path)
    assert checkpoint["format_version"] == 2 and checkpoint["model"]["type"] == "SimCLR"
    from selfsup import train

    assert_same_state(tmp_path, train(tmp_path / "config.py", work_dir=tmp_path / "again"))


def test_a_starved_run_says_what_to_change(splits, tmp_path, capsys):
    class Starve(Hook):
        def before_train_iter(self, runner, **_):
            runner.seconds["data"] += 5

    train_tiny(splits, tmp_path, epochs=4, hooks=[Starve()])
    assert capsys.readouterr().out.count("starved by data loading") == 1


def test_too_few_images_for_a_batch(splits, tmp_path):
    with pytest.raises(SelfsupError, match=r"16 training images, but one step takes 32"):
        train_tiny(splits / "train" / "class0", tmp_path, batch_size=32)
    assert train_tiny(splits, tmp_path, batch_size=None, epochs=1).history[-1]["iter"] == 6


def test_unreadable_images(splits, tmp_path, capsys):
    data = shutil.copytree(splits, tmp_path / "data")
    (data / "train" / "class1" / "3.png").write_bytes(b"")
    run = train_tiny(data, tmp_path / "skips", workers=1)
    assert capsys.readouterr().out.count("class1/3.png") == 1
    assert run.history[1]["train/unreadable"] == 1
    with pytest.raises(SelfsupError, match="1 of 48 training images are unreadable"):
        train_tiny(data, tmp_path / "strict", options={"data.max_unreadable": 0.01})
    (data / "val" / "class2" / "0.png").write_bytes(b"\x89PNG")
    with pytest.raises(SelfsupError, match=r"class2/0\.png.*skip_unreadable_val"):
        train_tiny(data, tmp_path / "stops")
    lenient = train_tiny(data, tmp_path / "lenient", options={"data.skip_unreadable_val": True})
    right = lenient.scores["knn_top1"] * 11 / 100
    assert right == pytest.approx(round(right))


def test_the_message_hub_stays_small():
    hub = Hub("small")
    for step in range(3000):
        hub.update_scalar("train/loss", step)
    assert len(hub.get_scalar("train/loss").data[0]) == 1000


@pytest.mark.parametrize("recipe", ["linear", "finetune"])
def test_supervised_recipes(splits, tmp_path, recipe):
    pretrained = train_tiny(splits, tmp_path / "pretrained", epochs=1)
    options = {"data.label_fraction": 0.5}
    run = train_tiny(splits, tmp_path / "run", recipe, options, weights=pretrained, epochs=8)
    assert run.history[-1]["iter"] == 8 * 3
    assert run.history[-1]["train/loss"] < run.history[1]["train/loss"]
    assert run.scores["head0_top1"] > 100 / 3 and run.scores["head0_top5"] == 100
    before, after = (load_model(each).backbone.state_dict() for each in (pretrained, run))
    assert all(torch.equal(before[key], after[key]) for key in before) == (recipe == "linear")


@pytest.mark.gpu
def test_on_a_gpu_with_mixed_precision(splits, tmp_path):
    run = train_tiny(splits, tmp_path, "mocov2", device="cuda", amp=True, workers=2)
    resumed = train_tiny(splits, tmp_path, "mocov2", device="cuda", epochs=3, resume=True)
    assert math.isfinite(run.history[-1]["train/loss"]) and resumed.history[-1]["epoch"] == 3


def test_a_pretrained_backbone_learns_more_slowly(splits, tmp_path):
    class Rates(Hook):
        def before_train(self, runner):
            groups = runner.optim_wrapper.optimizer.param_groups
            self.of = {id(p): group["initial_lr"] for group in groups for p in group["params"]}
            self.ratio = self.of[id(next(runner.module.backbone.parameters()))] / max(
                self.of.values()
            )

    fresh, continued = Rates(), Rates()
    run = train_tiny(splits, tmp_path / "fresh", iters=1, hooks=[fresh])
    train_tiny(
        splits,
        tmp_path / "continued",
        iters=1,
        hooks=[continued],
        weights=run,
        options={"adapt": False},
    )
    assert (fresh.ratio, continued.ratio) == pytest.approx((1, 0.1))


def test_backbone_options_survive_the_backbone_flag_and_weights(splits, tmp_path):
    def spec(name, recipe, given, **arguments):
        options = {"model.backbone": given, "custom_hooks": []}
        run = train_tiny(splits, tmp_path / name, recipe, options, iters=1, **arguments)
        return last_checkpoint(run)["model"]["backbone"]

    mixed = dict(type="resnet18", stem="small", widths=[4, 8])
    assert spec("a", "simclr", mixed, backbone="convnet") == dict(type="convnet", widths=[4, 8])
    with pytest.raises(SelfsupError, match="Did you mean 'widths'"):
        spec("b", "simclr", dict(type="resnet18", width=[4]), backbone="convnet")
    spec("vit", "simclr", dict(type="vit_tiny", depth=1, dim=24))
    continued = spec("c", "simclr", dict(type="resnet18", token_drop=0.5), weights=tmp_path / "vit")
    assert (continued["depth"], continued["patch_size"], continued["token_drop"]) == (1, 4, 0.5)
