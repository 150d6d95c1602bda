"""mmengine's Runner, with what it does unsafely or only on a GPU replaced."""

from __future__ import annotations

import collections
import contextlib
import itertools
import logging
import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mmengine.runner
import torch
from mmengine.config import Config
from mmengine.logging import MessageHub, MMLogger
from mmengine.visualization import Visualizer

from selfsup import __version__
from selfsup.console import logger, waiting
from selfsup.data.batches.loading import TrainLoader
from selfsup.engine import schedules, snapshot
from selfsup.engine.amp import choose_precision, keep_in_fp32
from selfsup.engine.assembly import assemble
from selfsup.engine.batching import memory_advice
from selfsup.engine.budget import Budget
from selfsup.engine.hooks.build import build_hooks
from selfsup.engine.hooks.progress import ProgressHook
from selfsup.engine.hooks.validate import ValidateHook, leader
from selfsup.engine.loggers import Backend, build_backends, close_backends
from selfsup.engine.logs import Hub, forwarding_logger
from selfsup.engine.loops import TrainLoop
from selfsup.engine.optimization import Stepper, build_optimizer, rate_factor
from selfsup.engine.strategy import strategy_type
from selfsup.errors import SelfsupError
from selfsup.methods.base import Method
from selfsup.models.model import Model
from selfsup.ops import ranks
from selfsup.ops.device import is_out_of_memory, reusing_memory
from selfsup.ops.distributed import rank, world_size
from selfsup.ops.precision import Precision
from selfsup.ops.shards import local
from selfsup.registry import LOOPS
from selfsup.storage.checkpoint import save_checkpoint
from selfsup.storage.metrics import MetricsFile
from selfsup.storage.run_folder import RunFolder

_run_numbers = itertools.count()


def _budget(
    length: dict[str, Any], checkpoint: dict[str, Any] | None, began: float
) -> Budget | None:
    """The run's time budget. A resumed run takes the length that was fitted into `length`."""
    minutes = length.get("minutes")
    if minutes is not None and not (type(minutes) in (int, float) and 0 < minutes < math.inf):
        raise SelfsupError(f"--minutes must be a number above 0, not {minutes!r}.")
    if checkpoint is None:
        return None if minutes is None else Budget(minutes, began)
    state = checkpoint["resume"]
    fitted = state["hooks"].get("Budget.1", {}).get("minutes")
    if minutes not in (None, fitted):
        raise SelfsupError(
            f"This run's length is fixed at {state['max_iters']} iterations, so --minutes "
            f"{minutes:g} cannot apply. Leave it out, or change the length with --iters."
        )
    if minutes is not None:
        ended = checkpoint["config"]["train_cfg"].get("end_at_iter")
        length.update(minutes=None, max_iters=state["max_iters"], end_at_iter=ended)
    return None if fitted is None else Budget(fitted, began)


