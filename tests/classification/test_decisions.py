"""Thresholds for a wanted recall, and images unlike the training images."""

import csv
import json
import math

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn import metrics

import selfsup
from selfsup.cli.main import main
from selfsup.errors import SelfsupError
from selfsup.models.classifier import Classifier
from selfsup.storage.preprocessing import Preprocessing
from selfsup.tasks.classification.decisions import Decider, recall_curves
from selfsup.tasks.classification.novelty import Novelty, fit_reference
from selfsup.tasks.description import Description
from tests.tiny import BACKBONE, train_tiny, write_classes, write_splits

WEIGHTS = "random:convnet"


def decider(classes="ab", recall=None, **decoding):
    return Decider(
        Description("classifier", Preprocessing(), (*classes,), decoding=decoding), recall
    )


def test_a_threshold_finds_the_wanted_share_of_new_images_and_states_its_cost():
    rng, labels, found = np.random.default_rng(0), (np.arange(100) < 19).astype(int), []
    for _ in range(300):
        own = rng.random(100) ** np.where(labels, 1, 4)
        curves = recall_curves(np.stack([1 - own, own], 1), labels, "ab")
        chosen = decider(recall={"b": 0.9}, recall_curves=curves)
        found.append(1 - chosen.thresholds["b"])  # the scores of b are uniform
    assert np.mean(found) == pytest.approx(0.9, abs=0.01)
    alarms = 100 * (1 - metrics.recall_score(labels, own >= chosen.thresholds["b"], pos_label=0))
    assert (
        f"18 of its 19 held-out images, and raises a false alarm on {alarms:.3g}%"
        in chosen.notes[0]
    )
    assert (
        "promise only a recall of 95%" in decider(recall={"b": 0.99}, recall_curves=curves).notes[0]
    )


def test_a_class_with_a_threshold_is_given_exactly_from_there():
    scores = np.array([[0.7, 0.1, 0.2], [0.7, 0.11, 0.19], [0.1, 0.8, 0.1], [0.0, 0.9, 0.1]])
    thresholds = {"b": 0.9, "c": 0.2}
    assert decider("abc", thresholds=thresholds).given(scores).argmax(1).tolist() == [2, 0, 0, 1]
    several = decider("abc", thresholds=thresholds, multi_label=True).given(scores)
    assert several.tolist() == [[1, 0, 1], [1, 0, 0], [0, 0, 0], [0, 1, 0]]


@pytest.mark.parametrize(
    "recall, words",
    [({"c": 0.9}, "names no class"), ({"a": 90}, "such as a=0.9"), ({"a": 0.9}, "stored none")],
)
def test_a_recall_that_cannot_be_met_is_refused(recall, words):
    with pytest.raises(SelfsupError, match=words):
        decider(recall=recall)


@pytest.mark.parametrize("copies", [1, 2])
def test_about_one_ordinary_image_in_a_hundred_is_flagged(copies):
    torch.manual_seed(0)
    directions, colours = torch.randn(5500, 12), torch.randn(5500, 6) @ torch.randn(6, 6)
    known = (part[:500].repeat(copies, 1) for part in (directions, colours))
    novelty = Novelty(fit_reference(*known)).distances
    assert 0.003 < (novelty(directions[500:], colours[500:]) > 1).float().mean() < 0.025
    assert (novelty(directions + 4, colours) > 1).all()
    assert fit_reference(torch.ones(20, 4), torch.ones(20, 6)) is None


def test_a_balanced_loss_leaves_the_classes_sizes_out_of_the_logits():
    model = Classifier(backbone=BACKBONE, classes="ab", balanced=True)
    labels = torch.tensor([0] * 9 + [1])
    model.count_classes(labels)
    model.head.weight.detach().zero_()
    loss = model.loss(torch.zeros(10, 3, 8, 8), labels)["loss"]
    loss.backward()
    assert loss.item() == pytest.approx(-0.9 * math.log(0.9) - 0.1 * math.log(0.1))
    assert model.head.bias.grad.abs().max() < 1e-6  # equal logits are the optimum


def test_thresholds_and_the_flag_travel_with_the_model(tmp_path, capsys):
    data, new = (
        write_classes(tmp_path / "data", [48, 12]),
        write_classes(tmp_path / "new", [30, 30], seed=1),
    )
    Image.new("RGB", (16, 16)).save(new / "class0/black.png")
    saved, onnx = tmp_path / "head.pth", tmp_path / "head.onnx"
    words = ["probe", WEIGHTS, "--data", data, "--save", saved, "--recall", "class1=0.9"]
    assert main([*map(str, words)]) == 0
    assert "12 of its 12 cross-validated images" in capsys.readouterr().out
    selfsup.export(saved, onnx)
    threshold = json.loads((tmp_path / "head.onnx.json").read_text())["decoding"]["thresholds"]
    paths = sorted(new.glob("*/*.png"))
    first, second = (selfsup.load_model(each)(paths) for each in (saved, onnx))
    with selfsup.predict(onnx, new, tmp_path / "out").path.open() as file:
        rows = {row["path"]: row for row in csv.DictReader(file)}
    for path, one, other in zip(paths, first, second):
        row = rows[str(path)]
        assert one.thresholds == other.thresholds == threshold
        assert one.label == row["label"] == f"class{int(one.scores[1] >= threshold['class1'])}"
        assert one.novelty == pytest.approx(other.novelty, abs=0.01)
        assert row["unfamiliar"] == ("yes" if one.unfamiliar else "no")
    flagged = [path.name for path, result in zip(paths, first) if result.unfamiliar]
    assert "black.png" in flagged and len(flagged) < 6
    truth, scores = [path.parent.name for path in paths], selfsup.evaluate(onnx, new)
    recall = metrics.recall_score(truth, [each.label for each in first], pos_label="class1")
    assert 75 < scores["class_recall_class1"] == pytest.approx(100 * recall)
    area = metrics.roc_auc_score(truth, [each.scores[1] for each in first])
    assert scores["auroc"] == pytest.approx(100 * area, abs=0.2)
    fewer = selfsup.evaluate(onnx, new, recall={"class1": 0.3})
    assert fewer["class_recall_class1"] < scores["class_recall_class1"]


def test_fine_tuning_follows_the_balanced_score_and_stores_its_threshold(tmp_path):
    data = write_splits(tmp_path / "data", (32, 8), (15, 5))
    run = train_tiny(data, tmp_path / "run", "finetune", recall={"class1": 0.8})
    assert run.verdict.monitor == "head0_balanced" and run.scores["head0_majority"] == 75
    assert selfsup.evaluate(run, data)["class_recall_class1"] == 100
    lower = selfsup.export(run, tmp_path / "model.onnx", recall={"class1": 0.5})
    assert selfsup.evaluate(lower, data)["class_recall_class1"] == 60
    assert selfsup.load_model(run.work_dir / "best.pth")(np.zeros((16, 16, 3), np.uint8)).unfamiliar
