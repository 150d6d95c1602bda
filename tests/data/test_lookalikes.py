"""Layouts of public sets that resemble another kind of layout."""

import json

import pytest
from PIL import Image

from selfsup.api.check import check
from tests.data.pictures import encoded, picture
from tests.data.test_layouts import AB, BARE, FOUR, build, counts, table


def with_photographs(root, images, tables=None):
    """As `build`, with images that are large enough to tell from masks."""
    for number, path in enumerate(build(root, images, tables).rglob("*.*")):
        if path.suffix in (".png", ".jpg") and Image.open(path).mode == "RGB":
            path.write_bytes(encoded(picture(number, 32, 32)))
    return root


@pytest.mark.parametrize(
    ("images", "expected"),
    [
        ("tiles/#.png @masks/#.png", {"train": {None: 3}, "val": {None: 1}}),
        ("overlays/#.png @masks/#.png", {"all": BARE}),
        ("CXR_png/#.png @ManualMask/left/#.png @ManualMask/right/#.png", {"all": BARE}),
        ("Train/#.png @Train/Label/0_label.png Test/#.png", {"train": BARE, "test": BARE}),
        ("a/a#.png b/b#.png @label/a#.png @label/b#.png", {"all": FOUR}),
        ("A/#.png B/#.png @label/#.png", {"all": {None: 8}}),
        ("a/Imgs/#.jpg @a/Imgs/#.png b/Imgs/#.jpg @b/Imgs/#.png", {"all": FOUR}),
    ],
)
def test_masks_are_neither_a_class_nor_images(tmp_path, images, expected):
    assert counts(with_photographs(tmp_path, images)) == expected
    report = check(tmp_path)
    assert "masks" in report["notes"][0] and all("masks" in r for r in report["files"]["unused"])


@pytest.mark.parametrize("images", ["mask/#.png face/#.png", "@mask/#.png @face/#.png"])
def test_photographs_or_drawings_of_masks_are_a_class(tmp_path, images):
    assert counts(with_photographs(tmp_path, images)) == {"all": {"mask": 4, "face": 4}}


WITHOUT_BOXES = dict(
    images=[dict(id=n, file_name=f"train/a/{n}.jpg") for n in range(4)],
    annotations=[dict(id=n, image_id=n, category_id=0) for n in range(4)],
    categories=[dict(id=0, name="a")],
)
SETS = {
    "iNaturalist": (
        "train/a/#.jpg train/b/#.jpg",
        {"train.json": json.dumps(WITHOUT_BOXES)},
        {"train": FOUR},
    ),
    "ImageNet on Kaggle": (
        "CLS-LOC/train/a/a#.JPEG CLS-LOC/train/b/b#.JPEG CLS-LOC/val/v#.JPEG",
        {"LOC_train_solution.csv": table("ImageId,PredictionString", "$#,$ 1 2 3 4")},
        {"train": FOUR, "val": BARE},
    ),
    "Food-101 on Kaggle": (
        "images/a/#.jpg images/b/#.jpg",
        {"meta/meta/train.txt": table("", "$/#"), "meta/meta/test.txt": table("", "$/#", "baba")},
        {"train": AB, "test": AB},
    ),
    "ISIC 2018": (
        "T3_Training_Input/I#.jpg T3_Validation_Input/V#.jpg",
        {
            f"T3_{split}_GroundTruth/T3_{split}_GroundTruth.csv": table("image,a,b", f"{n}#,1,0")
            for split, n in (("Training", "I"), ("Validation", "V"))
        },
        {"train": {"a": 4}, "val": {"a": 4}},
    ),
    "IDRiD": ("a.Training_Set/#.jpg b.Testing_Set/#.jpg", {}, {"train": BARE, "test": BARE}),
    "FGVC-Aircraft": (
        "images/00#.jpg",
        {"images_variant_train.txt": table("", "00# $", ["707", "Boeing 717", "A 3", "A 3"])},
        {"train": {"707": 1, "Boeing 717": 1, "A 3": 2}},
    ),
    "Hugging Face, with boxes": (
        "train/#.jpg",
        {"train/metadata.jsonl": table("", '{"file_name": "#.jpg", "objects": {"bbox": [#]}}')},
        {"train": BARE},
    ),
}


@pytest.mark.parametrize("name", SETS)
def test_a_published_layout(tmp_path, name):
    images, tables, expected = SETS[name]
    assert counts(build(tmp_path, images, tables)) == expected


def test_classes_below_their_initials_are_pointed_out(tmp_path):
    build(tmp_path, "a/abbey/#.jpg a/alley/#.jpg b/bar/#.jpg b/barn/#.jpg")
    assert "data.columns=dict(label='..')" in check(tmp_path)["notes"][0]


def test_unclear_official_splits_beside_class_folders_are_a_problem(tmp_path):
    build(tmp_path, "a/#.jpg b/#.jpg", {"metadata.csv": table("img,y,split", "$/#.jpg,1,#")})
    assert any("split='split'" in problem for problem in check(tmp_path)["problems"])


def test_yolo_labels_with_their_extension_in_capitals(tmp_path):
    build(tmp_path, "images/0.jpg", {"labels/0.TXT": "0 0.5 0.5 0.5 0.5"})
    assert check(tmp_path)["splits"]["all"]["boxes"] == 1


def test_a_table_beside_masks_is_named(tmp_path):
    build(tmp_path, "images/#.jpg @masks/#.png", {"grades.csv": table("file,label", "#.jpg,$")})
    assert any("grades.csv" in note for note in check(tmp_path)["notes"])
