"""Downloads that look like something else are read rightly, or stop until the user answers."""

import json

import numpy as np
import pytest
import tifffile

from selfsup.api.check import check
from selfsup.data.doubts import find_doubts
from selfsup.data.opening import open_dataset, open_images, open_splits
from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError
from tests.data.test_layouts import FOUR, build, counts, table
from tests.mask_sets import save, scene
from tests.opened_sets import open_masks
from tests.segmentation.test_mask_values import store


def write(root, files, count=8, first=0):
    """`files` has what each name holds: `photo`, `mask`, `inverse` or text. `#` is a number."""
    for number in range(first, first + count):
        for place, (name, kind) in enumerate(files.items()):
            mask = np.uint8(255) * (scene(number)[1] > 0)
            made = dict(photo=scene(100 * place + number)[0], mask=mask, inverse=~mask)
            save(root / name.replace("#", f"s{number}"), made.get(kind, kind))
    return root


def listing(header, row, count=8):
    return "\n".join(
        [header, *(row.replace("#", f"s{n}").replace("$", "ab"[n % 2]) for n in range(count))]
    )


PAIRS = {"images/#.png": "photo", "masks/#.png": "mask"}
YOLO = {"images/#.png": "photo", "labels/#.txt": "0 .5 .5 .2 .2\n1 .3 .3 .2 .2"}
DOUBTFUL = {
    "masks as a class": ("images", {"scan/#.png": "photo", "outline/#.png": "mask"}),
    "masks among images": ("images", {"a#.png": "photo", "b#.png": "mask"}),
    "copies": ("pairs", {"#.png": "photo", "#_depth.png": "photo"}),
    "a folder of masks": ("unused", {"images/#.png": "photo", "outlines/#.png": "mask"}),
    "other shapes": ("unused", {"#.png": "photo", "#.json": '{"objects": [{"polygon": []}]}'}),
    "empty LabelMe files": ("unused", {"#.png": "photo", "#.json": ""}),
    "a mask for each class": (
        "unused",
        {"images/#.png": "photo", "masks/#_crack.png": "mask", "masks/#_rust.png": "inverse"},
    ),
    "a folder of masks for each class": (
        "classes",
        {f"images/{c}#.png": "photo" for c in "ab"} | {f"masks/{c}/{c}#.png": "mask" for c in "ab"},
    ),
    "KITTI's boxes": ("unused", {"image_2/#.png": "photo", "label_2/#.txt": "Car 0 0 1.5 1 1 9 9"}),
    "Supervisely": ("unused", {"img/#.png": "photo", "ann/#.png.json": '{"points": {}}'}),
    "Label Studio's uploads": (
        "unused",
        {"#.png": "photo", "p.csv": listing("choice,image", "$,/data/upload/1/ab12cd34-#.png")},
    ),
    "shapes as labels": (
        "unused",
        {"#.png": "photo", "p.csv": listing("image,label", '#.png,"[{""x"": 1, ""$"": 2}]"')},
    ),
    "a JSON list of images": (
        "unused",
        {"#.png": "photo", "p.json": json.dumps([{"image": f"/up/s{n}.png"} for n in range(8)])},
    ),
    "a table far down": ("unused", {"#.png": "photo", "a/b/c.csv": listing("id,y", "#,$")}),
    "an unclear table": ("unused", {"#.png": "photo", "t.csv": listing("f,x,y", "#.png,$,7")}),
    "splits of masks": ("unused", PAIRS | {"t.csv": listing("id,split", "#,val")}),
    "patients of masks": ("unused", PAIRS | {"t.csv": listing("id,patient", "#,$")}),
    "two kinds of masks": (
        "splits",
        {f"train/{name}": kind for name, kind in PAIRS.items()}
        | {"val/images/#.png": "photo", "val/pseudo_labels/#.png": "mask"},
    ),
    "inverted masks": (
        "splits",
        {f"train/{name}": kind for name, kind in PAIRS.items()}
        | {"val/images/#.png": "photo", "val/masks/#.png": "inverse"},
    ),
    "a folder for each image": ("classes", {"#/#.png": "photo"}),
    "a title above YOLO's classes": ("classes", YOLO | {"classes.txt": "Class names\ncat\ndog"}),
    "a column's title above them": ("classes", YOLO | {"classes.txt": "name\ncat\ndog"}),
}


