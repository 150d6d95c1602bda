import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from selfsup.api.check import check as describe
from selfsup.data.batches.pictures import verify
from selfsup.data.holdout import label_subset
from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError
from tests.detection_sets import (
    CLASSES,
    coco_content,
    coco_set,
    scenes,
    voc_xml,
    write,
    write_coco,
    write_picture,
    write_voc,
    write_yolo,
)
from tests.opened_sets import box_images, is_detection_set, open_detection, split_names

TRAIN, VAL = scenes(3), scenes(2, seed=1)
BOTH = (("train", TRAIN), ("val", VAL))
ROBOFLOW = (("train", TRAIN), ("valid", VAL))


def official_coco(root):
    for split, found in BOTH:
        write_coco(root / f"annotations/instances_{split}2017.json", root / f"{split}2017", found)
        write(root / f"annotations/person_keypoints_{split}2017.json", json.dumps(coco_content([])))


def roboflow_coco(root):
    def add_project(content):
        for category in content["categories"]:
            category["supercategory"] = "red"
        content["categories"].insert(0, dict(id=0, name="red", supercategory="none"))

    for split, found in ROBOFLOW:
        write_coco(root / split / "_annotations.coco.json", root / split, found, edit=add_project)


def cvat_coco(root):
    for split, found in (("Train", TRAIN), ("Validation", VAL)):
        write_coco(root / f"annotations/instances_{split}.json", root / "images" / split, found)


def cvat_coco_default(root):
    write_coco(root / "annotations/instances_default.json", root / "images/default", TRAIN)


def label_studio_coco(root):
    write_coco(root / "result.json", root / "images", TRAIN, prefix="C:\\studio\\upload\\1\\")


def devkit(root):
    for split, found in BOTH:
        write_voc(root / "Annotations", root / "JPEGImages", found, stem=split)
        names = "".join(f"{split}{index}\r\n" for index in range(len(found)))
        write(root / f"ImageSets/Main/{split}.txt", names)
        write(root / f"ImageSets/Main/red_{split}.txt", f"{split}0 -1\n")


def devkit_parent(root):
    devkit(root / "VOCdevkit/VOC2007")


def roboflow_voc(root):
    for split, found in ROBOFLOW:
        write_voc(root / split, root / split, found)


def split_below_voc(root):
    for split, found in BOTH:
        write_voc(root / "annotations" / split, root / "images" / split, found)


def cvat_voc(root):
    write_voc(root / "Annotations/day", root / "JPEGImages/day", TRAIN)
    write(root / "ImageSets/Main/default.txt", "day/img0\nday/img1\nday/img2\n")


def label_studio_voc(root):
    write_voc(root / "Annotations", root / "images", TRAIN)


def labelimg_voc(root):
    write_voc(root, root, TRAIN)
    write_picture(root / "not labelled yet.png", [])


def ultralytics(root):
    for split, found in BOTH:
        write_yolo(root / "labels" / split, root / "images" / split, found)
    text = "path: /home/else/set\ntrain: images/train\nval: images/val\ntest:\n"
    write(root / "cells.yaml", text + "names:\n  0: blue\n  1: red\n")


def roboflow_yolo(root):
    for split, found in ROBOFLOW:
        write_yolo(root / split / "labels", root / split / "images", found)
    write_yolo(root / "../train/labels", root / "../train/images", VAL)  # a neighbour, not ours
    text = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n"
    write(root / "data.yaml", text + "nc: 2\nnames: ['blue', 'red']\n")


def cvat_ultralytics(root):
    write_yolo(root / "labels/train", root / "images/train", TRAIN)
    write(root / "train.txt", "".join(f"data/images/train/img{i}.png\n" for i in range(3)))
    write(root / "data.yaml", "names:\n  0: blue\n  1: red\npath: .\ntrain: train.txt\n")


def cvat_darknet(root):
    for split, found in ROBOFLOW:
        write_yolo(root / f"obj_{split}_data", root / f"obj_{split}_data", found)
    write(root / "obj.names", "blue\nred\n")


