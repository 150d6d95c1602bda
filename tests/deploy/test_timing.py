import os
import sys
from types import SimpleNamespace

import pytest

from selfsup.deploy.bench import timing
from selfsup.deploy.bench.meters import MB, GpuMeter, physical_gpu
from selfsup.errors import SelfsupError


def test_each_step_lands_in_the_right_figure(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(timing, "perf_counter", lambda: now[0])

    def takes(*milliseconds, gives=None):
        turns = iter(milliseconds * 200)

        def step(*arguments):
            now[0] += next(turns) / 1000
            return gives

        return step

    runtime = SimpleNamespace(stage=takes(2), execute=takes(5000, *range(1, 102)), fetch=takes(4))
    pipeline = SimpleNamespace(prepare=takes(1, gives=({}, [])), finish=takes(8))
    watch = timing.Stopwatch(runtime, pipeline, SimpleNamespace(sample=takes(9000)))
    watch.run([], 1, timed=False)
    watch.run([], 101, timed=True)
    expected = {"iterations": 101, "images_per_second": 4000 / 66}
    expected["runtime_images_per_second"] = 4000 / 51
    for suffix, value in (("ms", 51), ("p50_ms", 51), ("p90_ms", 91), ("p99_ms", 100)):
        expected |= {f"runtime_{suffix}": value, f"end_to_end_{suffix}": value + 15}
    assert watch.figures(batch_size=4) == pytest.approx(expected)


def test_nvml_is_asked_about_the_device_that_cuda_means():
    assert physical_gpu(1, None) == 1
    assert physical_gpu(1, "5, 2") == 2
    assert physical_gpu(0, "GPU-8f6d,3") == "GPU-8f6d"
    with pytest.raises(SelfsupError, match="no cuda:1"):
        physical_gpu(1, "3")


@pytest.mark.parametrize(
    ("pid", "expected"), [(os.getpid(), 250), (-1, 300)], ids=["own", "hidden"]
)
def test_gpu_figures_from_a_stand_in_for_nvml(monkeypatch, pid, expected):
    used = {3: 1000 * MB}
    nvml = SimpleNamespace(
        NVMLError=RuntimeError,
        nvmlInit=lambda: None,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetName=lambda handle: f"GPU {handle}",
        nvmlSystemGetDriverVersion=lambda: "1.0",
        nvmlDeviceGetMemoryInfo=lambda handle: SimpleNamespace(used=used[handle]),
        nvmlDeviceGetUtilizationRates=lambda handle: SimpleNamespace(gpu=80),
        nvmlDeviceGetComputeRunningProcesses=lambda handle: [
            SimpleNamespace(pid=pid, usedGpuMemory=250 * MB)
        ],
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,3")
    meter = GpuMeter(1)
    used[3] += 300 * MB
    meter.sample()
    figures = meter.figures()
    assert (figures["gpu"], figures["gpu_utilization"]) == ("GPU 3", 80)
    assert figures["gpu_memory_mb"] == expected


def test_without_nvml_the_figures_say_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    meter = GpuMeter(0)
    meter.sample()
    assert "nvidia-ml-py" in meter.figures()["note"]
