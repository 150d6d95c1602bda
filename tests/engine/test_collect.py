"""Forward-collect on several processes. Nothing here touches a folder that they share."""

import time

import pytest
import torch

from selfsup import Model, SelfsupError
from selfsup.data.batches.base import BatchSet
from selfsup.data.settings import DataSettings
from selfsup.engine.validation.isolation import borrowed
from selfsup.evaluation.build import build_evaluators
from selfsup.ops import ranks
from selfsup.ops.distributed import rank
from selfsup.tasks.collect import collect, join, own_rows
from selfsup.tasks.features.validation import FeaturePass
from tests.processes import on_processes
from tests.tiny import BACKBONE, write_splits

CPU = torch.device("cpu")


class Five(BatchSet):
    def __len__(self):
        return 5

    def batch(self, indices, moment):
        return {"inputs": torch.tensor(list(indices))}


def gather_and_score(folder):
    options = dict(device=CPU, batch_size=2)
    items = collect(Five(), lambda batch: batch["inputs"].tolist(), **options)
    rows = own_rows(Five(), lambda batch: {"x": batch["inputs"].bfloat16()[:, None]}, **options)
    torch.manual_seed(0)
    model = Model(backbone=BACKBONE, preprocessing={"image_size": 16, "crop_ratio": 1})
    own_mean = model.backbone.layers[0].bn.running_mean.fill_(rank())
    evaluators = ["KNN", "LinearProbe", "RankMe", "Alignment"]
    task = FeaturePass(build_evaluators(evaluators), DataSettings(source=folder), batch_size=2)
    with borrowed(model):
        scores = task.run(model)
    assert own_mean.eq(rank()).all() and model.training
    return items, join(rows), join(rows, everywhere=True), scores


@pytest.mark.parametrize("world", [2, 8])
def test_five_images_come_back_once_in_order_with_one_process_score(tmp_path, world):
    folder = str(write_splits(tmp_path, train=(5, 4), val=(3, 2)))
    results = on_processes(world, gather_and_score, folder)
    items, rows, _, scores = results[0]
    assert items == [0, 1, 2, 3, 4] == rows["x"].flatten().tolist()
    assert scores == gather_and_score(folder)[3]
    for items, rows, everywhere, _ in results[1:]:
        assert items is None and rows == {}
        assert everywhere["x"].flatten().tolist() == [0, 1, 2, 3, 4]


def wait_fail_and_stall():
    outcomes = []
    with ranks.process_group(CPU, timeout=2):
        outcomes.append(ranks.from_first(lambda: time.sleep(4.5) or "slow, but alive"))
        try:
            with ranks.together():
                if rank() == 1:
                    raise SelfsupError("the second has a problem")
        except SelfsupError as error:
            outcomes.append(str(error))
        try:
            with ranks.together(watch=True):
                time.sleep(3.5 * rank())
        except SelfsupError as error:
            outcomes.append(str(error))
    return outcomes


def test_long_work_is_no_stall_and_failures_are_shared():
    expected = [
        "slow, but alive",
        "the second has a problem",
        "Process 1 stalled for more than 2 s.",
    ]
    assert on_processes(2, wait_fail_and_stall) == [expected] * 2
