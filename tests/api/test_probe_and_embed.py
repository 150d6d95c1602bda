import json
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.neighbors import KNeighborsClassifier
from torchvision import transforms

import selfsup
from selfsup.cli.main import main
from selfsup.errors import SelfsupError
from selfsup.storage.preprocessing import Preprocessing
from tests.tiny import train_tiny

WEIGHTS = "random:convnet"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    for split, count in [("train", 10), ("val", 6)]:
        for label in range(5):
            (root / split / f"c{label}").mkdir(parents=True)
            for number in range(count):
                pixels = rng.integers(0, 200, (16, 16, 3)) + np.array([7 * label, 0, 0])
                Image.fromarray(pixels.astype(np.uint8)).save(
                    root / split / f"c{label}/{number}.png"
                )
    return root


def test_embed_matches_torchvisions_preparation(data, tmp_path):
    backbone = selfsup.load_backbone(WEIGHTS)
    backbone.preprocessing = Preprocessing(16, 1.0, (0.1, 0.5, 0.9), (0.2, 0.3, 0.4))
    features, paths = selfsup.embed(
        backbone, data / "val", tmp_path / "f.npz", batch_size=7, workers=0
    )
    normalize = transforms.Normalize((0.1, 0.5, 0.9), (0.2, 0.3, 0.4))
    images = [normalize(transforms.ToTensor()(Image.open(path))) for path in paths]
    np.testing.assert_allclose(features, backbone(torch.stack(images)).detach(), atol=1e-5)
    with np.load(tmp_path / "f.npz") as saved:
        assert np.array_equal(saved["features"], features) and saved["paths"].tolist() == paths
        assert saved["classes"][saved["labels"]].tolist() == [p.split("/")[-2] for p in paths]
    assert len(paths) == 30


def test_probe_agrees_with_scikit_learn_on_embedded_features(data, tmp_path, capsys):
    arguments = ["--data", str(data), "--json", str(tmp_path / "s.json"), "--workers", "0"]
    assert main(["probe", WEIGHTS, *arguments]) == 0
    scores = json.loads((tmp_path / "s.json").read_text())
    assert {"knn_top1", "linear_top1", "linear_top5", "rankme", "spread"} < scores.keys()
    assert "knn_top1" in capsys.readouterr().out
    (bank, known), (queries, asked) = (selfsup.embed(WEIGHTS, data / s) for s in ("train", "val"))
    knn = KNeighborsClassifier(20, metric="cosine", weights=lambda d: np.exp(-d / 0.07))
    knn.fit(bank, [path.split("/")[-2] for path in known])
    expected = 100 * knn.score(queries, [path.split("/")[-2] for path in asked])
    assert scores["knn_top1"] == pytest.approx(expected)


def test_evaluators_by_flag(data, capsys):
    flags = ["--evaluators", "KNN(k=[1, 3])", "Alignment", "--workers", "0"]
    assert main(["probe", WEIGHTS, "--data", str(data), *flags]) == 0
    said = capsys.readouterr().out
    assert "knn_top1_k3" in said and "alignment" in said and "rankme" not in said


def test_probe_without_labels(data):
    def count(features):
        return {"count": len(features.queries)}

    folder = data / "val/c0"
    assert selfsup.probe(WEIGHTS, folder, workers=0).keys() == {"rankme", "spread"}
    assert selfsup.probe(WEIGHTS, folder, evaluators=[count], workers=0) == {"count": 6}
    for name, message in [("KNN", "needs labels"), ("CocoMAP", "selfsup evaluate")]:
        with pytest.raises(SelfsupError, match=message):
            selfsup.probe(WEIGHTS, folder, evaluators=[name])