class Runner(mmengine.runner.Runner):
    """Trains what a complete config describes. Only the first process writes to disk.

    Args:
        config: Plain values, as `api.config.prepare` leaves them.
        checkpoint: The content of a checkpoint to continue from.
        source: That checkpoint's file. The metrics beside it are continued.
        began: When the command began, as `time.time()` counts, for `train_cfg.minutes`.

    Attributes:
        module: The model without its distributed wrapper. Its parameters may be shards: to run it
            outside a step, take `inference_model()`.
        data: The run's data settings, with the image size worked out.
        seconds: Time spent so far on each activity.
    """

    module: Model
    optim_wrapper: Stepper
    message_hub: Hub
    param_schedulers: list[Any]
    train_loop: TrainLoop  # type: ignore[assignment]
    train_dataloader: TrainLoader  # type: ignore[assignment]

    def __init__(
        self,
        config: dict[str, Any],
        device: torch.device,
        checkpoint: dict[str, Any] | None = None,
        source: Path | None = None,
        began: float | None = None,
    ) -> None:
        self.budget = _budget(config["train_cfg"], checkpoint, began or time.time())
        self.config, self.device = config, device
        self.precision = choose_precision(config["amp"], device)
        self._strategy_type = strategy_type(config.get("strategy"))
        self._checkpoint, self._source = checkpoint, source
        self._resumable = checkpoint is not None
        self.folder = RunFolder(config["work_dir"])
        self.metrics: MetricsFile | None = None
        self.seconds: dict[str, float] = collections.defaultdict(float)
        self._own_hooks = build_hooks(config) + ([self.budget] if self.budget else [])
        parts = assemble(config, device, checkpoint)
        self.data, self.module, self._description = parts.data, parts.model, parts.description
        self.dataset, self._held_out = parts.loader.dataset, parts.held_out
        super().__init__(
            model=parts.model,
            work_dir=config["work_dir"],
            train_dataloader=parts.loader,  # type: ignore[arg-type]
            train_cfg=config["train_cfg"],
            optim_wrapper=config["optim_wrapper"],
            resume=checkpoint is not None,
            default_scope=None,
            randomness=config["randomness"],
            experiment_name=f"{self.folder.path.name}_{next(_run_numbers)}",
            cfg=Config(config, format_python_code=False),
        )
        self.logger.handlers[0].setLevel(logging.INFO)  # mmengine's start-up chatter is over

    # mmengine would make a new folder for each start's logs. Ours continue in the run's.
    _log_dir = property(lambda self: self.work_dir, lambda self, _: None)  # type: ignore[assignment]

    def setup_env(self, env_cfg: dict[str, Any]) -> None:
        self._rank, self._world_size = rank(), world_size()
        self._distributed = self._world_size > 1
        self._timestamp = time.strftime("%Y%m%d_%H%M%S")
        if self.device.type == "cuda":
            deterministic = self.config["randomness"]["deterministic"]
            # Each new shape would start a search.
            torch.backends.cudnn.benchmark = self.module.task.fixed_shapes and not deterministic
            if deterministic:
                os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

    def _log_env(self, env_cfg: dict[str, Any]) -> None:
        logger.debug(f"selfsup {__version__}, torch {torch.__version__}")

    def dump_config(self) -> None:
        """`train` does this, once nothing can refuse the config any more."""

    def build_logger(self, *_: Any, **__: Any) -> MMLogger:
        return forwarding_logger(self._experiment_name)

    def build_message_hub(self, message_hub: Any = None) -> Hub:
        return Hub(self._experiment_name)

    def build_visualizer(self, visualizer: Any = None) -> Visualizer:
        with ranks.together():
            wanted, path = self.config["vis_backends"], self.folder.path
            self._backends = build_backends(wanted, path, path.name) if self.rank == 0 else []
        return Visualizer.get_instance(self._experiment_name, vis_backends=self._backends)

    def wrap_model(self, model_wrapper_cfg: Any, model: Any) -> Any:
        if self.precision.dtype is not None:
            keep_in_fp32(model, self.config["amp"]["keep_fp32"], self.device)
        try:
            self.strategy = self._strategy_type(model, self.config, self.device)
        except torch.OutOfMemoryError as error:
            raise SelfsupError(
                f"The model alone does not fit on {self.device}. Free that device, or divide the "
                "model among several with --cfg-options strategy=fsdp."
            ) from error
        return self.strategy.model

    def register_hooks(self, *_: Any, **__: Any) -> None:
        for hook in self._own_hooks:
            self.register_hook(hook)

    def call_hook(self, fn_name: str, **kwargs: Any) -> None:
        """As mmengine's, which turns a TypeError inside a hook into one without a traceback."""
        for hook in self._hooks:
            if method := getattr(hook, fn_name, None):
                method(self, **kwargs)

    def train(self) -> torch.nn.Module:
        status = "failed"
        # Unless --amp asks otherwise, a CPU validates in fp32, so that `probe` repeats its scores.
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
            raise SelfsupError(memory_advice(self)) from error
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            raise SelfsupError(
                "BatchNorm cannot train on a single image. Raise --batch-size."
            ) from error
        finally:
            close_backends(self._backends, status)
            for kind in (MessageHub, Visualizer, MMLogger):
                kind._instance_dict.pop(self._experiment_name, None)  # type: ignore[attr-defined]
        return self.model

    def _prepare(self) -> None:
        config, loader = self.config, self._train_dataloader
        assert isinstance(loader, TrainLoader)
        self._train_loop = LOOPS.build(
            {"type": "TrainLoop", **config["train_cfg"]}, {"runner": self, "dataloader": loader}
        )
        self._build_optimizer()
        self._introduce(loader)

    def _build_optimizer(self) -> None:
        config, loop, loader = self.config, self.train_loop, self.train_dataloader
        settings = config["optim_wrapper"]
        factor = rate_factor(config["auto_scale_lr"], loader.total_batch * loader.accumulation)
        self.optim_wrapper = Stepper(
            build_optimizer(self.module, settings, factor, config["weights"] is not None),
            accumulative_counts=loader.accumulation,
            clip_grad=settings["clip_grad"],
            precision=self.precision,
        )
        self.param_schedulers = schedules.build_schedules(
            config["param_scheduler"], self.optim_wrapper, len(loader), loop.max_iters
        )

    def _start_counting(self) -> None:
        loop = self.train_loop
        self.optim_wrapper.initialize_count_status(self.model, loop.iter, loop.max_iters)
        self.message_hub.update_info_dict(
            {name: getattr(loop, name) for name in ("epoch", "iter", "max_epochs", "max_iters")}
        )

    def fit_length(self) -> None:
        """Turn `train_cfg.minutes` into `train_cfg.max_iters`, here and in the saved config."""
        assert self.budget is not None
        self.train_loop.max_iters = self.budget.fit(self)
        self.config["train_cfg"].update(minutes=None, max_iters=self.train_loop.max_iters)
        self._build_optimizer()
        self._start_counting()
        self.write_config()

    def write_config(self) -> None:
        if self.rank == 0:
            self.folder.write_config(self.config)

    def inference_model(self) -> Model:
        """The model with whole weights, to be run outside a step. All processes call this."""
        return self.strategy.inference_model()

    @property
    def log_interval(self) -> int:
        hooks = (hook for hook in self.hooks if isinstance(hook, ProgressHook))
        return next(hooks, ProgressHook()).interval

    @property
    def validators(self) -> list[ValidateHook]:
        return [hook for hook in self.hooks if isinstance(hook, ValidateHook)]

    def _introduce(self, loader: TrainLoader) -> None:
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
            snapshot.restore(self, checkpoint)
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
                content = {**self._weights(0), "state_dict": state}
                save_checkpoint(content, self.folder.path / "initial.pth")
        self.seconds["checkpoints"] += time.perf_counter() - began

    def _standing(self) -> dict[str, Any]:
        """The latest scores, and the one that stands for the run."""
        hooks = self.validators
        scores = {hook.prefix + key: value for hook in hooks for key, value in hook.scores.items()}
        lead = leader(hooks)
        if lead is None or lead.record.monitor is None:
            return {"scores": scores, "monitor": None, "rule": "max", "best": None}
        monitor = lead.prefix + lead.record.monitor
        return dict(scores=scores, monitor=monitor, rule=lead.record.rule, best=lead.record.best)

    def _write_summary(self, status: str) -> None:
        if self.rank == 0:
            loop = self.train_loop
            place: dict[str, Any] = {"epoch": loop.epoch_at(loop.iter), "iter": loop.iter}
            place |= {"iters_per_epoch": loop.steps_per_epoch, "checkpointed": self._resumable}
            place |= {"max_iters": loop.max_iters, "minutes": self.budget and self.budget.minutes}
            self.folder.write_summary(
                {"status": status, **place, **self._standing(), "seconds": dict(self.seconds)}
            )

    def _weights(self, step: int) -> dict[str, Any]:
        meta = {"epoch": self.train_loop.epoch_at(step), "iter": step, "version": __version__}
        return {
            "state_dict": self.module.state_dict(),
            "result_key": getattr(self.module, "result_key", "backbone"),
            "model": self._description,
            "config": self.config,
            "held_out": self._held_out,
            "meta": {**meta, **self._standing()},
        }

    def save_weights(self, file_name: str, step: int) -> None:
        """Write the model alone, without what resuming needs. All processes call this."""
        path = self.folder.path / file_name
        self._write(self._weights(step), lambda content: save_checkpoint(content, path))

    def save_resumable(self, keep: int) -> None:
        """Write the whole state as the run's last checkpoint. All processes call this."""
        loop = self.train_loop
        content = {**self._weights(loop.iter), **snapshot.capture(self)}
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
