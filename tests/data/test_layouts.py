"""The layouts of well-known sets, tools and competitions, in miniature."""

import os
import zlib
from collections import Counter

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from PIL import Image

from selfsup.api.check import check
from selfsup.data.opening import open_dataset, open_images, open_splits
from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError
from tests.data.pictures import encoded, paths, picture

MASK = encoded(Image.new("L", (6, 4), 1))


def build(root, images, tables=None):
    """`images` is a string of names, in which `#` counts from 0 to 3. `@` marks a mask."""
    for pattern in images.split():
        for name in {pattern.replace("#", str(n)) for n in range(4)}:
            (path := root / name.lstrip("@")).parent.mkdir(parents=True, exist_ok=True)
            own = picture(zlib.crc32(os.fsencode(name)), 6, 4)
            path.write_bytes(MASK if name[0] == "@" else encoded(own))
    for name, text in (tables or {}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, errors="surrogateescape")
    return root


def table(header, row, labels="abab"):
    lines = [row.replace("#", str(n)).replace("$", label) for n, label in enumerate(labels)]
    return "".join(f"{line}\n" for line in [header, *lines] if line)


def labels_of(images):
    """Each image's classes, joined by `+`, or None."""
    if images.labels is None:
        return [None] * len(images)
    if images.labels.ndim == 1:
        return [images.classes[label] for label in images.labels]
    return [
        "+".join(c for c, flag in zip(images.classes, row) if flag == 1) for row in images.labels
    ]


def counts(root, **keys):
    layout = open_dataset(root, DataSettings(**keys))
    return {name: dict(Counter(labels_of(images))) for name, images in layout.splits.items()}