def label_studio_yolo(root):
    write_yolo(root / "labels", root / "images", TRAIN)
    write(root / "classes.txt", "blue\nred\n")
    write(root / "notes.json", json.dumps({"categories": [{"id": 0, "name": "blue"}], "info": {}}))


def labelimg_yolo(root):
    write_yolo(root, root, TRAIN)
    write(root / "classes.txt", "blue\r\nred\r\n")


def darknet(root):
    for split, found in ROBOFLOW:
        write_yolo(root / "obj", root / "obj", found, stem=split)
        write(
            root / f"{split}.txt", "".join(f"data/obj/{split}{i}.png\n" for i in range(len(found)))
        )
    write(root / "obj.names", "blue\nred\n")


def darknet_lists_of_another_machine(root):
    for split, found in ROBOFLOW:
        write_yolo(root / "labels", root / "images", found, stem=split)
        write(
            root / f"{split}.txt",
            "".join(f"C:\\set\\{split}{i}.png\r\n" for i in range(len(found))),
        )
    write(root / "obj.names", "blue\nred\n")


def label_studio_yolo_with_new_images(root):
    label_studio_yolo(root)
    write_picture(root / "test_images/new.png", [])


LAYOUTS = [
    official_coco, roboflow_coco, cvat_coco, cvat_coco_default, label_studio_coco, devkit,
    devkit_parent, roboflow_voc, split_below_voc, cvat_voc, label_studio_voc, labelimg_voc,
    ultralytics, roboflow_yolo, cvat_ultralytics, cvat_darknet, label_studio_yolo, labelimg_yolo,
    darknet, darknet_lists_of_another_machine, label_studio_yolo_with_new_images,
]  # fmt: skip


def assert_holds(found, expected):
    assert found.classes == CLASSES
    assert len(found) == len(expected)
    for image, objects in zip(found.images, expected):
        assert image.labels.tolist() == [label for label, _ in objects]
        np.testing.assert_allclose(image.boxes, [box for _, box in objects], atol=1e-9)
        picture = np.asarray(Image.open(image.path))
        for label, (x1, y1, _, _) in objects:  # the picture is the one that was labelled
            assert picture[y1, x1].argmax() == (2, 0)[label]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_of_labelling_tools(layout, tmp_path):
    root = tmp_path / "my set"
    layout(root)
    assert is_detection_set(root)
    if "val" in split_names(root):
        assert_holds(open_detection(root, "train"), TRAIN)
        assert_holds(open_detection(root), VAL)
        assert_holds(open_detection(root, "valid"), VAL)
    else:
        assert_holds(open_detection(root, "all"), TRAIN)
    assert describe(root)["problems"] == []


@pytest.mark.parametrize("layout", [darknet, darknet_lists_of_another_machine])
def test_darknet_lists_are_the_splits(layout, tmp_path):
    layout(tmp_path)
    assert split_names(tmp_path) == ["train", "val"]


@pytest.mark.parametrize(
    ("layout", "part"), [(roboflow_yolo, "valid"), (cvat_darknet, "obj_valid_data")]
)
def test_one_split_of_a_yolo_set_needs_names_of_its_own(layout, part, tmp_path):
    layout(tmp_path / "set")
    with pytest.raises(SelfsupError, match=r"one split of a YOLO set.*classes\.txt"):
        open_detection(tmp_path / "set" / part, "all")
    write(tmp_path / "set" / part / "classes.txt", "blue\nred\n")
    assert_holds(open_detection(tmp_path / "set" / part, "all"), VAL)


@pytest.mark.parametrize(
    ("layout", "part"), [(ultralytics, "images/val"), (roboflow_yolo, "valid/images")]
)
def test_the_image_folder_of_a_yolo_set_is_only_images(layout, part, tmp_path):
    layout(tmp_path / "set")
    assert not is_detection_set(tmp_path / "set" / part)


def test_two_yaml_files_are_not_guessed_between(tmp_path):
    ultralytics(tmp_path)
    write(tmp_path / "other.yaml", "train: images/val\nnames: [a, b]")
    with pytest.raises(SelfsupError, match=r"cells\.yaml or .*other\.yaml.*--data"):
        open_detection(tmp_path)
    assert_holds(open_detection(tmp_path / "cells.yaml"), VAL)


