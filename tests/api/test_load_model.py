"""`selfsup.load_model`: every kind of image, for every kind of model, from torch and from ONNX."""

import csv
import io
import json
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

import selfsup
from selfsup.errors import SelfsupError
from selfsup.weights.whole_model import load_model as load_module
from tests.deploy import models
from tests.mask_sets import scene
from tests.test_docs import ROOT, blocks

KINDS = ("classifier", "detector", "segmenter")
PICTURE = scene(0, (75, 110))[0]


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """For each kind, a checkpoint and its export."""
    folder = tmp_path_factory.mktemp("models")
    segmenter = models.checkpoint(
        folder / "segmenter.pth",
        type="Segmenter",
        backbone=models.CONVNET,
        classes=["background", "red", "blue"],
        scale="fit",
        channels=8,
        preprocessing=dict(image_size=64, crop_ratio=1.0),
    )
    files = models.classifier(folder), models.detector(folder, "FCOS"), segmenter
    return {
        kind: (file, selfsup.export(file, folder / f"{kind}.onnx", verbose=False))
        for kind, file in zip(KINDS, files)
    }


def loaded(file, kind):
    return selfsup.load_model(file, **({"threshold": 0} if kind == "detector" else {}))


@pytest.fixture
def photo(tmp_path):
    Image.fromarray(PICTURE).save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_image_gives_one_result_in_both_runtimes(weights, kind, photo, tmp_path):
    turned, exif = Image.fromarray(np.rot90(PICTURE)), Image.Exif()
    exif[0x0112] = 6
    turned.save(tmp_path / "turned.png", exif=exif)
    images = [
        *(str(photo), photo.read_bytes(), Image.open(photo), Image.open(photo).convert("RGBA")),
        *(Image.open(tmp_path / "turned.png"), PICTURE, PICTURE / 255),
        torch.from_numpy(PICTURE).permute(2, 0, 1),
    ]
    expected = loaded(weights[kind][0], kind)(photo)
    assert expected.scores.size > 2
    for file in weights[kind]:
        model = loaded(file, kind)
        results = [*model(images), *model(np.stack([PICTURE] * 2)), model(PICTURE)]
        assert len(results) == len(images) + 3 and model([]) == [] and model.kind == kind
        for result in results:
            np.testing.assert_allclose(result.scores, expected.scores, atol=1e-4)
    grey = PICTURE[..., 0]
    np.testing.assert_array_equal(model(grey).scores, model(np.dstack([grey] * 3)).scores)
    again = pickle.loads(pickle.dumps(expected))
    assert Image.open(io.BytesIO(again._repr_png_())).size == expected.draw().size
    assert len(pickle.dumps(expected)) < expected.scores.nbytes * 1.3 + 3000  # it has no pixels


def test_the_results_are_those_that_predict_writes(weights, photo, tmp_path):
    results = {kind: loaded(weights[kind][0], kind)(photo) for kind in KINDS}
    sources = dict(zip(KINDS, (PICTURE, Image.open(photo), PICTURE)))
    made = {k: selfsup.predict(weights[k][0], sources[k], tmp_path / k).path for k in KINDS}

    (row,) = csv.DictReader(made["classifier"].read_text().splitlines())
    assert results["classifier"].label == row["label"]
    assert results["classifier"].scores.max() == pytest.approx(float(row["score"]), abs=1e-4)
    assert results["classifier"].scores.sum() == pytest.approx(1)

    rows, found = json.loads(made["detector"].read_text()), results["detector"]
    assert found.labels.tolist() == [row["category_name"] for row in rows]
    np.testing.assert_allclose(found.boxes[:, :2], [row["bbox"][:2] for row in rows], atol=1e-3)
    assert found.masks is None

    (mask,) = made["segmenter"].iterdir()
    np.testing.assert_array_equal(results["segmenter"].mask, Image.open(mask))
    assert selfsup.predict(weights["classifier"][0], PICTURE[..., 0], tmp_path / "grey").images == 1


