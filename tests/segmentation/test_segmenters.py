import json
import os
import shutil
import signal
import tracemalloc

import numpy as np
import pytest
import torch
from mmengine.hooks import Hook
from PIL import Image
from sklearn.metrics import jaccard_score

from selfsup.api.bench import bench
from selfsup.api.evaluate import evaluate
from selfsup.api.predict import predict
from selfsup.api.transfer import transfer
from selfsup.cli.main import main
from selfsup.deploy.loading import open_model
from selfsup.deploy.onnx.export import export_onnx
from selfsup.engine.signals import Interrupted
from selfsup.errors import SelfsupError
from selfsup.registry import MODELS
from selfsup.tasks.detection.slicing import Slicing
from selfsup.tasks.segmentation.predictor import MaskPredictor
from selfsup.weights.load import load_backbone
from tests.mask_sets import CLASSES, save, scene, train_segmenter
from tests.processes import on_processes
from tests.tiny import BACKBONE, assert_same_state, last_checkpoint

VIT = {"type": "vit_tiny", "dim": 16, "depth": 1, "heads": 2, "patch_size": 14, "image_size": 28}


def pixels(path):
    return np.asarray(Image.open(path))


def test_validation_evaluate_and_predicted_files_agree(segmenter, shapes, tmp_path, capsys):
    predict(segmenter, shapes, tmp_path, split="val")
    names = sorted(path.name for path in (shapes / "val/masks").iterdir())
    truth, found = (
        np.concatenate([pixels(folder / "masks" / name).ravel() for name in names])
        for folder in (shapes / "val", tmp_path)
    )
    counted = 100 * jaccard_score(truth[truth < 255], found[truth < 255], average="macro")
    file = tmp_path / "scores.json"
    assert not main(["evaluate", str(segmenter), "--data", str(shapes), "--json", str(file)])
    scores = json.loads(file.read_text())
    assert scores["mIoU"] == pytest.approx(counted) and counted > 85
    assert scores["mIoU_low"] < counted < scores["mIoU_high"]
    validated = json.loads((segmenter / "run.json").read_text())["scores"]["mIoU"]
    assert validated == pytest.approx(counted, abs=0.05)
    assert "Dice" in capsys.readouterr().out
    assert pixels(tmp_path / "overlays/101.jpg").shape == (45, 34, 3)
    legend = json.loads((tmp_path / "legend.json").read_text())["classes"]
    assert tuple(each["name"] for each in legend) == CLASSES


def test_the_report_shows_true_and_predicted_masks(segmenter):
    assert "true, predicted" in (segmenter / "report.html").read_text()


def test_predict_overwrites_no_true_masks_and_no_namesakes(segmenter, shapes, tmp_path):
    with pytest.raises(SelfsupError, match="Will not overwrite"):
        predict(segmenter, shapes / "val/images", shapes / "val")
    for name in ("a.png", "a.jpg"):
        save(tmp_path / name, scene(0)[0])
    for _ in range(2):  # the second does not take the first's output for images
        assert predict(segmenter, tmp_path, tmp_path / "out").images == 2
    assert len(list((tmp_path / "out/masks").iterdir())) == 2


@pytest.mark.parametrize("slicing", [None, Slicing(100, overlap=0.3)])
def test_a_large_image_is_seen_at_its_own_scale_in_little_memory(segmenter, slicing):
    picture, mask = scene(7)
    picture, mask = np.tile(picture, (20, 20, 1)), np.tile(mask, (20, 20))
    predictor = MaskPredictor(open_model(segmenter, "cpu"), slicing, batch_size=2)
    predictor([picture[:50, :50]])
    tracemalloc.start()
    (found,) = predictor([picture])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (found == mask).mean() > 0.93
    assert peak < 4 * mask.size  # one plane of logits


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({}, 0.1), ({"image_size": (32, 32), "batch_size": 2}, 4), ({"precision": "int8"}, 2)],
)
def test_onnx_scores_as_torch_does(segmenter, shapes, tmp_path, options, tolerance):
    calibration = shapes if "precision" in options else None
    file = export_onnx(segmenter, tmp_path / "m.onnx", calibration=calibration, **options)
    score = evaluate(file, shapes)["mIoU"]
    assert score == pytest.approx(evaluate(segmenter, shapes)["mIoU"], abs=tolerance)
    if "image_size" in options:
        (row,) = bench(file, data=shapes, threads=1)
        assert (row["mIoU"], row["images"], row["windows"]) == (pytest.approx(score), 5, 14)


