"""mmengine's Runner, with what it does unsafely or only on a GPU replaced."""

from __future__ import annotations

import collections
import itertools
import logging
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mmengine.runner
import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.logging import MMLogger
from mmengine.visualization import Visualizer

from selfsup.console import logger
from selfsup.data.batches.loading import TrainLoader
from selfsup.engine.amp import choose_precision, keep_in_fp32
from selfsup.engine.assembly import assemble
from selfsup.engine.loggers import build_backends
from selfsup.engine.logs import Hub, forwarding_logger
from selfsup.engine.optimization import ScalingOptimWrapper
from selfsup.engine.strategy import strategy_type
from selfsup.errors import SelfsupError
from selfsup.models.model import Model
from selfsup.ops import ranks
from selfsup.ops.distributed import rank, world_size
from selfsup.tasks.base import task_of
from selfsup.version import __version__

_run_numbers = itertools.count()


class BaseRunner(mmengine.runner.Runner):
    """Holds what a training step needs. `Runner` adds the loop and the run folder.

    Args:
        config: Plain values, as `api.config.check` leaves them.
        checkpoint: In a resumed run, the model takes its shape from this.

    Attributes:
        module: The model without its distributed wrapper. Its parameters may be shards: to run it
            outside a step, take `inference_model()`.
        data: The run's data settings, with the image size worked out.
        seconds: Time spent so far on each activity.
    """

    module: Model
    optim_wrapper: ScalingOptimWrapper
    message_hub: Hub
    param_schedulers: list[Any]
    train_dataloader: TrainLoader  # type: ignore[assignment]

    def __init__(
        self,
        config: dict[str, Any],
        device: torch.device,
        hooks: Sequence[Hook],
        checkpoint: dict[str, Any] | None,
    ) -> None:
        self.config, self.device, self._own_hooks = config, device, hooks
        self.precision = choose_precision(config["amp"], device)
        self._strategy_type = strategy_type(config.get("strategy"))
        self.seconds: dict[str, float] = collections.defaultdict(float)
        parts = assemble(config, device, checkpoint)
        self.data, self.module, self._description = parts.data, parts.model, parts.description
        self.dataset = parts.loader.dataset
        super().__init__(
            model=parts.model,
            work_dir=config["work_dir"],
            train_dataloader=parts.loader,  # type: ignore[arg-type]
            train_cfg=config["train_cfg"],
            optim_wrapper=config["optim_wrapper"],
            resume=checkpoint is not None,
            default_scope=None,
            randomness=config["randomness"],
            experiment_name=f"{Path(config['work_dir']).name}_{next(_run_numbers)}",
            cfg=Config(config, format_python_code=False),
        )
        self.logger.handlers[0].setLevel(logging.INFO)  # mmengine's start-up messages are over

    # mmengine would make a new folder for each start's logs. Ours continue in the run's.
    _log_dir = property(lambda self: self.work_dir, lambda self, _: None)  # type: ignore[assignment]

    def setup_env(self, env_cfg: dict[str, Any]) -> None:
        self._rank, self._world_size = rank(), world_size()
        self._distributed = self._world_size > 1
        self._timestamp = time.strftime("%Y%m%d_%H%M%S")
        if self.device.type == "cuda":
            deterministic = self.config["randomness"]["deterministic"]
            fixed_shapes = task_of(self.module).fixed_shapes  # else each shape starts a new search
            torch.backends.cudnn.benchmark = fixed_shapes and not deterministic
            if deterministic:
                os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

    def _log_env(self, env_cfg: dict[str, Any]) -> None:
        logger.debug(f"selfsup {__version__}, torch {torch.__version__}")

    def dump_config(self) -> None:
        """`Runner.train` does this, once nothing can refuse the config any more."""

    def build_logger(self, *_: Any, **__: Any) -> MMLogger:
        return forwarding_logger(self._experiment_name)

    def build_message_hub(self, message_hub: Any = None) -> Hub:
        return Hub(self._experiment_name)

    def build_visualizer(self, visualizer: Any = None) -> Visualizer:
        with ranks.together():
            wanted, path = self.config["vis_backends"], Path(self.work_dir)
            self._backends = build_backends(wanted, path, path.name) if self.rank == 0 else []
        return Visualizer.get_instance(self._experiment_name, vis_backends=self._backends)

    def wrap_model(self, model_wrapper_cfg: Any, model: Any) -> Any:
        if self.precision.dtype is not None:
            keep_in_fp32(model, self.config["amp"]["keep_fp32"])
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

    def inference_model(self) -> Model:
        """The model with whole weights, to be run outside a step. All processes call this."""
        return self.strategy.inference_model()
