import csv
import shutil
from pathlib import Path

from selfsup.cli.main import main
from tests.test_docs import ROOT, commands
from tests.tiny import write_classes

SMALL = {
    "timm:resnet18.a1_in1k": "random:convnet",
    "hf:facebook/dinov2-small": "random:convnet",
    **{"5": "0.01", "3": "0.03", "100": "30"},  # minutes and labels
}


def test_the_tutorial_ends_with_an_onnx_file_predicting_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("pool").mkdir()
    for path in write_classes("truth", [20, 20]).glob("*/*.png"):
        shutil.copy(path, f"pool/{path.parent.name}_{path.name}")
    shutil.copytree(write_classes("test", [4, 4], seed=1) / "class1", "new")
    for words in commands(ROOT / "docs" / "tutorial.md"):
        assert main([SMALL.get(word, word) for word in words]) == 0, words
        if words[0] == "select":  # the labeller leaves the last five blank
            picks = Path("picks.txt").read_text().splitlines()
            rows = [(p, Path(p).name[:6] if n < 25 else "") for n, p in enumerate(picks)]
            with open("picks.csv", "w", newline="", encoding="utf-8-sig") as file:
                csv.writer(file, delimiter=";").writerows([("path", "label"), *rows])
    with open("predicted/predictions.csv") as file:
        rows = list(csv.DictReader(file))
    assert [row["path"] for row in rows] == [f"new/{index}.png" for index in range(4)]
    assert all(row["label"] in ("class0", "class1") and float(row["score"]) >= 0.5 for row in rows)
    assert Path("plots/confusion.png").is_file() and Path("classifier/report.html").is_file()
