"""What happens to workers, files and folders while a run needs them."""

import multiprocessing
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch

import selfsup
from selfsup import SelfsupError, console
from selfsup.data.batches import fetching
from selfsup.ops import ranks
from selfsup.storage.metrics import read_metrics
from selfsup.storage.run_folder import resolve_checkpoint
from tests.engine.test_resume import At
from tests.tiny import assert_same_state, command, last_checkpoint, train_tiny

QUICK = {"custom_hooks": []}


def to_workers(number):
    known = set(multiprocessing.active_children())

    def send(_):
        time.sleep(0.2)  # so that batches lie ready, which only their worker can hand over
        for worker in set(multiprocessing.active_children()) - known:
            os.kill(worker.pid, number)

    return At(2, send)


@pytest.mark.parametrize(
    ("number", "message"),
    [(signal.SIGSTOP, "No batch arrived within 3 s"), (signal.SIGKILL, "worker was killed")],
)
def test_a_stopped_or_killed_worker(splits, tmp_path, monkeypatch, number, message):
    monkeypatch.setattr(fetching, "_GRACE", 0.1)
    options = {**QUICK, "timeout": 3 if number == signal.SIGSTOP else 600}
    with pytest.raises(SelfsupError, match=message):
        train_tiny(splits, tmp_path, options=options, workers=1, hooks=[to_workers(number)])


