import json

import numpy as np
import pytest
from PIL import Image

from selfsup.api.check import check
from selfsup.data.opening import open_images, open_splits, supervised_splits
from selfsup.data.settings import DataSettings
from selfsup.data.targets.legend import voc_colours
from selfsup.errors import SelfsupError
from tests.detection_sets import scenes, write_voc
from tests.mask_sets import CLASSES, mask_set, save, scene
from tests.opened_sets import is_mask_set, open_masks
from tests.tiny import write_classes

SCENES = [scene(seed) for seed in range(3)]
PAINT = np.array([(0, 0, 0), (200, 10, 10), (10, 10, 200)], np.uint8)


def write(root, image="images/{}.png", mask="masks/{}.png", stored=lambda mask: mask):
    for number, (picture, classes) in enumerate(SCENES):
        save(root / image.format(f"s{number}"), picture)
        save(root / mask.format(f"s{number}"), stored(classes))
    return root


def read(root, split="all", **settings):
    source = root if isinstance(root, dict) else str(root)
    return open_masks(source, **settings).splits[split].masks


def assert_masks(found, expected=lambda mask: mask):
    assert len(found.paths) == len(SCENES)
    for index, (_, mask) in enumerate(SCENES):
        np.testing.assert_array_equal(found.mask(index), expected(mask.astype(int)))


def painted(mask):
    return PAINT[mask]


def with_palette(mask):
    image = Image.fromarray(mask)
    image.putpalette(voc_colours(256).tobytes())
    return image


@pytest.mark.parametrize(
    ("image", "mask", "split"),
    [
        ("images/{}.jpg", "masks/{}.png", "all"),
        ("imgs/{}.png", "gt/{}_mask.tif", "all"),
        ("{}.jpg", "{}_mask.png", "all"),
        ("train/{}.jpg", "train/{}_mask.png", "train"),
        ("valid/images/{}.png", "valid/labels/{}.png", "val"),
        ("img_dir/train/{}.jpg", "ann_dir/train/{}.png", "train"),
        ("train/{}.png", "trainannot/{}.png", "train"),
        ("test/{}.png", "test_labels/{}_L.png", "test"),
        ("images/{}.jpg", "annotations/trimaps/{}.png", "all"),
        ("training/images/{}_training.tif", "training/1st_manual/{}_manual1.png", "train"),
        ("tiles/{}.png", "masks/{}.png", "all"),
        ("train/CXR_png/{}.png", "train/masks/{}_mask.png", "train"),
        ("Kvasir/images/{}.jpg", "Kvasir/masks/{}.png", "all"),
    ],
)
def test_layouts_of_public_sets(tmp_path, image, mask, split):
    assert_masks(read(write(tmp_path, image, mask), split))
    images = open_images(str(tmp_path))
    assert [images.path(n) for n in range(len(images))] == [
        str(tmp_path / image.format(f"s{n}")) for n in range(3)
    ]


def test_folders_of_other_names_are_stated(tmp_path):
    write(tmp_path, "a/{}.png", "b/{}.png")
    with pytest.raises(SelfsupError, match="MaskFolders"):
        read(tmp_path)
    assert_masks(read({"type": "MaskFolders", "images": tmp_path / "a", "masks": tmp_path / "b"}))


def test_two_folders_of_masks_are_not_guessed_between(tmp_path):
    write(write(tmp_path), mask="labels/{}.png", stored=np.zeros_like)
    (tmp_path / "masks/s0.png").rename(tmp_path / "s0.png")
    with pytest.raises(SelfsupError, match=r"labels or .*masks\. .*type='MaskFolders'"):
        read(tmp_path)
    (tmp_path / "s0.png").rename(tmp_path / "masks/s0.png")
    assert_masks(
        read(dict(type="MaskFolders", images=tmp_path / "images", masks=tmp_path / "masks"))
    )


@pytest.mark.parametrize(
    ("image", "mask", "second"),
    [("images/{}.jpg", "masks/{}.png", "masks/s1.tif"), ("{}.jpg", "{}_mask.png", "s1_gt.png")],
)
def test_two_masks_of_one_image_are_refused(tmp_path, image, mask, second):
    save(write(tmp_path, image, mask) / second, SCENES[0][1])
    with pytest.raises(SelfsupError, match=f"an image and its mask: .*{second}"):
        open_images(str(tmp_path))


