"""Validation of an untrained ResNet-18 on CIFAR-10: the kNN pass, and the linear probe's sweep."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from typing import Any

import numpy as np
import torch
import torchvision
from lightly.data import LightlyDataset
from lightly.utils.benchmarking import BenchmarkModule
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from torch.utils.data import DataLoader, Subset
from torchvision import transforms

from selfsup.data.settings import DataSettings
from selfsup.evaluation.base import Features
from selfsup.evaluation.knn import KNN
from selfsup.evaluation.linear import LinearProbe
from selfsup.models.model import Model
from selfsup.ops.device import reusing_memory
from selfsup.ops.precision import quick_precision
from selfsup.tasks.features.validation import FeaturePass
from stages.race import Result, Setup, best_workers, in_turn, timed

K, TEMPERATURE, BATCH_SIZE = 200, 0.1, 256  # k and the temperature are lightly's
PROBE_BANK = 20_000  # scikit-learn would take minutes over the whole bank


@functools.cache
def _ours(setup: Setup) -> tuple[Model, FeaturePass]:
    torch.manual_seed(0)
    model = Model(backbone="resnet18", preprocessing={"image_size": 32, "crop_ratio": 1.0})
    model.to(setup.device, memory_format=torch.channels_last).eval()
    data = DataSettings(
        source=str(setup.data / "cifar10"), image_size=32, crop_ratio=1.0, watch_test=True
    )
    task = FeaturePass([KNN(K, TEMPERATURE)], data, batch_size=BATCH_SIZE, workers=None)
    return model, task


def validation(setup: Setup) -> Result:
    """Both sides as in the middle of a run: our cache is filled, and their files are in memory.

    Each has its default precision: ours is bfloat16 where the device has it, and lightly's fp32.
    """
    model, task = _ours(setup)
    scores: dict[str, float] = {}
    resnet = torchvision.models.resnet18()
    resnet.fc = torch.nn.Identity()
    resnet.load_state_dict(model.backbone.state_dict())
    normalize = transforms.Normalize(model.preprocessing.mean, model.preprocessing.std)
    transform = transforms.Compose([transforms.ToTensor(), normalize])
    bank, queries = (
        LightlyDataset(str(setup.data / "cifar10" / split), transform)
        for split in ("train", "test")
    )

    def ours() -> None:
        with quick_precision(setup.device).for_validation(), reusing_memory(setup.device):
            scores["top1"] = task.run(model)["knn_top1"]

    def theirs(workers: int, bank: Any = bank, queries: Any = queries) -> None:
        pin = setup.device.type == "cuda"
        loaders = [
            DataLoader(images, BATCH_SIZE, num_workers=workers, pin_memory=pin)
            for images in (bank, queries)
        ]
        module = BenchmarkModule(loaders[0], len(task.splits.queries.classes), K, TEMPERATURE)
        module.backbone, module.log = resnet, lambda *_, **__: None
        module.to(setup.device).eval()
        module.on_validation_epoch_start()
        for number, (images, labels, names) in enumerate(loaders[1]):
            batch = images.to(setup.device), labels.to(setup.device), names
            module.validation_step(batch, number)
        module.on_validation_epoch_end()
        scores["peer_top1"] = 100 * module.max_accuracy

    def trial(workers: int) -> float:
        parts = Subset(bank, range(min(len(bank), 10 * BATCH_SIZE))), Subset(queries, range(8))
        return timed(lambda: theirs(workers, *parts), 1, setup.clock)()

    with torch.no_grad():
        _features(setup)  # fills the cache
        trial(0)  # warms up their kernels
        workers = best_workers(setup, trial)
        count = len(bank) + len(queries)
        sides = (timed(work, count, setup.clock) for work in (ours, lambda: theirs(workers)))
        rates = in_turn(setup.count(3), *sides)
    result = Result("lightly", "images/s", *rates, {**scores, "peer_workers": workers})
    result.agrees = abs(scores["top1"] - scores["peer_top1"]) <= 0.2
    return result


@functools.cache
def _features(setup: Setup) -> Features:
    model, task = _ours(setup)
    return task.features(model)


def linear_sweep(setup: Setup) -> Result:
    """The same costs, split and limit on steps. scikit-learn starts each fit from the last too."""
    data, probe = _features(setup), LinearProbe(shrink=0, balanced=False)
    rows = torch.randperm(len(data.bank), generator=torch.Generator().manual_seed(0))
    rows = rows[: 300 if setup.quick else PROBE_BANK]
    data = dataclasses.replace(data, bank=data.bank[rows], bank_labels=data.bank_labels[rows])
    held = probe.split(data.bank_labels, None, len(data.classes)) == 0
    fitted = ~held
    scores: dict[str, float] = {}

    def ours() -> None:
        scores["top1"] = probe(data)["linear_top1"]

    def theirs() -> None:
        scaler, labels = StandardScaler(), data.bank_labels.numpy()
        bank = scaler.fit_transform(data.bank.numpy())
        fit, choose = (bank[fitted], labels[fitted]), (bank[held], labels[held])
        regression = LogisticRegression(max_iter=probe.max_iter, warm_start=True)
        tried = []
        for cost in probe.costs:
            accuracy = regression.set_params(C=cost).fit(*fit).score(*choose)
            tried.append((accuracy, cost, regression.coef_.copy(), regression.intercept_.copy()))
        best = tried[np.argmax([accuracy for accuracy, *_ in tried])]
        _, regression.C, regression.coef_, regression.intercept_ = best
        queries = scaler.transform(data.queries.numpy()), data.query_labels.numpy()
        scores["peer_top1"] = 100 * regression.fit(bank, labels).score(*queries)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        rates = in_turn(setup.count(3), *(timed(work, 60, setup.clock) for work in (ours, theirs)))
    result = Result("scikit-learn", "sweeps/min", *rates, scores)
    result.agrees = abs(scores["top1"] - scores["peer_top1"]) <= 0.3
    return result
