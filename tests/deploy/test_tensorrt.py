"""The tests marked gpu are the only ones that run TensorRT itself."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from onnx import TensorProto, helper

from selfsup.api.bench import bench
from selfsup.deploy.onnx.export import export_onnx
from selfsup.deploy.onnx_model import OnnxModel
from selfsup.deploy.runtimes import tensorrt as runtime_tensorrt
from selfsup.deploy.runtimes.backends import open_runtime
from selfsup.deploy.runtimes.base import RuntimeOptions
from selfsup.deploy.runtimes.tensorrt import layer_precisions
from selfsup.deploy.runtimes.tensorrt_engine import build_engine, cache_path
from selfsup.deploy.samples import sample_pictures
from selfsup.deploy.signature import read_signature
from selfsup.errors import SelfsupError
from selfsup.tasks.detection.agreement import count_matches
from tests.deploy import models, tensorrt_stand_in

RANGE = ((1, 3, 16, 16), (2, 3, 16, 16), (4, 3, 16, 16))
OPTIONS = RuntimeOptions("cuda", shapes={"x": RANGE})


def test_the_cache_tells_models_shapes_and_platforms_apart(tmp_path):
    path = tmp_path / "m.onnx"
    path.write_bytes(b"one")
    first = cache_path(path, OPTIONS, "A100 10.8")
    assert first == cache_path(path, replace(OPTIONS, stream=True), "A100 10.8")
    others = [
        cache_path(path, OPTIONS, "A100 11.0"),
        cache_path(path, replace(OPTIONS, shapes={"x": RANGE[::-1]}), "A100 10.8"),
        cache_path(path, replace(OPTIONS, precision="auto"), "A100 10.8"),
    ]
    path.write_bytes(b"two")
    assert len({first, *others, cache_path(path, OPTIONS, "A100 10.8")}) == 5


def test_building_uses_no_flag_that_tensorrt_11_removed(tmp_path):
    trt = mock.MagicMock()
    trt.BuilderFlag = SimpleNamespace(TF32="tf32")
    trt.NetworkDefinitionCreationFlag = SimpleNamespace(STRONGLY_TYPED=1)
    builder = trt.Builder()
    network = builder.create_network.return_value
    network.num_inputs = 1
    network.get_input.return_value = SimpleNamespace(name="x", shape=(-1, 3, 16, 16))
    builder.build_serialized_network.return_value = b"plan"
    build_engine(trt, None, tmp_path / "m.onnx", OPTIONS, tmp_path / "m.engine")
    builder.create_network.assert_called_once_with(2)
    builder.create_builder_config().clear_flag.assert_called_once_with("tf32")
    builder.create_optimization_profile().set_shape.assert_called_once_with("x", *RANGE)
    assert (tmp_path / "m.engine").read_bytes() == b"plan"

    builder.build_serialized_network.return_value = None
    with pytest.raises(SelfsupError, match="could not build"):
        build_engine(trt, None, tmp_path / "m.onnx", OPTIONS, tmp_path / "failed.engine")
    assert not (tmp_path / "failed.engine").exists()


def test_layer_precisions_in_both_report_formats():
    layers = [
        {"LayerType": "Reformat", "Inputs": [{"Format/Datatype": "Row major linear FP32"}]},
        {"LayerType": "CaskConvolution", "Inputs": [{"Format/Datatype": "Channel major FP16"}]},
        {"LayerType": "gemm", "Inputs": [{"Datatype": "Float", "Format": "Row major linear"}]},
        {"LayerType": "gemm", "Inputs": [{"Datatype": "BFloat16"}]},
        "a layer of an engine without details",
    ]
    assert layer_precisions({"Layers": layers}) == {"fp16": 1, "fp32": 1, "bf16": 1}


def test_layer_precisions_with_dynamic_shapes():
    unknown = {"Inputs": [{"Format/Datatype": "N/A due to dynamic shapes"}]}
    layers = [{**unknown, "Weights": {"Type": kind, "Count": 27}} for kind in ("Half", "Int8")]
    assert layer_precisions({"Layers": [*layers, unknown]}) == {"fp16": 1, "int8": 1}


def test_tensorrt_refuses_the_cpu(tmp_path):
    with pytest.raises(SelfsupError, match="runs on cuda"):
        open_runtime("tensorrt", tmp_path / "m.engine", None, RuntimeOptions("cpu"))


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def tensorrt(request, monkeypatch):
    if request.param == "real":
        pytest.importorskip("tensorrt")
    else:
        tensorrt_stand_in.install(monkeypatch)


@pytest.mark.usefixtures("tensorrt")
class TestBindings:
    @pytest.mark.parametrize("stream", [False, True])
    def test_dynamic_batches_from_onnx_the_cache_and_an_engine(self, stream, tmp_path, monkeypatch):
        monkeypatch.setenv("SELFSUP_CACHE", str(tmp_path))
        path = models.segmenter(tmp_path / "s.onnx", ("n", 3, 16, 16))
        signature, options = read_signature(path), replace(OPTIONS, stream=stream)
        reference = open_runtime("onnxruntime", path, signature, RuntimeOptions())
        built = open_runtime("tensorrt", path, signature, options)
        monkeypatch.setattr(runtime_tensorrt, "build_engine", None)
        cached = open_runtime("tensorrt", path, signature, options)
        loaded = open_runtime("tensorrt", built.engine_path, None, options)
        assert loaded.signature.image.shape == (None, 3, 16, 16)
        for count in (1, 3):
            inputs = {"x": np.random.default_rng(0).random((count, 3, 16, 16), np.float32)}
            for runtime in (built, cached, loaded):
                np.testing.assert_allclose(runtime(inputs)["y"], reference(inputs)["y"], atol=1e-4)
        with pytest.raises(SelfsupError, match="takes 'x' from"):
            built({"x": np.zeros((5, 3, 16, 16), np.float32)})

    @pytest.mark.parametrize("stream", [False, True])
    def test_an_output_whose_size_depends_on_the_data(self, stream, tmp_path, monkeypatch):
        monkeypatch.setenv("SELFSUP_CACHE", str(tmp_path))
        nodes = [helper.make_node("NonZero", ["x"], ["y"])]
        outputs = {"y": ([4, "found"], TensorProto.INT64)}
        path = models.graph(tmp_path / "m.onnx", nodes, {"x": [1, 3, 4, 4]}, outputs)
        options = RuntimeOptions("cuda", stream=stream)
        runtime = open_runtime("tensorrt", path, read_signature(path), options)
        for count in (2, 0, 40):
            images = np.float32(np.arange(48) < count).reshape(1, 3, 4, 4)
            np.testing.assert_array_equal(runtime({"x": images})["y"], images.nonzero())


@pytest.mark.gpu
class TestOnAGpu:
    @pytest.fixture(autouse=True)
    def installed(self):
        pytest.importorskip("tensorrt")

    @pytest.mark.parametrize("kind", models.DETECTORS)
    def test_detectors_match_onnx_runtime(self, kind, tmp_path):
        path = export_onnx(
            models.detector(tmp_path, kind), tmp_path / "d.onnx", image_size=(96, 96)
        )
        pictures = sample_pictures(3, (70, 100), seed=5)
        for pair in zip(OnnxModel(path, "tensorrt").run(pictures), OnnxModel(path).run(pictures)):
            ours, theirs = ({k: v for k, v in found.items() if k != "masks"} for found in pair)
            assert count_matches(ours, theirs, exact=True) >= 0.8 * len(theirs["scores"]) > 0

    @pytest.mark.parametrize("precision", ["fp32", "fp16"])
    def test_bench_reports_precision_and_gpu_figures(self, precision, tmp_path):
        pytest.importorskip("pynvml")
        weights, data = models.pretrained(tmp_path), models.colour_folders(tmp_path / "data")
        options = dict(data=data, device="cuda", precision=precision, batch_size=4)
        for row in bench(weights, ["torch", "tensorrt"], **options):
            assert (row["precision"], row["knn_top1"]) == (precision, 100)
            assert row["gpu_memory_mb"] > 0 and 0 <= row["gpu_utilization"] <= 100