def test_a_repeated_name_is_paired_only_within_its_subfolder(tmp_path):
    write(tmp_path, "images/train/{}.png", "masks/train/{}.png")
    (tmp_path / "images/val").mkdir()
    (tmp_path / "images/train/s0.png").rename(tmp_path / "images/val/s0.png")
    save(tmp_path / "images/test/s0.png", SCENES[0][0])
    assert any("s0.png is a mask of no image" in line for line in check(tmp_path)["problems"])


def test_masks_in_the_last_of_many_folders_are_not_images(tmp_path):
    for name in "abcd":
        save(tmp_path / name / "1.png", SCENES[0][0])
    write(tmp_path, "e/{}.png", "e/{}_mask.png")
    assert len(open_images(str(tmp_path))) == 4 + 3


def test_a_test_folder_beside_images_of_any_name_is_no_class(tmp_path):
    save(write(tmp_path, "CXR_png/{}.png") / "test" / "t.png", SCENES[0][0])
    assert_masks(read(tmp_path, "train"))
    assert read(tmp_path, "test").sources == [None]


def test_two_dates_of_a_scene_are_not_classes(tmp_path):
    for date in "AB":  # LEVIR-CD
        write(tmp_path / "change", date + "/{}.png", "label/{}.png")
        write(tmp_path / "classes", f"{date}/{date}{{}}.png", f"masks/{date}{{}}.png")
    found = check(tmp_path / "change")
    assert (found["images"], found["classes"]) == (6, [])
    assert "data.columns=dict(label='..')" in " ".join(found["notes"])
    assert check(tmp_path / "classes")["classes"] == ["A", "B"]


def test_tiles_of_a_mask_set_keep_its_splits(tmp_path):
    found = open_splits(DataSettings(source=str(mask_set(tmp_path, train=2, val=1)), tile=32))
    assert (len(found.train), len(found.queries)) == (2 + 4, 2)
    assert {found.train.size(index) for index in range(6)} == {(32, 32)}
    assert all("/train/images/" in found.train.path(index) for index in range(6))


def test_a_mask_above_max_pixels_is_refused(tmp_path):
    with pytest.raises(SelfsupError, match=r"40 x 32 .*data\.max_pixels"):
        read(write(tmp_path), max_pixels=40 * 32 - 1).mask(0)
    assert_masks(read(tmp_path, max_pixels=40 * 32))


def test_other_sets_are_not_taken_for_masks(tmp_path):
    assert not is_mask_set(write_classes(tmp_path / "classes", (2, 2)))
    for name in ("input", "gt"):  # a denoising set
        save(tmp_path / "noisy" / name / "a.png", SCENES[0][0])
    assert not is_mask_set(tmp_path / "noisy")
    for name in ("label", "barcode"):  # two classes of drawings
        save(tmp_path / "drawn" / name / "a.png", SCENES[0][1])
    assert not is_mask_set(tmp_path / "drawn")


@pytest.mark.parametrize(
    ("stored", "name", "text"),
    [
        (np.uint8, "Classes.TXT", "background\nred\nblue\n"),
        (np.uint16, "class_names.txt", "__ignore__\nbackground\nred\nblue"),
        (with_palette, "classes.txt", "0 background\n2 blue\n1 red"),
        (lambda m: np.dstack([m] * 3), "id2label.json", json.dumps(dict(enumerate(CLASSES)))),
        (lambda m: m * 50, "_classes.csv", "Pixel Value, Class\n0, background\n50, red\n100, blue"),
        (lambda m: voc_colours(3)[m], "classes.txt", "background\nred\nblue"),
        (painted, "class_dict.csv", "name;r;g;b\nbackground;0;0;0\nred;200;10;10\nblue;10;10;200"),
        (painted, "labelmap.txt", "background:0,0,0::\nred:200,10,10::\nblue:10,10,200::"),
        (painted, "label_colors.txt", "0 0 0\tbackground\n200 10 10\tred\n10 10 200\tblue"),
    ],
)
def test_ways_to_store_and_name_classes(tmp_path, stored, name, text):
    save(write(tmp_path, stored=stored) / name, text)
    assert read(tmp_path).classes == CLASSES
    assert_masks(read(tmp_path))


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("classes.csv", "value,name\n0,a\n1,b\n2,c\n3,Total", "totals"),
        ("classes.csv", "value,name\n0,a\n0,b\n2,c", "0 twice"),
        ("id2label.json", '{"0": "a", "1": "b", "2": null}', "must look like"),
        ("labelmap.txt", "a:0,0,0::\nb:9,9,0::\nc:1.5,0,0::", "differ in form"),
        ("classes.txt", "red\nblue", "the background too"),
    ],
)
def test_faulty_class_files(tmp_path, name, text, words):
    save(write(tmp_path) / name, text)
    with pytest.raises(SelfsupError, match=words):
        read(tmp_path).mask(0)


