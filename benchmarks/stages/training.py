"""SimCLR with torchvision's ResNet-18 on CIFAR-10 at 32 px, end to end with loading."""

from __future__ import annotations

import logging
import shutil
import warnings
from typing import Any

import pytorch_lightning as lightning
import torch
import torchvision
from lightly.data import LightlyDataset
from lightly.loss import NTXentLoss
from lightly.models.modules import SimCLRProjectionHead
from mmengine.hooks import Hook
from torch.utils.data import DataLoader

from selfsup.api.config import load_config
from selfsup.api.train import train
from selfsup.data.views.maker import ViewMaker
from stages.race import Result, Setup, best_workers, in_turn
from stages.views import lightly_transform

HIDDEN = 512  # the projector's width in lightly's CIFAR-10 benchmark


def train_simclr(setup: Setup, hook: Hook, **options: Any) -> None:
    """The `simclr` recipe as `selfsup train` runs it, less validation and the report."""
    folder = setup.scratch / "run"
    train(
        "simclr",
        data=setup.data / "cifar10",
        work_dir=folder,
        image_size=32,
        device=str(setup.device),
        cfg_options={
            "model.hidden_dim": HIDDEN,
            "custom_hooks": [],
            "report": False,
            "data.watch_test": True,
        },
        hooks=[hook],
        **options,
    )
    shutil.rmtree(folder)


class Stopwatch(Hook, lightning.Callback):
    """Times `steps` steps after `warm_up` under either trainer, and then ends the run.

    The run is planned to be longer, so its loader works ahead to the end as it would in training.
    """

    def __init__(self, setup: Setup, warm_up: int, steps: int) -> None:
        self.setup, self.first, self.last = setup, warm_up, warm_up + steps
        self.times: list[float] = []

    def _is_over(self, done: int) -> bool:
        if done in (self.first, self.last):
            self.times.append(self.setup.clock())
        return done >= self.last

    def between_steps(self, runner: Any) -> None:
        runner.train_loop.stop_training = self._is_over(runner.iter)

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any) -> None:
        trainer.should_stop = self._is_over(trainer.global_step)

    def steps_per_second(self) -> float:
        return (self.last - self.first) / (self.times[1] - self.times[0])


class LightlySimCLR(lightning.LightningModule):
    def __init__(self, recipe: dict[str, Any]) -> None:
        super().__init__()
        self.backbone = torchvision.models.resnet18()
        self.backbone.fc = torch.nn.Identity()
        self.head = SimCLRProjectionHead(512, HIDDEN, 128)
        self.criterion = NTXentLoss(temperature=recipe["model"]["temperature"])
        self.optimizer_settings = dict(recipe["optim_wrapper"]["optimizer"])

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        loss = self.criterion(*(self.head(self.backbone(view)) for view in batch[0]))
        self.log("train_loss", loss, batch_size=len(batch[1]))
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        settings = dict(self.optimizer_settings)
        return getattr(torch.optim, settings.pop("type"))(self.parameters(), **settings)


def train_step(setup: Setup) -> Result:
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    on_cpu = setup.device.type == "cpu"
    # A GPU's warm-up must use up the batches that the workers made ahead.
    batch_size, warm_up, steps = (256, 2, 8) if on_cpu else (256, 2 * setup.workers + 20, 120)
    if setup.quick:
        batch_size, warm_up, steps = 8, 1, 2
    recipe = load_config("simclr")
    view = ViewMaker(recipe["train_dataloader"]["dataset"]["views"], 32).views[0]
    images = LightlyDataset(str(setup.data / "cifar10" / "train"), lightly_transform(view))

    def ours() -> float:
        watch = Stopwatch(setup, warm_up, steps)
        train_simclr(setup, watch, backbone="resnet18", batch_size=batch_size, epochs=100)
        return watch.steps_per_second() * batch_size

    def theirs(workers: int, steps: int = steps) -> float:
        watch = Stopwatch(setup, warm_up, steps)
        loader = DataLoader(
            images, batch_size, True, num_workers=workers, drop_last=True, pin_memory=not on_cpu
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # advice on workers and on the versions of libraries
            lightning.Trainer(
                accelerator=setup.device.type,
                devices=1 if setup.device.index is None else [setup.device.index],
                max_epochs=100,
                benchmark=True,
                callbacks=[watch],
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
                default_root_dir=setup.scratch,
            ).fit(LightlySimCLR(recipe), loader)
        return watch.steps_per_second() * batch_size

    workers = best_workers(setup, lambda workers: theirs(workers, 3))
    rates = in_turn(setup.count(3), ours, lambda: theirs(workers))
    return Result("lightly", "images/s", *rates, extras={"peer_workers": workers})
