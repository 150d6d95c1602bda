import json
import math

import pytest
import torch
from mmengine.hooks import Hook

from selfsup.engine.hooks.ema import EMAHook
from selfsup.errors import SelfsupError
from selfsup.weights.load import load_backbone
from selfsup.weights.whole_model import load_model
from tests.tiny import assert_same_state, last_checkpoint, train_tiny, write_splits

STEPS = 6  # to an epoch


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_splits(tmp_path_factory.mktemp("images"))


class Watch(Hook):
    """Copies the weights at the start, after each step and during each validation."""

    def __init__(self):
        self.steps, self.validated = [], []

    def copy(self, runner):
        return {name: value.clone() for name, value in runner.module.state_dict().items()}

    def before_train(self, runner):
        self.steps.append(self.copy(runner))

    def after_train_iter(self, runner, **_):
        self.steps.append(self.copy(runner))

    def before_val_epoch(self, runner):
        self.validated.append(self.copy(runner))


def run(data, folder, *hooks, options=None, **arguments):
    validation = dict(type="ValidateHook", evaluators=["KNN"], initial=False)
    options = {"custom_hooks": [validation], "train_dataloader.num_workers": 0, **(options or {})}
    return train_tiny(data, folder, options=options, hooks=hooks, **arguments)


def averaged(steps, name, decay):
    average = steps[0][name].double()
    for t, weights in enumerate(steps[1:]):
        average = decay(t) * average + (1 - decay(t)) * weights[name]
    return average.float()


def test_validation_best_and_export_use_the_average_and_training_does_not(data, tmp_path):
    watch, plain = Watch(), Watch()
    run(data, tmp_path / "ema", dict(type="EMAHook", decay=0.5, exclude=["layers.1"]), watch)
    run(data, tmp_path / "plain", plain)
    torch.testing.assert_close(watch.steps[-1], plain.steps[-1], rtol=0, atol=0)

    best = torch.load(tmp_path / "ema/best.pth", weights_only=True)
    exported = load_backbone(tmp_path / "ema").state_dict(prefix="backbone.")
    whole = load_model(tmp_path / "ema").state_dict()

    def decay(t):
        return min(0.5, (1 + t) / (10 + t))

    for name in ("backbone.layers.0.conv.weight", "backbone.layers.0.bn.running_var"):
        expected = averaged(watch.steps, name, decay)
        assert not torch.allclose(expected, watch.steps[-1][name])
        for weights in (watch.validated[-1], exported, whole):
            torch.testing.assert_close(weights[name], expected)
        until_best = watch.steps[: best["meta"]["iter"] + 1]
        torch.testing.assert_close(best["state_dict"][name], averaged(until_best, name, decay))
    excluded = "backbone.layers.1.conv.weight"
    assert torch.equal(exported[excluded], watch.steps[-1][excluded])


def test_exponential_decay_and_periodic_reset(data, tmp_path):
    watch, name = Watch(), "backbone.layers.0.conv.weight"
    hook = dict(type="EMAHook", decay=0.9, schedule="exponential", tau=2, reset_interval=1)
    run(data, tmp_path, hook, watch)
    second_epoch = [watch.steps[STEPS + 1], *watch.steps[STEPS + 1 :]]
    expected = averaged(second_epoch, name, lambda t: 0.9 * (1 - math.exp(-(1 + t) / 2)))
    torch.testing.assert_close(last_checkpoint(tmp_path)["state_dict"][name], expected)


def test_resuming_restores_both_sets_exactly(data, tmp_path):
    hook = dict(type="EMAHook", reset_interval=1)
    run(data, tmp_path / "whole", hook, recipe="mocov2")
    stop = {"train_cfg.stop_at_iter": STEPS + 2}
    run(data, tmp_path / "parts", hook, recipe="mocov2", options=stop)
    assert last_checkpoint(tmp_path / "parts")["meta"]["iter"] == STEPS + 2
    run(data, tmp_path / "parts", hook, recipe="mocov2", resume=True)
    assert_same_state(tmp_path / "whole", tmp_path / "parts")
    both = (last_checkpoint(tmp_path / name)["ema"] for name in ("whole", "parts"))
    torch.testing.assert_close(*both, rtol=0, atol=0)


def test_ema_mistakes(data, tmp_path):
    with pytest.raises(SelfsupError, match="Did you mean 'warmup'"):
        EMAHook(schedule="warm-up")
    with pytest.raises(SelfsupError, match="Did you mean 'backbone'"):
        run(data, tmp_path, dict(type="EMAHook", exclude="bakbone"))


def test_the_profile_covers_its_steps_only(data, tmp_path, capfd):
    run(data, tmp_path, dict(type="ProfilerHook", start=1, stop=3), iters=4)
    events = json.loads((tmp_path / "profile/trace.json").read_text())["traceEvents"]
    assert sum(event["name"].startswith("Optimizer.step") for event in events) == 2
    assert "convolution" in (tmp_path / "profile/operators.txt").read_text()
    assert "ERROR" not in capfd.readouterr().err
