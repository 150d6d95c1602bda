"""Kill runs at random moments, resume them, and check that they end as if never touched.

    python benchmarks/faults.py [--kills 1000] [--cpu-minutes M] [--json FILE]
    python benchmarks/faults.py --only-memory --data DIR

Each run draws a recipe, a number of processes and a strategy, and each of its starts a number of
loader workers and their start method. A kill is SIGKILL, aimed at a start, a cache fill, a step, a
validation or a checkpoint, and counted under what the first process was doing when it died.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import itertools
import multiprocessing
import os
import random
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from mmengine.hooks import Hook

import selfsup
from selfsup.storage.atomic import PARTIAL, write_json
from selfsup.storage.metrics import read_metrics
from selfsup.storage.recipes import recipes
from selfsup.storage.run_folder import load_last

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.gpu.small import train_small, write_data
from tests.tiny import timeless

ITERATIONS = 24
KILLS_PER_RUN = 25
AIMS = {"start": 1, "cache fill": 2, "step": 3, "validation": 3, "checkpoint": 3}
LAYOUTS = [(1, None), (2, "ddp"), (1, None), (2, "fsdp"), (1, None)]
# A worker that is not forked imports torch anew, which costs as much as ten other starts.
WORKERS = {(0, "fork"): 50, (1, "fork"): 30, (2, "fork"): 15, (1, "spawn"): 2, (1, "forkserver"): 2}
WRITTEN = {".shard": "cache fill", ".pth": "checkpoint"}


@dataclass(frozen=True)
class Job:
    recipe: str
    data: dict[str, Path]
    processes: int = 1
    strategy: str | None = None
    device: str = "cpu"

    def train(self, folder: Path, more: Any = None, **arguments: Any) -> None:
        options = {
            "strategy": self.strategy,
            "default_hooks.logger.interval": 3,
            "default_hooks.checkpoint.iters": 2,
            "optim_wrapper.accumulative_counts": 2,
            "randomness.deterministic": self.device != "cpu",
        }
        given = dict(
            iters=ITERATIONS, val_interval=4, device=self.device, resume=True, batch_size=2
        )
        if recipes()[self.recipe].parent.name in ("pretrain", "linear"):
            given["batch_size"] = 4
        train_small(self.recipe, self.data, folder, options | (more or {}), **given | arguments)


class Phases(Hook):
    """Tells the killer what the run is doing."""

    def __init__(self, pipe: Any) -> None:
        self.pipe, self.pid = pipe, os.getpid()
        sys.addaudithook(self._on_file)
        pipe.send("start")

    def _on_file(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("open", "os.rename") and os.getpid() == self.pid:
            path = Path(str(arguments[0]))
            if path.name.startswith(PARTIAL) and path.suffix in WRITTEN:
                self.pipe.send(WRITTEN[path.suffix] if event == "open" else "other")

    def before_train_iter(self, *_: Any, **__: Any) -> None:
        self.pipe.send("step")

    def before_val(self, runner: Any) -> None:
        self.pipe.send("validation")

    def after_val(self, runner: Any) -> None:
        self.pipe.send("other")


def member(job: Job, folder: Path, rank: int, port: int, workers: Any, pipe: Any) -> None:
    os.setsid()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(job.processes))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ["SELFSUP_CACHE"] = str(folder.with_suffix(".cache"))
    multiprocessing.set_start_method(workers[1], force=True)
    torch.set_num_threads(1)
    log = folder.with_suffix(".out").open("a")
    for stream in (1, 2):
        os.dup2(log.fileno(), stream)
    job.train(folder, workers=workers[0], hooks=[Phases(pipe)] if rank == 0 else [])


class Killer:
    """Starts jobs and kills them. `forks`: from this process, which must never have used a GPU."""

    def __init__(self, seed: int, forks: bool) -> None:
        self.rng = random.Random(seed)
        self.context = multiprocessing.get_context("fork" if forks else "spawn")
        self.lengths: dict[str, float] = {}  # of each phase, when it was last seen whole
        self.sessions: set[int] = set()

    @contextlib.contextmanager
    def _started(self, job: Job, folder: Path, workers: Any) -> Iterator[tuple[list[Any], Any]]:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        heard, said = self.context.Pipe(duplex=False)
        members = [
            self.context.Process(target=member, args=(job, folder, rank, port, workers, said))
            for rank in range(job.processes)
        ]
        for process in members:
            process.start()
            self.sessions.add(process.pid)
        try:
            yield members, heard
        finally:
            for process in members:
                process.kill()
                process.join()

    def _phases(self, members: list[Any], heard: Any, folder: Path) -> Iterator[str]:
        """Each phase as it begins, until the job has finished."""
        phase, since = "other", time.monotonic()
        while any(process.exitcode is None for process in members):
            if heard.poll(0.05):
                following, now = heard.recv(), time.monotonic()
                if following != phase or phase == "step":
                    self.lengths[phase], phase, since = now - since, following, now
                    yield phase
            if any(process.exitcode for process in members) or time.monotonic() - since > 180:
                raise RuntimeError(folder.with_suffix(".out").read_text()[-3000:])
        if any(process.exitcode for process in members):
            raise RuntimeError(folder.with_suffix(".out").read_text()[-3000:])

    def finish(self, job: Job, folder: Path) -> None:
        with self._started(job, folder, (0, "fork")) as (members, heard):
            collections.deque(self._phases(members, heard, folder), maxlen=0)

    def kill(self, job: Job, folder: Path, aim: str | None = None) -> tuple[str, str] | None:
        """The phase that the job died in and its workers' start method. None if it finished."""
        rng = self.rng
        aim = aim or rng.choices(list(AIMS), list(AIMS.values()))[0]
        workers = rng.choices(list(WORKERS), list(WORKERS.values()))[0]
        if workers[1] != "fork" and aim in ("start", "cache fill"):
            aim = "step"  # by then there are workers
        if aim == "cache fill":
            shutil.rmtree(folder.with_suffix(".cache"), ignore_errors=True)
        left = rng.randint(1, 3) if aim == "step" else 1
        with self._started(job, folder, workers) as (members, heard):
            for phase in self._phases(members, heard, folder):
                # A task that keeps no cache gets to its steps instead.
                left -= phase == aim or (aim, phase) == ("cache fill", "step")
                if left == 0:
                    time.sleep(rng.uniform(0, self.lengths.get(phase, 0)))
                    break
            if members[0].exitcode is not None:
                return None
            for process in rng.sample(members, len(members)):
                process.kill()
            members[0].join()
            while heard.poll():
                phase = heard.recv()
        return phase, workers[1] if workers[0] else "no workers"

    def orphans(self) -> int:
        """The processes that killed jobs have left behind, once they have had time to end."""

        def is_ours(process: psutil.Process) -> bool:
            with contextlib.suppress(OSError, psutil.Error):
                return os.getsid(process.pid) in self.sessions and process.status() != "zombie"
            return False

        deadline = time.monotonic() + 60
        while (left := sum(map(is_ours, psutil.process_iter()))) and time.monotonic() < deadline:
            time.sleep(0.5)
        return left