@pytest.mark.parametrize("name", DOUBTFUL)
def test_a_doubt_is_a_problem_and_stops_training_until_it_is_answered(tmp_path, name):
    question, files = DOUBTFUL[name]
    write(tmp_path, files)
    targets = open_dataset(tmp_path, DataSettings(), None).targets
    with pytest.raises(SelfsupError, match=rf"data\.confirmed=\[{question}\]") as refusal:
        open_splits(DataSettings(tmp_path), targets)
    assert str(refusal.value) in check(tmp_path)["problems"]
    assert len(open_splits(DataSettings(tmp_path, confirmed=[question]), targets).train)


@pytest.mark.parametrize(
    "files",
    [
        {"cat/#.png": "photo", "dog/#.png": "photo"},
        {"circles/#.png": "mask", "squares/#.png": "inverse"},
        {"#.png": "photo", "#.txt": "a caption", "#.json": '{"url": "x"}'},
        {"#.png": "photo", "found/predictions.csv": listing("path,label", "#.png,$")},
        {"#.png": "photo", "md5sums.txt": listing("", "d41d8cd98f00b204e9800998ecf8427e  #.png")},
        {"#.png": "photo", "captions.json": json.dumps({f"s{n}.png": "a cat" for n in range(8)})},
        {"a/#.png": "photo", "b/x#.png": "photo", "c/d.csv": listing("id,label,pred", "#,a,$")},
        YOLO | {"classes.txt": "label\nbarcode"},
        YOLO | {"classes.txt": "cat\ndog\nunicorn"},
        PAIRS | {"metadata.csv": listing("Image,Mask", "#.png,#.png")},
        PAIRS | {"objects_instance_masks/#.png": "mask", "notes.csv": listing("id,size", "#,7")},
    ],
)
def test_sound_sets_raise_no_doubt(tmp_path, files):
    dataset = open_dataset(write(tmp_path, files), DataSettings(), None)
    assert find_doubts(dataset, DataSettings()) == []
    assert find_doubts(open_dataset(dataset, DataSettings(), dataset.targets), DataSettings()) == []


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("project-1.json", '[{"annotations": [{"result": [{"from_name": "tag"}]}]}]'),
        ("masks/task-1-annotation-1-by-1-tag-Car-0.png", "mask"),
    ],
)
def test_label_studios_other_exports_name_the_one_to_choose(tmp_path, name, content):
    write(tmp_path, {"images/#.png": "photo", name: content})
    for targets in ("labels", "boxes", "masks"):
        with pytest.raises(SelfsupError, match=r"Label Studio.*Export .*COCO"):
            open_splits(DataSettings(tmp_path), targets)
    if name.endswith(".json"):
        with pytest.raises(SelfsupError, match="Label Studio's own JSON"):
            check(tmp_path / name)


def test_a_labelme_image_that_is_only_embedded_is_named_as_the_cause(tmp_path):
    save(tmp_path / "a.json", json.dumps(dict(shapes=[], imagePath="a.png", imageData="AAAA")))
    with pytest.raises(SelfsupError, match=r"only embedded.*Put a\.png beside"):
        check(tmp_path)


def test_real_sets_raise_no_doubt(real_data):
    for name in ("bccd", "eurosat/labelled", "leaves", "mri", "nuclei", "photos", "trees"):
        dataset = open_dataset(real_data / name, DataSettings(), None)
        assert (
            find_doubts(open_dataset(dataset, DataSettings(), dataset.targets), DataSettings())
            == []
        )


def test_a_repository_as_downloaded_has_no_classes(tmp_path):
    write(tmp_path, {"src/data/images/#.png": "photo", "doc/overview.jpg": "photo"}, 24)
    save(table := tmp_path / "src/data/labels.csv", listing("", "images/#.png,$", 24))
    report = check(tmp_path)
    assert report["classes"] == [] and str(table) in " ".join(report["problems"])
    assert check(table)["problems"] == []


