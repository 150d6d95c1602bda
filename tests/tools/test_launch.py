"""The launch scripts, as real processes on loopback."""

import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from selfsup import SelfsupError
from selfsup.storage.metrics import read_metrics
from tests.processes import on_processes
from tests.tiny import assert_same_state, command, last_checkpoint, train_tiny

ROOT = Path(__file__).parents[2]
ENDLESS = ("--epochs", 100000)


@pytest.fixture
def start():
    started = []

    def launch(*words, **env):
        env = {**os.environ, "PYTHON": sys.executable, **{k: str(v) for k, v in env.items()}}
        output = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        started.append(psutil.Popen(list(map(str, words)), env=env, cwd=ROOT, **output))
        return started[-1]

    yield launch
    for job in started:
        if job.poll() is None:
            for process in [*job.children(recursive=True), job]:
                process.kill()


def dist_train(processes, arguments):
    return ["tools/dist_train.sh", arguments[0], processes, *arguments[1:]]


def once_training(job, folder):
    """The job's processes, once it has written a checkpoint."""
    while not (folder / "last_checkpoint").exists():
        assert job.poll() is None, job.stdout.read()
        time.sleep(0.1)
    return job.children(recursive=True)


def assert_all_gone(processes):
    _, alive = psutil.wait_procs(processes, timeout=5)
    assert not [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_two_nodes_stop_on_a_signal_and_the_printed_command_resumes(splits, tmp_path, start):
    env = dict(NNODES=2, MASTER_ADDR="127.0.0.1", PORT=free_port())
    folders = [tmp_path / "first", tmp_path / "second"]
    nodes = [
        start(*dist_train(1, command(splits, folder, *ENDLESS, "--workers", 1)), NODE_RANK=n, **env)
        for n, folder in enumerate(folders)
    ]
    members = once_training(nodes[0], folders[0])
    with pytest.raises(SelfsupError, match="Another run is using"):
        train_tiny(splits, folders[0], resume=True)
    for process in [nodes[0], *members]:  # as a scheduler does
        process.send_signal(signal.SIGUSR1)
    said = [node.communicate(timeout=100)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [128 + signal.SIGUSR1] * 2, said
    assert "Traceback" not in "".join(said) and "Warning" not in "".join(said)
    assert_all_gone(members)
    epochs = last_checkpoint(folders[0])["meta"]["epoch"] + 1
    printed = shlex.split(said[0].split("Continue with:")[1].splitlines()[1])
    assert "NNODES=2" in printed
    resumed = start("env", *(word for word in printed if word != "NNODES=2"), "--epochs", epochs)
    assert "Processes change from 2 to 1" in resumed.communicate(timeout=100)[0]
    assert resumed.returncode == 0 and read_metrics(folders[0])[-1]["epoch"] == epochs


def test_a_stalled_process_ends_the_job_and_a_killed_run_locks_nothing(splits, tmp_path, start):
    job = start(*dist_train(2, command(splits, tmp_path, "timeout=5", *ENDLESS, "--workers", 1)))
    members = once_training(job, tmp_path)
    next(child for child in job.children() if child.environ()["RANK"] == "1").suspend()
    said = job.communicate(timeout=100)[0]
    assert job.returncode != 0 and "stalled for more than 5 s" in said and "Traceback" not in said
    assert_all_gone(members)
    epochs = last_checkpoint(tmp_path)["meta"]["epoch"] + 1
    assert train_tiny(splits, tmp_path, epochs=epochs, resume=True).history[-1]["epoch"] == epochs


@pytest.mark.parametrize("victim", ["process", "launcher"])
def test_a_death_leaves_no_orphans(splits, tmp_path, start, victim):
    job = start(*dist_train(2, command(splits, tmp_path, *ENDLESS, "--workers", 1)))
    members = once_training(job, tmp_path)
    (job if victim == "launcher" else job.children()[1]).kill()
    said = job.communicate(timeout=100)[0]
    assert victim == "launcher" or ("died" in said and "Traceback" not in said), said
    assert_all_gone(members)


HOLD = """
import os, time
from pathlib import Path
from mmengine.hooks import Hook
from selfsup import HOOKS

@HOOKS.register_module()
class Hold(Hook):
    def before_train_iter(self, runner, **_):
        held = Path(runner.work_dir, "held")
        if runner.iter == 4 and os.environ["NODE"] == "doomed":
            held.touch()
            time.sleep(1000)
"""


def undisturbed(splits, folder):
    train_tiny(splits, folder, "mocov2", {"strategy": "fsdp"}, epochs=3)


def test_a_job_resumes_by_itself_when_a_dead_node_is_replaced(splits, tmp_path, start):
    (tmp_path / "hold.py").write_text(HOLD)
    folder, place = tmp_path / "run", f"127.0.0.1:{free_port()}"
    keys = ["strategy=fsdp", 'default_hooks.hold={"type":"Hold"}', "--import", tmp_path / "hold.py"]
    train = command(splits, folder, *keys, "--epochs", 3, "--resume", recipe="mocov2")

    def node(name):
        agent = ["--nnodes=2", "--nproc_per_node=1", "--max-restarts=3", "--local-addr=127.0.0.1"]
        agent += ["--rdzv-backend=c10d", f"--rdzv-endpoint={place}", "--rdzv-id=job"]
        agent += [f"--rdzv-conf=is_host={int(name == 'host')},read_timeout=300"]
        words = ["-m", "torch.distributed.run", *agent, "-m", "selfsup", "train", *train]
        return start(sys.executable, *words, NODE=name, TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1)

    host, doomed = node("host"), node("doomed")
    while not (folder / "held").exists():
        assert host.poll() is None, host.stdout.read()
        time.sleep(0.1)
    members = doomed.children(recursive=True)
    doomed.kill()
    assert_all_gone(members)
    nodes = [host, node("spare")]
    said = "".join(each.communicate(timeout=500)[0] for each in nodes)
    assert [each.returncode for each in nodes] == [0, 0], said
    assert "Resuming after 1 epochs, at iteration 3 of 9" in said
    on_processes(2, undisturbed, splits, tmp_path / "whole")
    assert_same_state(folder, tmp_path / "whole")


def test_the_linear_script(splits, tmp_path, start):
    pretrained = train_tiny(splits, tmp_path / "pretrained", epochs=1)
    arguments = command(splits, tmp_path / "linear", "--epochs", 2)[1:]
    job = start("benchmarks/dist_train_linear.sh", "linear", pretrained, *arguments, GPUS=2)
    said = job.communicate(timeout=200)[0]
    assert job.returncode == 0, said
    assert {"val/head0_top1", "val/head0_top5"} <= read_metrics(tmp_path / "linear")[-1].keys()


FAKE_SRUN = """#!/usr/bin/env bash
while [[ $1 == --* ]]; do echo "srun got $1"; [[ $1 == --ntasks=* ]] && n=${1#*=}; shift; done
export SLURM_NTASKS=$n SLURM_JOB_ID=7 SLURM_NODELIST='node[1]' SLURM_NNODES=1
SLURM_PROCID=1 SLURM_LOCALID=1 "$@" &
SLURM_PROCID=0 SLURM_LOCALID=0 "$@" && wait $!
"""


def test_the_slurm_script(splits, tmp_path, start):
    for name, text in {"srun": FAKE_SRUN, "scontrol": "#!/bin/sh\necho 127.0.0.1\n"}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    env = dict(PATH=f"{tmp_path}:{os.environ['PATH']}", GPUS=2, PORT=free_port())
    arguments = command(splits, tmp_path / "run", "--epochs", 1)
    job = start("tools/slurm_train.sh", "queue", "name", *arguments, **env)
    said = job.communicate(timeout=200)[0]
    assert job.returncode == 0 and "--gres=gpu:2" in said and "batch 8 x 2" in said, said