def difference(one: Path, other: Path) -> str | None:
    """How two finished runs differ in weights, optimiser, best.pth or metrics, if they do."""

    def tensors(folder: Path) -> dict[str, Any]:
        _, last = load_last(folder)
        best = {path.name: torch.load(path)["state_dict"] for path in folder.glob("best.pth")}
        return {"weights": last["state_dict"], "optimizer": last["optimizer"]["state"], **best}

    try:
        torch.testing.assert_close(tensors(one), tensors(other), rtol=0, atol=0)
    except AssertionError as error:
        return " ".join(str(error).split())
    for row, theirs in itertools.zip_longest(*(timeless(read_metrics(f)) for f in (one, other))):
        if row != theirs:
            return f"metrics: {row} against {theirs}"
    return None


def cpu_minutes() -> float:
    return sum(os.times()[:4]) / 60


def survive(root: Path, kills: int, minutes: float, seed: int, names: list[str]) -> dict[str, Any]:
    forks = sys.platform == "linux" and not torch.cuda.is_available()
    killer, data = Killer(seed, forks), write_data(root / "data")
    os.environ["SELFSUP_CACHE"] = str(root / "cache")
    counts: dict[str, int] = collections.Counter()
    failures, seen = [], set()
    print("| Recipe | Processes | Kills | Result |\n|---|---|---|---|", flush=True)
    order = itertools.cycle(killer.rng.sample(names, len(names)))
    for number, (name, layout) in enumerate(zip(order, itertools.cycle(LAYOUTS))):
        if counts["kills"] >= kills or cpu_minutes() >= minutes:
            break
        job, (whole, killed) = Job(name, data, *layout), (root / f"{n}{number}" for n in "wk")
        if forks and name not in seen:  # so that the forks find its code loaded
            # The threads that score boxes would be missing in a fork, which would wait for them.
            unscored = {"custom_hooks": []} if recipes()[name].parent.name == "detection" else {}
            Job(name, data).train(root / f"warm{number}", unscored, iters=2, verbose=False)
        seen.add(name)
        own = 0
        try:
            killer.finish(job, whole)
            while (
                own < KILLS_PER_RUN
                and counts["kills"] < kills
                and (hit := killer.kill(job, killed))
            ):
                own += 1
                kinds = (
                    f"during {hit[0]}",
                    f"with {hit[1]}",
                    f"under {job.strategy or 'one process'}",
                )
                counts.update(["kills", *(f"kills {kind}" for kind in kinds)])
            killer.finish(job, killed)
            fault = difference(whole, killed)
        except RuntimeError as error:
            fault = f"failed: {error}"
        counts["runs"] += 1
        failures += [name] if fault else []
        where = f"{job.processes} {job.strategy or ''}".strip()
        print(f"| {name} | {where} | {own} | {fault or 'Bit-identical'} |", flush=True)
    figures = {key.replace(" ", "_"): counts[key] for key in sorted(counts)}
    return {**figures, "recipes": len(seen), "orphans": killer.orphans(), "differing": failures}


