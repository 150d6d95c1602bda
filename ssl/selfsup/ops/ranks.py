"""Starting the process group, and all messages between processes other than gradients.

Those messages travel over gloo on the CPU even when training uses NCCL, so they never wait for a
GPU, take none of its memory, and need no shared disk.
"""

from __future__ import annotations

import contextlib
import datetime
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from selfsup.console import waiting
from selfsup.errors import SelfsupError
from selfsup.ops.distributed import rank, world_size
from selfsup.ops.orphans import exit_with

T = TypeVar("T")

_LOST_PEER = re.compile(
    r"timed out|timeout|connection (closed|reset)|broken pipe|pair closure|socket closed", re.I
)


@dataclass
class _Channels:
    world: Any
    timeout: float
    messages: Any
    heartbeat: Any
    in_block: bool = False


_channels: _Channels | None = None
_timeout = 0.0
_running = threading.RLock()


def stall_timeout() -> float:
    """Seconds of silence that end the current run. 0 outside a run: no limit."""
    return _timeout


def _open_channels(timeout: float | None = None) -> _Channels:
    """Our two gloo groups, made on first use since someone else may have started the job."""
    global _channels
    known = _channels if _channels and _channels.world is dist.group.WORLD else None
    if known is None or timeout not in (None, known.timeout):
        seconds = timeout or 1800.0
        limit = datetime.timedelta(seconds=seconds)
        patient: Any = dist.new_group(backend="gloo")
        dist.barrier(patient)  # start-up may take longer than `limit`
        messages, heartbeat = (dist.new_group(backend="gloo", timeout=limit) for _ in range(2))
        known = _channels = _Channels(dist.group.WORLD, seconds, messages, heartbeat)
    return known


def adopt_slurm_environment() -> None:
    """Give a task started by srun the variables that torchrun would have set."""
    env = os.environ
    if "SLURM_PROCID" not in env:
        raise SelfsupError("--launcher slurm works only under srun. Use tools/slurm_train.sh.")
    env.update(RANK=env["SLURM_PROCID"], WORLD_SIZE=env["SLURM_NTASKS"])
    env["LOCAL_RANK"] = env.get("SLURM_LOCALID", "0")
    per_node = -(-int(env["SLURM_NTASKS"]) // int(env.get("SLURM_NNODES", 1)))
    env.setdefault("LOCAL_WORLD_SIZE", str(per_node))
    env.setdefault("MASTER_PORT", env.get("PORT", str(20000 + int(env["SLURM_JOB_ID"]) % 10000)))
    if "MASTER_ADDR" not in env:
        command = ["scontrol", "show", "hostnames", env["SLURM_NODELIST"]]
        env["MASTER_ADDR"] = subprocess.check_output(command, text=True).split()[0]


def set_timeout(seconds: float, group: Any = None) -> None:
    change = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
    change(datetime.timedelta(seconds=seconds), group)


def _join(device: torch.device) -> None:
    env = os.environ
    if env.get("MASTER_ADDR") == "127.0.0.1" and sys.platform == "linux":
        env.setdefault("GLOO_SOCKET_IFNAME", "lo")
    elif re.fullmatch(r"=?\w+", chosen := env.get("NCCL_SOCKET_IFNAME", "")):
        # NCCL takes it as a prefix, and gloo as a whole name.
        names = [name for name in psutil.net_if_addrs() if name.startswith(chosen.lstrip("="))]
        if names:
            env.setdefault("GLOO_SOCKET_IFNAME", min(names))
    where = f"{env.get('MASTER_ADDR')}:{env.get('MASTER_PORT')}"
    with waiting(f"all {env['WORLD_SIZE']} processes to meet at {where}", after=30):
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")


@contextlib.contextmanager
def _connecting() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise SelfsupError(
            f"Process {os.environ.get('RANK', 0)} cannot reach the others: "
            f"{str(error).splitlines()[0]}\nCheck MASTER_ADDR. Messages travel over gloo, also "
            "beside NCCL, so set GLOO_SOCKET_IFNAME to the network interface that links the "
            f"machines (here: {', '.join(psutil.net_if_addrs())})."
        ) from error


@contextlib.contextmanager
def _only_run() -> Iterator[None]:
    if not _running.acquire(blocking=False):
        raise SelfsupError(
            "Another thread of this process is training. Runs would share its random state, log "
            "and signals: start each in a process of its own, or one after the other."
        )
    try:
        yield
    finally:
        _running.release()


@contextlib.contextmanager
def process_group(device: torch.device, timeout: float) -> Iterator[None]:
    """Join the job that the environment describes, if any, and explain a lost process."""
    global _timeout
    ours = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized()
    with _only_run():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if "SELFSUP_LAUNCHER_PID" in os.environ:
            exit_with(int(os.environ.pop("SELFSUP_LAUNCHER_PID")))
        elif ours and "TORCHELASTIC_RUN_ID" in os.environ:  # or it would outlive a killed agent
            exit_with(os.getppid())
        with _connecting():
            if ours:
                _join(device)
            if world_size() > 1:
                with waiting("gloo to connect the processes (see GLOO_SOCKET_IFNAME)", after=30):
                    _open_channels(timeout)
        if ours:  # only now, so that nodes may start minutes apart
            set_timeout(timeout)
        outer, _timeout = _timeout, timeout
        try:
            yield
        except RuntimeError as error:
            if world_size() > 1 and _LOST_PEER.search(str(error)):
                raise SelfsupError(
                    f"Process {rank()} lost contact with the others: one died, or stalled for "
                    f"more than {timeout:g} s (config key `timeout`). Continue with --resume."
                ) from error
            raise
        finally:
            _timeout = outer
        if ours:
            dist.destroy_process_group()


class _Heartbeat(threading.Thread):
    """Exchanges this process's state with the others until all are done or one has failed."""

    def __init__(self, channels: _Channels, watch: bool) -> None:
        super().__init__(name="heartbeat", daemon=True)
        self.channels, self.watch = channels, watch
        self.done = threading.Event()
        self.last_progress = time.monotonic()
        self.own_failure: str | None = None
        self.failure: Exception | None = None

    def alive(self) -> None:
        self.last_progress = time.monotonic()

    def run(self) -> None:
        timeout = self.channels.timeout
        states: list[Any] = [None] * world_size()
        try:
            while True:
                done = self.done.wait(min(1.0, timeout / 4))
                failure = self.own_failure
                if self.watch and not done and time.monotonic() - self.last_progress > timeout:
                    failure = f"Process {rank()} stalled for more than {timeout:g} s."
                dist.all_gather_object(states, (done, failure), group=self.channels.heartbeat)
                for _, failure in states:
                    if failure is not None:
                        raise SelfsupError(failure)
                if all(done for done, _ in states):
                    return
        except Exception as error:
            self.failure = error


@contextlib.contextmanager
def together(watch: bool = False) -> Iterator[Callable[[], None]]:
    """A block that all processes leave together. If one fails in it, all raise.

    It may take any time, since a heartbeat shows that busy processes are alive. With `watch`, a
    process must also call the yielded function at least once in each timeout period.
    """
    if world_size() == 1 or (channels := _open_channels()).in_block:
        yield lambda: None
        return
    heartbeat = _Heartbeat(channels, watch)
    channels.in_block = True
    heartbeat.start()
    try:
        yield heartbeat.alive
    except BaseException as error:
        expected = isinstance(error, SelfsupError)
        heartbeat.own_failure = str(error) if expected else f"Process {rank()} failed: {error!r}"
        raise
    finally:
        heartbeat.done.set()
        with waiting("the other processes", after=60):
            heartbeat.join()
        channels.in_block = False
    if heartbeat.failure is not None:
        raise heartbeat.failure


def from_first(function: Callable[[], T]) -> T:
    """Call `function` on the first process only, and give every process its result."""
    box: list[Any] = [None]
    with together():
        if rank() == 0:
            box[0] = function()
    if world_size() > 1:
        dist.broadcast_object_list(box, src=0, group=_open_channels().messages)
    return box[0]


def from_all(value: T) -> list[T]:
    """Every process's `value`, on every process."""
    values = [value] * world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value, group=_open_channels().messages)
    return values


