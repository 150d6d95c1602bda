import gc
import signal
import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto, helper

from selfsup.deploy import libraries
from selfsup.deploy.onnx_model import OnnxModel
from selfsup.deploy.runtimes.backends import open_runtime
from selfsup.deploy.runtimes.base import RuntimeOptions
from selfsup.deploy.runtimes.onnxruntime import read_profile
from selfsup.deploy.signature import read_signature
from selfsup.errors import SelfsupError
from selfsup.tasks.detection.predictor import BoxPredictor
from tests.deploy import models

RUNTIMES = ("onnxruntime", "openvino")
IMAGES = np.random.default_rng(0).normal(size=(1, 3, 32, 32)).astype(np.float32)
RED = np.full((20, 30, 3), (255, 0, 0), np.uint8)


@pytest.fixture(scope="module")
def segmenter(tmp_path_factory):
    return models.segmenter(tmp_path_factory.mktemp("runtimes") / "s.onnx", (1, 3, 32, 32))


def load(backend, path, **options):
    return open_runtime(backend, path, read_signature(path), RuntimeOptions(threads=1, **options))


def test_openvino_stays_in_fp32_on_a_cpu_with_bf16(segmenter):
    exact = load("onnxruntime", segmenter)({"x": IMAGES})["y"]
    runtime = load("openvino", segmenter)
    np.testing.assert_allclose(runtime({"x": IMAGES})["y"], exact, atol=1e-4)
    assert runtime.usage().precision == "fp32"
    # Left to choose, it reports whatever it took, and the numbers show that this is so.
    for precision in ("auto", "bf16"):
        runtime = load("openvino", segmenter, precision=precision)
        rounded = np.abs(runtime({"x": IMAGES})["y"] - exact).max() > 1e-3
        assert (runtime.usage().precision != "fp32") == rounded


@pytest.mark.parametrize("backend", RUNTIMES)
def test_results_outlive_the_next_run(segmenter, backend):
    runtime = load(backend, segmenter)
    first = runtime({"x": IMAGES})["y"]
    np.testing.assert_allclose(runtime({"x": -IMAGES})["y"], -first, atol=1e-5)
    assert first.any()


@pytest.mark.parametrize("backend", RUNTIMES)
@pytest.mark.parametrize(("shape", "axes"), [(("n", 3, 8, 8), (2, 3)), ((2, 8, 8, 3), (1, 2))])
def test_red_reaches_channel_0_of_a_model_from_elsewhere(backend, shape, axes, tmp_path):
    path = models.channel_means(tmp_path / "m.onnx", shape, axes)
    (result,) = OnnxModel(path, backend, threads=1).run([RED])
    expected = (np.array([1, 0, 0]) - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    np.testing.assert_allclose(result["features"], expected, atol=1e-4)


def test_a_uint8_input_gets_raw_pixels(tmp_path):
    nodes = [
        helper.make_node("Cast", ["x"], ["real"], to=TensorProto.FLOAT),
        helper.make_node("ReduceMean", ["real"], ["y"], axes=[1, 2], keepdims=0),
    ]
    inputs = {"x": (["n", 8, 8, 3], TensorProto.UINT8)}
    path = models.graph(tmp_path / "m.onnx", nodes, inputs, {"y": ["n", 3]})
    assert OnnxModel(path).run([RED])[0]["features"].tolist() == [255, 0, 0]


def test_a_json_written_by_hand_overrides_what_is_assumed(tmp_path):
    path = models.detr(tmp_path / "m.onnx", ("pred_boxes", "logits"), [[0.5] * 4], [[-1, 1, 2]])
    text = '{"detr": "sigmoid", "classes": ["a", "b"], "category_ids": [4, 9]}'
    (tmp_path / "m.onnx.json").write_text(text)
    predictor = BoxPredictor(OnnxModel(path))
    (found,) = predictor([RED])
    assert (predictor.model.description.category_ids, found.labels.tolist()) == ((4, 9), [1, 0])
    assert found.boxes[0].tolist() == [7.5, 5, 22.5, 15]


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_falling_back_to_the_cpu_is_an_error(segmenter, monkeypatch):
    ort = libraries.onnxruntime()
    if "CUDAExecutionProvider" in ort.get_available_providers():
        pytest.skip("needs a build without CUDA")
    with pytest.raises(SelfsupError, match="pip install onnxruntime-gpu"):
        load("onnxruntime", segmenter, device="cuda")
    # As a GPU build without its CUDA libraries does: list the provider, then run without it.
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(ort, "preload_dlls", lambda: None, raising=False)
    with pytest.raises(SelfsupError, match="fell back to the CPU"):
        load("onnxruntime", segmenter, device="cuda")


def test_a_signal_is_survived_after_openvino_models_are_freed_out_of_order(segmenter):
    runtimes = [load("openvino", segmenter) for _ in range(2)]
    while runtimes:
        runtimes.pop(0)
        gc.collect()
    handled = []
    before = signal.signal(signal.SIGUSR1, lambda number, _: handled.append(number))
    signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)
    assert handled == [signal.SIGUSR1]


