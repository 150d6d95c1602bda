import json
import os
import re
import signal
import sys

import numpy as np
import pytest
import torch

from selfsup.api import bench as benching
from selfsup.api.bench import bench
from selfsup.api.evaluate import evaluate
from selfsup.api.probe import probe
from selfsup.cli.main import main
from selfsup.deploy import libraries
from selfsup.deploy.bench import turns
from selfsup.deploy.bench.process import BackendFailed, Job, Measurement, Process
from selfsup.deploy.onnx.export import export_onnx
from selfsup.deploy.runtimes.base import RuntimeOptions
from selfsup.deploy.samples import sample_pictures
from selfsup.deploy.signature import read_signature
from selfsup.errors import SelfsupError
from selfsup.weights.whole_model import load_model
from tests.deploy import models
from tests.detection_sets import scenes, write_voc
from tests.opened_sets import open_detection
from tests.plain_detector import detect

RUNTIMES = ["onnxruntime", "openvino"]


@pytest.fixture
def calls(monkeypatch):
    """Measure in this process, which saves starting one, and record what is asked of it."""
    made = []

    class Local:
        def __init__(self, threads):
            self.measurement = Measurement()

        def call(self, method, *arguments):
            made.append((method, *arguments))
            try:
                return getattr(self.measurement, method)(*arguments)
            except SelfsupError as error:
                raise BackendFailed(str(error)) from error

        def __enter__(self):
            return self

        def __exit__(self, *error):
            pass

    monkeypatch.setattr(turns, "Process", Local)
    monkeypatch.setattr(benching, "usable_cores", lambda: 1)
    return made


def runs(calls, timed):
    return sum(call[2] for call in calls if call[0] == "run" and call[3] == timed)


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    return models.colour_folders(tmp_path_factory.mktemp("colours"))


@pytest.fixture(scope="module")
def segmenter(tmp_path_factory):
    return models.segmenter(tmp_path_factory.mktemp("segmenter") / "s.onnx")


def test_a_detector_scores_the_same_in_three_processes(tmp_path, capfd):
    weights = models.detector(tmp_path, "FCOS")
    pictures = sample_pictures(5, (75, 100), seed=2)
    # Every other detection is an object, so that mAP is neither 0 nor 1 and feels each box.
    objects = [
        [((0, 3, 7)[label], *box) for label, box in zip(found.labels[::2], found.boxes[::2])]
        for found in detect(load_model(weights), pictures)
    ]
    data = models.coco_set(tmp_path / "set", pictures, objects, {7: "cat", 0: "ant", 3: "bee"})
    expected = evaluate(weights, data)["bbox_mAP"]
    assert 0.3 < expected < 0.95

    out = tmp_path / "b.json"
    arguments = ["--data", str(data), "--json", str(out), "--threads", "1", "--batch-size", "2"]
    assert main(["bench", str(weights), "--backend", "torch", *RUNTIMES, *arguments]) == 0
    rows = json.loads(out.read_text())
    assert [row["provider"] for row in rows] == ["cpu", "CPUExecutionProvider", "CPU"]
    for row in rows:
        assert row["bbox_mAP"] == pytest.approx(expected, abs=0.002)
        assert (row["precision"], row["images"], row["iterations"]) == ("fp32", 5, 3)
        assert 0 < row["runtime_p50_ms"] <= row["runtime_p90_ms"] <= row["runtime_p99_ms"]
        assert row["runtime_ms"] < row["end_to_end_ms"]
        assert row["images_per_second"] == pytest.approx(2000 / row["end_to_end_ms"])
        assert row["load_ms"] > 0 and row["cpu"] and row["backend_version"]
        assert not any(isinstance(value, dict | list) for value in row.values())
    # Neither this process's torch nor a fresh one is counted against the other runtimes.
    assert rows[1]["cpu_memory_mb"] < rows[0]["cpu_memory_mb"] / 2
    text, errors = capfd.readouterr()
    assert "bbox_mAP" in text and "warning" not in (text + errors).lower()


def test_back_ends_that_cannot_run_do_not_stop_the_rest(
    calls, segmenter, tmp_path, capsys, monkeypatch
):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    out = tmp_path / "b.json"
    names = ["--backend", "tensorrt,torch", "--backend", "onnxruntime"]
    assert main(["bench", str(segmenter), *names, "--iterations", "2", "--json", str(out)]) == 1
    missing, unfit, fine = json.loads(out.read_text())
    assert 'pip install ".[tensorrt]"' in missing["error"] and "--weights" in unfit["error"]
    assert fine["runtime_ms"] > 0
    text, errors = capsys.readouterr()
    assert "runtime only" in text and "error: tensorrt: " in errors