def test_unnamed_classes_are_numbers_or_colours(tmp_path):
    assert read(write(tmp_path / "a")).classes == ("0", "1", "2")
    found = read(write(tmp_path / "b", stored=painted))
    assert found.classes == ("#000000", "#0a0ac8", "#c80a0a")
    assert_masks(found, lambda mask: np.array([0, 2, 1])[mask])


@pytest.mark.parametrize(
    ("mask", "stored"),
    [("masks/{}.png", lambda m: np.uint8(255) * (m > 0)), ("masks/{}.png", lambda m: m > 0)],
)
def test_white_is_a_class_and_is_not_ignored(tmp_path, mask, stored):
    assert_masks(read(write(tmp_path, mask=mask, stored=stored)), lambda mask: mask > 0)


def test_white_is_not_the_background_wherever_that_is_listed(tmp_path):
    save(write(tmp_path, stored=lambda m: np.uint8(255) * (m > 0)) / "classes.txt", "a\nBackground")
    assert read(tmp_path).classes == ("Background", "a")


def test_jpeg_masks_are_cut_at_grey_or_refused(tmp_path):
    write(tmp_path / "a", mask="masks/{}.jpg", stored=lambda m: np.uint8(255) * (m > 0))
    assert_masks(read(tmp_path / "a"), lambda mask: mask > 0)
    with pytest.raises(SelfsupError, match="JPEG"):
        read(write(tmp_path / "b", mask="masks/{}.jpg", stored=lambda m: m * 80))


def test_numbered_objects_are_not_taken_for_blurred_edges(tmp_path):
    objects = np.zeros((100, 100), np.uint16)
    objects.flat[:300] = np.arange(300)
    with pytest.raises(SelfsupError, match="mask_values"):
        read(write(tmp_path, stored=lambda _: objects))


def test_ignore_index(tmp_path):
    found = read(write(tmp_path), ignore_index=0)
    assert found.classes == ("1", "2")
    assert_masks(found, lambda mask: mask - 1)


def test_voc(tmp_path):
    root = tmp_path / "VOC2012"
    for name, (picture, mask) in zip(("2007_01", "2007_02", "2007_03"), SCENES):
        save(root / "JPEGImages" / f"{name}.jpg", picture)
        void = np.array([0, 15, 255], np.uint8)[mask]
        save(root / "SegmentationClass" / f"{name}.png", with_palette(void))
        save(root / "SegmentationObject" / f"{name}.png", with_palette(mask))
    save(root / "ImageSets/Segmentation/train.txt", "2007_01\n2007_02\n")
    save(root / "ImageSets/Segmentation/val.txt", "2007_03\n")
    found = read(root, "val")
    assert (len(found.paths), len(found.classes), found.classes[15]) == (1, 21, "person")
    np.testing.assert_array_equal(found.mask(0), np.array([0, 15, -1])[SCENES[2][1]])


def test_unclear_masks_do_not_stop_a_set_of_boxes(tmp_path):
    write_voc(tmp_path / "Annotations", tmp_path / "JPEGImages", scenes(2))
    for folder in ("SegmentationClass", "SegmentationClassAug"):
        save(tmp_path / folder / "img0.png", np.zeros((48, 64), np.uint8))
    assert check(tmp_path)["layout"] == "voc detection set"
    with pytest.raises(SelfsupError, match="MaskFolders"):
        read(tmp_path)


def test_cityscapes(tmp_path):
    ids = np.array([0, 7, 26], np.uint8)  # unlabelled, road, car
    image = "leftImg8bit/train/ulm/{}_leftImg8bit.png"
    write(tmp_path, image, "gtFine/train/ulm/{}_gtFine_labelIds.png", ids.__getitem__)
    write(tmp_path, image, "gtFine/train/ulm/{}_gtFine_color.png", painted)
    found = read(tmp_path, "train")
    assert (len(found.classes), found.classes[13]) == (19, "car")
    assert_masks(found, lambda mask: np.array([-1, 0, 13])[mask])


def test_ade20k(tmp_path):
    write(tmp_path, "images/validation/{}.jpg", "annotations/validation/{}.png")
    info = "Idx\tRatio\tTrain\tVal\tName\n1\t0.2\t9\t1\twall\n2\t0.1\t6\t1\tbuilding, edifice\n"
    save(tmp_path / "objectInfo150.txt", info)
    assert read(tmp_path, "val").classes == ("wall", "building")
    assert_masks(read(tmp_path, "val"), lambda mask: mask - 1)