def test_only_weighted_layers_must_stay_on_the_gpu():
    def event(name, provider):
        return {
            "args": {"op_name": name, "provider": provider, "input_type_shape": [{"float16": []}]}
        }

    events = [{"name": "session"}, event("FusedConv", "CUDA"), event("Gather", "CPU")]
    assert read_profile(events, "CUDA").layers == {"fp16": 1}
    with pytest.raises(SelfsupError, match="1 QLinearConv"):
        read_profile([*events, event("QLinearConv", "CPU")], "CUDA")


def test_no_telemetry_and_no_torch_in_a_measuring_process(segmenter, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    # The finder stops a reporting module before it runs, so a failure here sends nothing either.
    script = f"""
import os, sys
from pathlib import Path

class Guard:
    def find_spec(self, name, *rest):
        loud = name.startswith("onnxruntime.") and os.environ.get("ORT_DISABLE_TELEMETRY") != "1"
        if loud or name in ("torch", "openvino_telemetry", "openvino.tools.ovc"):
            sys.exit(name)

sys.meta_path.insert(0, Guard())
from selfsup.deploy.bench.process import Job, Measurement, RuntimeOptions
from selfsup.deploy.samples import sample_pictures
from selfsup.deploy.signature import read_signature
from selfsup.tasks.detection import pipelines
from selfsup.tasks.features import pipeline
from selfsup.tasks.pipeline import Pipeline

path = Path({str(segmenter)!r})
for backend in {RUNTIMES}:
    measurement = Measurement()
    options, signature = RuntimeOptions(threads=1), read_signature(path)
    measurement.open(Job(backend, str(path), options, signature, pipeline=Pipeline))
    measurement.run(sample_pictures(1, (8, 8), 0), 1, True)
    print(measurement.figures()["precision"])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("fp32\nfp32\n", "")


@pytest.mark.parametrize("content", [b"", b"not a model at all", None])
def test_a_damaged_file_is_named(segmenter, tmp_path, content):
    path = tmp_path / "bad.onnx"
    path.write_bytes(segmenter.read_bytes()[:500] if content is None else content)
    with pytest.raises(SelfsupError, match=r"bad\.onnx is damaged"):
        OnnxModel(path)


def test_a_model_without_an_image_input_is_refused(tmp_path):
    nodes = [helper.make_node("Relu", ["x"], ["y"])]
    path = models.graph(tmp_path / "m.onnx", nodes, {"x": [1, 5]}, {"y": [1, 5]})
    with pytest.raises(SelfsupError, match=r"not an image model.*x \(1, 5\)"):
        OnnxModel(path)


@pytest.mark.parametrize("backend", RUNTIMES)
def test_an_unknown_operator_is_explained(backend, tmp_path):
    nodes = [helper.make_node("Levitate", ["x"], ["y"])]
    path = models.graph(tmp_path / "m.onnx", nodes, {"x": [1, 3, 8, 8]}, {"y": [1, 3]})
    with pytest.raises(SelfsupError, match=r"cannot load.*Levitate"):
        OnnxModel(path, backend)


@pytest.mark.gpu
def test_onnxruntime_on_cuda(segmenter):
    if "CUDAExecutionProvider" not in libraries.onnxruntime().get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    runtime = load("onnxruntime", segmenter, device="cuda")
    expected = load("onnxruntime", segmenter)({"x": IMAGES})["y"]
    np.testing.assert_allclose(runtime({"x": IMAGES})["y"], expected, atol=1e-4)
    assert runtime.usage().provider == "CUDAExecutionProvider"
