"""A training run from start to end, and the files that it writes."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.logging import MessageHub, MMLogger
from mmengine.visualization import Visualizer

from selfsup.console import logger, waiting
from selfsup.data.batches.loading import TrainLoader
from selfsup.engine import schedules, snapshot
from selfsup.engine.base_runner import BaseRunner
from selfsup.engine.hooks.validate import ValidateHook, leader
from selfsup.engine.loggers import Backend, close_backends
from selfsup.engine.loops import TrainLoop
from selfsup.engine.optimization import ScalingOptimWrapper, build_optimizer, rate_factor
from selfsup.engine.thawing import thaw_share
from selfsup.errors import SelfsupError
from selfsup.methods.base import Method
from selfsup.ops import ranks
from selfsup.ops.device import is_out_of_memory, reusing_memory
from selfsup.ops.precision import Precision
from selfsup.ops.shards import local
from selfsup.registry import LOOPS
from selfsup.storage.checkpoint import save_checkpoint
from selfsup.storage.metrics import MetricsFile
from selfsup.storage.run_folder import RunFolder
from selfsup.storage.seen import Seen
from selfsup.tasks.teaching.settings import Teaching
from selfsup.version import __version__


class Runner(BaseRunner):
    """Trains what a complete config describes. Only the first process writes to disk.

    Args:
        checkpoint: The content of a checkpoint to continue from.
        source: That checkpoint's file. The metrics beside it are continued.

    Attributes:
        minutes: The time budget that the run's length comes from, if any.
    """

    train_loop: TrainLoop  # type: ignore[assignment]

    def __init__(
        self,
        config: dict[str, Any],
        device: torch.device,
        hooks: Sequence[Hook],
        checkpoint: dict[str, Any] | None = None,
        source: Path | None = None,
    ) -> None:
        super().__init__(config, device, hooks, checkpoint)
        self._checkpoint, self._source = checkpoint, source
        self._resumable, self._thaw = checkpoint is not None, self.module.thaw
        self.folder = RunFolder(config["work_dir"])
        self.metrics: MetricsFile | None = None
        self.minutes: float | None = config["train_cfg"].get("minutes")

    def train(self) -> torch.nn.Module:
        status = "failed"
        # Unless --amp asks otherwise, a CPU takes the first and last scores in fp32, so that
        # `probe` and `evaluate` repeat them. ValidateHook takes the others in the run's precision.
        exact = self.device.type == "cpu" and self.config["amp"]["enable"] is not True
        validating = Precision() if exact else self.precision
        try:
            self._prepare()
            self._open_folder()
            self.call_hook("before_run")
            try:
                with reusing_memory(self.device), validating.for_validation():
                    self.train_loop.run()
                status = "interrupted" if self.train_loop.paused else "finished"
            finally:
                with contextlib.suppress(SelfsupError):  # a full disk has been reported already
                    self._write_summary(status)
            self.call_hook("after_run")
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise SelfsupError(self._memory_advice()) from error
        except ValueError as error:  # what BatchNorm raises on one value for each channel
            if self.train_dataloader.batch_size > 1:
                raise
            raise SelfsupError(
                f"{error}\nEach batch is a single image, which BatchNorm cannot train on. "
                "Raise --batch-size."
            ) from error
        finally:
            close_backends(self._backends, status)
            for kind in (MessageHub, Visualizer, MMLogger):
                kind._instance_dict.pop(self._experiment_name, None)  # type: ignore[attr-defined]
        return self.model

    def _memory_advice(self) -> str:
        """What to say when a step does not fit: the settings that would help and are not in use."""
        loader, config = self.train_dataloader, self.config
        remedies = []
        if loader.batch_size > 1:
            smaller = f"--batch-size {loader.batch_size // 2}"
            if not config["train_dataloader"].get("total_batch"):
                total = loader.total_batch * loader.accumulation
                smaller += f" --cfg-options train_dataloader.total_batch={total}"
            remedies.append(f"{smaller} (the same step, in more passes)")
        if not config.get("activation_checkpointing"):
            remedies.append("--cfg-options activation_checkpointing=True (recomputes activations)")
        if self.precision.dtype is None and self.device.type == "cuda":
            remedies.append("--amp (activations in 16 bits)")
        if loader.world_size > 1 and not self.strategy.sharded:
            remedies.append("--cfg-options strategy=fsdp (divides weights and optimiser state)")
        remedies.append(f"an --image-size below {self.data.image_size}, or a smaller --backbone")
        lines = "".join(f"\n  {remedy}" for remedy in remedies)
        return f"{self.device} is out of memory at batch size {loader.batch_size}. Try:{lines}"

    def _prepare(self) -> None:
        config, loader = self.config, self._train_dataloader
        assert isinstance(loader, TrainLoader)
        self._train_loop = LOOPS.build(
            {"type": "TrainLoop", **config["train_cfg"]}, {"runner": self, "dataloader": loader}
        )
        self._build_optimizer()
        self._log_setup(loader)

    def _build_optimizer(self) -> None:
        config, loop, loader = self.config, self.train_loop, self.train_dataloader
        settings = config["optim_wrapper"]
        factor = rate_factor(config["auto_scale_lr"], loader.total_batch * loader.accumulation)
        self.optim_wrapper = ScalingOptimWrapper(
            build_optimizer(self.module, settings, factor, config["weights"] is not None),
            accumulative_counts=loader.accumulation,
            clip_grad=settings["clip_grad"],
            precision=self.precision,
        )
        teaching = Teaching.of(config)
        restarts = teaching.round_starts(loop.max_iters) if teaching else ()
        first_stage = min(restarts, default=loop.max_iters)
        self.module.thaw = thaw_share(
            self._thaw, first_stage, loop.max_iters, not config["train_cfg"].get("minutes")
        )
        self.param_schedulers = schedules.build_schedules(
            config["param_scheduler"],
            self.optim_wrapper,
            len(loader),
            loop.max_iters,
            restarts,
            self.module.full_rate_iters(),
        )

    def _start_counting(self) -> None:
        loop = self.train_loop
        self.optim_wrapper.initialize_count_status(self.model, loop.iter, loop.max_iters)
        self.message_hub.update_info_dict(
            {name: getattr(loop, name) for name in ("epoch", "iter", "max_epochs", "max_iters")}
        )

    def set_length(self, max_iters: int) -> None:
        """Replace `train_cfg.minutes` by `max_iters`, here and in the saved config."""
        self.train_loop.max_iters = max_iters
        self.config["train_cfg"].update(minutes=None, max_iters=max_iters)
        self._build_optimizer()
        self._start_counting()
        self.write_config()

    def write_config(self) -> None:
        if self.rank == 0:
            self.folder.write_config(self.config)

    @property
    def validators(self) -> list[ValidateHook]:
        return [hook for hook in self.hooks if isinstance(hook, ValidateHook)]

    def _log_setup(self, loader: TrainLoader) -> None:
        spec, loop = self._description["backbone"], self.train_loop
        parameters = list(self.module.parameters())
        total = sum(p.numel() for p in parameters) / 1e6
        trained = sum(p.numel() for p in parameters if p.requires_grad) / 1e6
        length = f"{loop.max_epochs} epochs ({loop.max_iters:,} iterations)"
        length = f"{loop.minutes:g} minutes" if loop.minutes else length
        batch = f"{loader.batch_size} x {self.world_size}"
        batch += f" x {loader.passes} passes" if loader.passes > 1 else ""
        where = self.device.type + (" (sharded)" if self.strategy.sharded else "")
        if self.precision.dtype is not None:
            where += f" in {str(self.precision.dtype).removeprefix('torch.')}"
        kind = type(self.module).__name__.removeprefix("FSDP")
        logger.info(
            f"{kind} with {spec.get('name', spec['type'])}: {total:.2f} M parameters, "
            f"{trained:.2f} M trained. {len(loader.dataset):,} {loader.dataset.unit} at "
            f"{self.data.image_size} px, batch {batch} on {where}, learning rate "
            f"{self.optim_wrapper.defaults['lr']:.3g}, {length}. Run folder: {self.work_dir}"
        )
        if loader.total_batch == 1 and isinstance(self.module, Method):
            logger.warning("Most methods compare the images of a batch. Raise --batch-size.")

    def _open_folder(self) -> None:
        """Take the checkpoint's state, if any, and start writing."""
        checkpoint, self._checkpoint = self._checkpoint, None
        loop, kept = self.train_loop, 0
        if checkpoint is not None:
            snapshot.restore(loop, checkpoint)
            kept = checkpoint["resume"]["metrics_lines"]
        self._start_counting()
        with ranks.together():
            self.module.before_training()
            if self.rank == 0:
                self._write_summary("running")
                self.write_config()
                if self._source is not None:
                    self.folder.continue_from(self._source)
                    self.folder.warn_of_later_best(loop.epoch_at(loop.iter))
                earlier = self._source.parent if self._source else None
                self.metrics = MetricsFile(self.folder.path, kept, earlier)
                for backend in self._backends:
                    if isinstance(backend, Backend):
                        backend.resume_after(loop.iter)
        if checkpoint is None:
            self._save_start()

    def _save_start(self) -> None:
        began = time.perf_counter()
        state = self.strategy.gather(self.module.backbone.state_dict(prefix="backbone."))
        with ranks.together():
            if self.rank == 0:
                seen = self.module.backbone.seen_images.to_dict()
                content = {**self._weights(0), "state_dict": state, "seen": seen}
                save_checkpoint(content, self.folder.path / "initial.pth")
        self.seconds["checkpoints"] += time.perf_counter() - began

    def _score_summary(self) -> dict[str, Any]:
        """The latest scores, and the one that stands for the run."""
        hooks = self.validators
        scores = {hook.prefix + key: value for hook in hooks for key, value in hook.scores.items()}
        lead = leader(hooks)
        if lead is None or lead.record.monitor is None:
            return {"scores": scores, "monitor": None, "rule": "max", "best": None}
        monitor = lead.prefix + lead.record.monitor
        summary = dict(scores=scores, monitor=monitor, rule=lead.record.rule, best=lead.record.best)
        return summary | ({} if lead.chooses else {"watched": True})

    def _write_summary(self, status: str) -> None:
        if self.rank == 0:
            loop = self.train_loop
            place: dict[str, Any] = {"epoch": loop.epoch_at(loop.iter), "iter": loop.iter}
            place |= {"iters_per_epoch": loop.steps_per_epoch, "checkpointed": self._resumable}
            place |= {"max_iters": loop.max_iters, "minutes": self.minutes}
            self.folder.write_summary(
                {"status": status, **place, **self._score_summary(), "seconds": dict(self.seconds)}
            )

    def _weights(self, step: int) -> dict[str, Any]:
        meta = {"epoch": self.train_loop.epoch_at(step), "iter": step, "version": __version__}
        return {
            "state_dict": self.module.state_dict(),
            "result_key": getattr(self.module, "result_key", "backbone"),
            "model": self._description,
            "config": self.config,
            "seen": self.module.seen_images.to_dict(),
            "meta": {**meta, **self._score_summary()},
        }

    def save_weights(self, file_name: str, step: int, seen: Seen) -> None:
        """Write the model alone, without what resuming needs. All processes call this."""
        path = self.folder.path / file_name
        content = {**self._weights(step), "seen": seen.to_dict()}
        self._write(content, lambda content: save_checkpoint(content, path))

    def save_resumable(self, keep: int) -> None:
        """Write the whole state as the run's last checkpoint. All processes call this."""
        loop = self.train_loop
        logged = self.metrics.lines if self.metrics else 0
        content = {**self._weights(loop.iter), **snapshot.capture(loop, logged)}
        at_epoch_end = loop.iter % loop.steps_per_epoch == 0
        kind, number = ("epoch", loop.epoch) if at_epoch_end else ("iter", loop.iter)

        def write(content: dict[str, Any]) -> None:
            assert self.metrics is not None
            self.metrics.sync()
            logger.debug(f"Saved {self.folder.add_checkpoint(content, kind, number, keep)}")
            self._resumable = True
            self._write_summary("running")

        self._write(content, write)

    def _write(self, content: dict[str, Any], write: Callable[[dict[str, Any]], None]) -> None:
        began = time.perf_counter()
        with ranks.together(watch=True):
            if self.rank == 0 or self.strategy.sharded:
                self._require_finite(content["meta"]["iter"])
                self.call_hook("before_save_checkpoint", checkpoint=content)
        content = self.strategy.gather(content)
        with ranks.together(watch=True), waiting(f"a checkpoint to be written in {self.work_dir}"):
            if self.rank == 0:
                self.folder.require()
                write(content)
        self.seconds["checkpoints"] += time.perf_counter() - began

    def _require_finite(self, step: int) -> None:
        # Buffers too: a loss scaler skips a bad step, but BatchNorm has taken it in.
        bad = [buffer.isnan().any() for buffer in self.module.buffers()]
        bad += [~local(parameter).sum().isfinite() for parameter in self.module.parameters()]
        if torch.stack(bad).any():
            raise SelfsupError(
                f"The weights are not finite (NaN or infinity) at iteration {step}. "
                "Earlier checkpoints are kept."
            )
