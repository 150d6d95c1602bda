"""Self-training: a classifier learns from a few labels, and from what they suggest for a pool."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from mmengine.hooks import Hook
from torch import Tensor
from torch.nn import functional as F

from selfsup.console import logger
from selfsup.data.opening import open_splits
from selfsup.data.views.view import is_number
from selfsup.errors import SelfsupError
from selfsup.evaluation.outcomes import accuracy
from selfsup.models.classifier import Classifier
from selfsup.models.fuse import for_inference
from selfsup.models.training_data import TrainingData
from selfsup.ops import ranks
from selfsup.ops.distributed import gather
from selfsup.registry import HOOKS, MODELS
from selfsup.tasks.classification.heads import fit_head
from selfsup.tasks.classification.pool import PoolDataset
from selfsup.tasks.classification.spreading import neighbours, probe_probabilities, spread, surest
from selfsup.tasks.features.embedding import finite, forward_all


@MODELS.register_module()
class SelfTrain(Classifier):
    """Starts as a linear probe, and then learns the labels that have spread over the pool.

    Args:
        confident: The share of the pool's images in each class that is learned from.
        neighbours: Edges of each image in the graph.
        reach: How much of an image's label comes from its neighbours.

    Attributes:
        targets: (N, classes) each image's training target. A row of zeros adds no loss.
        seen: (N, D) each image's latest standardised features; zeros if it cannot be read. They
            come from the training steps, so a new round needs no pass over the pool.
    """

    task_name = "selftrain"
    norm: Any
    targets: Tensor
    seen: Tensor

    def __init__(
        self, *, confident: float = 0.7, neighbours: int = 10, reach: float = 0.85, **model: Any
    ) -> None:
        super().__init__(**{"frozen": False, **model, "feature_norm": True})
        if not (is_number(confident, 0, 1) and is_number(reach, 0, 0.99)):
            raise SelfsupError("SelfTrain needs `confident` from 0 to 1, and `reach` below 1.")
        if not is_number(neighbours, 1, whole=True):
            raise SelfsupError(f"SelfTrain's neighbours is a count above 0, not {neighbours!r}.")
        self.confident, self.neighbours, self.reach = confident, neighbours, reach

    @torch.no_grad()
    def initialize_from_data(self, data: TrainingData) -> None:
        if not isinstance(pool := data.dataset, PoolDataset):
            raise SelfsupError("SelfTrain needs train_dataloader.dataset.type='PoolDataset'.")
        self._labels, self._distinct = torch.tensor(pool.known), pool.distinct
        # These grow with the pool, so SelfTrainHook saves them only in resumable checkpoints.
        for name, width in (("targets", len(self.classes)), ("seen", self.head.in_features)):
            rows = torch.zeros(len(pool), width, device=data.device)
            self.register_buffer(name, rows, persistent=False)
        if data.resumed:
            return
        if not data.from_weights:
            logger.warning("Labels spread badly over untrained features. Pass --weights.")
        backbone, indices = for_inference(self.backbone), np.arange(pool.distinct)
        features = data.map(lambda pixels: data.encode(backbone, pixels), indices, "embedding")
        read, labels = self._readable(finite(features))
        if len(labels.unique()) < 2:
            raise SelfsupError("Too few labelled images can be read. `selfsup check` says why.")
        features, classes = features[read], len(self.classes)
        head = ranks.from_first(lambda: fit_head(features[: len(labels)], labels, classes))
        variance, mean = torch.var_mean(features, 0)
        deviation = (variance + self.norm.eps).sqrt()
        self.norm.running_mean.copy_(mean)
        self.norm.running_var.copy_(variance)
        self.head.weight.copy_(head.weight * deviation)
        self.head.bias.copy_(head(mean))
        self.seen[read] = ((features - mean) / deviation).to(self.seen)
        self._set_targets(read, labels, features, probe_probabilities(features, labels, classes))

    @torch.no_grad()
    def relabel(self, head: torch.nn.Module) -> None:
        """Another round, from what the model has learned since. All processes call this."""
        read, labels = self._readable(self.seen[: self._distinct].cpu())
        features = self.seen[read]
        self._set_targets(read, labels, features.cpu(), head(features).softmax(1).cpu())

    def _readable(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The rows of the images that could be read, and the labels of those that have one."""
        read = features.any(1).nonzero()[:, 0]
        return read, self._labels[read[read < len(self._labels)]]

    def _set_targets(
        self, read: Tensor, labels: Tensor, features: Tensor, predicted: Tensor
    ) -> None:
        def guess() -> Tensor:
            return spread(neighbours(features, self.neighbours), predicted, labels, self.reach)

        guesses, rows = ranks.from_first(guess)[len(labels) :], read[len(labels) :]
        chosen = surest(guesses, self.confident)
        targets = torch.zeros(self.targets.shape)
        targets[rows[chosen]] = F.normalize(guesses[chosen].square(), p=1)
        known = F.one_hot(self._labels, len(self.classes))
        targets[: len(known)] = known
        targets[self._distinct :] = known.repeat((len(targets) - self._distinct) // len(known), 1)
        self.targets.copy_(targets)
        sizes = guesses.argmax(1).bincount(minlength=len(self.classes)).sort(descending=True)
        largest = [f"{n:,} {self.classes[c]}" for n, c in zip(*(each.tolist() for each in sizes))]
        logger.info(
            f"Spread {len(labels):,} labels over {len(rows):,} images, to learn from the surest "
            f"{int(chosen.sum()):,}: {', '.join(largest[:10])}{', ...' if largest[10:] else '.'}"
        )

    def loss(self, inputs: Any, labels: Any = None, **extras: Any) -> dict[str, Tensor]:
        indices = extras["indices"]
        features = self.norm(self.backbone(torch.cat(inputs)).float())
        self.seen[gather(indices)] = gather(features.detach()[: len(indices)].float())
        targets = self.targets[indices].repeat(len(inputs), 1)
        return {"loss": F.cross_entropy(self.head(features).float(), targets)}


@HOOKS.register_module()
class SelfTrainHook(Hook):
    """Starts new rounds, and at the end goes back to the probe if that was the better model.

    It adds the two accuracies, `probe_top1` and `selftrain_top1`, to the last validation.

    Args:
        rounds: How often labels are spread at most: once at the start, then at epochs' ends.
    """

    priority = "NORMAL"  # after an EMAHook has put its average in, and before CalibrateHook

    def __init__(self, rounds: int = 10) -> None:
        if not is_number(rounds, 1, whole=True):
            raise SelfsupError(f"SelfTrainHook's rounds is a count above 0, not {rounds!r}.")
        self.rounds = rounds
        self._probe: dict[str, Any] = {}
        self._restored: dict[str, Tensor] = {}
        self._compared: dict[str, float] = {}

    def before_run(self, runner: Any) -> None:
        if not isinstance(runner.module, SelfTrain):
            raise SelfsupError("SelfTrainHook is for the model SelfTrain.")
        self._model = runner.module
        while self._restored:
            name, rows = self._restored.popitem()
            getattr(self._model, name).copy_(rows)
        with ranks.together():
            self._held_out = open_splits(runner.data).queries

    def state_dict(self) -> dict[str, Any]:
        return {
            "probe": self._probe,
            "pool": {"targets": self._model.targets, "seen": self._model.seen},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._probe, self._restored = state["probe"], dict(state["pool"])

    def before_train(self, runner: Any) -> None:
        if not runner.iter:
            state = runner.inference_model().state_dict()
            weights = [(key, value.to("cpu", copy=True)) for key, value in state.items()]
            self._probe = {"weights": weights, "top1": self._top1(runner)}

    def after_train_epoch(self, runner: Any) -> None:
        before, now = ((runner.epoch + n) * self.rounds // runner.max_epochs for n in (0, 1))
        if before < now and not runner.train_loop.finished:
            self._model.relabel(runner.inference_model().head)

    def before_finish(self, runner: Any) -> None:
        for hook in runner.validators:  # a run that stopped early has had its last validation
            if hook.last_step == runner.iter and "probe_top1" not in hook.scores:
                hook.last_step = None

    def before_val_epoch(self, runner: Any) -> None:
        self._compared = {}
        if not runner.train_loop.finished:
            return
        probe, ours = self._probe["top1"], self._top1(runner)
        self._compared = {"probe_top1": probe, "selftrain_top1": ours}
        if probe > ours:
            self._model.load_state_dict(runner.strategy.scatter(dict(self._probe["weights"])))
        logger.info(
            f"On {len(self._held_out):,} held-out images a linear probe is {probe:.1f}% accurate "
            f"and self-training {ours:.1f}%, so the result is the "
            f"{'probe' if probe > ours else 'self-trained model'}."
        )

    def after_val_epoch(self, runner: Any, metrics: Any = None) -> None:
        runner.validators[0].scores.update(self._compared)
        runner.message_hub.update_scalars({f"val/{k}": v for k, v in self._compared.items()})

    def before_save_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        if self._compared and self._compared["probe_top1"] > self._compared["selftrain_top1"]:
            checkpoint["state_dict"] = dict(self._probe["weights"])  # and not an EMAHook's average

    def _top1(self, runner: Any) -> float:
        model = runner.inference_model()
        logits, kept = forward_all(
            model,
            self._held_out,
            runner.data,
            lambda pixels: model(pixels, mode="test")["head0"],
            workers=runner.train_dataloader.workers,
        )
        return accuracy(logits.argmax(1) == torch.tensor(self._held_out.labels)[kept]).score
