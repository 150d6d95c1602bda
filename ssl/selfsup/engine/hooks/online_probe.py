"""A linear probe on the features that training computes anyway."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from mmengine.hooks import Hook
from torch import Tensor

from selfsup.engine.runner import Runner
from selfsup.evaluation.arrays import folds
from selfsup.evaluation.online import OnlineLinear
from selfsup.methods.base import Method
from selfsup.ops.device import to_device
from selfsup.registry import HOOKS

_MOST_CLASSES = 2000  # with more, the probe would slow training down
# The ways in which methods run a backbone, and where the pooled features then are.
_POOLED: dict[str, Callable[[Any, Any], Tensor]] = {
    "forward": lambda backbone, output: output,
    "features_and_maps": lambda backbone, output: output[0],
    "feature_maps": lambda backbone, output: output[-1].mean((2, 3)),
    "tokens": lambda backbone, output: backbone.pool_tokens(output),
}


@HOOKS.register_module()
class OnlineProbeHook(Hook):
    """Logs `train/online_top1` when a pretraining method's images have one label each.

    It reads the first view's features on the first process. It does nothing with `compile`.
    """

    priority = "VERY_HIGH"  # before ProgressHook takes the step's figures

    def __init__(self) -> None:
        self._probe: OnlineLinear | None = None
        self._saved: dict[str, Tensor] = {}
        self._features: Tensor | None = None
        self._undo = contextlib.ExitStack()

    def state_dict(self) -> dict[str, Tensor]:
        return self._probe.state if self._probe else {}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._saved = dict(state)

    def before_train(self, runner: Runner) -> None:
        images = getattr(runner.dataset, "images", None)
        labels = getattr(images, "labels", None)
        self._probe, saved, self._saved = None, self._saved, {}
        if runner.rank or runner.config["compile"] or not isinstance(runner.module, Method):
            return
        if images is None or labels is None or labels.ndim > 1 or labels.min() < 0:
            return
        if 1 < len(images.classes) <= _MOST_CLASSES and len(labels) == len(runner.dataset):
            self._probe = OnlineLinear(len(images.classes))
            if "weight" in saved and saved["weight"].shape[2] == self._probe.classes:
                self._probe.state = saved
            self._targets = torch.from_numpy(np.stack([labels, folds(labels, images.groups, 2)]))
            self._batches = _first_batches(runner)

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        if self._probe:
            # Patch the backbone only while the model runs, so that copies of it stay unpatched.
            self._handles = (
                runner.module.register_forward_pre_hook(lambda model, _: self._tap(model.backbone)),
                runner.module.register_forward_hook(
                    lambda *_: self._undo.close(), always_call=True
                ),
            )

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if not self._probe:
            return
        for handle in self._handles:
            handle.remove()
        indices, features, self._features = next(self._batches), self._features, None
        # An unreadable image is replaced by another, whose label may differ.
        if features is not None and features.ndim == 2 and not runner.train_loop.skipped:
            targets = self._targets[:, indices[: len(features)]].long()
            labels, halves = to_device(targets, features.device)
            outputs["online_top1"] = self._probe.step(features[: len(labels)], labels, halves)

    def _tap(self, backbone: Any) -> None:
        def tapped(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
            def call(*arguments: Any, **keywords: Any) -> Any:
                self._undo.close()
                output = method(*arguments, **keywords)
                with torch.no_grad():
                    self._features = _POOLED[name](backbone, output).detach().clone()
                return output

            return call

        for name in _POOLED if self._features is None else ():
            if hasattr(backbone, name) and name not in vars(backbone):
                setattr(backbone, name, tapped(name, getattr(backbone, name)))
                self._undo.callback(delattr, backbone, name)


def _first_batches(runner: Runner) -> Iterator[list[int]]:
    """The indices of each step's first batch. Lazy, since `max_iters` may not be known yet."""
    loader = runner.train_dataloader
    requests = loader.requests(runner.iter, runner.max_iters)
    for indices, _ in itertools.islice(requests, 0, None, loader.passes):
        yield list(indices)