AB, BARE, FOUR = {"a": 2, "b": 2}, {None: 4}, {"a": 4, "b": 4}
SETS = {
    "Food-101": (
        "food/images/a/1#.jpg food/images/b/2#.jpg",
        {
            "food/meta/train.txt": table("a/12\na/13\nb/22\nb/23", "a/1#", "aa"),
            "food/meta/test.txt": "b/20\nb/21",
            "food/meta/classes.txt": "a\nb",
        },
        {"train": {"a": 4, "b": 2}, "test": {"b": 2}},
    ),
    "CUB-200": (
        "images/001.a/#.jpg images/002.b/#.jpg",
        {
            "images.txt": "1 001.a/0.jpg\n2 001.a/1.jpg\n3 002.b/0.jpg",
            "train_test_split.txt": "1 0\n2 1\n3 1",
            "image_class_labels.txt": "1 1\n2 1\n3 2",
        },
        {"train": {"001.a": 1, "002.b": 1}, "test": {"001.a": 1}},
    ),
    "MIT Indoor": (
        "Images/a/#.jpg Images/b/#.jpg",
        {"TrainImages.txt": "a/0.jpg\nb/0.jpg", "TestImages.txt": "b/1.jpg"},
        {"train": {"a": 1, "b": 1}, "test": {"b": 1}},
    ),
    "Tiny ImageNet": (
        "train/a/images/a_#.JPEG train/b/images/b_#.JPEG val/images/v_#.JPEG test/images/t_#.JPEG",
        {
            "val/val_annotations.txt": table("", "v_#.JPEG\t$\t0\t32\t44\t62"),
            "train/a/a_boxes.txt": table("", "a_#.JPEG\t0\t32\t44\t62"),
            "wnids.txt": "a\nb",
        },
        {"train": FOUR, "val": AB, "test": BARE},
    ),
    "Places365": (
        "data_256/a/a/#.jpg data_256/b/b/#.jpg val_256/v#.jpg",
        {
            "places365_train_standard.txt": table("", "/$/$/#.jpg $"),
            "places365_val.txt": table("", "v#.jpg $"),
        },
        {"train": AB, "val": AB},
    ),
    "CelebA": (
        "Img/img_align_celeba/00#.jpg",
        {
            "Anno/list_attr_celeba.txt": table("4\nBald Young", "00#.jpg -1  1"),
            "Anno/identity_CelebA.txt": table("", "00#.jpg 7#"),
            "Anno/list_bbox_celeba.txt": table(
                "4\nimage_id x_1 y_1 width height", "00#.jpg 2 3 4 5"
            ),
            "Eval/list_eval_partition.txt": table("", "00#.jpg $", "0012"),
        },
        {"train": {"Young": 2}, "val": {"Young": 1}, "test": {"Young": 1}},
    ),
    "GTSRB": (
        "Train/0/0#.png Train/1/1#.png Test/t#.png Meta/#.png",
        {
            "Train.csv": table(
                "Width,Roi.X1,Roi.Y1,ClassId,Path", "9,5,5,$,Train/$/$#.png", "0101"
            ),
            "Test.csv": table("Width,Roi.X1,Roi.Y1,ClassId,Path", "9,5,5,$,Test/t#.png", "0001"),
            "Meta.csv": table("Path,ClassId,ShapeId", "Meta/#.png,#,1"),
        },
        {"train": {"0": 2, "1": 2}, "test": {"0": 3, "1": 1}},
    ),
    "MVTec AD, one category": (
        "train/good/#.png test/good/#.png test/cut/#.png @ground_truth/cut/#_mask.png",
        {},
        {"train": {"good": 4}, "test": {"good": 4, "cut": 4}},
    ),
    "MVTec AD": (
        " ".join(
            f"{c}/train/good/#.png {c}/test/cut/#.png @{c}/ground_truth/cut/#_mask.png"
            for c in "ab"
        ),
        {"readme.txt": "x"},
        {"train": FOUR, "test": FOUR},
    ),
    "VisA": (
        "nut/Data/Images/a/#.JPG nut/Data/Images/b/#.JPG @nut/Data/Masks/b/#.png",
        {
            "split_csv/1cls.csv": "object,split,label,image,mask\n"
            "nut,train,a,nut/Data/Images/a/0.JPG,\nnut,test,a,nut/Data/Images/a/1.JPG,\n"
            "nut,test,b,nut/Data/Images/b/0.JPG,nut/Data/Masks/b/0.png"
        },
        {"train": {"a": 1}, "test": {"a": 1, "b": 1}},
        "split_csv/1cls.csv",
    ),
    "BUSI": (
        "a/a#.png @a/a#_mask.png b/b#.png @b/b#_mask.png",
        {},
        {"train": {"a": 4, "b": 3}, "val": {"b": 1}},
    ),
    "Data Science Bowl 2018": (
        "x#f/images/x#f.png @x#f/masks/m#a.png @x#f/masks/m#b.png",
        {},
        {"all": {f"x{n}f": 1 for n in range(4)}},
    ),
    "NIH ChestX-ray14": (
        "images_001/images/0#.png images_002/images/1#.png",
        {
            "Data_Entry_2017.csv": table(
                "Image Index,Finding Labels,Patient ID,Age", "0#.png,$,#,5"
            )
            + table("", "1#.png,a|b,9#,5"),
            "train_val_list.txt": table("", "0#.png"),
            "test_list.txt": table("", "1#.png"),
        },
        {"train": AB, "test": {"a+b": 4}},
        dict(label="Finding Labels", group="Patient ID"),
    ),
    "CheXpert": (
        "train/patient0#/study1/v.jpg valid/patient1#/study1/v.jpg",
        {
            f"{split}.csv": table(
                "Path,Sex,a,b", f"CheXpert/{split}/patient{n}#/study1/v.jpg,M,$,", "1010"
            )
            for n, split in enumerate(("train", "valid"))
        },
        {"train": {"a": 2, "": 2}, "valid": {"a": 2, "": 2}},
        dict(path="Path", label=["a", "b"], group="../.."),
    ),
    "HAM10000": (
        "HAM10000_images_part_1/I_0#.jpg HAM10000_images_part_2/I_1#.jpg",
        {
            "HAM10000_metadata.csv": table("lesion_id,image_id,dx,sex", "L#,I_0#,$,male")
            + table("", "L#,I_1#,$,male")
        },
        {"all": FOUR},
        dict(label="dx", group="lesion_id"),
    ),
    "ISIC 2019": (
        "ISIC_Training_Input/I_#.jpg ISIC_Test_Input/T_#.jpg",
        {"ISIC_Training_GroundTruth.csv": table("image,a,b", "I_#,1.0,0.0")},
        {"train": {"a": 4}, "test": BARE},
    ),
    "Kaggle: a table for each of two folders": (
        "train_images/#.jpg test_images/#.jpg",
        {
            "train.csv": table("image_name,patient_id,sex,target", "#,P#,male,$"),
            "test.csv": table("image_name,patient_id,sex", "#,Q#,male"),
            "sample_submission.csv": table("image_name,target", "#,0"),
        },
        {"train": AB, "test": BARE},
    ),
    "Kaggle: dog breeds": (
        "train/f#.jpg test/e#.jpg",
        {"labels.csv": table("id,breed", "f#,$")},
        {"train": AB, "test": BARE},
    ),
    "Kaggle: CIFAR-10": (
        "train/#.png test/#.png",
        {"trainLabels.csv": table("id,label", "#,$")},
        {"train": AB, "test": BARE},
    ),
    "Kaggle: dogs and cats": ("train/cat.#.jpg test1/#.jpg", {}, {"train": BARE, "test": BARE}),
    "Kaggle: plant pathology": (
        "train_images/f#.jpg",
        {"train.csv": table("image,labels", "f#.jpg,$", ["a", "b", "a b", "a"])},
        {"train": {"a": 2, "b": 1, "a+b": 1}},
        dict(separator=" "),
    ),
    "Kaggle: patients, then classes": (
        "886#/a/x.png 886#/b/y.png",
        {},
        {"all": FOUR},
        dict(label="..", group="../.."),
    ),
    "Hugging Face": (
        "data/train/#.png data/test/#.png",
        {
            "README.md": "x",
            "data/train/metadata.jsonl": table("", '{"file_name": "#.png", "label": "$"}'),
            "data/test/metadata.csv": table("file_name,label,text", "#.png,$,a picture", "bbbb"),
        },
        {"train": AB, "test": {"b": 4}},
    ),
    "Roboflow": (
        "train/#.jpg valid/#.jpg",
        {f"{s}/_classes.csv": table("filename, a, b", "#.jpg, 0, 1") for s in ("train", "valid")},
        {"train": {"b": 4}, "valid": {"b": 4}},
    ),
    "captions beside images": ("#.jpg", {"0.txt": "1.jpg is better"}, {"all": BARE}),
    "arrays beside images": ("a/#.jpg b/#.jpg a/#.npy labels.npy", {}, {"all": FOUR}),
    "a few labels in a pool": (
        "#.jpg 1#.jpg 2#.jpg",
        {"chosen.csv": table("path,label", "#.jpg,$", ["a", "b", "", "a"])},
        {"all": {"a": 2, "b": 1}, "unlabelled": {None: 9}},
    ),
    "a selection": ("a/#.jpg b/#.jpg", {"train_small.txt": "a/0.jpg"}, {"all": FOUR}),
    "a camera's folders": ("2024-01-0#/a.jpg", {}, {"all": BARE}),
}


