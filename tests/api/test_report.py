import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import selfsup
from selfsup.api import report as reporting
from selfsup.cli.main import main
from selfsup.errors import SelfsupError

PICTURES = ["Augmented views", "Nearest neighbours", "Map of the embeddings", "Per-class scores"]
SMALL = dict(backbone="convnet", batch_size=8, iters=2, workers=0)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("report"), np.random.default_rng(0)
    for channel, name in enumerate(["<red>", "green", "blue"]):
        (root / "data" / name).mkdir(parents=True)
        for number in range(20):
            pixels = rng.integers(0, 60, (16, 16, 3), np.uint8)
            pixels[..., channel] += 190
            Image.fromarray(pixels).save(root / "data" / name / f"{number}.png")
    return selfsup.train("simclr", data=root / "data", work_dir=root / "run", **SMALL).work_dir


@pytest.fixture
def copy(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "copy/run")


def edit_config(folder, section, **values):
    config = json.loads((folder / "config.json").read_text())
    config[section].update(values)
    (folder / "config.json").write_text(json.dumps(config))


def gathered(monkeypatch, folder, **options):
    runs = []
    monkeypatch.setattr(reporting, "render", lambda contents: runs.extend(contents) or "")
    reporting.report(folder, folder / "other.html", **options)
    return runs[0]


def test_training_leaves_a_whole_report(trained):
    page = (trained / "report.html").read_text()
    for text in [*PICTURES, "Best epoch", "val/knn_top1", "Where the time went", "Before training"]:
        assert text in page
    assert "&lt;red&gt;" in page and "<red>" not in page
    assert 'class="note"' not in page and "SimCLR · convnet" in page


def test_neighbours_and_map_follow_the_features(trained, monkeypatch):
    before = torch.get_rng_state()
    run = gathered(monkeypatch, trained, images=60)
    assert torch.equal(torch.get_rng_state(), before)
    labels = np.array([sample.label for sample in run.samples])
    reds = [sample.pixels[..., 0].min() >= 190 for sample in run.samples]
    assert reds == (labels == "<red>").tolist()
    for embedding in run.embeddings:
        assert (labels[embedding.neighbours] == labels[:6, None]).all()
        assert (embedding.neighbours != np.arange(6)[:, None]).all()
        distances = np.linalg.norm(embedding.positions[:, None] - embedding.positions, axis=2)
        assert (labels[distances.argsort()[:, 1]] == labels).all()
    assert run.class_scores.after == {"<red>": 100, "green": 100, "blue": 100}


def test_logged_class_scores_are_preferred(copy, monkeypatch):
    with (copy / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"epoch": 1, "iter": 3, "val/class_top1_a/b": 12.5}) + "\n")
    run = gathered(monkeypatch, copy, images=4)
    assert run.class_scores.after == {"a/b": 12.5} and "val/class_top1_a/b" not in run.logged(
        "val/"
    )


def test_moved_data_and_config_py(copy, trained):
    edit_config(copy, "data", source=str(copy / "gone"))
    (copy / "config.py").write_text(f"open({str(copy / 'ran')!r}, 'w')")
    page = reporting.report(copy).read_text()
    assert "val/knn_top1" in page and "--data" in page and "Nearest neighbours" not in page
    page = reporting.report(copy, data=trained.parent / "data", images=20).read_text()
    assert all(title in page for title in PICTURES) and not (copy / "ran").exists()


@pytest.mark.parametrize("lost", ["*.pth", "initial.pth", "config.json", "run.json"])
def test_missing_files_cost_only_their_part(copy, lost):
    for path in copy.glob(lost):
        path.unlink()
    page = reporting.report(copy, images=8).read_text()
    assert "Best epoch" in page and "Where the time went" in page
    assert ("After training" in page) == (lost in ("initial.pth", "run.json"))


def test_overlay_names_runs_apart_and_lists_differences(copy, trained, tmp_path):
    edit_config(copy, "model", temperature=0.987)
    out = tmp_path / "both.html"
    assert main(["report", str(trained), str(copy), "--out", str(out), "--images", "0"]) == 0
    differences = out.read_text().split("Config differences")[1].split("</table>")[0]
    assert "copy/run" in differences and "0.987" in differences and differences.count("<tr>") == 2


def test_mistakes(copy, tmp_path):
    with pytest.raises(SelfsupError, match="not a run folder"):
        reporting.report(tmp_path)
    with pytest.raises(SelfsupError, match="named like"):
        reporting.report(copy, copy / "best.pth")


def test_a_damaged_line_of_the_metrics_is_named_and_left_out(copy, capsys):
    metrics = copy / "metrics.jsonl"
    metrics.write_text(f"[]\n{metrics.read_text()}")
    assert reporting.report(copy, images=0).exists()
    assert "line 1 is damaged" in capsys.readouterr().out


def test_detection_run(tmp_path):
    pytest.importorskip("tensorboard")
    for split in ("train", "val"):
        for kind in ("images", "labels"):
            (tmp_path / "set" / kind / split).mkdir(parents=True)
        for number in range(8):
            colour = (255, number, len(split))
            Image.new("RGB", (64, 48), colour).save(tmp_path / f"set/images/{split}/{number}.png")
            (tmp_path / f"set/labels/{split}/{number}.txt").write_text("0 0.5 0.5 0.5 0.5\n")
    options = dict(data=tmp_path / "set", image_size=64, loggers=["tensorboard"], **SMALL)
    folder = selfsup.train("fcos", work_dir=tmp_path / "run", **options).work_dir
    page = (folder / "report.html").read_text()
    assert all(text in page for text in ("val/bbox_mAP", "Predictions", "Per-class scores"))
    assert page.count('class="frame"') == 6 and 'class="note"' not in page
    assert b"predictions" in next(folder.glob("tensorboard/events*")).read_bytes()


def test_large_images_show_their_patch_features(trained, tmp_path):
    options = {**SMALL, "image_size": 128, "iters": 1, "batch_size": 2}
    options["cfg_options"] = {"custom_hooks": [], "report": False}
    run = selfsup.train("simclr", data=trained.parent / "data", work_dir=tmp_path, **options)
    assert "Patch features" in reporting.report(run, images=4).read_text()
    assert "Patch features" not in (trained / "report.html").read_text()