@pytest.mark.parametrize(
    ("backend", "device", "message"),
    [("openvino", "cuda", "does not run on CUDA"), ("openvino", "npu:7", "finds no NPU.7")],
)
def test_a_device_that_does_not_fit(calls, segmenter, backend, device, message):
    (row,) = bench(segmenter, backend, device=device)
    assert message in row["error"] and "runtime_ms" not in row


def test_one_back_end_gives_one_object_and_a_fifth_warms_up(calls, segmenter, tmp_path):
    out = tmp_path / "b.json"
    assert main(["bench", str(segmenter), "--image-size", "24x40", "--json", str(out)]) == 0
    row = json.loads(out.read_text())
    assert (row["backend"], row["input_shape"]) == ("onnxruntime", "1x3x24x40")
    assert (
        (row["iterations"], row["warmup"]) == (runs(calls, True), runs(calls, False)) == (100, 20)
    )


def test_knn_equals_the_probe_s(calls, tmp_path):
    weights = models.pretrained(tmp_path)
    data = models.colour_folders(tmp_path / "data")
    (data / "val/red/0.png").rename(data / "val/blue/wrong.png")
    expected = probe(weights, data)["knn_top1"]
    assert expected == pytest.approx(100 * 8 / 9)
    for row in bench(weights, ["torch", *RUNTIMES], data=data, batch_size=4):
        assert row["knn_top1"] == pytest.approx(expected)


def test_a_classifier_s_accuracy_equals_evaluate_s(calls, colours, tmp_path):
    weights = models.classifier(tmp_path)
    path = export_onnx(weights, tmp_path / "c.onnx", batch_size=2)
    for row in bench(path, ["torch", "onnxruntime"], weights=weights, data=colours):
        assert row["top1"] == pytest.approx(evaluate(weights, colours)["top1"])
        assert row["input_shape"] == "2x3x32x32"
    (row,) = bench(path, "torch", weights=models.pretrained(tmp_path))
    assert "is a classifier, but" in row["error"]
    (row,) = bench(path, batch_size=3)
    assert "fixed at 2" in row["error"]


def test_int8_is_calibrated_on_the_data(calls, colours, tmp_path):
    rows = bench(models.pretrained(tmp_path), RUNTIMES, data=colours, precision="int8")
    assert [(row["precision"], row["knn_top1"]) for row in rows] == [("int8", 100)] * 2


def test_few_iterations_still_score_every_image(calls, colours, tmp_path):
    path = models.channel_means(tmp_path / "m.onnx")
    (row,) = bench(path, data=colours, iterations=5, repeats=2, warmup=0)
    assert [call[2] for call in calls if call[0] == "run" and call[3]] == [2, 2, 1]
    assert (row["iterations"], row["images"], row["knn_top1"]) == (5, 9, 100)


def test_timing_without_evaluation(calls, colours, tmp_path):
    path = models.channel_means(tmp_path / "m.onnx")
    (row,) = bench(path, data=colours / "val", evaluate=False, repeats=3)
    assert row["iterations"] == 27 and "knn_top1" not in row


def test_the_precision_really_used_is_reported(calls, segmenter, capsys):
    def precision(backend, asked):
        return bench(segmenter, backend, precision=asked, iterations=1, image_size=32)[0][
            "precision"
        ]

    assert precision("openvino", None) == precision("openvino", "fp32") == "fp32"
    assert "warning" not in capsys.readouterr().out
    abilities = libraries.openvino_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    assert precision("openvino", "bf16") == ("bf16" if "BF16" in abilities else "fp32")
    if "FP16" not in abilities:
        assert precision("openvino", "fp16") == precision("onnxruntime", "fp16") == "fp32"
        assert "onnxruntime ran this model in fp32, not in fp16" in capsys.readouterr().out


def detr_set(folder, categories):
    """Pictures of two shapes, each with two objects at the same relative places."""
    first, _, last = sorted(categories)
    pictures = [np.zeros((h, w, 3), np.uint8) for h, w in ((40, 100), (90, 60))]
    objects = [
        [(first, 0.1 * w, 0.2 * h, 0.5 * w, 0.4 * h), (last, 0.6 * w, 0.5 * h, 0.8 * w, 0.9 * h)]
        for h, w, _ in (picture.shape for picture in pictures)
    ]
    return models.coco_set(folder, pictures, objects, categories)


DETR_BOXES = [[0.3, 0.3, 0.4, 0.2], [0.7, 0.7, 0.2, 0.4], [0.2, 0.8, 0.1, 0.1]]


@pytest.mark.parametrize("backend", RUNTIMES)
def test_rf_detr_with_logits_at_the_category_ids(calls, backend, tmp_path):
    logits = np.full((3, 8), -9.0)
    logits[0, 1], logits[1, 7], logits[2, 7], logits[2, 5] = 3, 1, 2, 5
    path = models.detr(tmp_path / "m.onnx", ("dets", "labels"), DETR_BOXES, logits)
    (row,) = bench(path, backend, data=detr_set(tmp_path / "set", {1: "a", 3: "b", 7: "c"}))
    # Class a is perfect. In class c a false box outranks each true one, and id 5 is no class.
    assert row["class_ids"] == "category"
    assert row["bbox_mAP"] == pytest.approx((1 + 0.5) / 2)


