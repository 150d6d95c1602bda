import json
import shutil

import numpy as np
import pytest
from PIL import Image

from selfsup.api.check import check
from selfsup.cli.main import main
from tests.data.pictures import class_folders, picture, write_images


@pytest.fixture
def folder(tmp_path):
    names = class_folders({"a": 20, "b": 10}, "train/") + class_folders({"a": 2, "b": 5}, "val/")
    return write_images(tmp_path / "set", names, 96, 64)


def test_a_sound_set(folder, capsys):
    report = check(folder)
    assert report["layout"] == "split folders of class folders" and report["images"] == 37
    assert report["splits"] == {
        "train": {"images": 30, "per_class": {"a": 20, "b": 10}},
        "val": {"images": 7, "per_class": {"a": 2, "b": 5}},
    }
    assert report["sizes"]["median"] == [96, 64]
    assert not any(report[key] for key in ("unreadable", "duplicates", "leaks", "problems"))
    assert main(["check", str(folder), "--strict"]) == 0
    assert "Problems: none" in capsys.readouterr().out


def test_every_fault_is_found_and_named(folder, tmp_path, capsys):
    (folder / "train/a/cut.png").write_bytes((folder / "train/a/0.png").read_bytes()[:500])
    shutil.copy(folder / "train/a/1.png", folder / "train/b/copy.png")
    Image.open(folder / "train/a/2.png").save(folder / "val/a/converted.bmp")
    Image.fromarray(picture(3, 96, 64)).resize((60, 40)).save(folder / "val/a/resized.jpg")
    assert main(["check", str(folder), "--json", str(tmp_path / "r.json")]) == 0
    printed = capsys.readouterr().out
    assert all(name in printed for name in ("cut.png", "copy.png", "converted.bmp", "resized.jpg"))
    report = json.loads((tmp_path / "r.json").read_text().replace(f"{folder}/", ""))
    assert [(e["path"], e["split"]) for e in report["unreadable"]] == [("train/a/cut.png", "train")]
    assert report["label_conflicts"] == [["train/a/1.png", "train/b/copy.png"]]
    assert report["duplicates"][1:] == [["train/a/2.png", "val/a/converted.bmp"]]
    assert [(leak["path"], leak["train"], leak["identical"]) for leak in report["leaks"]] == [
        ("val/a/converted.bmp", "train/a/2.png", True),
        ("val/a/resized.jpg", "train/a/3.png", False),
    ]
    assert report["sizes"]["smallest"] == [60, 40] and len(report["problems"]) == 4
    assert main(["check", str(folder), "--strict"]) == 1


def test_resaved_photographs_are_found_and_no_others(real_data, tmp_path):
    photos = sorted(real_data.glob("photos/*/*.jpg"))[::4]
    for split in ("train", "val"):
        (tmp_path / split).mkdir()
    for n, path in enumerate(photos):
        shutil.copy(path, tmp_path / ("train" if n % 2 else "val") / f"{n}.jpg")
        if n % 2:
            image = Image.open(path)
            image.thumbnail((200, 200))
            image.save(tmp_path / f"val/small-{n}.jpg", quality=60)
    pairs = {(leak["path"], leak["train"]) for leak in check(tmp_path)["leaks"]}
    planted = {
        (f"{tmp_path}/val/small-{n}.jpg", f"{tmp_path}/train/{n}.jpg") for n in range(1, 50, 2)
    }
    assert pairs == planted


def test_a_set_with_nothing_readable_is_still_reported(folder, capsys):
    assert main(["check", str(folder), "--max-pixels", "100"]) == 0
    printed = capsys.readouterr().out
    assert "Unreadable: 37" in printed and "exceed the limit of 100" in printed


def test_a_detection_set_has_its_boxes_counted(tmp_path, capsys):
    write_images(tmp_path, ["images/train/0.png", "images/train/1.png", "images/val/0.png"])
    shutil.copy(tmp_path / "images/train/1.png", tmp_path / "images/val/0.png")
    for name in ("train/0", "train/1", "val/0"):
        (tmp_path / f"labels/{name}").parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / f"labels/{name}.txt").write_text("0 0.5 0.5 0.4 0.4\n0 0.2 0.2 0.2 0.2\n")
    report = check(tmp_path)
    assert "detection" in report["layout"] and report["splits"]["train"]["boxes"] == 4
    assert [leak["split"] for leak in report["leaks"]] == ["val"]
    assert main(["check", str(tmp_path)]) == 0
    assert "boxes" in capsys.readouterr().out


def test_pictures_of_unread_types_are_a_problem_unless_converted(tmp_path):
    write_images(tmp_path, ["cat/a.jpg", "cat/b.jpg", "dog/c.jpg"])
    for name in ("cat/a.CR2", "cat/notes.txt"):
        (tmp_path / name).write_text("x")
    assert not any("Left out" in problem for problem in check(tmp_path)["problems"])
    (tmp_path / "owl").mkdir()
    for name in ("owl/d.PSD", "dog/e.psd"):
        (tmp_path / name).write_text("x")
    assert "Left out 2 picture(s)" in check(tmp_path)["problems"][-1]


def test_objects_before_a_fixed_camera_are_no_leaks_but_a_copy_is(tmp_path):
    rng = np.random.default_rng(0)
    for n in range(18):
        shot = picture(0, 256, 256) + rng.normal(0, 3, (256, 256, 3))
        x, y = rng.integers(0, 240, 2)
        shot[y : y + 14, x : x + 8] += 90 if shot[y, x].mean() < 128 else -90
        path = tmp_path / ("train" if n < 12 else "val") / f"{n}.jpg"
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(shot.clip(0, 255).astype(np.uint8)).save(path)
    Image.open(tmp_path / "train/9.jpg").resize((200, 200)).save(tmp_path / "val/copy.jpg")
    pairs = [(leak["path"], leak["train"]) for leak in check(tmp_path)["leaks"]]
    assert pairs == [(f"{tmp_path}/val/copy.jpg", f"{tmp_path}/train/9.jpg")]


def test_keys_of_data_are_taken_from_the_command_line(folder, capsys):
    options = ["--cfg-options", f"data.source={folder}", "data.max_pixels=100"]
    assert main(["check", *options]) == 0
    assert "Unreadable: 37" in capsys.readouterr().out
    assert main(["check", str(folder), "--cfg-options", "model.depth=3"]) != 0