def test_two_voc_lists_for_one_split_are_refused(tmp_path):
    devkit(tmp_path)
    write(tmp_path / "ImageSets/Main/valid.txt", "val0")
    with pytest.raises(SelfsupError, match=r"valid\.txt is a second val list"):
        open_detection(tmp_path)


def test_of_two_images_with_one_stem_the_annotation_names_its_own(tmp_path):
    write_voc(tmp_path, tmp_path, TRAIN[:1])
    write_picture(tmp_path / "img0.tif", [])
    assert_holds(open_detection(tmp_path, "all"), TRAIN[:1])
    write(tmp_path / "img0.xml", voc_xml(TRAIN[0], name="renamed.png"))
    with pytest.raises(SelfsupError, match=r"img0\.png and .*img0\.tif have one name"):
        open_detection(tmp_path, "all")


def test_a_yolo_set_does_not_take_the_names_of_a_neighbour(tmp_path):
    ultralytics(tmp_path)
    write_yolo(tmp_path / "my_test_project", tmp_path / "my_test_project", VAL)
    assert open_detection(tmp_path / "my_test_project", "all").classes == ("0", "1")


def test_what_is_left_unused_is_named(tmp_path):
    cvat_coco(tmp_path / "coco")
    cvat_coco_default(tmp_path / "coco")
    assert "instances_default.json is not used" in open_detection(tmp_path / "coco").notes[0]
    roboflow_yolo(tmp_path / "yolo")
    (tmp_path / "yolo/valid").rename(tmp_path / "yolo/other")
    assert "valid/images, which does not" in open_detection(tmp_path / "yolo", "train").notes[0]


def test_a_validation_list_takes_its_images_out_of_a_training_folder(tmp_path):
    folder = tmp_path / "obj_train_data"
    write_yolo(folder, folder, scenes(5))
    write(tmp_path / "valid.txt", "data/obj_train_data/img1.png\ndata/obj_train_data/img3.png")
    assert open_detection(tmp_path).image_ids == ["img1", "img3"]
    assert open_detection(tmp_path, "train").image_ids == ["img0", "img2", "img4"]
    write(tmp_path / "test.txt", "obj_train_data/img4.png")
    assert open_detection(tmp_path, "train").image_ids == ["img0", "img2"]


def test_a_split_stays_one_with_predictions_in_it(tmp_path):
    for split in ("train", "valid"):
        write_yolo(tmp_path / split / "labels", tmp_path / split / "images", VAL)
    write(tmp_path / "valid/predictions.json", "[]")
    assert split_names(tmp_path) == ["train", "val"]


def test_class_names_above_the_label_folders(tmp_path):
    write_yolo(tmp_path / "labels/train", tmp_path / "images/train", VAL)
    write(tmp_path / "labels/classes.txt", "blue\nred\n")
    assert open_detection(tmp_path, "train").classes == ("blue", "red")


def test_labelled_images_in_no_list_are_counted(tmp_path):
    darknet(tmp_path)
    assert open_detection(tmp_path, "train").notes == ()
    write_yolo(tmp_path / "obj", tmp_path / "obj", VAL[:2], stem="later")
    assert "2 labelled images are in no list" in open_detection(tmp_path, "train").notes[0]


@pytest.mark.parametrize("layout", [labelimg_yolo, label_studio_yolo])
def test_predictions_and_new_pictures_in_a_set_are_not_trained_on_or_scored(layout, tmp_path):
    layout(tmp_path)
    before = [open_detection(tmp_path, split).paths for split in ("train", None)]
    write_picture(tmp_path / "val_found/a.png", [])
    write(tmp_path / "val_found/predictions.json", "[]")
    write_picture(tmp_path / "test/b.png", [])
    assert [open_detection(tmp_path, split).paths for split in ("train", None)] == before


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("data.yaml", "train: train\nval: val\nnames: [cat, dog]"),
        ("config.yaml", "names: [a, b]\ntrain:\n  epochs: 3"),
        ("config.yaml", "names: [a, b]\nshares:\n  train: 0.8"),
        ("train/counts.txt", "10 20 30 40 50"),
    ],
)
def test_class_folders_stay_so_beside_a_stray_file(name, text, tmp_path):
    for folder in ("train/cat", "train/dog", "val/cat", "val/dog"):
        write_picture(tmp_path / folder / "a.png", [])
    write(tmp_path / name, text)
    assert not is_detection_set(tmp_path)


