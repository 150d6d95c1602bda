"""--minutes, on a clock that only steps and validations move."""

import json
import sys
import time
import types

import pytest
from mmengine.hooks import Hook

from selfsup.cli.main import parse
from selfsup.cli.train import command_start
from selfsup.engine import budget, loops
from selfsup.errors import SelfsupError
from tests.tiny import assert_same_state, train_tiny, validated_at


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, step=2.0)
    learn = loops.TrainLoop.learn

    def timed(self, batch):
        clock.now += clock.step
        return learn(self, batch)

    monkeypatch.setattr(loops.TrainLoop, "learn", timed)
    monkeypatch.setattr(budget, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(budget.Budget, "_elapsed", lambda _: clock.now)
    return clock


class Machine(Hook):
    """Starts in 10 s, validates in 3 s, and changes its pace once the length is fixed."""

    def __init__(self, clock, step=2.0):
        self.clock, self.step = clock, step

    def before_run(self, runner):
        self.clock.now += 10

    def after_val(self, runner):
        self.clock.now += 3
        runner.seconds["validation"] = runner.seconds["validation"] // 3 * 3 + 3

    def before_train_epoch(self, runner):
        self.clock.step = self.step


def summary(folder):
    return json.loads((folder / "run.json").read_text())


@pytest.mark.parametrize(("step", "accumulation"), [(1.9, 1), (2.3, 2)])
def test_it_ends_in_time_and_iters_repeats_it(splits, tmp_path, clock, step, accumulation):
    options = {"optim_wrapper.accumulative_counts": accumulation}
    timed = {**options, "train_cfg.minutes": 2}
    run = train_tiny(splits, tmp_path / "a", "mocov2", timed, hooks=[Machine(clock, step)])
    assert 108 <= clock.now <= 132
    assert len(validated_at(run.history)) >= 3
    assert len(list(run.work_dir.glob("epoch_*.pth"))) <= 4
    train_tiny(splits, tmp_path / "b", "mocov2", options, iters=summary(run.work_dir)["iter"])
    assert_same_state(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize("count", [10, 14, 22, 60])
def test_a_dear_last_tenth_counts_as_a_tenth_in_a_short_trial(count):
    points = map(budget._progress, range(count // 4, count))
    costs = {progress: 5.0 if progress > 0.9 else 1.0 for progress in points}
    assert budget._mean_over_run(costs) == pytest.approx(0.9 * 1 + 0.1 * 5, rel=0.1)


def test_a_much_slower_machine_loses_the_end_of_the_schedule(splits, tmp_path, clock):
    train_tiny(splits, tmp_path / "a", options={"train_cfg.minutes": 2}, hooks=[Machine(clock, 4)])
    assert 108 <= clock.now <= 132
    ended = summary(tmp_path / "a")
    assert ended["status"] == "finished" and ended["iter"] < ended["max_iters"]
    options = {"train_cfg.end_at_iter": ended["iter"]}
    train_tiny(splits, tmp_path / "b", options=options, iters=ended["max_iters"])
    assert_same_state(tmp_path / "a", tmp_path / "b")


def test_a_resumed_run_keeps_its_length(splits, tmp_path, clock):
    timed = {"train_cfg.minutes": 0.5}
    train_tiny(splits, tmp_path / "a", options={**timed, "train_cfg.stop_at_iter": 3})
    length = summary(tmp_path / "a")["max_iters"]
    with pytest.raises(SelfsupError, match=f"fixed at {length} iterations"):
        train_tiny(splits, tmp_path / "a", options={"train_cfg.minutes": 3}, resume=True)
    train_tiny(splits, tmp_path / "a", options=timed, resume=True)
    train_tiny(splits, tmp_path / "b", iters=length)
    assert_same_state(tmp_path / "a", tmp_path / "b")


def test_the_clock_starts_with_the_command_however_old_the_process(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["selfsup", "train", "simclr"])
    before = time.time()
    assert before <= command_start(parse("train", ["simclr"]).began) <= time.time()