@pytest.mark.parametrize("name", SETS)
def test_a_well_known_layout_reads_rightly_or_names_the_key(tmp_path, name):
    images, tables, expected, *stated = SETS[name]
    root, columns = build(tmp_path, images, tables), None
    if stated and isinstance(stated[0], str):
        root = root / stated[0]
    elif stated:
        columns = stated[0]
        try:
            said = " ".join(open_dataset(root, DataSettings()).notes)
        except SelfsupError as error:
            said = str(error)
        assert "data.columns=dict(" in said
    assert counts(root, columns=columns) == expected


def test_stated_labels_go_before_masks_as_in_oxford_pets(tmp_path):
    lists = {"trainval": table("", "a_# $ 1 2", "1212"), "test": table("", "b_# $ 2 3", "1112")}
    lists["list"] = "#Image CLASS-ID SPECIES BREED ID\n" + "".join(lists.values())
    images = "images/a_#.jpg images/b_#.jpg @annotations/trimaps/a_#.png"
    build(tmp_path, images, {f"annotations/{name}.txt": text for name, text in lists.items()})
    expected = {"train": {"1": 2, "2": 2}, "test": {"1": 3, "2": 1}}
    assert counts(tmp_path, columns=dict(path=0, label=1)) == expected


def test_patients_are_groups_and_not_classes(tmp_path):
    build(tmp_path, "patient0#/a.png patient0#/b.png", {"labels.csv": "file,label\n"})
    images = open_images(tmp_path)
    assert images.labels is None and len(set(images.groups)) == 4
    assert len(open_images(tmp_path, DataSettings(columns=dict(label=".."))).classes) == 4


def test_a_group_on_both_sides_of_given_splits_is_a_problem(tmp_path):
    tables = {f"{s}.csv": table("file,label,who", f"{s}#.png,$,#") for s in ("train", "val")}
    report = check(build(tmp_path, "train#.png val#.png", tables), columns=dict(group="who"))
    assert any("4 image(s) of val are in a group" in problem for problem in report["problems"])


def test_what_is_unclear_is_refused_for_training_but_not_for_prediction(tmp_path):
    build(
        tmp_path,
        "images/#.png",
        {f"labels/{n}.txt": "0.png" for n in ("train1", "train2", "test1")},
    )
    with pytest.raises(SelfsupError, match=r"train1\.txt, .*train2\.txt.*ImageList"):
        open_splits(DataSettings(source=tmp_path))
    assert len(open_images(tmp_path)) == 4
    with pytest.raises(SelfsupError, match=r"No table .* \['kind'\]"):
        open_splits(DataSettings(source=tmp_path, columns=dict(label="kind")))


