"""Self-training: a classifier learns from a few labels, and from what they suggest for a pool."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from selfsup.console import logger
from selfsup.data.views.view import is_number
from selfsup.errors import SelfsupError
from selfsup.evaluation.calibration import Unseen
from selfsup.evaluation.linear import Head, LinearProbe
from selfsup.evaluation.neighbours import Neighbours
from selfsup.models.classifier import Classifier
from selfsup.models.fuse import for_inference
from selfsup.models.training_data import TrainingData
from selfsup.ops import ranks
from selfsup.ops.distributed import gather
from selfsup.registry import MODELS
from selfsup.tasks.classification.pool import PoolDataset
from selfsup.tasks.classification.spreading import neighbours, spread, surest
from selfsup.tasks.features.embedding import finite


@dataclass
class Shared:
    """What a SelfTrain has in common with its copies for inference.

    Attributes:
        probe: The head that it starts with, fitted on `labelled_rows`.
        graph: The neighbours under the starting weights, while they are needed.
        unseen: The calibrated logits that the current validation reports.
    """

    probe: Head | None = None
    graph: Neighbours | None = None
    unseen: Unseen | None = None


@MODELS.register_module()
class SelfTrain(Classifier):
    """Starts as a linear probe, and then learns the labels that have spread over the pool.

    Args:
        confident: The share of the pool's images in each class that is learned from.
        neighbours: Edges of each image in the graph.
        reach: How much of an image's label comes from its neighbours.

    Attributes:
        targets: (N, classes) each image's training target. A row of zeros adds no loss.
        seen: (N, D) each image's features; zeros if it cannot be read. They are the starting
            weights' until `records` is set. From then on they are standardised, and come from the
            training steps, so a new round needs no pass over the pool.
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
        self.records, self.shared = False, Shared()

    @torch.no_grad()
    def initialize_from_data(self, data: TrainingData) -> None:
        if not isinstance(pool := data.dataset, PoolDataset):
            raise SelfsupError("SelfTrain needs train_dataloader.dataset.type='PoolDataset'.")
        self._labels, self._groups = torch.tensor(pool.known.labels), pool.known.groups
        self._distinct, self.holds_out = pool.distinct, pool.holds_out
        self.count_classes(self._labels)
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
        self.seen[: pool.distinct] = finite(features).to(self.seen)
        read, labels = self._readable()
        if len(labels.unique()) < 2:
            raise SelfsupError("Too few labelled images can be read. `selfsup check` says why.")
        self.shared.probe = self.fit_probe(self.labelled_rows(), LinearProbe(), pool.learned)
        variance, mean = torch.var_mean(features[read], 0)
        self.norm.running_mean.copy_(mean)
        self.norm.running_var.copy_(variance)
        self.load_state_dict(self.with_head(self.state_dict(), self.shared.probe))

    def fit_probe(self, rows: Tensor, probe: LinearProbe, learned: np.ndarray) -> Head:
        """A head for the starting weights, on these labelled images. All processes call this."""
        features, labels = self.seen[rows].cpu(), self._labels[rows]
        groups = None if self._groups is None else self._groups[rows.numpy()]
        learned, classes = learned[rows.numpy()], len(self.classes)
        return ranks.from_first(
            lambda: probe.fit(features, labels, classes, groups, learned=learned)
        )

    def with_head(self, state: dict[str, Tensor], head: Head) -> dict[str, Tensor]:
        """The starting weights `state` with `head`, which then takes standardised features."""
        deviation = (state["norm.running_var"].cpu() + self.norm.eps).sqrt()
        bias = head(state["norm.running_mean"].cpu())
        return {**state, "head.weight": head.weight * deviation, "head.bias": bias}

    @torch.no_grad()
    def begin(self, state: dict[str, Tensor], hidden: Tensor | None = None) -> None:
        """Spread all labels, or for a trial all but the `hidden` rows. All processes call this.

        Args:
            state: The starting weights, with a head that has not learned the hidden labels.
        """
        read, _ = self._readable()
        features = self.seen[read].cpu()
        if self.shared.graph is None:
            self.shared.graph = ranks.from_first(lambda: neighbours(features, self.neighbours))
        deviation = (state["norm.running_var"] + self.norm.eps).sqrt()
        features = (features - state["norm.running_mean"]) / deviation
        logits = F.linear(features, state["head.weight"], state["head.bias"])
        self._set_targets(self.shared.graph, logits, hidden)
        if hidden is None:
            self.seen[read] = features.to(self.seen)
            self.records, self.shared.graph = True, None

    @torch.no_grad()
    def relabel(self, head: torch.nn.Module) -> None:
        """Another round, from what the model has learned since. All processes call this."""
        features = self.seen[self._readable()[0]]
        graph = ranks.from_first(lambda: neighbours(features.cpu(), self.neighbours))
        # Without the prior, a rare class would take more of the pool in every round.
        self._set_targets(graph, (head(features) + self.log_prior).cpu())

    def labelled_rows(self) -> Tensor:
        read, labels = self._readable()
        return read[: len(labels)]

    def _readable(self) -> tuple[Tensor, Tensor]:
        """The rows of the images that could be read, and the labels of those that have one."""
        read = self.seen[: self._distinct].any(1).cpu().nonzero()[:, 0]
        return read, self._labels[read[read < len(self._labels)]]

    def _set_targets(self, graph: Neighbours, logits: Tensor, hidden: Tensor | None = None) -> None:
        read, _ = self._readable()
        given = self._labels if hidden is None else self._labels.index_fill(0, hidden, -1)
        labels = given[read[read < len(given)]]
        guesses = ranks.from_first(lambda: spread(graph, logits.softmax(1), labels, self.reach))
        guesses, rows = guesses[len(labels) :], read[len(labels) :]
        chosen = surest(guesses, self.confident)
        targets = torch.zeros(self.targets.shape)
        targets[rows[chosen]] = F.normalize(guesses[chosen].square(), p=1)
        known = F.one_hot(given + 1, len(self.classes) + 1)[:, 1:]
        targets[: len(known)] = known
        targets[self._distinct :] = known.repeat((len(targets) - self._distinct) // len(known), 1)
        self.use_targets(targets)
        if hidden is None:
            sizes = guesses.argmax(1).bincount(minlength=len(self.classes)).sort(descending=True)
            most = [f"{n:,} {self.classes[c]}" for n, c in zip(*(each.tolist() for each in sizes))]
            listed = ", ".join(most[:10]) + (", ..." if most[10:] else ".")
            logger.info(
                f"Spread {len(labels):,} labels over {len(rows):,} images, to learn from the "
                f"surest {int(chosen.sum()):,}: {listed}"
            )

    def use_targets(self, targets: Tensor) -> None:
        self.targets.copy_(targets)
        self.weigh_equally(targets.sum(0))

    def loss(self, inputs: Any, labels: Any = None, **extras: Any) -> dict[str, Tensor]:
        indices = extras["indices"]
        features = self.norm(self.backbone(torch.cat(inputs)).float())
        if self.records:
            self.seen[gather(indices)] = gather(features.detach()[: len(indices)].float())
        targets = self.targets[indices].repeat(len(inputs), 1)
        return {"loss": F.cross_entropy(self.head(features).float() + self.log_prior, targets)}
