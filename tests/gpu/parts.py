"""The parts of the acceptance run. Each yields (title, check); a check returns what it saw."""

import copy
import importlib.util
import math
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from mmengine.hooks import Hook
from torch.overrides import TorchFunctionMode

import selfsup
from selfsup.deploy import libraries
from selfsup.deploy.onnx_model import OnnxModel
from selfsup.deploy.samples import sample_pictures
from selfsup.engine import base_runner
from selfsup.engine.strategy import Replicated, Sharded
from selfsup.ops.device import to_device
from selfsup.storage.recipes import recipes
from tests.gpu.small import train_small
from tests.tiny import command, last_checkpoint, write_classes

ROOT = Path(__file__).parents[2]
EXACT = {"amp.enable": False, "amp.tf32": False}
EVERY_STEP = {"default_hooks.logger.interval": 1}


class Skipped(Exception):
    """The check cannot run here, for the reason given."""


@dataclass(frozen=True)
class Setup:
    device: str
    small: bool
    data: dict[str, Path]
    folder: Path

    def train(self, recipe, name, options, **arguments):
        """Three steps of a shrunk recipe. BatchNorm on fewer images would magnify rounding."""
        many = recipes()[recipe].parent.name in ("pretrain", "linear")
        given = dict(iters=3, device=self.device, batch_size=12 if many else 2) | arguments
        folder = self.folder / f"{recipe}-{name}"
        return train_small(recipe, self.data, folder, EVERY_STEP | options, **given)


class HostRandomness(TorchFunctionMode):
    """Draws on the CPU whatever the device, so that two devices hide and drop the same things."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (torch.rand, torch.randn, torch.randint, torch.randperm) and "device" in kwargs:
            return func(*args, **{**kwargs, "device": "cpu"}).to(kwargs["device"])
        if func in (torch.rand_like, torch.randn_like, torch.randint_like):
            drawn = func(torch.empty(args[0].shape, dtype=args[0].dtype), *args[1:], **kwargs)
            return drawn.to(args[0].device)
        if func is torch.nn.functional.dropout:
            ones = torch.ones(args[0].shape, dtype=args[0].dtype)
            return args[0] * func(ones, *args[1:], **kwargs).to(args[0].device)
        return func(*args, **kwargs)


def losses(run):
    return [row["train/loss"] for row in run.history if "train/loss" in row]


def agree(run, reference, first, later):
    """The first step's loss tests the forward pass, and the later ones gradients and optimiser."""
    ours, theirs = losses(run), losses(reference)
    gaps = [abs(a - b) / max(abs(b), 1) for a, b in zip(ours, theirs, strict=True)]
    assert gaps[0] <= first and max(gaps) <= later, f"losses {ours}, expected {theirs}"
    assert run.scores and run.scores.keys() == reference.scores.keys(), f"scores: {run.scores}"
    return f"Losses within {gaps[0]:.1e} at the first step, and {max(gaps):.1e} in all."


def each_recipe(setup):
    def check(name):
        with HostRandomness():
            reference = setup.train(name, "cpu", EXACT, device="cpu")
            run = setup.train(name, "device", EXACT)
        selfsup.export(run, setup.folder / f"{name}.pth")
        # A detector ranks nearly equal boxes, so rounding can change which it learns from.
        ranks = "rcnn" in name or name == "detr"
        return agree(run, reference, 0.05 if ranks else 1e-3, 0.2 if ranks else 0.05)

    for name in ("mocov2", "mae", "fcos", "detr") if setup.small else recipes():
        yield name, partial(check, name)


def amp(setup):
    def check(name, dtype):
        if (
            dtype == "bfloat16"
            and setup.device == "cuda"
            and not torch.cuda.is_bf16_supported(False)
        ):
            raise Skipped("This GPU has no bfloat16.")
        with HostRandomness():
            reference = setup.train(name, f"exact-{dtype}", EXACT)
            run = setup.train(name, dtype, {"amp.enable": True, "amp.dtype": dtype})
        # The loss scaler may skip float16's first steps, so only its first loss must agree.
        return agree(run, reference, 0.1, 0.3 if dtype == "bfloat16" else math.inf)

    plain = [name for name in recipes() if "_" not in name] + ["faster_rcnn", "mask_rcnn"]
    for name in ["dino"] if setup.small else plain:
        yield f"{name} in bfloat16", partial(check, name, "bfloat16")
    for name in ["simclr"] if setup.small else ["simclr", "dino", "fcos"]:
        yield f"{name} in float16", partial(check, name, "float16")


