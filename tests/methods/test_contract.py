"""Every registered method, through its recipe and the real engine."""

import math

import pytest
import torch
from mmengine.hooks import Hook

from selfsup.api.export import export
from selfsup.api.train import train
from selfsup.methods import MomentumMethod
from selfsup.ops.distributed import rank
from selfsup.registry import MODELS
from selfsup.storage.checkpoint import load_checkpoint
from selfsup.storage.run_folder import resolve_checkpoint
from selfsup.weights.foreign import under
from selfsup.weights.load import load_backbone
from selfsup.weights.whole_model import load_model
from tests.methods.tiny import MASKED, METHODS, options, views
from tests.processes import on_processes

STEPS = 6
each_method = pytest.mark.parametrize("name", METHODS)


class Watch(Hook):
    """Keeps the model's state before the first step and after each."""

    def __init__(self):
        self.states = []

    def before_train(self, runner):
        self.after_train_iter(runner)

    def after_train_iter(self, runner, **_):
        self.states.append({k: v.clone() for k, v in runner.module.state_dict().items()})


def run(name, data, folder, changes=None, **arguments):
    watch = Watch()
    config = {f"model.{key}": value for key, value in options(name).items()}
    config.update({"report": False, "custom_hooks": [], "default_hooks.checkpoint.interval": 9})
    arguments = {"iters": STEPS, "batch_size": 4, "workers": 0, "device": "cpu", **arguments}
    config.update(changes or {})
    result = train(
        name.lower(), data=data, work_dir=folder, hooks=[watch], cfg_options=config, **arguments
    )
    return result, watch.states


def whole_and_resumed(name, data, folder, changes, pause):
    validated = {**changes, "custom_hooks": [dict(type="ValidateHook", interval=0)]}
    result, states = run(name, data, folder / "whole", validated)
    run(name, data, folder / "parts", {**changes, "train_cfg.stop_at_iter": pause})
    _, rest = run(name, data, folder / "parts", changes, resume=True)
    assert len(rest) == 1 + STEPS - pause
    return dict(run=result, states=states, resumed=rest[-1], parts=folder / "parts")


def on_each(data, folder):
    changes = {"optim_wrapper.accumulative_counts": 2, "sync_bn": True}
    folder = folder / str(rank())
    return {name: whole_and_resumed(name, data, folder / name, changes, 2) for name in METHODS}


@pytest.fixture(scope="module")
def two_processes(tinted_images, tmp_path_factory):
    return on_processes(2, on_each, tinted_images, tmp_path_factory.mktemp("two"))


def assert_identical(first, second):
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def moved(before, after, prefix):
    keys = [key for key in before if key.startswith(prefix) and key.endswith("weight")]
    return any(not torch.equal(before[key], after[key]) for key in keys)


def check_run(name, outcome, accumulation):
    result, states = outcome["run"], outcome["states"]
    assert len(states) == 1 + STEPS
    assert [line["iter"] for line in result.history if "val/knn_top1" in line] == [0, STEPS]
    assert math.isfinite(result.scores["rankme"])
    followers = ["teacher.backbone."] * issubclass(MODELS.lookup(name), MomentumMethod)
    for prefix in ["backbone.", *followers]:
        steps = [i + 1 for i in range(STEPS) if moved(states[i], states[i + 1], prefix)]
        assert steps == list(range(accumulation, STEPS + 1, accumulation)), prefix
    assert_identical(outcome["resumed"], states[-1])
    whole, parts = (
        load_checkpoint(resolve_checkpoint(f)) for f in (result.work_dir, outcome["parts"])
    )
    assert_identical(parts["optimizer"]["state"], whole["optimizer"]["state"])


@each_method
def test_one_process_trains_validates_resumes_and_exports(name, tinted_images, tmp_path):
    outcome = whole_and_resumed(name, tinted_images, tmp_path, {"sync_bn": True}, pause=3)
    check_run(name, outcome, accumulation=1)
    model, images = load_model(outcome["run"].work_dir), views("SimCLR")[0]
    assert_identical(model.state_dict(), outcome["states"][-1])
    exported = load_backbone(export(outcome["run"].work_dir, tmp_path / "backbone.pth"))
    torch.testing.assert_close(exported(images), model(images))
    prefix = "teacher." * (name in ("DINO", "IBOT", "DINOv2", "IJEPA")) + "backbone."
    assert_identical(exported.state_dict(), under(outcome["states"][-1], prefix))


@each_method
def test_two_processes_with_accumulation_train_agree_and_resume(name, two_processes):
    first, second = (outcomes[name] for outcomes in two_processes)
    check_run(name, first, accumulation=2)
    assert first["run"].scores == second["run"].scores
    # MoCo's key encoder keeps running statistics of its own on each process, and never uses them.
    shared = [key for key in first["resumed"] if not ("teacher" in key and "running_" in key)]
    assert_identical(*({key: o["resumed"][key] for key in shared} for o in (first, second)))


@pytest.fixture(scope="module")
def pretrained(tinted_images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    return {
        name: run(name, tinted_images, folder / name, seed=7, iters=1) for name in ("SimCLR", "MAE")
    }


@each_method
def test_weights_survive_initialisation_and_train_under_autocast(
    name, pretrained, tinted_images, tmp_path
):
    source, (*_, wanted) = pretrained["MAE" if name in MASKED else "SimCLR"]
    result, states = run(name, tinted_images, tmp_path, weights=source, amp=True, iters=2)
    copies = ["", "teacher."] if issubclass(MODELS.lookup(name), MomentumMethod) else [""]
    keys = [key for key in wanted if key.startswith("backbone.")]
    for prefix in copies:
        assert_identical([states[0][prefix + key] for key in keys], [wanted[key] for key in keys])
    assert moved(states[0], states[-1], "backbone.")
    stem = next(key for key in keys if wanted[key].ndim == 4)  # adapting leaves it as it is
    for prefix in copies:
        assert_identical(states[-1][prefix + stem], wanted[stem])
    assert math.isfinite(result.history[-1]["train/loss"])
