import errno
import os
import shutil
import signal

import pytest
import torch
from mmengine.hooks import Hook

from selfsup import SelfsupError
from selfsup.data.views import ViewDataset
from selfsup.engine.signals import Interrupted
from selfsup.ops.distributed import rank
from selfsup.storage import checkpoint as checkpoint_file
from selfsup.storage.metrics import read_metrics
from tests.processes import on_processes
from tests.tiny import assert_same_state, last_checkpoint, timeless, train_tiny, validated_at

STOCK_SCHEDULE = [
    dict(type="LinearLR", start_factor=0.1, by_epoch=True, end=1, convert_to_iter_based=True),
    dict(type="CosineAnnealingLR", by_epoch=True, begin=1),
]


class At(Hook):
    """Does something to the runner before the given iteration, counted from 1."""

    def __init__(self, step, action, only_rank=None):
        self.step, self.action, self.only_rank = step, action, only_rank

    def before_train_iter(self, runner, **_):
        if runner.iter + 1 == self.step and self.only_rank in (None, runner.rank):
            self.action(runner)


def crash(runner):
    raise ZeroDivisionError


def poison(runner):
    next(runner.module.parameters()).data.fill_(torch.nan)


@pytest.mark.parametrize(
    ("recipe", "options", "workers"),
    [
        ("mocov2", {}, 2),
        ("simclr", {"optim_wrapper.accumulative_counts": 4}, 0),
        ("simclr", {"amp": dict(enable=True, dtype="float16")}, 0),
        ("simclr", {"param_scheduler": STOCK_SCHEDULE}, 0),
        ("simclr", {"optim_wrapper.optimizer": dict(type="LARS", lr=1, momentum=0.9)}, 0),
    ],
)
def test_stopping_anywhere_changes_nothing(splits, tmp_path, recipe, options, workers):
    whole = train_tiny(splits, tmp_path / "whole", recipe, options, epochs=4)
    for stop in (3, 12, 13, None):
        stopping = {**options, "train_cfg.stop_at_iter": stop}
        parts = train_tiny(
            splits, tmp_path / "parts", recipe, stopping, epochs=4, workers=workers, resume=True
        )
    assert_same_state(whole, parts)
    assert timeless(parts.history) == timeless(whole.history)


def test_a_crash_and_a_torn_line_leave_no_trace(splits, tmp_path):
    options = {"default_hooks.logger.interval": 1}
    whole = train_tiny(splits, tmp_path / "whole", options=options)
    with pytest.raises(ZeroDivisionError):
        train_tiny(splits, tmp_path / "cut", options=options, hooks=[At(10, crash)])
    with (tmp_path / "cut" / "metrics.jsonl").open("a") as file:
        file.write('{"epoch": 2, "it')
    cut = train_tiny(splits, tmp_path / "cut", options=options, resume=True)
    assert timeless(cut.history) == timeless(whole.history)
    assert [row["iter"] for row in cut.history] == list(range(13))


def test_resuming_elsewhere_from_a_named_checkpoint(splits, tmp_path):
    whole = train_tiny(splits, tmp_path / "whole", epochs=4)
    again = train_tiny(None, tmp_path / "again", epochs=4, resume=whole.work_dir / "epoch_2.pth")
    assert_same_state(whole, again)
    assert timeless(again.history) == timeless(whole.history)
    assert (again.work_dir / "best.pth").exists() and (again.work_dir / "initial.pth").exists()
    with pytest.raises(SelfsupError, match="already holds a run"):
        train_tiny(splits, again.work_dir, epochs=4, resume=whole.work_dir / "epoch_2.pth")
    with pytest.raises(SelfsupError, match="weights only"):
        train_tiny(splits, tmp_path / "best", resume=whole.work_dir / "best.pth")


def test_going_back_in_place_keeps_what_came_later(splits, tmp_path):
    whole = train_tiny(splits, tmp_path, epochs=4)
    assert not list(tmp_path.glob("superseded*"))
    train_tiny(splits, None, epochs=3, resume=tmp_path / "epoch_2.pth")
    kept = sorted(path.name for path in (tmp_path / "superseded_1").iterdir())
    assert kept == ["best.pth", "epoch_3.pth", "epoch_4.pth", "metrics.jsonl"]
    assert read_metrics(tmp_path / "superseded_1") == whole.history


def test_a_run_whose_checkpoints_are_gone_is_not_restarted(splits, tmp_path):
    run = train_tiny(splits, tmp_path / "done")
    for path in (*run.work_dir.glob("epoch_*"), run.work_dir / "last_checkpoint"):
        path.unlink()
    with pytest.raises(SelfsupError, match="are gone"):
        train_tiny(splits, run.work_dir, resume=True)
    assert read_metrics(run) == run.history
    with pytest.raises(ZeroDivisionError):
        train_tiny(splits, tmp_path / "young", hooks=[At(2, crash)])
    assert_same_state(
        train_tiny(splits, tmp_path / "young", resume=True), train_tiny(splits, tmp_path / "new")
    )


