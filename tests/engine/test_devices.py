"""The choice of device on machines with GPUs, which are only pretended."""

from unittest import mock

import pytest
import torch
from mmengine.logging import MMLogger

from selfsup import SelfsupError
from selfsup.data.batches import loading
from selfsup.ops.device import pick_device, training_device
from selfsup.tasks.collect import run_batches
from tests.tiny import train_tiny


@pytest.fixture
def machine(monkeypatch):
    def pretend(gpus, **environment):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus))))
        for key, value in environment.items():
            monkeypatch.setenv(key, str(value))

    return pretend


def test_each_process_takes_its_own_gpu_and_may_name_it_again(machine):
    machine(8, LOCAL_RANK=3, LOCAL_WORLD_SIZE=8)
    assert str(training_device(None)) == str(training_device("cuda")) == "cuda:3"
    assert str(pick_device("cuda:3")) == "cuda:3"  # as the closing report does
    with pytest.raises(SelfsupError, match="cannot share cuda:3"):
        training_device("cuda:3")


def test_more_processes_than_gpus(machine, splits, tmp_path):
    machine(1, LOCAL_RANK=1, LOCAL_WORLD_SIZE=2)
    assert MMLogger("beyond the last GPU").handlers
    with pytest.raises(SelfsupError, match="cuda:1 is needed"):
        train_tiny(splits, tmp_path, device="cuda")


def test_slurm_may_show_a_task_only_its_own_gpu(machine):
    machine(1, LOCAL_RANK=5, LOCAL_WORLD_SIZE=8, SLURM_LOCALID=5)
    assert str(training_device(None)) == "cuda:0"


def test_the_closing_report_stays_on_the_device_of_the_run(splits, tmp_path):
    with mock.patch("selfsup.api.report.report") as report:
        train_tiny(splits, tmp_path, options={"report": True}, epochs=1)
    report.assert_called_once_with([tmp_path], device="cpu")


@pytest.mark.parametrize(
    ("device", "images", "workers"), [("cpu", 199, 2), ("cuda", 199, 15), ("cuda", 8, 0)]
)
def test_a_gpu_is_fed_by_the_spare_cores(device, images, workers, monkeypatch):
    monkeypatch.setattr("selfsup.data.batches.workers.cores_per_process", lambda: 16)
    options = dict(device=torch.device(device), batch_size=8, together=False)
    with mock.patch.object(loading, "load") as load:
        list(run_batches(range(images), len, **options))
    assert load.call_args.args[2] == workers
