import json

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

from selfsup.cli.main import main
from selfsup.data.geometry import overlaps
from selfsup.data.images import ArraySet
from selfsup.data.targets import shapes as masks
from selfsup.deploy.bench.process import Job, Measurement
from selfsup.deploy.description import stored_description
from selfsup.deploy.onnx.export import export_onnx
from selfsup.deploy.onnx_model import OnnxModel
from selfsup.deploy.runtimes.base import RuntimeOptions
from selfsup.deploy.samples import sample_pictures
from selfsup.deploy.signature import read_signature
from selfsup.errors import SelfsupError
from selfsup.storage.checkpoint import load_checkpoint, save_checkpoint
from selfsup.tasks.detection import box_ops
from selfsup.tasks.detection.predictor import BoxPredictor
from selfsup.tasks.graph import Graph
from selfsup.weights.load import load_backbone
from selfsup.weights.whole_model import load_model
from tests.deploy import models
from tests.plain_detector import detect

RUNTIMES = ("onnxruntime", "openvino")
# Two shapes, so that padding differs and a batch has to be split.
PICTURES = sample_pictures(3, (70, 100), seed=5) + sample_pictures(1, (130, 60), seed=6)
CALIBRATION = ArraySet(np.stack(sample_pictures(12, (70, 100), seed=7)))