def test_a_threshold_may_be_given_for_one_call(weights):
    model = loaded(weights["detector"][1], "detector")
    scores = model(PICTURE).scores
    assert model(PICTURE, threshold=scores[3]).scores.tolist() == scores[:4].tolist()
    assert model(PICTURE, threshold=1).boxes.shape == (0, 4)
    assert len(model(PICTURE).scores) == len(scores)


def test_a_segmenter_s_scores_are_the_softmax_of_its_logits(weights):
    file, picture = weights["segmenter"][0], PICTURE[:32, :64]
    inputs = torch.from_numpy(picture.copy()).permute(2, 0, 1)[None]
    best = load_module(file)(inputs, mode="predict")["logits"][0].softmax(0).max(0)
    result = selfsup.load_model(file)(picture)
    np.testing.assert_allclose(result.scores, best.values.detach(), atol=1e-4)
    sliced = selfsup.load_model(file, slicing=selfsup.Slicing(32))(PICTURE)
    assert sliced.scores.shape == sliced.mask.shape == PICTURE.shape[:2]


def test_stated_bands_are_used(weights):
    file = weights["classifier"][1]
    swapped = selfsup.load_model(file, cfg_options={"data.channels": [2, 1, 0]})
    expected = selfsup.load_model(file)(PICTURE).scores
    np.testing.assert_allclose(swapped(PICTURE[..., ::-1]).scores, expected, atol=1e-5)


def test_threads_get_their_own_results(weights):
    model = selfsup.load_model(weights["classifier"][1])
    pictures = [scene(seed)[0] for seed in range(40)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(model, pictures))
    for result, picture in zip(results, pictures):
        np.testing.assert_array_equal(result.scores, model(picture).scores)


@pytest.mark.parametrize("kind", KINDS[:2])
def test_mistakes_are_named(weights, kind, photo, tmp_path):
    model = selfsup.load_model(weights[kind][1])
    (tmp_path / "cut.png").write_bytes(photo.read_bytes()[:200])
    for message, images in {
        "missing.jpg: no such file": "missing.jpg",
        "cut.png": [photo, tmp_path / "cut.png"],
        "image_0.*truncated": Image.open(tmp_path / "cut.png"),
        "is a folder": tmp_path,
        "A NoneType is not an image": None,
        "2 or 3 axes": np.zeros(5),
    }.items():
        with pytest.raises(SelfsupError, match=message):
            model(images)
    with pytest.raises(SelfsupError, match=f"'colour' is not for a {kind}"):
        selfsup.load_model(weights[kind][1], colour=1)


@pytest.mark.parametrize("size", [(75, 110), (131, 77), (30, 45), (300, 451)])
@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_the_manual_s_snippet_gives_our_results(weights, size, suffix, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    usage, snippet = blocks(ROOT / "docs" / "deployment.md", "python")
    imported = set(re.findall(r"^(?:from|import) (\w+)", snippet, re.M))
    assert imported == {"json", "numpy", "onnxruntime", "PIL"}
    exec(snippet, names := {})
    Image.fromarray(PICTURE).resize(size[::-1]).save(path := f"picture.{suffix}")
    ours = {kind: loaded(weights[kind][1], kind)(path) for kind in KINDS}
    classifier, detector, segmenter = (names["Exported"](weights[kind][1]) for kind in KINDS)

    np.testing.assert_allclose(classifier.classify(path), ours["classifier"].scores, atol=1e-3)
    boxes, scores, labels = detector.detect(path, threshold=0)
    np.testing.assert_allclose(scores, ours["detector"].scores, atol=1e-3)
    nearest = abs(boxes[:, None] - ours["detector"].boxes).max(2) + (
        labels[:, None] != ours["detector"].indices
    )
    assert (nearest.min(1) < 0.3).mean() > 0.8  # an untrained model's scores are nearly tied
    assert len(np.unique(ours["segmenter"].mask)) > 1
    assert (segmenter.segment(path) == ours["segmenter"].mask).mean() > 0.99
    if suffix == "jpg":
        exec(usage.replace("detector.onnx", str(weights["detector"][1])), {})
        assert Image.open("drawn.jpg").size == size[::-1]
