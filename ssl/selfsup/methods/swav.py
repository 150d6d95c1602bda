"""SwAV: Caron et al., "Contrasting Cluster Assignments", 2020 (arXiv:2006.09882)."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from selfsup.methods.base import Method, check_positive, check_shares, check_sizes, encode_views
from selfsup.methods.heads import Prototypes, mlp
from selfsup.ops.distributed import all_reduce_sum, gather, own_rows
from selfsup.ops.losses import swapped_prediction
from selfsup.ops.precision import at_least_fp32, full_precision
from selfsup.ops.queue import Queue
from selfsup.registry import MODELS


@torch.no_grad()
@full_precision
def sinkhorn(scores: Tensor, epsilon: float, iterations: int, spread: bool = False) -> Tensor:
    """Soft assignments of samples to prototypes, (N, K), that use all prototypes about equally.

    With `spread`, the samples are those of all processes, each of which passes and gets its own.
    """
    # The first normalisation cancels any factor on a column, so this only prevents overflow.
    peaks = scores.amax(0) if len(scores) else scores.new_full(scores.shape[1:], -torch.inf)
    plan = ((scores - (gather(peaks[None]).amax(0) if spread else peaks)) / epsilon).exp_()
    tiny = torch.finfo(plan.dtype).tiny
    for _ in range(iterations):
        use = plan.sum(0, keepdim=True)
        plan /= (all_reduce_sum(use) if spread else use).clamp_min(tiny)
        plan /= plan.sum(1, keepdim=True).clamp_min(tiny)
    return plan


@MODELS.register_module()
class SwAV(Method):
    """Every view predicts the clusters that the first two, the large ones, are assigned to.

    Args:
        prototypes: None takes a tenth of the number of images, up to 128.
        freeze_prototypes: Share of the run, at its start, in which they do not learn.
        queue_size: Past embeddings that join the assignment, for batches with fewer images than
            there are prototypes. None takes half the data set, up to 1,024. 0: no queue.
        queue_start: Share of the run after which the queue is used.
    """

    def __init__(
        self,
        *,
        temperature: float = 0.1,
        epsilon: float = 0.05,
        sinkhorn_iterations: int = 3,
        prototypes: int | None = None,
        freeze_prototypes: float = 0.01,
        queue_size: int | None = None,
        queue_start: float = 0.15,
        hidden_dim: int | None = None,
        out_dim: int = 128,
        **model: Any,
    ) -> None:
        super().__init__(**model)
        check_positive(temperature=temperature, epsilon=epsilon)
        check_shares(freeze_prototypes=freeze_prototypes, queue_start=queue_start)
        check_sizes(sinkhorn_iterations=sinkhorn_iterations, prototypes=prototypes)
        check_sizes(queue_size=queue_size or None, hidden_dim=hidden_dim, out_dim=out_dim)
        self.temperature, self.epsilon, self.iterations = temperature, epsilon, sinkhorn_iterations
        self.freeze_prototypes, self.queue_start = freeze_prototypes, queue_start
        self.projector = mlp(self.backbone.out_features, self.head_width(hidden_dim), out_dim)
        self.prototypes = Prototypes(out_dim, self.fit_to_data(prototypes, 128, share=0.1))
        size = self.fit_to_data(queue_size, 1024, share=0.5)
        self.queues = nn.ModuleList([Queue(size, out_dim) for _ in range(2 if size else 0)])

    @torch.no_grad()
    def assign(self, embeddings: Tensor, queue: Any) -> Tensor:
        """This process's rows of an assignment made over all processes and the queue."""
        pool = gather(at_least_fp32(embeddings))
        if queue is not None:
            if self.progress >= self.queue_start:
                pool = torch.cat([pool, queue.entries])
            queue.push(embeddings)
        codes = sinkhorn(self.prototypes(pool), self.epsilon, self.iterations)
        return codes[own_rows(len(embeddings))]

    def loss(self, inputs: Any, labels: Any = None, **extras: Any) -> dict[str, Tensor]:
        self.prototypes.frozen = self.progress < self.freeze_prototypes
        z = encode_views(self.backbone, self.projector, self.views(inputs, 2, or_more=True))
        queues: list[Any] = list(self.queues) or [None, None]
        codes = torch.stack([self.assign(view, queue) for view, queue in zip(z, queues)])
        return {"loss": swapped_prediction(codes, self.prototypes(z), self.temperature)}