def test_one_class_beside_typos_in_a_table(tmp_path):
    write(tmp_path, {"#.png": "photo"}, 24)
    save(table := tmp_path / "t.csv", listing("path,label", "#.png,ok", 24) + "ay")
    assert "'ok' has 23 of 24" in check(table)["problems"][0]


def test_a_few_files_that_set_the_range_stop_training(tmp_path):
    for n in range(10):
        deep = np.random.default_rng(n).integers(0, 2**32, (32, 32), np.uint32)
        tifffile.imwrite(tmp_path / f"{n}.tif", deep if n < 2 else (deep >> 20).astype(np.uint16))
    with pytest.raises(SelfsupError, match=r"[01]\.tif.*data\.value_range"):
        open_splits(DataSettings(tmp_path))
    assert len(open_splits(DataSettings(tmp_path, value_range=(0, 4095))).train) == 10


def test_masks_of_dull_photographs_are_no_images(tmp_path):
    for n in range(8):
        name, top = (("crack", 90), ("free", 200))[n % 2]
        save(
            tmp_path / f"{name}/{n}.jpg", np.random.default_rng(n).integers(40, top, (32, 40), "u1")
        )
        save(tmp_path / f"{name}/{n}.png", np.uint8(255) * (scene(n)[1] > 2 * (n % 2)))
    assert counts(tmp_path) == {"all": {"crack": 4, "free": 4}}
    assert len(open_masks(tmp_path).splits["all"].annotated()) == 8


def test_masks_beside_bitmaps(tmp_path):
    found = check(write(tmp_path, {"#.bmp": "photo", "#.png": "mask"}))
    assert (found["images"], found["splits"]["all"]["masks"], found["problems"]) == (8, 8, [])


def test_pages_under_boxes_are_bands_if_the_set_or_the_user_says_so(tmp_path):
    pages = [scene(seed)[0][..., 0] for seed in range(10)]
    store(tmp_path / "images/train/a.tiff", pages)
    save(tmp_path / "labels/train/a.txt", "0 0.5 0.5 0.3 0.3")
    save(tmp_path / "data.yaml", "train: images/train\nnames: [a]\n")
    with pytest.raises(SelfsupError, match=r"data\.pages=bands"):
        open_splits(DataSettings(tmp_path), "boxes")
    assert check(tmp_path, pages="bands")["channels"] == 10
    save(tmp_path / "data.yaml", "train: images/train\nnames: [a]\nchannels: 10")
    for images in open_splits(DataSettings(tmp_path), "boxes").train, open_images(tmp_path):
        assert (images.bands(0).values == np.dstack(pages)).all()


def test_a_numbered_column_is_never_merged_with_the_next(tmp_path):
    build(tmp_path, "#.png", {"t.csv": table("", "#.png  $      matt")})
    with pytest.raises(SelfsupError, match="cannot tell which of 'a', 'matt'"):
        counts(tmp_path / "t.csv")
    assert counts(tmp_path / "t.csv", columns=dict(path=0, label=1)) == {"all": {"a": 2, "b": 2}}
    build(tmp_path, "", {"t.csv": table("", "#.png $", ["red fox", "red deer", "cat", "a b"])})
    with pytest.raises(SelfsupError, match="different numbers of words"):
        counts(tmp_path / "t.csv", columns=dict(path=0, label=1))


def test_the_domains_of_cyclegan_are_split(tmp_path):
    build(tmp_path, "trainA/#.png trainB/#.png testA/#.png testB/#.png")
    assert counts(tmp_path) == {
        s: {c.upper(): n for c, n in FOUR.items()} for s in ("train", "test")
    }


def test_an_empty_coco_file_is_an_error(tmp_path):
    with pytest.raises(SelfsupError, match=r"coco\.json.* not valid JSON"):
        check(build(tmp_path, "train/#.png", {"train/_annotations.coco.json": ""}))


def test_a_pool_may_hold_the_table_that_is_validated_on(tmp_path):
    write(
        tmp_path, {"pool/#.png": "photo", "a/b/t.csv": listing("path,label", "../../pool/#.png,$")}
    )
    assert open_splits(DataSettings(tmp_path, tmp_path / "a/b/t.csv")).bank.classes == ("a", "b")