def test_the_average_is_inherited_and_never_doubled(splits, tmp_path):
    ema = [{"type": "EMAHook"}]
    whole = train_tiny(splits, tmp_path / "whole", hooks=ema, options={"custom_hooks": ema})
    train_tiny(splits, tmp_path / "parts", hooks=ema, options={"train_cfg.stop_at_iter": 7})
    assert_same_state(whole, train_tiny(splits, tmp_path / "parts", resume=True))


def test_checkpoints_come_before_a_validation_that_could_outlast_the_job(splits, tmp_path):
    class FailsAtTheEnd(Hook):
        def before_val(self, runner):
            if runner.iter == runner.max_iters:
                crash(runner)

    whole = train_tiny(splits, tmp_path / "whole")
    folder, stop = tmp_path / "parts", At(6, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(Interrupted):
        train_tiny(splits, folder, hooks=[stop])
    assert validated_at(read_metrics(folder)) == [0]
    with pytest.raises(ZeroDivisionError):
        train_tiny(splits, folder, hooks=[FailsAtTheEnd()], resume=True)
    assert_same_state(whole, folder)
    assert timeless(train_tiny(splits, folder, resume=True).history) == timeless(whole.history)
    assert last_checkpoint(folder)["meta"]["scores"] == whole.scores


def test_nan_statistics_are_never_saved(splits, tmp_path):
    spoil = At(8, lambda runner: runner.module.backbone.layers[0].bn.running_var.fill_(torch.nan))
    with pytest.raises(SelfsupError, match="weights are not finite"):
        train_tiny(splits, tmp_path, hooks=[spoil])
    assert last_checkpoint(tmp_path)["meta"]["epoch"] == 1


def test_skipped_images_are_never_loaded(splits, tmp_path, monkeypatch):
    train_tiny(splits, tmp_path, epochs=1, options={"train_cfg.stop_at_iter": 5})
    asked, batch = [], ViewDataset.batch
    monkeypatch.setattr(ViewDataset, "batch", lambda s, i, m: asked.extend(i) or batch(s, i, m))
    train_tiny(splits, tmp_path, epochs=1, resume=True)
    assert len(asked) == 8


def test_more_epochs_rebuild_the_schedule(splits, tmp_path, capsys):
    train_tiny(splits, tmp_path / "run")
    longer = train_tiny(splits, tmp_path / "run", epochs=4, resume=True)
    assert "schedule is rebuilt for 24 iterations instead of 12" in capsys.readouterr().out
    planned = train_tiny(splits, tmp_path / "planned", epochs=4)
    assert longer.history[3]["train/lr"] == planned.history[3]["train/lr"]
    with pytest.raises(SelfsupError, match="past the end"):
        train_tiny(splits, tmp_path / "run", epochs=3, resume=True)


def test_an_incompatible_config_names_its_keys(splits, tmp_path):
    train_tiny(splits, tmp_path, epochs=1)
    before = (tmp_path / "config.py").read_text()
    with pytest.raises(SelfsupError) as error:
        options = {"model.temperature": 0.7}
        train_tiny(splits, tmp_path, options=options, batch_size=4, seed=3, resume=True)
    for key in ("model.temperature", "train_dataloader.batch_size: 8", "randomness.seed"):
        assert key in str(error.value)
    assert (tmp_path / "config.py").read_text() == before


def test_how_the_data_is_read_is_inherited_and_fixed(splits, tmp_path):
    train_tiny(splits, tmp_path, epochs=1, options={"data.encoding": "cp1251", "data.tile": 500})
    with pytest.raises(SelfsupError, match=r"data\.encoding: 'cp1251' in the checkpoint"):
        train_tiny(splits, tmp_path, options={"data.encoding": "cp1252"}, resume=True)
    run = train_tiny(splits, tmp_path, resume=True)
    data = last_checkpoint(run)["config"]["data"]
    assert (data["encoding"], data["tile"]) == ("cp1251", 500)


def test_a_run_of_min_iters_goes_on_counting_with_another_batch(splits, tmp_path, capsys):
    def options(total, **more):
        return {"train_cfg.min_iters": 8, "train_dataloader.total_batch": total, **more}

    train_tiny(splits, tmp_path, epochs=1, options=options(16, **{"train_cfg.stop_at_iter": 4}))
    train_tiny(splits, tmp_path, epochs=1, options=options(8), resume=True)
    assert "at iteration 4 of 8" in capsys.readouterr().out


def test_a_moved_run_and_moved_data_resume(splits, tmp_path):
    whole = train_tiny(splits, tmp_path / "whole")
    shutil.copytree(splits, tmp_path / "data")
    train_tiny(tmp_path / "data", tmp_path / "old", options={"train_cfg.stop_at_iter": 7})
    moved = (tmp_path / "data").rename(tmp_path / "images")
    assert_same_state(
        whole, train_tiny(moved, (tmp_path / "old").rename(tmp_path / "new"), resume=True)
    )


@pytest.mark.parametrize("damage", ["cut", "flipped", "gone"])
def test_a_damaged_checkpoint_falls_back(splits, tmp_path, capsys, damage):
    whole = train_tiny(splits, tmp_path / "whole", epochs=3)
    shutil.copytree(whole, tmp_path / "run")
    path = tmp_path / "run" / "epoch_3.pth"
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0xFF
    path.write_bytes(content[:999] if damage == "cut" else content)
    if damage == "gone":
        path.unlink()
    assert_same_state(whole, train_tiny(splits, tmp_path / "run", epochs=3, resume=True))
    assert "warning: Falling back to" in capsys.readouterr().out


def test_a_full_disk_leaves_the_last_good_checkpoint(splits, tmp_path, monkeypatch):
    def half_save(content, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    fill = At(8, lambda _: monkeypatch.setattr(checkpoint_file.torch, "save", half_save))
    options = {"default_hooks.checkpoint.max_keep_ckpts": 1, "custom_hooks": []}
    with pytest.raises(SelfsupError, match=r"epoch_2\.pth: No space left"):
        train_tiny(splits, tmp_path, options=options, hooks=[fill])
    assert last_checkpoint(tmp_path)["meta"]["epoch"] == 1
    assert not list(tmp_path.glob(".partial*"))


def test_checkpoints_by_iterations_and_minutes_are_pruned(splits, tmp_path):
    def saved(name, **hook):
        options = {f"default_hooks.checkpoint.{key}": value for key, value in hook.items()}
        run = train_tiny(splits, tmp_path / name, options=options)
        return sorted(path.stem for path in run.work_dir.glob("*_*.pth"))

    assert saved("a", iters=2, max_keep_ckpts=2) == ["epoch_1", "epoch_2", "iter_10", "iter_8"]
    assert len(saved("b", interval=0, minutes=1e-9, max_keep_ckpts=-1)) >= 6


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_saves_at_the_next_step(splits, tmp_path, number):
    handler = signal.getsignal(number)
    with pytest.raises(Interrupted):
        train_tiny(splits, tmp_path, hooks=[At(4, lambda _: os.kill(os.getpid(), number))])
    assert last_checkpoint(tmp_path)["meta"]["iter"] == 4
    assert signal.getsignal(number) is handler


def test_a_new_run_never_overwrites(splits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = (train_tiny(splits, None, epochs=1) for _ in range(2))
    assert (first.work_dir.name, second.work_dir.name) == ("simclr", "simclr_2")
    assert train_tiny(splits, None, resume=True).work_dir == second.work_dir
    with pytest.raises(SelfsupError, match="already holds a run"):
        train_tiny(splits, first.work_dir)
    (tmp_path / "config.py").write_text("mine")
    with pytest.raises(SelfsupError, match="would overwrite"):
        train_tiny(splits, tmp_path)


def on_two(splits, root):
    """Each process has a folder of its own, as on two nodes with no shared disk."""

    def run(name, **arguments):
        return train_tiny(splits, root / f"{name}{rank()}", "mocov2", **arguments)

    signalled = At(4, lambda _: os.kill(os.getpid(), signal.SIGUSR1), only_rank=1)
    whole = run("whole", epochs=3)
    run("unwatched", epochs=3, options={"custom_hooks": []})
    with pytest.raises(Interrupted):
        run("parts", epochs=3, hooks=[signalled])
    run("parts", epochs=3, resume=True, workers=1)
    run("handed_over", epochs=3, options={"train_cfg.stop_at_iter": 4})
    run("by_iters", iters=20, options={"train_cfg.stop_at_iter": 10})
    with pytest.raises(SelfsupError, match=r"not finite.* at iteration 5, in epoch 2"):
        run("nan", epochs=3, hooks=[At(5, poison, only_rank=1)])
    return whole.scores


def test_two_processes(splits, tmp_path, capsys):
    first, second = on_processes(2, on_two, splits, tmp_path)
    assert first == second and "knn_top1" in first
    assert_same_state(tmp_path / "whole0", tmp_path / "parts0")
    assert_same_state(tmp_path / "whole0", tmp_path / "unwatched0")
    assert (tmp_path / "parts0" / "iter_4.pth").exists()
    assert not list(tmp_path.glob("*1/*.pth"))
    assert last_checkpoint(tmp_path / "nan0")["meta"]["epoch"] == 1
    alone = train_tiny(splits, tmp_path / "handed_over0", "mocov2", epochs=3, resume=True)
    said = capsys.readouterr().out
    assert "Processes change from 2 to 1, the total batch from 16 to 8" in said
    assert "at iteration 8 of 18" in said and alone.history[-1]["epoch"] == 3
    counted = train_tiny(splits, tmp_path / "by_iters0", "mocov2", iters=20, resume=True)
    steps = [row["iter"] for row in counted.history]
    assert "at iteration 10 of 20" in capsys.readouterr().out
    assert steps == sorted(steps) and steps[-1] == 20
