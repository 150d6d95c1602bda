"""A detector for other images than RGB bytes, from training to every runtime."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import tifffile
import torch
from onnx import TensorProto, helper
from PIL import Image

import selfsup
from selfsup.tasks.ports import Port, Signature
from selfsup.weights.whole_model import load_model
from tests.detection_sets import tiny_options

BANDS, LOW, HIGH = 5, 1000, 3000


def write_set(root, order=range(BANDS)):
    """Squares that show in the last band only, and there by less than one 8-bit level."""
    generator = np.random.default_rng(0)
    for split, count in (("train", 8), ("val", 4)):
        (root / split).mkdir(parents=True)
        content = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "square"}]}
        for index in range(count):
            values = generator.integers(2000, 2010, (64, 64, BANDS)).astype(np.uint16)
            x, y = generator.integers(4, 36, 2).tolist()
            values[y : y + 24, x : x + 24, -1] += 100
            path = root / split / f"{index}.tif"
            tifffile.imwrite(
                path, values[..., list(order)], photometric="minisblack", planarconfig="contig"
            )
            content["images"].append({"id": index, "file_name": path.name})
            box = {"image_id": index, "category_id": 1, "bbox": [x, y, 24, 24]}
            content["annotations"].append({"id": index + 1, **box})
        (root / split / "_annotations.coco.json").write_text(json.dumps(content))
    return root


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bands")
    data = write_set(folder / "set")
    options = tiny_options() | {"data.value_range": (LOW, HIGH)}
    run = selfsup.train(
        "fcos", data=data, iters=60, val_interval=0, work_dir=folder / "run", cfg_options=options
    )
    return run, selfsup.export(run, folder / "model.onnx"), data


def test_torch_onnx_and_bench_give_the_run_s_score(trained):
    run, exported, data = trained
    assert run.scores["bbox_mAP_50"] > 0.7
    (timed,) = selfsup.bench(exported, data=data, threads=1)
    assert timed["input_shape"] == f"1x{BANDS}x64x64"
    for scores in (selfsup.evaluate(run, data), selfsup.evaluate(exported, data), timed):
        assert scores["bbox_mAP"] == pytest.approx(run.scores["bbox_mAP"], abs=1e-3)


def test_the_json_is_enough_to_feed_the_model(trained, tmp_path):
    run, exported, data = trained
    about = json.loads(exported.with_suffix(".onnx.json").read_text())
    low, high = about["pixels"]["value_range"]
    scaled = ((tifffile.imread(data / "val/0.tif") - low) / (high - low)).clip(0, 1)
    images = ((scaled - about["mean"]) / about["std"]).transpose(2, 0, 1)[None].astype(np.float32)
    boxes, scores = onnxruntime.InferenceSession(exported).run(
        ["boxes", "scores"], {"images": images}
    )
    (in_torch,) = load_model(run)(torch.from_numpy(images), mode="predict")
    made = selfsup.predict(exported, data / "val/0.tif", tmp_path)
    best = json.loads(made.path.read_text())[0]
    assert best["score"] == pytest.approx(scores[0, 0], abs=2e-3)
    assert best["score"] == pytest.approx(in_torch["scores"][0].item(), abs=2e-3)
    assert best["bbox"][:2] == pytest.approx(boxes[0, 0, :2], abs=0.1)
    assert Image.open(tmp_path / "0.tif.jpg").mode == "RGB"


def test_other_band_orders_are_stated_and_other_counts_refused(trained, tmp_path):
    run, exported, _ = trained
    reversed_set = write_set(tmp_path / "reversed", order=[4, 3, 2, 1, 0])
    options = {"data.channels": [4, 3, 2, 1, 0]}
    scores = selfsup.evaluate(exported, reversed_set, cfg_options=options)
    assert scores["bbox_mAP"] == pytest.approx(run.scores["bbox_mAP"], abs=1e-3)
    with pytest.raises(selfsup.SelfsupError, match=r"4 band\(s\), not 5"):
        selfsup.evaluate(run, write_set(tmp_path / "fewer", order=range(4)))


def test_int8_and_embeddings(trained, tmp_path):
    run, _, data = trained
    small = selfsup.export(run, tmp_path / "int8.onnx", precision="int8", calibration=data)
    assert selfsup.evaluate(small, data)["bbox_mAP_50"] > 0.7
    backbone = selfsup.export(run, tmp_path / "backbone.onnx", backbone_only=True)
    ours, theirs = (selfsup.embed(each, data, workers=0)[0] for each in (run, backbone))
    np.testing.assert_allclose(ours, theirs, atol=1e-3)


def test_a_foreign_model_with_many_bands_is_timed(tmp_path):
    ports = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, (1, 32, 32, 6)) for name in "xy"
    ]
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "g", ports[:1], ports[1:])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, tmp_path / "m.onnx")
    (row,) = selfsup.bench(tmp_path / "m.onnx", iterations=1, threads=1, mean=[0.5] * 6)
    assert row["input_shape"] == "1x32x32x6"


@pytest.mark.parametrize(
    ("shape", "channels"),
    [
        ((None, 4, None, None), 4),
        ((1, 16, 16, 16), 16),
        ((1, 16, 8, 8), 16),
        ((None, None, None, 13), 13),
        ((1, 480, 640, 4), 4),
        ((1, 3, 2, 1), 3),
    ],
)
def test_which_axis_holds_the_channels(shape, channels):
    assert Signature((Port("x", shape),), ()).channels == channels