@pytest.mark.parametrize("kind", ["Segmenter", "LinearSegmenter"])
@pytest.mark.parametrize("backbone", [VIT, "resnet18_small", "timm:mobilenetv3_small_050"])
def test_any_backbone_gives_logits_of_any_size(kind, backbone):
    model = MODELS.build({"type": kind, "backbone": backbone, "classes": CLASSES})
    images = torch.zeros(2, 3, 33, 21, dtype=torch.uint8)
    assert model(images, mode="predict")["logits"].shape == (2, 3, 33, 21)
    model(images, torch.zeros(2, 33, 21, dtype=torch.int16), mode="loss")["loss"].backward()
    assert all(p.grad is not None for n, p in model.named_parameters() if "backbone." not in n)


def test_the_linear_protocol_leaves_its_backbone_alone(segmenter, shapes, tmp_path):
    run = train_segmenter(shapes, tmp_path, recipe="segment_linear", weights=str(segmenter))
    before, after = (load_backbone(str(folder)).state_dict() for folder in (segmenter, tmp_path))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert run.scores["mIoU"] > 70
    file = export_onnx(tmp_path, tmp_path / "m.onnx")
    assert evaluate(file, shapes)["mIoU"] == pytest.approx(run.scores["mIoU"], abs=0.1)


class Stop(Hook):
    def after_train_iter(self, runner, **_):
        if runner.iter == 4:
            os.kill(os.getpid(), signal.SIGTERM)


def test_resume_is_exact(shapes, tmp_path):
    train_segmenter(shapes, tmp_path / "whole", iters=20, val_interval=10)
    with pytest.raises(Interrupted):
        train_segmenter(shapes, tmp_path / "parts", iters=20, val_interval=10, hooks=[Stop()])
    train_segmenter(shapes, tmp_path / "parts", iters=20, val_interval=10, resume=True, workers=1)
    assert_same_state(tmp_path / "whole", tmp_path / "parts")


def train_together(data, folder):
    hook = {"type": "ValidateHook", "interval": 0, "imgs_per_gpu": 2}
    return train_segmenter(data, folder, {"custom_hooks": [hook]}, iters=10).scores


def test_two_processes_count_every_image_once(shapes, tmp_path):
    scores = on_processes(2, train_together, shapes, tmp_path)[0]
    assert scores["mIoU"] == pytest.approx(evaluate(tmp_path, shapes)["mIoU"], abs=0.05)


def test_classes_that_only_a_fifth_band_of_16_bits_shows(tmp_path):
    tifffile = pytest.importorskip("tifffile")
    (tmp_path / "data/images").mkdir(parents=True)
    for seed in range(10):
        bands, mask = np.random.default_rng(seed).normal(9000, 99, (32, 40, 5)), scene(seed)[1]
        bands[..., 4] += 2000.0 * mask
        path = tmp_path / f"data/images/{seed}.tif"
        tifffile.imwrite(path, bands.astype(np.uint16), photometric="minisblack", planarconfig=1)
        save(tmp_path / f"data/masks/{seed}.png", mask)
    run = train_segmenter(tmp_path / "data", tmp_path / "run", {"data.holdout": 0.2})
    file = export_onnx(tmp_path / "run", tmp_path / "m.onnx")
    for model, split in ((tmp_path / "run", None), (file, "all")):
        assert evaluate(model, tmp_path / "data", split=split)["mIoU"] > 70
    assert evaluate(tmp_path / "run", tmp_path / "data")["mIoU"] == pytest.approx(
        run.scores["mIoU"], abs=0.1
    )
    assert predict(file, tmp_path / "data", tmp_path / "out").images == 10


def test_faulty_masks_stop_a_run_before_its_first_step(shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    save(data / "train/masks/3.png", np.zeros((5, 5), np.uint8))
    with pytest.raises(SelfsupError, match="never stretched"):
        train_segmenter(data, tmp_path / "run", iters=1)
    shutil.copy(shapes / "train/masks/3.png", data / "train/masks")
    save(data / "val/masks/100.png", np.full((32, 40), 9, np.uint8))
    with pytest.raises(SelfsupError, match="no class: 9"):
        train_segmenter(data, tmp_path / "run2", hooks=[Stop()])


def test_an_unreadable_image_is_left_out_only_if_asked(segmenter, shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    (data / "val/images/101.png").write_bytes(b"broken")
    with pytest.raises(SelfsupError, match="skip-unreadable"):
        evaluate(segmenter, data)
    assert evaluate(segmenter, data, skip_unreadable=True).about.startswith("4 images")


def test_transfer_compares_by_miou(segmenter, shapes, tmp_path):
    options = {"model.channels": 8, "model.backbone": BACKBONE}
    found = transfer(
        segmenter, shapes, config="segment", work_dir=tmp_path, seeds=1, fractions=[0.5],
        iters=2, workers=0, cfg_options=options,
    )  # fmt: skip
    assert (found.metric, found.split, len(found.rows)) == ("mIoU", "val", 2)
    run = next(tmp_path.glob("random*/*/seed_0"))
    assert last_checkpoint(run)["config"]["data"]["label_fraction"] == 0.5
    assert found.rows[0].mean == evaluate(run, shapes)["mIoU"]
