import json
import shutil
from pathlib import Path

import selfsup
from selfsup.cli.main import main
from tests.detection_sets import coco_content, scenes, write, write_picture
from tests.test_docs import ROOT, commands

SMALL = {"timm:resnet18.a1_in1k": "random:convnet", "--minutes": "--iters", "5": "4"}


def annotate(paths, found):
    """What CVAT exports for these images."""
    content = coco_content([found[Path(path).name] for path in paths])
    Path("annotated/images/default").mkdir(parents=True)
    for image, path in zip(content["images"], paths):
        image["file_name"] = Path(shutil.copy(path, "annotated/images/default")).name
    write("annotated/annotations/instances_default.json", json.dumps(content))


def test_the_tutorial_goes_from_a_folder_to_an_onnx_detector(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = {f"{number}.png": objects for number, objects in enumerate(scenes(24))}
    for number, (name, objects) in enumerate(found.items()):
        write_picture(f"{'images' if number < 22 else 'new'}/{name}", objects)
    for words in commands(ROOT / "docs" / "tutorial_boxes.md"):
        size = ["--image-size", "64", "--workers", "0"] if words[0] == "train" else []
        assert main([SMALL.get(word, word) for word in words] + size) == 0, words
        if words[-1] == "picks.txt":
            annotate(Path("picks.txt").read_text().splitlines(), found)
    first, second = (set(Path(f"{name}.txt").read_text().split()) for name in ("picks", "more"))
    assert len(first) == 10 and len(first | second) == 20 and not Path("more.csv").exists()
    assert selfsup.check("draft")["images"] == 10
    assert selfsup.load_model("detector.onnx").classes == ("blue", "red")
    assert Path("found/22.png").is_file() and Path("detector/report.html").is_file()