def sidecar(path):
    return json.loads(path.with_name(path.name + ".json").read_text())


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def assert_same_detections(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        assert len(a) == len(b) > 0
        distances = np.abs(b.boxes[:, None] - a.boxes).max(2) + (b.labels[:, None] != a.labels)
        twins = distances.argmin(1)  # near ties may come in either order
        assert distances.min(1).max() < 0.01
        np.testing.assert_allclose(a.scores[twins], b.scores, atol=1e-5)
        for twin, mask in zip(twins, b.masks if a.masks else ()):
            assert (masks.decode(a.masks[twin]) != masks.decode(mask)).sum() <= 2


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("backbone")
    weights = models.pretrained(folder, mean=(0.1, 0.2, 0.3), std=(0.5, 0.25, 0.4))
    return weights, export_onnx(weights, folder / "b.onnx")


@pytest.fixture(scope="module", params=models.DETECTORS)
def detector(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    weights = models.detector(folder, request.param)
    expected = detect(load_model(weights), PICTURES)
    return weights, export_onnx(weights, folder / "d.onnx"), expected


@pytest.mark.parametrize("backend", RUNTIMES)
def test_traced_at_batch_2_it_matches_torch_at_1_and_3(backbone, backend):
    weights, path = backbone
    runtime = OnnxModel(path, backend, threads=1).runtime
    for count in (1, 3):
        images = noise(count, 3, 32, 32)
        expected = load_backbone(weights)(torch.from_numpy(images)).detach()
        np.testing.assert_allclose(runtime({"images": images})["features"], expected, atol=1e-4)


@pytest.mark.parametrize("backend", ("torch", *RUNTIMES))
def test_a_pure_red_image_is_red_in_channel_0(backbone, backend):
    weights, path = backbone
    job = Job(backend, str(weights), RuntimeOptions(threads=1))
    if backend != "torch":
        signature = read_signature(path)
        job = Job(backend, str(path), job.options, signature, stored_description(path, signature))
    measurement = Measurement()
    measurement.open(job)
    (result,) = measurement.run([np.asarray(Image.new("RGB", (50, 40), "red"))], 1, False)

    def features(*colour):
        values = (torch.tensor(colour) - torch.tensor([0.1, 0.2, 0.3])) / torch.tensor(
            [0.5, 0.25, 0.4]
        )
        return load_backbone(weights)(values.view(1, 3, 1, 1).expand(1, 3, 32, 32))[0].detach()

    np.testing.assert_allclose(result["features"], features(1, 0, 0), atol=1e-4)
    assert not np.allclose(result["features"], features(0, 0, 1), atol=1e-2)


def test_the_sidecar_describes_the_model_and_the_model_works_without_it(backbone, tmp_path):
    _, path = backbone
    values = sidecar(path)
    assert (values["kind"], values["architecture"]) == ("backbone", "convnet")
    assert (values["image_size"], values["channel_order"]) == (32, "RGB")
    assert (values["mean"], values["std"]) == ([0.1, 0.2, 0.3], [0.5, 0.25, 0.4])
    assert values["inputs"] == [{"name": "images", "shape": [None, 3, 32, 32], "dtype": "float32"}]
    assert values["outputs"] == [{"name": "features", "shape": [None, 32], "dtype": "float32"}]
    (tmp_path / "alone.onnx").write_bytes(path.read_bytes())
    assert OnnxModel(tmp_path / "alone.onnx").preprocessing.mean == (0.1, 0.2, 0.3)


def test_batch_norm_is_fused_and_the_projector_is_gone(backbone, tmp_path):
    weights, path = backbone
    assert not {"BatchNormalization", "Gemm", "MatMul"} & set(operators(path))
    assert main(["export", str(weights), str(tmp_path / "apart.onnx"), "--no-fuse"]) == 0
    assert operators(tmp_path / "apart.onnx").count("BatchNormalization") == 4


@pytest.mark.parametrize("spec", [models.VIT, models.CONVNET])
def test_dynamic_size_matches_torch_at_sizes_never_traced(spec, tmp_path):
    weights = models.pretrained(tmp_path, spec)
    path = export_onnx(weights, tmp_path / "v.onnx", dynamic_size=True)
    for backend in RUNTIMES:
        runtime = OnnxModel(path, backend, threads=1).runtime
        for shape in ((1, 3, 45, 83), (3, 3, 32, 32)):
            expected = load_backbone(weights)(torch.from_numpy(noise(*shape))).detach()
            features = runtime({"images": noise(*shape)})["features"]
            np.testing.assert_allclose(features, expected, atol=2e-4)


def test_a_classifier_with_a_fixed_batch_takes_any_number_of_images(tmp_path):
    weights = models.classifier(tmp_path, models.VIT)
    path = export_onnx(weights, tmp_path / "c.onnx", batch_size=2)
    images = torch.from_numpy(np.stack(sample_pictures(5, (32, 32), seed=3))).permute(0, 3, 1, 2)
    model = load_model(weights)
    assert sidecar(path)["classes"] == ["blue", "green", "red"]
    for backend in RUNTIMES:
        exported = OnnxModel(path, backend, threads=1)
        logits = model(images, mode="test")["head0"]
        torch.testing.assert_close(exported.outputs(images)["logits"], logits, atol=1e-4, rtol=0)
        torch.testing.assert_close(exported(images), model(images), atol=1e-4, rtol=0)


@pytest.mark.parametrize("backend", RUNTIMES)
def test_detections_match_torch_at_batch_1_and_3(detector, backend):
    weights, path, expected = detector
    predictor = BoxPredictor(OnnxModel(path, backend, threads=1))
    found = predictor(PICTURES)
    assert (predictor.model.classes, predictor.model.description.category_ids) == (
        ("ant", "bee", "cat"),
        (0, 3, 7),
    )
    assert (found[0].masks is not None) == (weights.stem == "MaskRCNN")
    assert_same_detections(found, expected)


def test_without_post_processing_the_host_finds_the_same(detector, tmp_path):
    weights, full, expected = detector
    stages = ["decode"] if weights.stem == "MaskRCNN" else ["none"]
    stages += ["decode"] * (weights.stem == "FCOS")
    for stage in stages:
        path = export_onnx(weights, tmp_path / f"{stage}.onnx", postprocess=stage)
        # An R-CNN keeps the NMS that picks its proposals.
        assert operators(path).count("NonMaxSuppression") == weights.stem.endswith("RCNN")
        assert operators(full).count("NonMaxSuppression") == weights.stem.endswith("RCNN") + 1
        assert_same_detections(BoxPredictor(OnnxModel(path, threads=1))(PICTURES), expected)


@pytest.mark.parametrize("kind", ["FCOS", "MaskRCNN"])
def test_nothing_found_gives_padding_only(kind, tmp_path):
    weights = models.detector(tmp_path, kind, score_threshold=0.99)
    path = export_onnx(weights, tmp_path / "d.onnx", image_size=(64, 96))
    for backend in RUNTIMES:
        model = OnnxModel(path, backend, threads=1)
        outputs = model.runtime({"images": noise(2, 3, 64, 96)})
        assert outputs["boxes"].shape == (2, 12, 4)
        assert (outputs.pop("labels") == -1).all()
        assert not any(values.any() for values in outputs.values())
        assert [len(found) for found in BoxPredictor(model)(PICTURES)] == [0] * 4


def test_a_detector_on_a_vit_with_14_pixel_patches(tmp_path):
    weights = models.detector(tmp_path, "RetinaNet", {**models.VIT, "patch_size": 14})
    expected = detect(load_model(weights), PICTURES)
    path = export_onnx(weights, tmp_path / "d.onnx")
    assert_same_detections(BoxPredictor(OnnxModel(path, threads=1))(PICTURES), expected)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_low_precision_backbone_is_smaller_and_close(backbone, precision, tmp_path):
    weights, full = backbone
    calibration = CALIBRATION if precision == "int8" else None
    path = export_onnx(weights, tmp_path / "b.onnx", precision=precision, calibration=calibration)
    assert read_signature(path).precision == sidecar(path)["precision"] == precision
    assert path.stat().st_size < 0.6 * full.stat().st_size
    expected = np.stack([r["features"] for r in OnnxModel(full).run(PICTURES[:3])])
    for backend in RUNTIMES:
        model = OnnxModel(path, backend, threads=1)
        features = np.stack([r["features"] for r in model.run(PICTURES[:3])])
        error = np.linalg.norm(features - expected) / np.linalg.norm(expected)
        assert 0 < error < (0.05 if precision == "int8" else 0.005)
        assert (model.runtime.usage().precision == "int8") == (precision == "int8")


@pytest.mark.parametrize(("kind", "precision"), [("FCOS", "int8"), ("MaskRCNN", "fp16")])
def test_a_low_precision_detector_decodes_in_fp32(kind, precision, tmp_path):
    weights = models.detector(tmp_path, kind)
    calibration = CALIBRATION if precision == "int8" else None
    path = export_onnx(weights, tmp_path / "d.onnx", precision=precision, calibration=calibration)
    graph = onnx.load(path).graph
    assert [value.name for value in graph.output][:3] == ["boxes", "scores", "labels"]
    # Walk back from the outputs: nothing is rounded after the last layers. Abs only looks for
    # the input's padding.
    makers = {name: node for node in graph.node for name in node.output}
    pending, seen = ["boxes", "scores"], set()
    while pending:
        node = makers.get(name := pending.pop())
        if name in seen or node is None or node.op_type in ("Conv", "Gemm", "Shape", "Abs"):
            continue
        seen.add(name)
        assert node.op_type != "DequantizeLinear" and not name.endswith("/fp16")
        pending += node.input
    assert any(makers[name].op_type == "NonMaxSuppression" for name in seen)
    expected = detect(load_model(weights), PICTURES[:3])
    for backend in RUNTIMES:
        found = BoxPredictor(OnnxModel(path, backend, threads=1))(PICTURES[:3])
        best = np.concatenate([overlaps(a.boxes, b.boxes).max(1) for a, b in zip(expected, found)])
        assert np.median(best) > 0.9


def test_an_int8_vit_is_as_close_in_openvino_as_in_onnx_runtime(tmp_path, capsys):
    weights = models.pretrained(tmp_path, {**models.VIT, "pool": "mean"})
    path = export_onnx(weights, tmp_path / "v.onnx", precision="int8", calibration=CALIBRATION)
    assert "warning" not in capsys.readouterr().out
    images = torch.from_numpy(np.stack(sample_pictures(3, (32, 32), seed=3))).permute(0, 3, 1, 2)
    expected = load_model(weights)(images).detach()
    for backend in RUNTIMES:
        model = OnnxModel(path, backend, threads=1)
        assert (model(images) - expected).norm() < 0.03 * expected.norm()
        assert model.runtime.usage().precision == "int8"


@pytest.mark.parametrize("symmetric", [False, True])
def test_int8_weights_cannot_overflow_a_cpu_without_vnni(backbone, tmp_path, symmetric):
    options = dict(precision="int8", calibration=CALIBRATION, symmetric=symmetric)
    graph = onnx.load(export_onnx(backbone[0], tmp_path / "b.onnx", **options)).graph
    values = map(onnx.numpy_helper.to_array, graph.initializer)
    largest = [np.abs(v.astype(int)).max() for v in values if v.dtype == np.int8 and v.ndim > 1]
    assert largest and all(2 * 255 * value < 2**15 for value in largest)


def test_symmetric_int8_has_zero_points_of_0(tmp_path):
    weights = models.classifier(tmp_path, models.VIT)
    path = export_onnx(
        weights, tmp_path / "c.onnx", precision="int8", calibration=CALIBRATION, symmetric=True
    )
    graph = onnx.load(path).graph
    values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    points = [values[n.input[2]] for n in graph.node if n.op_type == "DequantizeLinear"]
    assert len(points) > 5
    assert all(point.dtype == np.int8 and not point.any() for point in points)


def test_a_graph_with_its_batch_size_baked_in_leaves_no_file(backbone, tmp_path, monkeypatch):
    def frozen_length(self, images):  # tracing turns `len` into a constant
        return {"features": self.model(images) / len(images)}

    weights, _ = backbone
    monkeypatch.setattr(Graph, "outputs", frozen_length)
    with pytest.raises(SelfsupError, match="failed its check"):
        export_onnx(weights, tmp_path / "new.onnx")
    assert not list(tmp_path.iterdir())


def test_an_operator_that_onnx_lacks_is_named_briefly(backbone, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(Graph, "outputs", lambda _, images: {"features": images.cummax(1)[0]})
    assert main(["export", str(backbone[0]), str(tmp_path / "b.onnx")]) == 1
    out, err = capfd.readouterr()
    assert "cummax" in err and len(out + err) < 600
    assert not list(tmp_path.iterdir())


def test_wrong_decoding_fails_the_check_and_keeps_the_old_file(tmp_path, monkeypatch):
    weights = models.detector(tmp_path, "FCOS")
    right = box_ops.from_distances
    monkeypatch.setattr(box_ops, "from_distances", lambda *arguments: right(*arguments) + 1)
    (tmp_path / "d.onnx").write_text("old")
    with pytest.raises(SelfsupError, match=r"Only \d+ of \d+ detections match"):
        export_onnx(weights, tmp_path / "d.onnx")
    assert (tmp_path / "d.onnx").read_text() == "old"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["FCOS.pth", "d.onnx"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--precision", "int8"], "--calibration"),
        (["--symmetric"], "--precision int8"),
        (["--no-nms"], "for detectors"),
        (["--image-size", "32x64"], "--dynamic-size"),
        (["--batch-size", "0"], "above 0"),
        (["--opset", "11"], "17 to 20"),
        (["--precision", "int8", "--calibration", "nowhere"], "nowhere"),
    ],
)
def test_mistakes_are_explained(backbone, tmp_path, capsys, arguments, message):
    assert main(["export", str(backbone[0]), str(tmp_path / "b.onnx"), *arguments]) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_detector_whose_scores_all_tie_passes_the_check(tmp_path):
    weights = models.detector(tmp_path, "FasterRCNN")
    content = load_checkpoint(weights)
    for name, values in content["state_dict"].items():
        if name.startswith("pyramid."):
            values.zero_()
    save_checkpoint(content, weights)
    assert sidecar(export_onnx(weights, tmp_path / "d.onnx"))["check"]["error"] < 1e-5


def test_predict_and_evaluate_accept_the_export(detector, tmp_path):
    _, path, expected = detector
    objects = [[((0, 3, 7)[n], *box) for n, box in zip(f.labels, f.boxes)] for f in expected]
    data = models.coco_set(tmp_path / "set", PICTURES, objects, {0: "ant", 3: "bee", 7: "cat"})
    assert main(["evaluate", str(path), "--data", str(data), "--json", str(tmp_path / "s")]) == 0
    assert json.loads((tmp_path / "s").read_text())["bbox_mAP"] == pytest.approx(1)
    assert main(["predict", str(path), str(data / "val/1.png"), "--out", str(tmp_path / "p")]) == 0
    found = json.loads((tmp_path / "p/predictions.json").read_text())
    assert sorted(row["category_id"] for row in found) == sorted(row[0] for row in objects[0])


def test_embed_accepts_the_export(backbone, tmp_path):
    data = models.colour_folders(tmp_path / "data", [("val", 2)])
    for source, name in zip(backbone, ("torch.npz", "onnx.npz")):
        assert main(["embed", str(source), str(data), "--out", str(tmp_path / name)]) == 0
    ours, theirs = (np.load(tmp_path / name)["features"] for name in ("onnx.npz", "torch.npz"))
    assert ours.shape == (6, 32)
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