class Memory(Hook):
    def __init__(self) -> None:
        self.megabytes: list[float] = []

    def after_val(self, runner: Any) -> None:
        self.megabytes.append(psutil.Process().memory_info().rss / 2**20)


def memory_over_validations(folder: Path, data: str) -> dict[str, float]:
    memory = Memory()
    options = dict(backbone="convnet", iters=49, val_interval=1, cfg_options={"report": False})
    selfsup.train("simclr", data=data, work_dir=folder, hooks=[memory], **options)
    used = memory.megabytes
    return {f"mb_validations_{n + 1}_to_{n + 10}": max(used[n : n + 10]) for n in range(0, 50, 10)}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--kills", type=int, default=1000)
    add("--cpu-minutes", type=float, default=float("inf"), help="start no run after so many")
    add("--recipes", nargs="+", metavar="NAME", help="default: one for each kind of model")
    add("--seed", type=int, default=0)
    add("--only-memory", action="store_true", help="instead, memory over 50 validations")
    add("--data", default="digits", help="a labelled set for the memory figures")
    add("--json", metavar="FILE")
    options = parser.parse_args()
    variants = ("imagenet", "cifar10", "coco", "voc", "cpu", "demo")
    names = options.recipes or [n for n in recipes() if not any(word in n for word in variants)]
    with tempfile.TemporaryDirectory() as scratch:
        if options.only_memory:
            figures = memory_over_validations(Path(scratch, "run"), options.data)
        else:
            torch.set_num_threads(1)
            figures = survive(
                Path(scratch), options.kills, options.cpu_minutes, options.seed, names
            )
            figures["cpu_minutes"] = round(cpu_minutes(), 1)
    print("\n" + "\n".join(f"{key}: {value}" for key, value in figures.items()))
    if options.json:
        write_json(options.json, figures)
    return 1 if figures.get("differing") or figures.get("orphans") else 0


if __name__ == "__main__":
    sys.exit(main())