@pytest.mark.parametrize("backend", RUNTIMES)
def test_the_original_detr_drops_its_no_object_class(calls, backend, tmp_path):
    # Under a sigmoid the third query would be the best of class c; under a softmax it is nothing.
    logits = [[4, 0, 0, 0], [0, 0, 2, 0], [0, 0, 6, 12]]
    shape, names = ("n", 3, "h", "w"), ("pred_boxes", "logits")
    path = models.detr(tmp_path / "m.onnx", names, DETR_BOXES, logits, shape, mask=True)
    data = detr_set(tmp_path / "set", {10: "a", 20: "b", 30: "c"})
    (row,) = bench(path, backend, data=data, image_size=48, batch_size=2)
    assert (row["class_ids"], row["bbox_mAP"]) == ("index", pytest.approx(1))
    (row,) = bench(path, backend, data=data, image_size=48, batch_size=2, evaluate=False)
    assert row["input_shape"] == "2x3x72x80"  # 32x80, at the cap on the longer side, and 72x48
    (row,) = bench(path, backend, data=data, image_size=48, detr="sigmoid")
    assert (row["input_shape"], row["bbox_mAP"]) == ("1x3x48x48", pytest.approx(0.75))


def test_a_killed_process_is_reported(segmenter):
    job = Job("onnxruntime", str(segmenter), RuntimeOptions(), read_signature(segmenter))
    with Process(1) as process:
        os.kill(process._child.pid, signal.SIGKILL)
        with pytest.raises(BackendFailed, match="out of memory"):
            process.call("open", job)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--backend", "onxruntime"], "Did you mean 'onnxruntime'"),
        (["--iterations", "0"], "--iterations must be at least 1"),
        (["--device", "cuda:1", "--device-id", "0"], "id once"),
        (["--precision", "int8"], "stored in fp32"),
        (["--mean", "123", "116", "103"], "0 to 1 scale"),
        (["--detr", "softmax"], "boxes (N, Q, 4)"),
        (["--json", "."], "it is a folder"),
        (["--data", "nowhere"], "nowhere"),
    ],
)
def test_mistakes_are_explained(calls, segmenter, capsys, arguments, message):
    assert main(["bench", str(segmenter), *arguments]) == 1
    assert message in capsys.readouterr().err


def test_a_batch_of_mixed_shapes_scores_as_one_picture_at_a_time(calls, tmp_path):
    weights = models.detector(tmp_path, "FCOS")
    wide, tall = (sample_pictures(3, size, seed=2) for size in ((50, 100), (100, 50)))
    pictures = [picture for pair in zip(wide, tall) for picture in pair]
    objects = [
        [((0, 3, 7)[label], *box) for label, box in zip(found.labels[::2], found.boxes[::2])]
        for found in detect(load_model(weights), pictures)
    ]
    data = models.coco_set(tmp_path / "set", pictures, objects, {7: "cat", 0: "ant", 3: "bee"})
    (row,) = bench(weights, "torch", data=data, batch_size=2)
    assert row["bbox_mAP"] == pytest.approx(evaluate(weights, data)["bbox_mAP"], abs=0.002)
    assert (row["images"], row["iterations"]) == (6, 4) and row["bbox_mAP"] > 0.3


def test_an_unsplit_set_is_scored_as_evaluate_scores_it(calls, tmp_path, capsys):
    data = tmp_path / "set"
    write_voc(data, data, scenes(10))
    weights = models.detector(tmp_path, "FCOS")
    saved = torch.load(weights, weights_only=True)
    saved["model"]["classes"] = [*open_detection(data).classes, "spare"]
    torch.save({**saved, "config": {"data": {"source": str(data), "holdout": 0.2}}}, weights)
    assert main(["bench", str(weights), "--data", str(data)]) == 0
    assert re.search(r"scored split +holdout\nscored images +2\n", capsys.readouterr().out)


def test_detr_keeps_the_json_and_classes_are_checked_before_timing(calls, tmp_path):
    path = models.detr(tmp_path / "m.ONNX", ("x1", "x2"), DETR_BOXES, np.zeros((3, 2)))
    path.with_name("m.ONNX.json").write_text(json.dumps({"classes": ["p", "q"], "mean": [0] * 3}))
    write_voc(tmp_path / "set", tmp_path / "set", scenes(2))
    with pytest.raises(SelfsupError, match="The detector knows p, q"):
        bench(path, data=tmp_path / "set", detr="sigmoid")
    assert [call[0] for call in calls] == ["open"]
    assert Measurement().open(calls[0][1])["description"].preprocessing.mean == (0, 0, 0)
