"""The manual's commands parse, its quick ones run, and its links lead somewhere."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import selfsup
from selfsup.cli.main import main, parse
from selfsup.storage.recipes import recipes
from tests.tiny import write_classes

ROOT = Path(__file__).parents[1]
PAGES = [
    *(ROOT / name for name in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md")),
    *sorted((ROOT / "docs").glob("*.md")),
]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S)
    return [text for language, text in found if language in languages]


def commands(page):
    lines = "\n".join(blocks(page, "sh", "bash", "")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("selfsup ")]


def shortened(words):
    """The same command, offline and brief."""
    words = [word.replace("timm:resnet18.a1_in1k", "start.pth") for word in words]
    if words[0] == "train" and "--minutes" in words:
        del words[words.index("--minutes") :]
    offline = ["--weights", "start.pth", "--teacher", "start.pth"]
    more = {
        "train": ["--iters", "2"],
        "auto": [*offline, "--minutes", "0.01"],
        "select": ["--count", "4"],
        "transfer": ["--iters", "2", "--seeds", "1"],
    }
    return words + more.get(words[0], [])


@each_page
def test_commands_parse_and_python_compiles(page):
    for name, *arguments in commands(page):
        options = parse(name, arguments)
        assert name != "train" or options.config in recipes() or options.config.endswith(".py")
    for code in blocks(page, "python"):
        compile(code, page.name, "exec")


@each_page
def test_links(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def write_boxes(root):
    for split in ("train", "valid"):
        (root / split).mkdir(parents=True)
        content = {"images": [], "annotations": [], "categories": [{"id": 3, "name": "square"}]}
        for index in range(4):
            pixels = np.zeros((48, 96, 3), np.uint8)
            pixels[8:40, 8 * index : 8 * index + 32] = 200 + len(split)
            Image.fromarray(pixels).save(root / split / f"{index}.png")
            content["images"].append({"id": index, "file_name": f"{index}.png"})
            box = {"image_id": index, "category_id": 3, "bbox": [8 * index, 8, 32, 32]}
            content["annotations"].append({"id": index + 1, **box})
        (root / split / "_annotations.coco.json").write_text(json.dumps(content))


def test_the_readme_from_a_folder_to_a_benchmark(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.move(write_classes(tmp_path / "made", [16], size=32, seed=3) / "class0", "pool")
    write_classes(tmp_path / "labelled", [10, 10], size=32)
    write_boxes(tmp_path / "boxes")
    selfsup.export("random:resnet18", "start.pth")
    for words in commands(ROOT / "README.md"):
        assert main(shortened(words)) == 0, words
    assert "runtime" in capsys.readouterr().out.lower()
    for made in ("found/report.html", "predictions/predictions.csv", "detector.onnx.json"):
        assert Path(made).is_file()


def test_the_demo_beats_its_start_and_raw_pixels(tmp_path, capsys):
    assert main(["demo", "--work-dir", str(tmp_path)]) == 0
    said = capsys.readouterr().out
    raw, untrained, trained = map(float, re.findall(r"^  \D+ ([\d.]+)%$", said, re.M))
    assert trained > raw and trained >= untrained + 10
    assert "selfsup train simclr --data" in said and "warning" not in said
    assert selfsup.load_backbone(tmp_path / "backbone.pth").preprocessing.image_size == 16
