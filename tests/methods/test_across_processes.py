"""Two processes with 4 samples each must learn what one learns from all 8."""

import pytest
import torch
from torch import nn

from selfsup.ops.distributed import own_rows, rank, world_size
from selfsup.ops.sync_norm import SyncBatchNorm, convert_sync_batchnorm
from tests.methods.tiny import METHODS, build, step, views
from tests.processes import on_processes

# MAE draws its masks on each process, and its loss is a plain mean over samples.
COMPARABLE = [name for name in METHODS if name != "MAE"]


def two_steps(name):
    model = build(name)
    # MoCo's groups are two of 4 either way. SyncBN would join those of the queries.
    wrapped = model if name in ("MoCoV2", "DenseCL") else convert_sync_batchnorm(model)
    if world_size() > 1:
        wrapped = nn.parallel.DistributedDataParallel(wrapped)
    for turn in range(2):
        torch.manual_seed(turn + 100 * rank())
        model.progress = turn / 2
        model.zero_grad()
        batch = [view[own_rows(8 // world_size())] for view in views(name, seed=turn)]
        loss = step(wrapped, batch, first=4 * rank())["loss"]
        loss.backward()
    kept = {key: b for key, b in model.named_buffers() if "queue" in key or "center" in key}
    found = {key: p.grad for key, p in model.named_parameters() if p.requires_grad}
    return loss.detach(), found, kept


def keys_that_see_the_first_image(sync):
    """Which keys and queries change when image 0 does."""
    model = build("MoCoV2", head_norm=True)
    if sync:
        convert_sync_batchnorm(model)
        assert not any(isinstance(m, SyncBatchNorm) for m in model.teacher.modules())
    images = views("MoCoV2")[0]
    changed = torch.cat([images[:1] + 1, images[1:]])
    own = own_rows(4)
    return [
        (f(images[own]) != f(changed[own])).any(1).tolist() for f in (model.queries, model.keys)
    ]


def on_each():
    reach = {sync: keys_that_see_the_first_image(sync) for sync in (False, True)}
    return {name: two_steps(name) for name in COMPARABLE}, reach


@pytest.fixture(scope="module")
def results():
    return on_processes(2, on_each)


@pytest.mark.parametrize("name", COMPARABLE)
def test_loss_gradients_and_queues_do_not_depend_on_the_processes(results, name):
    loss, expected, kept = two_steps(name)
    parts = [steps[name] for steps, _ in results]
    torch.testing.assert_close((parts[0][0] + parts[1][0]) / 2, loss, atol=1e-5, rtol=1e-5)
    largest = max(gradient.abs().max().item() for gradient in expected.values())
    for _, found, buffers in parts:
        torch.testing.assert_close(found, expected, atol=1e-4 * largest, rtol=1e-4)
        torch.testing.assert_close(buffers, kept)
    torch.testing.assert_close(parts[0][2], parts[1][2], atol=0, rtol=0)


@pytest.mark.parametrize(("sync", "queries"), [(False, [0, 1, 2, 3]), (True, list(range(8)))])
def test_keys_are_shuffled_across_processes(results, sync, queries):
    first, second = (reach[sync] for _, reach in results)
    reached = [[i for i, hit in enumerate(a + b) if hit] for a, b in zip(first, second)]
    assert reached == [queries, [0, 2, 4, 6]]