def test_coco_and_yolo_polygons_give_the_same_mask(tmp_path):
    ring, expected = [4, 8, 20, 8, 20, 16, 4, 16], np.zeros((32, 40))
    expected[8:16, 4:20] = 1
    content = {
        "images": [{"id": 1, "file_name": "a.png", "width": 40, "height": 32}],
        "categories": [{"id": 7, "name": "red"}],
        "annotations": [
            {
                "id": 1,
                "image_id": 1,
                "category_id": 7,
                "bbox": [4, 8, 16, 8],
                "segmentation": [ring],
            }
        ],
    }
    save(tmp_path / "coco/train/a.png", SCENES[0][0])
    save(tmp_path / "coco/train/_annotations.coco.json", json.dumps(content))
    save(tmp_path / "yolo/images/train/a.png", SCENES[0][0])
    shares = " ".join(map(str, np.divide(ring, [40, 32] * 4)))
    save(tmp_path / "yolo/labels/train/a.txt", f"0 {shares}")
    save(tmp_path / "yolo/data.yaml", "train: images/train\nnames: [red]")
    for name in ("coco", "yolo"):
        found = read(tmp_path / name, "train")
        assert found.classes == ("background", "red")
        np.testing.assert_array_equal(found.mask(0), expected)


def test_pretraining_never_sees_the_hold_out_of_a_segmenter(tmp_path):
    settings = DataSettings(str(write(tmp_path)))
    splits, pool = supervised_splits(settings, "masks"), open_splits(settings).train
    (held,) = splits.queries.paths()
    assert {pool.path(n) for n in range(len(pool))} == set(splits.bank.paths())
    assert held not in splits.bank.paths()


def test_an_image_in_two_lists_is_only_held_out(tmp_path):
    for name, lines in {"trainval": "s0\ns1\ns2", "val": "s1", "test": "s2"}.items():
        save(write(tmp_path) / f"{name}.txt", lines)
    settings = DataSettings(str(tmp_path))
    splits = supervised_splits(settings, "masks")
    assert len(splits.bank) == len(open_splits(settings).train) == 1
    assert "2 image(s) listed for val or test" in " ".join(splits.notes)


def test_classes_are_matched_by_name(tmp_path):
    save(write(tmp_path) / "classes.txt", "\n".join(CLASSES))
    moved = read(tmp_path).in_classes(("blue", "green", "background", "red"))
    assert_masks(moved, lambda mask: np.array([2, 3, 0])[mask])
    with pytest.raises(SelfsupError, match="lacks: blue"):
        read(tmp_path).in_classes(("background", "red"))


def test_matching_by_number_skips_the_ignored_value(tmp_path):
    unnamed = read(write(tmp_path), ignore_index=0)
    assert_masks(unnamed.in_classes(("red", "blue", "green")), lambda mask: mask - 1)
    save(tmp_path / "classes.txt", "\n".join(CLASSES))
    assert_masks(read(tmp_path, ignore_index=0).in_classes(("1", "2")), lambda mask: mask - 1)


def test_jpeg_masks_follow_the_classes_of_the_model(tmp_path):
    write(tmp_path, mask="masks/{}.jpg", stored=lambda m: np.uint8(255) * (m > 0))
    save(tmp_path / "classes.txt", "blue")
    assert_masks(read(tmp_path).in_classes(CLASSES), lambda mask: 2 * (mask > 0))


def test_check_counts_pixels_and_names_each_faulty_mask(tmp_path):
    report = check(mask_set(tmp_path, train=4, val=1))
    mask = np.asarray(Image.open(tmp_path / "val/masks/100.png"))
    assert report["splits"]["val"]["per_class"] == {
        name: (mask == value).sum() for value, name in enumerate(CLASSES)
    }
    assert (report["splits"]["val"]["ignored_pixels"], report["problems"]) == (40, [])
    (tmp_path / "train/masks/0.png").rename(tmp_path / "train/masks/9.png")
    save(tmp_path / "train/masks/1.png", np.zeros((5, 6), np.uint8))
    save(tmp_path / "train/masks/2.png", np.full((32, 40), 7, np.uint8))
    problems = "\n".join(check(tmp_path)["problems"])
    for words in (
        "1.png is 6x5",
        "no class: 7",
        "9.png is a mask of no image",
    ):
        assert words in problems
