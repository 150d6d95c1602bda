"""Every recipe on a second device that is as strict as a GPU."""

import math
import re

import pytest
import torch
from mmengine.hooks import Hook

import selfsup
from selfsup.storage.recipes import recipes
from tests.gpu.simulated import DEVICE, Fault, simulated_device
from tests.gpu.small import train_small, write_data
from tests.tiny import last_checkpoint


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data"))


class SecondStep(Hook):
    """Keeps the waits of all that belongs to the second step, which does not log."""

    priority = "HIGHEST"

    def __init__(self, waits):
        self.all, self.waits = waits, None

    def between_steps(self, runner):
        assert {p.device.type for p in runner.module.parameters()} == {DEVICE}
        self.all.clear()
        runner.train_loop.requests.pop("report", None)  # a line on the console would be logging

    def before_finish(self, runner):
        self.waits = set(self.all)


def test_the_simulation_is_strict():
    with simulated_device() as waits:
        x = torch.arange(3.0, device=DEVICE)
        for fault in (lambda: x + torch.ones(3), x.double, x.numpy, lambda: torch.ones(3)[x > 0]):
            with pytest.raises(Fault):
                fault()
        doubled = x * torch.tensor(2.0) + torch.ones(3).to(DEVICE, non_blocking=True)
        assert not waits
        for wait in (x[0].item, x.cpu, x.nonzero, lambda: x[x > 0], lambda: x.new_tensor([1])):
            waits.clear()
            wait()
            assert waits
        assert doubled.tolist() == [1, 3, 5]


@pytest.mark.parametrize("name", recipes())
def test_a_recipe_steps_without_waiting_validates_and_exports(name, data, tmp_path):
    with simulated_device() as waits:
        step = SecondStep(waits)
        options = {"train_cfg.end_at_iter": 2}
        run = train_small(name, data, tmp_path, options, iters=8, device=DEVICE, hooks=[step])
    assert math.isfinite(run.history[-1]["train/loss"]) and run.scores
    if recipes()[name].parent.name == "detection":  # the libraries pick boxes by their values
        theirs = re.compile(
            r"torchvision/|transformers/|.*optimization.py:\d+ indexing"
        )  # and in backward
        step.waits = {wait for wait in step.waits if not theirs.match(wait)}
    assert step.waits == set()
    exported = selfsup.load_backbone(selfsup.export(run, tmp_path / "backbone.pth"))
    assert exported(torch.ones(1, 3, 32, 32)).isfinite().all()


def test_a_run_moves_between_the_devices_and_learns_the_same(data, tmp_path):
    """Also the one comparison of MoCo's two ways to split BatchNorm in a whole run."""
    options = {"optim_wrapper.optimizer": dict(type="SGD", lr=0.1, momentum=0.9)}
    common = dict(iters=3, batch_size=12, resume=True, hooks=["EMAHook"])
    whole = train_small("mocov2", data, tmp_path / "cpu", options, device="cpu", **common)
    for device, stop in ((DEVICE, 1), ("cpu", 2), (DEVICE, None)):
        stopping = {**options, "train_cfg.stop_at_iter": stop, "report": stop is None}
        with simulated_device():
            moved = train_small(
                "mocov2", data, tmp_path / "both", stopping, device=device, **common
            )
    one, other = (last_checkpoint(run)["state_dict"] for run in (whole, moved))
    for key in one:
        if key.endswith(("weight", "bias", "entries")):
            torch.testing.assert_close(one[key], other[key], atol=1e-4, rtol=1e-3)
    assert (moved.work_dir / "report.html").exists()