def test_other_folders_are_not_detection_sets(tmp_path):
    write_picture(tmp_path / "train/cat/a.png", [])
    write_picture(tmp_path / "a.png", [])
    write(tmp_path / "a.txt", "a caption with 5 or more words")
    write(tmp_path / "train.txt", "train/cat/a.png 0\n")
    write(tmp_path / "a.json", '{"title": "a", "images": 1}')
    write(tmp_path / "a.xml", "<metadata/>")
    write(tmp_path / "predictions.json", '[{"file_name": "a.png", "category_id": 1}]')
    for path in (tmp_path, tmp_path / "train.txt", tmp_path / "a.png", tmp_path / "gone", None):
        assert not is_detection_set(path)
    with pytest.raises(SelfsupError, match="not a detection set"):
        open_detection(tmp_path)


def test_voc_07_and_12_train_together_and_test_on_07(tmp_path):
    for year in ("VOC2007", "VOC2012"):
        root = tmp_path / year
        write_voc(root / "Annotations", root / "JPEGImages", scenes(3), stem=year)
        write(root / "ImageSets/Main/train.txt", f"{year}0\n")
        write(root / "ImageSets/Main/val.txt", f"{year}1\n")
        write(root / "ImageSets/Main/trainval.txt", f"{year}0\n{year}1\n")
        write(root / "ImageSets/Main/test.txt", f"{year}2\n")
    watching = DataSettings(watch_test=True)
    train = open_detection(tmp_path, "train", watching)
    assert train.image_ids == ["VOC20070", "VOC20071", "VOC20120", "VOC20121"]
    assert open_detection(tmp_path, None, watching).image_ids == ["VOC20072"]
    listed = tmp_path / "VOC2007/ImageSets/Main/trainval.txt"
    assert open_detection(listed, "all").image_ids == ["VOC20070", "VOC20071"]


def test_hold_out_is_seeded_and_never_trained_on(tmp_path):
    write_voc(tmp_path, tmp_path, scenes(20))
    train, held = open_detection(tmp_path, "train"), open_detection(tmp_path)
    assert (len(train), len(held)) == (18, 2)
    assert not set(train.paths) & set(held.paths)
    assert open_detection(tmp_path, None, DataSettings()).paths == held.paths
    assert open_detection(tmp_path, None, DataSettings(split_seed=1)).paths != held.paths
    images = box_images(tmp_path, "train")[0]
    half, quarter = (
        set(label_subset(images, DataSettings(label_fraction=share)).paths())
        for share in (0.5, 0.25)
    )
    assert (len(half), len(quarter)) == (9, 4) and quarter < half


def test_a_val_split_that_repeats_train_gives_way_to_a_hold_out(tmp_path):
    write_yolo(tmp_path / "labels", tmp_path / "images", scenes(10))
    write(tmp_path / "data.yaml", "train: images\nval: images\nnames: [no, 007]\n")
    train, held = open_detection(tmp_path, "train"), open_detection(tmp_path)
    assert (len(train), len(held)) == (9, 1) and not set(train.paths) & set(held.paths)
    assert train.classes == ("no", "007") and "Held out 1 of 10" in train.notes[-1]


def test_val_source_replaces_the_hold_out(tmp_path):
    write_voc(tmp_path / "a", tmp_path / "a", TRAIN)
    write_voc(tmp_path / "b", tmp_path / "b", VAL)
    settings = DataSettings(val_source=str(tmp_path / "b"))
    assert_holds(open_detection(tmp_path / "a", "train", settings), TRAIN)
    assert_holds(open_detection(tmp_path / "a", None, settings), VAL)