def to_first(value: T) -> list[T] | None:
    """Every process's `value` on the first process, and None on the others."""
    values = [value] * world_size() if rank() == 0 else None
    if world_size() > 1:
        dist.gather_object(value, values, dst=0, group=_open_channels().messages)
    return values


def largest(values: Sequence[int]) -> list[int]:
    """The maximum of each value over the processes."""
    if world_size() == 1:
        return list(values)
    tensor = torch.tensor(values)
    dist.all_reduce(tensor, dist.ReduceOp.MAX, group=_open_channels().messages)
    return tensor.tolist()


def join_rows(rows: Tensor | None, *, everywhere: bool = False) -> Tensor | None:
    """All processes' CPU `rows` in rank order, on the first process or `everywhere`.

    Parts may differ in length or be None. They land in place, so the peak memory is the result.
    """
    if world_size() == 1:
        return rows
    group = _open_channels().messages
    parts = from_all(None if rows is None or not len(rows) else (rows.shape, rows.dtype))
    present = [(source, *part) for source, part in enumerate(parts) if part is not None]
    if not present:
        return None
    _, shape, dtype = present[0]
    joined = None
    if everywhere or rank() == 0:
        joined = torch.empty((sum(size[0] for _, size, _ in present), *shape[1:]), dtype=dtype)
    start = 0
    for source, size, _ in present:
        place = None if joined is None else joined[start : start + size[0]]
        start += size[0]
        if rows is not None and source == rank():
            place = rows.contiguous() if place is None else place.copy_(rows)
        if place is None:
            continue
        raw = place.view(-1).view(torch.uint8)  # gloo does not carry every dtype
        if everywhere:
            dist.broadcast(raw, source, group=group)
        elif source != 0 and rank() == 0:
            dist.recv(raw, source, group=group)
        elif source != 0:
            dist.send(raw, 0, group=group)
    return joined