def compiled(setup):
    def check(name):
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        how = dict(backend="aot_eager") if setup.small else dict(options={"fallback_random": True})
        reference = setup.train(name, "eager", EXACT)
        run = setup.train(name, "compiled", {**EXACT, "compile": dict(how, fullgraph=True)})
        graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        assert graphs, "nothing was compiled"
        return f"{graphs} whole graphs. {agree(run, reference, 1e-3, 0.05)}"

    for name in ["mae"] if setup.small else ["mocov2", "mae"]:
        yield name, partial(check, name)


def collectives(setup):
    backend = "nccl" if setup.device == "cuda" else "gloo"

    def alone(strategy):
        """The wrappers' real collectives, in a job of one process."""
        if setup.device == "mps":
            raise Skipped("MPS has no collectives.")
        reference = setup.train("dino", f"plain-{strategy.__name__}", EXACT)
        store = f"file://{setup.folder / strategy.__name__}"
        dist.init_process_group(backend, init_method=store, rank=0, world_size=1)
        usual, base_runner.strategy_type = base_runner.strategy_type, lambda _: strategy
        try:
            run = setup.train(
                "dino", strategy.__name__, {**EXACT, "activation_checkpointing": True}
            )
        finally:
            base_runner.strategy_type = usual
            dist.destroy_process_group()
        return agree(run, reference, 1e-3, 0.05)

    def two(strategy):
        """With synchronised BatchNorm, two processes learn what one does on their whole batch."""
        if setup.device == "mps" or (setup.device == "cuda" and torch.cuda.device_count() < 2):
            raise Skipped("It needs two GPUs.")
        runs = []
        for count in (1, 2):
            folder = setup.folder / f"{strategy}-{count}"
            keys = ["sync_bn=True", "amp.tf32=False", f"strategy={strategy}"]
            keys += ["default_hooks.logger.interval=1", "--no-amp", "--iters", 3, "--workers", 0]
            keys += ["--batch-size", 12 // count, "--device", setup.device]
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", 0))
                port = probe.getsockname()[1]
            start = ["-m", "torch.distributed.run", "--nproc_per_node=2", f"--master_port={port}"]
            words = ["-m", "selfsup", "train", *command(setup.data["pretrain"], folder, *keys)]
            subprocess.run([sys.executable, *(start if count > 1 else []), *words], check=True)
            runs.append(selfsup.Run.open(folder))
        return agree(runs[1], runs[0], 1e-3, 0.05)

    yield f"DDP over {backend}, one process", partial(alone, Replicated)
    yield f"FSDP2 over {backend}, one process", partial(alone, Sharded)
    for strategy in ["fsdp"] if setup.small else ["ddp", "fsdp"]:
        yield f"{strategy} with SyncBatchNorm over {backend}, two processes", partial(two, strategy)


def kills(setup):
    def check():
        sys.path.insert(0, str(ROOT / "benchmarks"))
        from faults import Job, Killer, difference

        job = Job("mocov2", setup.data, device=setup.device)
        killer = Killer(0, forks=sys.platform == "linux" and not torch.cuda.is_available())
        whole, killed = setup.folder / "whole", setup.folder / "killed"
        killer.finish(job, whole)
        hits = [killer.kill(job, killed, aim) for aim in ("validation", "checkpoint", "step")]
        killer.finish(job, killed)
        assert all(hits) and not killer.orphans(), f"kills: {hits}"
        assert not (fault := difference(whole, killed)), fault
        steps = last_checkpoint(killed)["meta"]["iter"]
        return f"Bit-identical after {steps} steps. Killed in: {', '.join(h[0] for h in hits)}."

    yield "SIGKILL and resume", check


def runtimes(setup):
    def check(backend, device):
        for module in ("onnx", "onnxruntime", backend):
            if importlib.util.find_spec(module) is None:
                raise Skipped(f"{module} is not installed.")
        if device == "cuda" and setup.device != "cuda":
            raise Skipped("It needs a CUDA device.")
        offered = libraries.onnxruntime().get_available_providers()
        if (backend, device) == ("onnxruntime", "cuda") and "CUDAExecutionProvider" not in offered:
            raise Skipped("onnxruntime-gpu is not installed.")
        run = setup.train("simclr", f"{backend}-{device}", {})
        path = selfsup.export(run, setup.folder / f"{backend}-{device}.onnx")
        pictures, backbone = sample_pictures(2, (16, 16), seed=0), selfsup.load_backbone(run)
        found = OnnxModel(path, backend, device=device).run(pictures)
        expected = OnnxModel(path, device="cpu").run(pictures)  # which export compared with torch
        ours, theirs = (np.stack([each["features"] for each in side]) for side in (found, expected))
        assert ours.shape == (2, backbone.out_features)
        np.testing.assert_allclose(ours, theirs, atol=1e-2, rtol=1e-2)
        return f"Features within {abs(ours - theirs).max():.1e} of ONNX Runtime's on the CPU."

    yield "ONNX Runtime's CUDA provider", partial(check, "onnxruntime", "cuda")
    yield "TensorRT", partial(check, "tensorrt", "cuda")
    if setup.device != "cuda":
        yield "ONNX Runtime on the CPU", partial(check, "onnxruntime", "cpu")


class Race(Hook):
    """Times the run's steps, loading included, and then a bare loop on a batch already there."""

    def __init__(self, warm_up, steps):
        self.marks, self.steps, self.times = (warm_up, warm_up + steps), steps, []

    def clock(self, device):
        if device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()

    def between_steps(self, runner):
        if runner.iter in self.marks:
            self.times.append(self.clock(runner.device))
        if runner.iter == self.marks[1]:
            images = self.steps * runner.train_dataloader.batch_size
            self.ours, self.bare = images / np.diff(self.times)[0], images / self.bare_loop(runner)
            runner.train_loop.stop_training = True

    def bare_loop(self, runner):
        model = copy.deepcopy(runner.module).train()
        optimizer = torch.optim.AdamW(
            model.parameters(), lr=1e-4, fused=runner.device.type != "mps"
        )
        request = next(runner.train_dataloader.requests(0, 1))
        inputs = to_device(runner.dataset.batch(*request)["inputs"], runner.device)
        for step in range(-2, self.steps):
            if step == 0:
                began = self.clock(runner.device)
            with runner.precision.products():
                with runner.precision.autocast():
                    loss = model(inputs, mode="loss")["loss"]
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return self.clock(runner.device) - began


def speed(setup):
    def check():
        backbone, size, batch = ("convnet", 16, 8) if setup.small else ("resnet50", 224, 32)
        images = write_classes(setup.folder / "images", [16 * batch], size=size * 8 // 7)
        race = Race(2, 3) if setup.small else Race(50, 100)
        given = dict(backbone=backbone, image_size=size, batch_size=batch, device=setup.device)
        given |= dict(data=images, work_dir=setup.folder / "run", iters=10**6, hooks=[race])
        keys = {"report": False, "custom_hooks": [], "default_hooks.checkpoint.interval": 0}
        selfsup.train("simclr", cfg_options=keys, **given)
        return (
            f"{race.ours:,.0f} images/s with loading, and {race.bare:,.0f} in a bare loop without "
            f"({race.ours / race.bare:.0%}). SimCLR, {backbone}, {size} px, batch {batch}."
        )

    yield "images per second (reported, not judged)", check


PARTS = {
    "recipes": each_recipe,
    "amp": amp,
    "compile": compiled,
    "collectives": collectives,
    "kills": kills,
    "runtimes": runtimes,
    "speed": speed,
}
