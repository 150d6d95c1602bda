"""The manual's task of your own, run as it stands there."""

import csv
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import selfsup
from selfsup.cli.main import main

PAGE = (Path(__file__).parents[2] / "docs/extending.md").read_text()
SECTION = PAGE[PAGE.index("### A task of your own") :]
BRIEFLY = "--batch-size 36 --epochs 40 --cfg-options optim_wrapper.optimizer.lr=0.02"
CODE, CONFIG, COMMANDS = re.findall(r"^```\w+\n(.*?)^```", SECTION, re.M | re.S)[:3]


@pytest.fixture
def values(tmp_path, monkeypatch):
    """Noisy grey pictures, whose brightness is the number to predict."""
    monkeypatch.chdir(tmp_path)
    Path("regression.py").write_text(CODE)
    Path("weigh.py").write_text(CONFIG)
    Path("photos").mkdir()
    generator = np.random.default_rng(0)
    values = {f"photos/{n}.png": round(generator.uniform(0.2, 0.8), 3) for n in range(120)}
    for path, value in values.items():
        Image.fromarray(np.uint8(255 * value + generator.normal(0, 8, (16, 16, 3)))).save(path)
    with open("values.csv", "w", newline="") as file:
        csv.writer(file).writerows([("path", "value"), *values.items()])
    yield values
    del selfsup.MODELS.module_dict["Regressor"], selfsup.TASKS.module_dict["regression"]


def test_it_learns_and_its_export_scores_the_same(values):
    assert len((CODE + CONFIG).splitlines()) < 80
    for line in COMMANDS.splitlines():
        line = line.replace("timm:resnet18.a1_in1k", f"random:convnet {BRIEFLY}")
        assert main(shlex.split(line)[1:]) == 0, line

    assert "No neighbours" not in Path("work_dirs/weigh/report.html").read_text()
    run = selfsup.Run.open("work_dirs/weigh")
    assert run.history[0]["val/r2"] < 0 and run.scores["r2"] > 0.7
    scores = selfsup.evaluate(run, "values.csv")
    assert scores.about == "12 images of values.csv (holdout)"
    assert scores["r2"] == pytest.approx(run.scores["r2"], abs=1e-4)

    with open("predicted/values.csv") as file:
        predicted = {row["path"]: float(row["value"]) for row in csv.DictReader(file)}
    errors = [abs(predicted[path] - value) for path, value in values.items()]
    for weights in (run, "weigh.onnx"):
        whole = selfsup.evaluate(weights, "values.csv", split="all")
        assert whole["mae"] == pytest.approx(np.mean(errors), abs=1e-4)
    (row,) = selfsup.bench("weigh.onnx", data="values.csv", split="holdout", threads=1)
    assert row["r2"] == pytest.approx(scores["r2"], abs=1e-3)