def test_a_table_that_nothing_calls_labels_is_refused_until_it_is_stated(tmp_path):
    build(tmp_path, "images/#.png", {"cameras.csv": table("file,make", "#.png,$")})
    with pytest.raises(SelfsupError, match=r"data.columns=dict\(label='make'\)"):
        counts(tmp_path)
    assert counts(tmp_path, columns=dict(label=None)) == {"all": BARE}
    assert counts(tmp_path, columns=dict(label="make")) == {"all": AB}


def test_two_lists_of_one_split_are_not_ranked(tmp_path):
    lists = {"train.txt": table("", "#.png"), "train_2.csv": table("file,label", "#.png,$")}
    with pytest.raises(SelfsupError, match=r"Several lists could be the train split.*ImageList"):
        counts(build(tmp_path, "images/#.png", lists))
    assert counts(tmp_path, columns=dict(label="label")) == {"train": AB}


def test_a_name_that_two_files_have_is_not_guessed(tmp_path):
    build(tmp_path, "jpg/t#.jpg tif/t#.tif", {"tags.csv": table("image_name,tags", "t#,$")})
    with pytest.raises(SelfsupError, match=r"could be jpg/t0\.jpg or tif/t0\.tif.*root='FOLDER'"):
        open_images(tmp_path / "tags.csv")
    source = dict(type="ImageList", path=str(tmp_path / "tags.csv"), root=str(tmp_path / "tif"))
    assert paths(open_images(source), tmp_path)[0] == "tif/t0.tif"


def test_columns_may_be_about_the_labelled_set_alone(tmp_path):
    build(tmp_path, "pool/#.png few/#.png", {"few/t.csv": table("f,kind,x", "#.png,$,7#")})
    keys = dict(val_source=tmp_path / "few/t.csv", columns=dict(label="kind"))
    splits = open_splits(DataSettings(source=tmp_path / "pool", **keys))
    assert (len(splits.train), splits.bank.classes) == (4, ("a", "b"))


def test_names_that_are_not_utf8(tmp_path):
    report = check(build(tmp_path, "caf\udce9/\udcff#.png th\udce9/#.png"))
    assert report["classes"] == ["caf\\xe9", "th\\xe9"] and not report["unreadable"]


FILES = st.dictionaries(
    st.tuples(
        st.sampled_from(["", "", "set/"]),
        st.sampled_from(["", "train/", "train/", "val/", "test/", "images/", "extra/"]),
        st.sampled_from(["", "cat/", "cat/", "dog/", "masks/", "patient1/", ".cache/"]),
        st.sampled_from(["1", "2", "3", "1_mask"]),
        st.sampled_from([".png", ".png", ".jpg", ".txt", ".npy", ".psd"]),
    ).map("".join),
    st.sampled_from(["x", "y", ""]),
    min_size=3,
    max_size=14,
)
TABLES = st.dictionaries(
    st.sampled_from(["labels.csv", "train.csv", "meta/test.txt", "val.csv", "notes.tsv"]),
    st.tuples(st.sampled_from(["file,label", "file", "file,kind,age"]), st.integers(1, 3)),
    max_size=3,
)


@settings(max_examples=150, phases=[Phase.generate])  # shrinking would take minutes
@given(FILES, TABLES)
def test_nothing_is_dropped_or_relabelled_without_a_note(tmp_path_factory, files, tables):
    root = build(tmp_path_factory.mktemp("layout"), " ".join(files))
    pictures = [name for name in files if name.endswith((".png", ".jpg")) and ".cache" not in name]
    for name, (header, step) in tables.items():
        rows = [[path, files[path], "7"][: header.count(",") + 1] for path in pictures[::step]]
        build(root, "", {name: "\n".join([header, *map(",".join, rows)])})
    try:
        report, layout = check(root), open_dataset(root, DataSettings())
    except SelfsupError as error:
        assert str(root) in str(error)
        return
    used = {
        os.path.relpath(path, root): label
        for images in layout.splits.values()
        for path, label in zip(paths(images), labels_of(images))
    }
    said = " ".join([*report["notes"], *report["problems"]])
    left = [os.path.relpath(p, root) for own in report["files"]["unused"].values() for p in own]
    hidden = {name for name in files if ".cache" in name}
    on_disk = len({*files, *tables} - hidden) + sum(name.endswith(".cache") for name in left)
    assert sum(report["files"]["used"].values()) + len(left) == on_disk
    assert not set(left) & set(used)
    if set(left) & set(pictures):
        assert any(words in said for words in ("not used", "Not used", "eft out", "no image"))
    assert all(name in said for name in set(left) & set(tables))
    for name, label in used.items():
        assert label in (None, files[name], *name.split("/")[:-1])