@pytest.mark.skipif(not find_spec("onnxruntime"), reason="needs ONNX Runtime")
def test_onnx_gives_the_same_results(data, tmp_path):
    model = selfsup.export(WEIGHTS, tmp_path / "m.onnx", format="onnx", image_size=32)
    backbone = selfsup.load_backbone(WEIGHTS)
    backbone.preprocessing = Preprocessing(32, settled=True)
    ours, theirs = (selfsup.embed(weights, data / "val")[0] for weights in (backbone, model))
    np.testing.assert_allclose(theirs, ours, atol=1e-4)
    scores = [selfsup.probe(weights, data, workers=0)["rankme"] for weights in (backbone, model)]
    assert scores[0] == pytest.approx(scores[1], rel=1e-3)


def test_an_unreadable_image_stops_embed_unless_skipped(data, tmp_path, capsys):
    (tmp_path / "a.png").write_bytes(b"")
    (tmp_path / "b.png").write_bytes((data / "val/c0/0.png").read_bytes())
    out = tmp_path / "f.npz"
    command = ["embed", WEIGHTS, str(tmp_path), "--out", str(out)]
    assert main(command) == 1 and "a.png" in capsys.readouterr().err
    assert not out.exists()
    assert main([*command, "--skip-unreadable"]) == 0
    assert np.load(out)["paths"].tolist() == [str(tmp_path / "b.png")]
    assert main([*command[:-1], str(tmp_path / "b.png")]) == 1


def test_the_manuals_own_evaluator_runs(data, tmp_path, capsys):
    manual = (Path(__file__).parents[2] / "docs/evaluators.md").read_text("utf-8")
    (tmp_path / "margin.py").write_text(manual.split("# margin.py")[1].split("```")[0])
    flags = ["--import", str(tmp_path / "margin.py"), "--evaluators", "Margin(limit=500)"]
    try:
        assert main(["probe", WEIGHTS, "--data", str(data), "--workers", "0", *flags]) == 0
    finally:
        selfsup.EVALUATORS.module_dict.pop("Margin", None)
    assert float(capsys.readouterr().out.split()[-1]) > 0


def test_several_weights_are_ranked_in_pairs(data, tmp_path, capsys):
    good, blind = selfsup.load_backbone(WEIGHTS), selfsup.load_backbone(WEIGHTS)
    good.forward = lambda images: images.mean((2, 3)) + torch.tensor([0.5, 1, 0])
    blind.forward = lambda images: images[:, 1:].flatten(1)
    options = dict(workers=0, image_size=16, evaluators=["LeaveOneOut"])
    rows = selfsup.probe([blind, good, good], data, **options)
    assert [(row["rank"], row["verdict"]) for row in rows] == [
        (3, "worse"),
        (1, "best"),
        (2, "cannot tell"),
    ]
    assert rows[0]["knn_loo_top1"] == selfsup.probe(blind, data, **options)["knn_loo_top1"]
    assert rows[0]["difference"] == pytest.approx(rows[0]["knn_loo_top1"] - rows[1]["knn_loo_top1"])

    names, out = [WEIGHTS, str(tmp_path / "gone.pth"), "random:resnet18"], tmp_path / "s.json"
    assert main(["probe", *names, "--data", str(data), "--workers", "0", "--json", str(out)]) == 1
    said, rows = capsys.readouterr(), json.loads(out.read_text())
    assert "from the best" in said.out and "linear_cv_top1" in said.out and "gone.pth" in said.err
    assert [row["weights"] for row in rows] == names and "error" in rows[1]
    assert rows[2]["parameters"] > 11e6 and rows[2]["images_per_second"] > 0

    assert main(["probe", WEIGHTS, WEIGHTS, "--data", str(data / "val/c0"), "--workers", "0"]) == 0
    assert "Not ranked" in capsys.readouterr().out


def test_weights_that_saw_the_banks_labels_are_not_scored_on_it(data, tmp_path):
    run = train_tiny(data, tmp_path, "finetune", weights=WEIGHTS, iters=1)
    rows = selfsup.probe([WEIGHTS, run], data, workers=0)
    assert rows[1]["metric"] == "knn_top1" and "linear_cv_top1" not in rows[1]