def test_voc_fractions_difficult_parts_and_degenerate_boxes(tmp_path):
    head = "<part><name>head</name><bndbox><xmin>1</xmin></bndbox></part><difficult>1</difficult>"
    objects = [(0, (45.7, "2,5", 60, 30)), (1, (5, 5, 5, 9)), (1, (70, 5, 90, 9))]
    write(tmp_path / "img.xml", voc_xml(objects, extra=head))
    found = open_detection(tmp_path, "all")
    assert found.images[0].boxes.tolist() == [[45.7, 2.5, 60, 30]]
    assert found.images[0].difficult.tolist() == [True]
    assert (found.dropped, found.classes) == (2, CLASSES)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_encodings(encoding, tmp_path):
    text = "\n" + voc_xml(TRAIN[0]).replace("blue", "bléu")
    (tmp_path / "img.xml").write_bytes(text.encode(encoding))
    assert open_detection(tmp_path, "all").classes == ("bléu", "red")


@pytest.mark.parametrize(
    ("declared", "encoding"), [("", "cp1252"), ('<?xml version="1.0" encoding="gbk"?>', "gbk")]
)
def test_xml_in_an_encoding_that_must_be_stated(declared, encoding, tmp_path):
    text = declared + voc_xml(TRAIN[0]).replace("blue", "bléu")
    (tmp_path / "img.xml").write_bytes(text.encode(encoding))
    with pytest.raises(SelfsupError, match=r"img\.xml, line \d.*data\.encoding"):
        open_detection(tmp_path, "all")
    settings = DataSettings(encoding=encoding)
    assert open_detection(tmp_path, "all", settings).classes == ("bléu", "red")


def test_names_that_look_alike_are_one_class(tmp_path):
    for stem, name in (("a", "caf\u00e9 noir"), ("b", " cafe\u0301\u00a0noir\n")):
        write(tmp_path / f"{stem}.xml", voc_xml([(0, (1, 1, 9, 9))]).replace("blue", name))
    assert open_detection(tmp_path, "all").classes == ("café noir",)


@pytest.mark.parametrize("entity", ['"red"', 'SYSTEM "name.txt"'])
def test_xml_entities_are_not_expanded(entity, tmp_path):
    write(tmp_path / "name.txt", "red")
    text = voc_xml(TRAIN[0]).replace("red", "&name;")
    write(tmp_path / "img.xml", f"<!DOCTYPE annotation [<!ENTITY name {entity}>]>{text}")
    with pytest.raises(SelfsupError, match=r"img\.xml declares XML entities"):
        open_detection(tmp_path, "all")


def test_yolo_polygons_and_images_without_a_label_file(tmp_path):
    write_picture(tmp_path / "images/a.png", [])
    write_picture(tmp_path / "images/b.png", [])
    write(tmp_path / "labels/c.txt", "")
    write_picture(tmp_path / "images/c.png", [])
    write(tmp_path / "labels/a.txt", "4 0 0 0.5 0 0.5 0.5\n\n")
    found = open_detection(tmp_path, "all")
    assert (found.classes, found.category_ids, found.has_masks) == (("4",), (4,), True)
    assert found.images[0].boxes.tolist() == [[0, 0, 32, 24]]
    assert found.images[0].areas.tolist() == [32 * 24 / 2]
    assert len(found.images[1].boxes) == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 0.5 0.5 0.1", "line 2: expected"),
        ("red 0.5 0.5 0.1 0.1", "line 2: expected"),
        ("0 32 24 10 10", "line 2: coordinates must lie between 0 and 1"),
        ("2 0.5 0.5 0.1 0.1", "line 2: class 2 has no name"),
    ],
)
def test_yolo_mistakes_name_the_line(line, message, tmp_path):
    labelimg_yolo(tmp_path)
    write(tmp_path / "img1.txt", f"0 0.5 0.5 0.1 0.1\n{line}\n")
    with pytest.raises(SelfsupError, match=rf"img1\.txt, {message}"):
        open_detection(tmp_path, "all")