def large_batch(number):
    """In a worker whose files, shared memory among them, may not exceed 64 KB."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))
    rows = [torch.full((2**17,), number, dtype=torch.uint8)]
    # Stacked in a worker, a batch starts out in shared memory, as our views do.
    return {"inputs": torch.utils.data.default_collate(rows) if number == 1 else rows}


def test_batches_arrive_without_room_in_shared_memory(capsys):
    batches = list(fetching.fetch(large_batch, [(1,), (2,)], 1, pin=False, timeout=60))
    assert [int(batch["inputs"][0].sum()) for batch in batches] == [2**17, 2**18]
    assert capsys.readouterr().out.count("--shm-size") == 1


def failing_batch():
    raise RuntimeError("a bug")


def test_another_error_in_a_worker_is_not_taken_for_full_shared_memory(capsys):
    with pytest.raises(RuntimeError, match="a bug"):
        list(fetching.fetch(failing_batch, [()], 1, pin=False, timeout=60))
    assert "--shm-size" not in capsys.readouterr().out


WITH_FORKSERVER = """
import multiprocessing, sys
from selfsup.cli.main import main
multiprocessing.set_start_method("forkserver")
sys.exit(main(["train", *sys.argv[1:]]))
"""


def test_a_signal_to_the_group_while_workers_start_without_fork(splits, tmp_path):
    words = command(splits, tmp_path, "custom_hooks=[]", "--workers", 1, "--epochs", 100000)
    output = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    arguments = [sys.executable, "-c", WITH_FORKSERVER, *words]
    with psutil.Popen(arguments, start_new_session=True, **output) as job:
        while len(children := job.children(recursive=True)) < 2:  # the resource tracker is one
            assert job.poll() is None, job.stdout.read()
            time.sleep(0.05)
        os.killpg(job.pid, signal.SIGTERM)
        said = job.communicate(timeout=200)[0]
    assert job.returncode == 128 + signal.SIGTERM and "Traceback" not in said, said
    assert last_checkpoint(tmp_path)["meta"]["iter"] >= 1
    alive = psutil.wait_procs(children, timeout=10)[1]
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_that_are_not_utf8(splits, tmp_path):
    odd = os.fsdecode(b"caf\xe9")
    data = shutil.copytree(splits, tmp_path / odd)
    for split in ("train", "val"):
        (data / split / "class0/0.png").rename(data / split / f"class0/{odd}.png")
        (data / split / "class1").rename(data / split / odd)
    folder = tmp_path / f"{odd}_run"
    train_tiny(data, folder, options={"train_cfg.stop_at_iter": 7})
    run = train_tiny(data, folder, resume=True, options={"report": True})
    assert run.history[-1]["iter"] == 12 and resolve_checkpoint(folder).name == "epoch_2.pth"
    assert (folder / "report.html").exists()


def test_a_second_thread_is_refused(splits, tmp_path):
    refused = []

    def other():
        with pytest.raises(SelfsupError, match="Another thread") as error:
            train_tiny(splits, tmp_path / "other")
        refused.append(error)

    def meanwhile(_):
        thread = threading.Thread(target=other)
        thread.start()
        thread.join()

    run = train_tiny(splits, tmp_path / "run", options=QUICK, hooks=[At(3, meanwhile)])
    assert refused and not (tmp_path / "other").exists()
    assert_same_state(run, train_tiny(splits, tmp_path / "alone", options=QUICK))


def test_a_damaged_run_folder(splits, tmp_path, capsys):
    folder = train_tiny(splits, tmp_path / "run").work_dir
    content = bytearray((folder / "epoch_2.pth").read_bytes())
    content[len(content) // 2] ^= 0xFF
    (folder / "epoch_2.pth").write_bytes(content)
    lines = (folder / "metrics.jsonl").read_text().splitlines(keepends=True)
    (folder / "metrics.jsonl").write_text("".join(["\0\0{\n", *lines[1:]]))
    (folder / "run.json").unlink()

    assert selfsup.probe(folder, splits) == selfsup.probe(folder / "epoch_1.pth", splits)
    assert [row["iter"] for row in read_metrics(folder)] == [6, 12]
    assert train_tiny(splits, folder, resume=True).history[-1]["iter"] == 12
    said = capsys.readouterr().out
    assert "Falling back to" in said and "line 1 is damaged" in said


@pytest.mark.parametrize("interval", [1, 50])
def test_a_deleted_run_folder(splits, tmp_path, interval):
    options = {**QUICK, "default_hooks.logger.interval": interval}
    delete = At(3, lambda runner: shutil.rmtree(runner.work_dir))
    with pytest.raises(SelfsupError, match="was deleted or moved"):
        train_tiny(splits, tmp_path / "run", options=options, hooks=[delete])
    assert not (tmp_path / "run").exists()


def test_a_long_wait_is_announced_and_a_short_one_is_not(capsys):
    with console.waiting("nothing"):
        pass
    said, deadline = "", time.monotonic() + 60
    with console.waiting("a step", after=0), console.waiting("a lock", after=0):
        while "a lock" not in said and time.monotonic() < deadline:
            time.sleep(0.05)
            said += capsys.readouterr().out
    assert "Waiting for a lock (0:00:0" in said and "nothing" not in said


def test_progress_outside_a_terminal_is_rare_whole_lines(monkeypatch, capsys):
    clock = [0.0]
    monkeypatch.setattr("tqdm.std.time", lambda: clock[0])
    for _ in console.progress(range(4), "reading", 4):
        clock[0] += 10
    assert capsys.readouterr().err == "reading: 2/4, 00:20 left\nreading: 4/4, 00:00 left\n"


def test_a_network_that_gloo_cannot_use_names_the_variable(monkeypatch):
    def unreachable(*_, **__):
        raise RuntimeError("Gloo connectFullMesh failed")

    monkeypatch.setattr(ranks.dist, "init_process_group", unreachable)
    monkeypatch.setattr(os, "environ", dict(WORLD_SIZE="2", NCCL_SOCKET_IFNAME="ib"))
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: dict.fromkeys(["lo", "eth0", "ib0"]))
    with (
        pytest.raises(SelfsupError, match=r"set GLOO_SOCKET_IFNAME.*here: lo, eth0, ib0"),
        ranks.process_group(torch.device("cpu"), 5),
    ):
        pass
    assert os.environ["GLOO_SOCKET_IFNAME"] == "ib0"
