"""Classifiers from a run and from its ONNX file, with one label an image and with several."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

import selfsup
from selfsup.cli.main import main
from selfsup.errors import SelfsupError
from selfsup.evaluation.calibration import calibrate, calibration_error
from selfsup.evaluation.linear import LinearProbe
from selfsup.tasks.classification.heads import fit_head
from selfsup.tasks.classification.spreadsheet import path_cell, text_cell, write_csv
from selfsup.tasks.classification.suspects import suspects
from tests.tiny import write_splits

WEIGHTS = "random:convnet"
TAGS = ("red", "green", "blue")


def write_tags(root):
    """Each tag brightens its own channel, not always enough to be seen."""
    rng, rows = np.random.default_rng(0), []
    root.mkdir()
    for index in range(90):
        flags = rng.integers(0, 2, 3)
        pixels = rng.normal(100 + 40 * flags + rng.normal(0, 12, 3), 10, (16, 16, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(root / f"{index}.png")
        rows.append([f"{index}.png", *flags, "train" if index < 60 else "val"])
    with (root / "tags.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["path", *TAGS, "split"], *rows])
    return root / "tags.csv"


def trained(data, root):
    options = {"report": False, "optim_wrapper.optimizer.lr": 1.0}
    run = selfsup.train(
        "linear", data=data, weights=WEIGHTS, epochs=8, batch_size=16, workers=0, val_interval=8,
        work_dir=root / "run", cfg_options=options,
    )  # fmt: skip
    return data, run, selfsup.export(run, root / "model.onnx")


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    root = tmp_path_factory.mktemp("single")
    return trained(write_splits(root / "data", val=(14, 10, 6)), root)


@pytest.fixture(scope="module")
def several(tmp_path_factory):
    root = tmp_path_factory.mktemp("several")
    return trained(write_tags(root / "data"), root)


def predicted(model, images, out, **options):
    with selfsup.predict(model, images, out, **options).path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_one_label_scores_are_scikit_learns_on_the_predictions(single, tmp_path, recwarn):
    data, run, onnx = single
    rows, again = (predicted(model, data / "val", tmp_path) for model in (run, onnx))
    assert not [w for w in recwarn if "calibrated" in str(w.message) or "record" in str(w.message)]
    assert list(rows[0]) == ["path", "label", "score", "unfamiliar"] and len(rows) == 30
    for one, other in zip(rows, again):
        assert one["label"] == other["label"] and one["path"] == other["path"]
        assert float(one["score"]) == pytest.approx(float(other["score"]), abs=2e-3)
    truth, said = [Path(row["path"]).parent.name for row in rows], [row["label"] for row in rows]
    for model in (run, onnx):
        scores = selfsup.evaluate(model, data)
        assert scores["top1"] == pytest.approx(100 * metrics.accuracy_score(truth, said))
        assert 50 < scores["top1"] == pytest.approx(run.scores["head0_top1"])
        assert scores["macro_f1"] == pytest.approx(
            100 * metrics.f1_score(truth, said, average="macro")
        )
        recalls = 100 * metrics.recall_score(truth, said, average=None)
        assert [own["recall"] for own in scores.per_class.values()] == pytest.approx(recalls)
        assert scores["balanced_accuracy"] == pytest.approx(recalls.mean())
        assert (scores.confusion == metrics.confusion_matrix(truth, said)).all()
        wrong = [row for row, name in zip(rows, truth) if row["label"] != name]
        wrong.sort(key=lambda row: -float(row["score"]))
        assert [mistake.path for mistake in scores.mistakes] == [row["path"] for row in wrong]


def test_several_labels_are_a_row_each(several, tmp_path):
    data, run, onnx = several
    with data.open() as file:
        truth = np.array([[int(row[tag]) for tag in TAGS] for row in csv.DictReader(file)])[60:]
    for model in (run, onnx):
        chances = np.zeros((30, 3))
        for row in predicted(model, data, tmp_path, split="val", threshold=0):
            chances[int(Path(row["path"]).stem) - 60, TAGS.index(row["label"])] = row["score"]
        scores = selfsup.evaluate(model, data)
        expected = 100 * metrics.average_precision_score(truth, chances)
        assert 75 < scores["mAP"] == pytest.approx(expected, abs=0.1)
        expected = 100 * metrics.f1_score(truth, chances >= 0.5, average="macro")
        assert scores["macro_f1"] == pytest.approx(expected)
        rows = predicted(model, data, tmp_path, split="val")
        assert sum(bool(row["label"]) for row in rows) == (chances >= 0.5).sum()
        assert len({row["path"] for row in rows}) == 30


@pytest.mark.parametrize("kind, key", [("single", "top1"), ("several", "mAP")])
def test_the_commands_draw_and_bench(kind, key, request, tmp_path, capsys):
    data, run, onnx = request.getfixturevalue(kind)
    outputs = ["--plots", str(tmp_path), "--json", str(tmp_path / "scores.json")]
    assert main(["evaluate", str(onnx), "--data", str(data), *outputs]) == 0
    assert "precision" in capsys.readouterr().out
    drawn = {path.name for path in tmp_path.glob("*.png")}
    assert drawn == {"mistakes.png", *(["confusion.png"] if kind == "single" else [])}
    score = json.loads((tmp_path / "scores.json").read_text())[key]
    (row,) = selfsup.bench(run if kind == "single" else onnx, data=data, iterations=2, threads=1)
    assert row[key] == pytest.approx(score, abs=0.01)


def test_odd_names_and_broken_files_in_a_prediction(single, tmp_path, monkeypatch):
    data, _, onnx = single
    monkeypatch.chdir(tmp_path)
    names = ["=1+1.png", "@sum.png", '-a,"b";c.png', "ёж.png"]
    for name in names:
        shutil.copy(data / "val/class0/0.png", name)
    Path("broken.png").write_bytes(b"no picture")
    rows = predicted(onnx, ".", "out", top_k=3)
    assert {Path(row["path"]).name for row in rows} == {*names}
    assert all(Path(row["path"]).is_file() and row["path"][0] not in "=@+-" for row in rows)
    assert sum(float(row["score"]) for row in rows[:3]) == pytest.approx(1, abs=1e-3)
    assert Path("out/predictions.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    with pytest.raises(SelfsupError, match="one label an image"):
        selfsup.predict(onnx, ".", "out", multi_label=True)


def test_no_cell_starts_a_formula(tmp_path):
    rows = [(path_cell("+x.png"), text_cell("=cmd()")), (path_cell("/a"), text_cell("-1"))]
    write_csv(tmp_path / "a.csv", ["path", "@label"], rows)
    assert (tmp_path / "a.csv").read_text() == 'path,\'@label\n"./+x.png","\'=cmd()"\n"/a","-1"\n'


@pytest.mark.parametrize("several", [False, True])
def test_the_temperature_that_made_the_labels_is_found(several):
    torch.manual_seed(0)
    logits = 2 * torch.randn(4000, 4)
    labels = logits.sigmoid().bernoulli() if several else logits.softmax(1).multinomial(1)[:, 0]
    assert calibrate(3 * logits, labels.long()).temperature == pytest.approx(3, rel=0.07)


def test_a_few_right_answers_do_not_make_it_certain():
    logits = 8 * torch.eye(4)
    scores = calibrate(logits, torch.arange(4))(logits).softmax(1).amax(1)
    assert 0.7 < scores[0] < 0.97
    assert calibration_error(np.array([0.95, 0.95, 0.55, 0.55]), np.array([1, 0, 1, 1])) == 45


def test_a_head_for_several_labels_is_scikit_learns():
    torch.manual_seed(0)
    features = 5 + torch.randn(80, 6) * torch.arange(1, 7)
    labels = (features[:, :2] + torch.randn(80, 2) > 5).long()
    labels[:20, 1] = -1
    ours = fit_head(features, labels, 2, probe=LinearProbe(0.1))(features).numpy()
    variances = features.var(0, correction=0)
    scaled = (features / ((80 * variances + 30 * variances.mean()) / 110).sqrt()).double().numpy()
    for column, known in zip(range(2), (labels >= 0).T.numpy()):
        theirs = LogisticRegression(C=0.1, tol=1e-8).fit(scaled[known], labels[known, column])
        logits = theirs.decision_function(scaled)  # ours are divided by a temperature
        assert ours[:, column] * logits.std() / ours[:, column].std() == pytest.approx(
            logits, abs=5e-3
        )


@pytest.mark.parametrize("several", [False, True])
def test_flipped_labels_are_the_suspects(several):
    torch.manual_seed(0)
    truth = torch.arange(3).repeat(60)
    features, labels = torch.eye(8)[truth] + 0.15 * torch.randn(180, 8), truth.clone()
    assert suspects(features, torch.eye(3).long()[labels] if several else labels, 3) == []
    labels[[0, 4]] = 2
    found = suspects(features, torch.eye(3).long()[labels] if several else labels, 3)
    tags = {(0, 2, None), (0, None, 0), (4, 2, None), (4, None, 1)}
    assert {row[:3] for row in found} == (tags if several else {(0, 2, 0), (4, 2, 1)})


def test_a_saved_probe_is_a_whole_classifier(single, several, tmp_path):
    data, target = single[0], tmp_path / "head.pth"
    assert main(["probe", WEIGHTS, "--data", str(data / "train"), "--save", str(target)]) == 0
    probed = selfsup.probe(WEIGHTS, data / "train", evaluators=["LinearCV"])
    scores = selfsup.evaluate(target, data / "train")
    assert "48 labelled images" in scores.about and "cross-validated" in scores.about
    for end in ("", "_low", "_high"):
        assert scores[f"top1{end}"] == pytest.approx(probed[f"linear_cv_top1{end}"])
    onnx = selfsup.export(target, tmp_path / "head.onnx")
    rows, again = (predicted(model, data / "val", tmp_path) for model in (target, onnx))
    assert [row["label"] for row in rows] == [row["label"] for row in again]
    selfsup.probe(WEIGHTS, several[0], evaluators=["KNN"], save=target)
    assert selfsup.evaluate(target, several[0])["mAP"] > 75
    with pytest.raises(SelfsupError, match="Will not overwrite"):
        selfsup.probe(WEIGHTS, data, save=single[1].work_dir / "best.pth")
    with pytest.raises(SelfsupError, match="needs labels"):
        selfsup.probe(WEIGHTS, data / "val/class0", save=target)


def test_check_names_an_image_in_the_wrong_folder(tmp_path, capsys):
    for name, level in (("dark", 40), ("light", 200)):
        (tmp_path / name).mkdir()
        for index in range(20):
            pixels = np.random.default_rng([level, index]).normal(level, 10, (16, 16, 3))
            Image.fromarray(pixels.clip(0).astype(np.uint8)).save(tmp_path / f"{name}/{index}.png")
    (tmp_path / "dark/3.png").rename(tmp_path / "light/stray.png")
    main(["check", str(tmp_path), "--weights", WEIGHTS])
    said = capsys.readouterr().out
    assert "probably wrong" in said and said.count(".png") == said.count("stray.png") == 1


@pytest.mark.parametrize("part, split", [("", "val"), ("train", "holdout")])
def test_transfer_compares_by_held_out_accuracy(single, tmp_path, part, split):
    from selfsup.api.transfer import transfer

    options = dict(config="finetune", seeds=1, fractions=[1], iters=1, batch_size=8, workers=0)
    found = transfer(WEIGHTS, single[0] / part, work_dir=tmp_path, **options)
    assert (found.metric, found.split) == ("top1", split)
    with pytest.raises(SelfsupError, match="has training images"):
        transfer(WEIGHTS, single[0], split="train", work_dir=tmp_path, **options)


def test_five_deep_bands_from_picks_to_predictions(tmp_path, monkeypatch):
    tifffile = pytest.importorskip("tifffile")
    monkeypatch.chdir(tmp_path)
    Path("pool").mkdir()
    for index in range(40):
        bands = np.random.default_rng(index).normal(2000, 100, (16, 16, 5))
        bands[..., 1::3] += 2000 * (index % 2)
        tifffile.imwrite(f"pool/{index}.tif", bands.astype(np.uint16), planarconfig="contig")
    picks = selfsup.select(WEIGHTS, "pool", 20, out="picks.txt")
    rows = [f"{path},{'ab'[int(Path(path).stem) % 2]}" for path in picks]
    Path("picks.csv").write_text("\n".join(["path,label", *rows]))
    selfsup.probe(WEIGHTS, "picks.csv", evaluators=["KNN"], save="head.pth")
    run = selfsup.train(
        "selftrain", data="pool", val_data="picks.csv", weights="head.pth", iters=2, workers=0
    )
    for model in ("head.pth", selfsup.export(run, "model.onnx")):
        rows = predicted(model, "pool", "out")
        assert [row["label"] for row in rows] == ["ab"[int(Path(r["path"]).stem) % 2] for r in rows]