@pytest.mark.parametrize(
    ("section", "change", "message"),
    [
        ("annotations", dict(image_id=99), r"annotations\[1\]: image_id 99"),
        ("annotations", dict(category_id=99), r"annotations\[1\]: category_id 99"),
        ("annotations", dict(bbox=[1, 2, 3]), r"annotations\[1\]: bbox must be"),
        ("annotations", dict(segmentation=[[0, 0, 1e12, 0, 5, 5]]), "polygon"),
        ("annotations", dict(segmentation=dict(size=[5, 5], counts=[25])), "mask is 5x5"),
        ("annotations", dict(segmentation=dict(size=[48, 64], counts=[9999])), "RLE"),
        ("images", dict(id=0), "2 images have the id 0"),
    ],
)
def test_coco_mistakes_name_the_record(section, change, message, tmp_path):
    content = coco_content(TRAIN)
    content[section][1].update(change)
    with pytest.raises(SelfsupError, match=message):
        open_detection(write(tmp_path / "set.json", json.dumps(content)), "all")


def test_a_cut_off_file_is_an_error_and_not_an_unlabelled_folder(tmp_path):
    write(tmp_path / "set.json", json.dumps(coco_content(TRAIN), indent=1)[:200])
    assert is_detection_set(tmp_path)
    with pytest.raises(SelfsupError, match=r"set\.json, line \d+"):
        open_detection(tmp_path)


def test_two_candidate_files_are_not_guessed_between(tmp_path):
    for name in ("train_a", "train_b"):
        write_coco(tmp_path / f"{name}.json", tmp_path, TRAIN)
    with pytest.raises(SelfsupError, match="Several COCO files"):
        open_detection(tmp_path, "train")


@pytest.mark.parametrize("layout", [official_coco, devkit, ultralytics])
def test_annotation_size_limit(layout, tmp_path):
    layout(tmp_path)
    with pytest.raises(SelfsupError, match=r"data\.max_annotation_mb"):
        open_detection(tmp_path, "train", DataSettings(max_annotation_mb=1e-5))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=6)
        | st.dictionaries(st.sampled_from(["size", "counts", "id"]), inner, max_size=2)
    ),
    max_leaves=8,
)


@pytest.mark.parametrize(
    ("section", "keys"),
    [
        ("annotations", ["image_id", "category_id", "bbox", "area", "iscrowd", "segmentation"]),
        ("images", ["id", "file_name", "width"]),
        ("categories", ["id", "name", "supercategory"]),
    ],
)
@given(value=JSON)
def test_any_coco_value_is_read_or_explained(section, keys, value, tmp_path):
    for key in keys:
        content = coco_content(TRAIN[:1])
        content[section][0][key] = value
        try:
            found = open_detection(write(tmp_path / "set.json", json.dumps(content)), "all")
        except SelfsupError as error:
            assert "set.json" in str(error)
        else:
            boxes = found.images[0].boxes
            assert np.isfinite(boxes).all() and (boxes[:, 2:] > boxes[:, :2]).all()


def test_boxes_refer_to_the_picture_as_shown(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # stored on its side
    Image.new("RGB", (64, 48)).save(tmp_path / "turned.jpg", exif=exif)
    write(tmp_path / "turned.xml", voc_xml([(0, (1, 1, 9, 9))], size=(48, 64)))
    verify(images := box_images(tmp_path, "all")[0])
    assert images.load(0).shape == (64, 48, 3)

    write(tmp_path / "turned.xml", voc_xml([(0, (1, 1, 9, 9))], size=(64, 48)))
    with pytest.raises(SelfsupError, match=r"turned\.jpg is annotated as 64x48 .* EXIF"):
        verify(box_images(tmp_path, "all")[0])
    assert "turned.jpg" in describe(tmp_path)["problems"][0]


def test_reading_does_not_import_torch(tmp_path):
    code = (
        "import sys, selfsup.data.readers.boxes.read as r\n"
        "print(dict(r.read_boxes(sys.argv[1], r.DataSettings()).splits), *sys.modules)"
    )
    command = [sys.executable, "-c", code, str(coco_set(tmp_path))]
    assert "torch" not in subprocess.check_output(command, text=True).split()


def test_bccd(real_data):
    splits = describe(real_data / "bccd")["splits"]
    parts = [splits[name] for name in ("train", "val", "test")]
    assert [part["images"] for part in parts] == [205, 87, 72]
    assert [sum(part[key] for part in parts) for key in ("boxes", "degenerate")] == [4886, 2]
