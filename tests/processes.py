"""Run a function on several gloo processes, forked from a server that has imported torch once."""

import datetime
import multiprocessing
import os
import pickle
import tempfile
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["torchvision", "torch.distributed.fsdp", "selfsup.api.train", "selfsup.data.views.kernel"]
)


def _member(function, arguments, rank, world, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world))
    os.environ.update(LOCAL_WORLD_SIZE=str(world), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        init_method=f"file://{folder}/store",
        rank=rank,
        world_size=world,
        timeout=datetime.timedelta(seconds=120),
    )
    try:
        outcome = (True, function(*arguments))
        dist.barrier()
    except BaseException:
        outcome = (False, traceback.format_exc())
    Path(folder, f"{rank}.pickle").write_bytes(pickle.dumps(outcome))


def on_processes(world, function, *arguments):
    """The result of `function(*arguments)` on each rank. `function` must be module-level."""
    with tempfile.TemporaryDirectory() as folder:
        members = [
            _CONTEXT.Process(target=_member, args=(function, arguments, rank, world, folder))
            for rank in range(world)
        ]
        for member in members:
            member.start()
        try:
            for member in members:
                member.join(500)
        finally:
            for member in members:
                member.kill()
        outcomes = [pickle.loads(Path(folder, f"{r}.pickle").read_bytes()) for r in range(world)]
    failures = [f"rank {rank}: {text}" for rank, (ok, text) in enumerate(outcomes) if not ok]
    assert not failures, "\n".join(failures)
    return [result for _, result in outcomes]
