import csv
import io
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from selfsup.data.dataset import Dataset
from selfsup.data.holdout import label_subset
from selfsup.data.opening import open_splits
from selfsup.data.readers.lists.read import read_stated_list
from selfsup.data.readers.lists.table import read_table
from selfsup.data.settings import DataSettings
from selfsup.data.targets import labels as tag_sets
from selfsup.errors import SelfsupError
from tests.data.pictures import class_names, paths, write_images

FILES = ["img/a.jpg", "img/my cat.jpg", "img/café.PNG"]
PLAIN = "img/a.jpg 10\nimg/my cat.jpg 3\nimg/café.PNG 10\n"
TABLE = "img/a.jpg,10\nimg/my cat.jpg,3\nimg/café.PNG,10\n"


def read_list(path, **keys):
    return read_stated_list(path, None, DataSettings(**keys))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    others = ["img/b.jpg", "img/c.jpg", "1 a.jpg", "x,y.jpg", "#1.jpg"]
    return write_images(tmp_path_factory.mktemp("lists"), FILES + others)


@pytest.fixture
def layout(root):
    def read(content, **options):
        path = root / "list.txt"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_list(str(path), **options)

    return read


@pytest.fixture
def read(layout):
    return lambda content: layout(content).splits["all"]


SAME = {
    "spaces": PLAIN,
    "tabs": TABLE.replace(",", "\t"),
    "tabs and spaces": "img/a.jpg\t10\nimg/my cat.jpg   3\nimg/café.PNG\t10",
    "commas": TABLE,
    "semicolons": TABLE.replace(",", ";"),
    "padded": TABLE.replace(",", " , ").replace("\n", " \xa0\n"),
    "trailing separators": TABLE.replace("\n", ",,\n") + ",,,\n",
    "blank lines": "\n\n" + PLAIN.replace("\n", "\n  \n"),
    "comments": "# my list\n" + PLAIN + "# img/b.jpg 4\n",
    "header": "path label\n" + PLAIN,
    "unknown header": "Datei;Klasse\n" + TABLE.replace(",", ";"),
    "title": 'My "pets, May\n\nFile Name,Class\n' + TABLE,
    "title without header": "Labels of my pets\n" + PLAIN,
    "count first": "3\n" + PLAIN,
    "excel separator": "sep=;\npath;label\n" + TABLE.replace(",", ";"),
    "repeated header": "path,label\n" + TABLE.replace("3\n", "3\npath,label\n"),
    "crlf": PLAIN.replace("\n", "\r\n"),
    "cr": PLAIN.replace("\n", "\r"),
    "quotes": '"img/a.jpg","10"\n"img/my cat.jpg","3"\n"img/café.PNG","10"\n',
    "quotes and spaces": "'img/a.jpg' 10\n\"img/my cat.jpg\" 3\nimg/café.PNG '10'\n",
    "backslashes": PLAIN.replace("img/", ".\\img\\"),
    "decimals": "img/a.jpg 10.0\nimg/my cat.jpg 03\nimg/café.PNG 1.000000e+01\n",
    "label first": "10,img/a.jpg\n3,img/my cat.jpg\n10,img/café.PNG\n",
    "pandas index": ",file,y\n0,img/a.jpg,10\n1,img/my cat.jpg,3\n2,img/café.PNG,10\n",
    "other columns": 'label,image,age,note\n10,img/a.jpg,1,"two\nlines"\n3,img/my cat.jpg,5\n'
    "10,img/café.PNG,7,x\n",
    **{
        encoding: ("path,label\r\n" + TABLE).encode(encoding)
        for encoding in ("utf-8-sig", "utf-16", "utf-32", "cp1252")
    },
}


@pytest.mark.parametrize("form", SAME)
def test_a_list_reads_the_same_however_it_is_saved(read, root, form):
    images = read(SAME[form])
    assert paths(images, root) == FILES
    assert images.classes == ("3", "10") and images.labels.tolist() == [1, 0, 1]
    assert images.load(2).shape == (16, 24, 3)


@pytest.mark.parametrize("header", ["", "filename\n", "My pictures\n"])
def test_no_labels(read, root, header):
    names = ["1 a.jpg", "x,y.jpg", "#1.jpg", *FILES]
    images = read(header + "\n".join(names))
    assert paths(images, root) == names and images.labels is None


def test_minus_one_everywhere_means_no_labels(read):
    assert read("img/a.jpg -1\nimg/b.jpg -1\n").labels is None


def test_class_names_may_hold_spaces_and_separators(read):
    assert class_names(read("img/a.jpg golden retriever\nimg/b.jpg cat\n")) == [
        "golden retriever",
        "cat",
    ]
    assert class_names(read('file,label\nimg/a.jpg,"tench, Tinca"\nimg/b.jpg,747\n')) == [
        "tench, Tinca",
        "747",
    ]


def test_absolute_paths_and_bare_ids(read, root, tmp_path):
    (tmp_path / "far.txt").write_text(f"{root}/img/a.jpg 1\n")
    assert paths(read_list(str(tmp_path / "far.txt")).splits["all"]) == [f"{root}/img/a.jpg"]
    for content in ("id,label\nimg/a,1\nimg/b,2\n", "img/a 1\nimg/b 2\n"):
        images = read(content)
        assert paths(images, root) == ["img/a.jpg", "img/b.jpg"]
        assert class_names(images) == ["1", "2"]


@pytest.mark.parametrize(
    ("content", "classes", "labels"),
    [
        ("img/a.jpg 1 0 -1\nimg/b.jpg 0 1 1\n", "012", [[1, 0, -1], [0, 1, 1]]),
        ("path x y z\nimg/a.jpg 1 0 -1\nimg/b.jpg 0 1 1\n", "xyz", [[1, 0, -1], [0, 1, 1]]),
        ("file;x;y;Remarks\nimg/a.jpg;1,0;0;ok\nimg/b.jpg;TRUE;1\n", "xy", [[1, 0], [1, 1]]),
        ("2\nx y\nimg/a.jpg -1 1\nimg/b.jpg 1 -1\n", "xy", [[0, 1], [1, 0]]),
        ("file,labels\nimg/a.jpg,y;x\nimg/b.jpg,\n", "xy", [[1, 1], [0, 0]]),
        (
            "file,label\nimg/a.jpg,y\nimg/b.jpg,x|y\nimg/c.jpg,x\n",
            "xy",
            [[0, 1], [1, 1], [1, 0]],
        ),
        ("file,tags\nimg/a.jpg,y\nimg/b.jpg,x y\n", "xy", [[0, 1], [1, 1]]),
    ],
)
def test_several_labels(read, content, classes, labels):
    images = read(content)
    assert images.classes == tuple(classes)
    assert images.labels.dtype == "int8" and images.labels.tolist() == labels


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("img/a.jpg 1\n\nimg/b.jpg\nimg/c.jpg 2\n", "line 3: this image has no label"),
        ("img/a.jpg 1\nimg/b.jpg -1\n", "line 2: this image has no label"),
        ("img/a.jpg,cat\nimg/b.jpg,#N/A\n", "line 2: this image has no label"),
        ("img/a.jpg\nimg/b.jpg\nimg/c.jpg 2\n", "line 3: .*more cells"),
        ("img/a.jpg 1\nimg/b.jpg 2.5\n", "line 2: the label '2.5'"),
        ("img/a.jpg;1\nimg/b.jpg;1.000\n", "line 2: the label '1.000'"),
        ("img/a.jpg 1\nimg/b.jpg 2\nimg/c.jpg l\n", "line 3: the label 'l' is not a number"),
        ("img/a.jpg cat\nimg/b.jpg Cat\n", "line 2: 'Cat' .* 'cat' on line 1"),
        ("img/a.jpg cat\nimg/b.jpg cat.\n", "line 2: 'cat.' .* 'cat' on line 1"),
        ("img/a.jpg 3 7\n", "line 1: cannot tell which of '3', '7'.*label=1"),
        ("10 img/a.jpg\n3 img/b.jpg\n", r"line 1: .*data.columns=dict\(path=1, label=0\)"),
        ("img/a.jpg red fox train\nimg/b.jpg cat val\n", "line 1: .*split.*data.columns"),
        ("image,species,x,y\nimg/a.jpg,oak,3,10\n", "line 2: .*path='image', label='species'"),
        ("image,patient_id\nimg/a.jpg,7\n", "line 2: .*data.columns"),
        ("f,labels\nimg/a.jpg,x\nimg/b.jpg,x y\nimg/c.jpg,y\n", "line 3: .*separator=' '"),
        ("f,target\nimg/a.jpg,16 0\n", "line 2: .*separator=' '"),
        ("f,x,y\nimg/a.jpg,1,\nimg/b.jpg,0,1\n", "line 2: '' is not 1.*data.columns"),
        ("f,label,usage\n" + "img/a.jpg,x,train\n" * 201 + "img/b.jpg,x,query", "val='query'"),
        ("img/a.jpg 3\nimg/b.jpg 3 7\n", "line 2: .*'3 7'"),
        ("img/a.jpg 1 0\nimg/b.jpg 1 0 1\n", "line 2: .*more cells"),
        ("f,x,y\nimg/a.jpg,NaN,0\nimg/b.jpg,1,0\n", "line 2: 'NaN' is not 1"),
        ("img/a.jpg,cat,12\nimg/b.jpg,dog,7\n", "line 1: cannot tell which of 'cat', '12'"),
        ("img/a.jpg,1\nimg/b.jpg,1\nx,y.jpg,2\n", "line 3: .*more cells.*Quote"),
        ("img/a.jpg 1\n“img/b.jpg” 2\n", "line 2: '“img/b.jpg”' is not an image"),
        ("img/a.jpg cat\nimg/b.jpg “cat”\n", "line 2: '“cat”' .* 'cat' on line 1"),
        ("```\nimg/a.jpg,1\nimg/b.jpg,2\n```\n", "line 4: '```' is not an image"),
        ('id,label\nimg/a,"cat\nimg/b,dog', "line 2: a quote"),
        ("id,label\nnowhere/a,1\n", "line 2: cannot find 'nowhere/a'.*root="),
        ("file,image\nimg/a.jpg,img/b.jpg\n", "line 2: cannot tell which cell .*path='file'"),
        ("img/a,1,0\nimg/b.jpg,0,1\n", "line 1: 'img/a' is not an image"),
        ("x,y.jpg\n", "line 1: cannot find 'y.jpg'"),
        ("img/a.jpg,1\nTotal,1\n", "line 2: 'Total' is not an image"),
        ("id,label\nimg/a,1\nid,label\nimg/b,2\nTotal,3\n", "line 5: 'Total' is not an image"),
        ("f,labels\nimg/a.jpg,cat;dog\nimg/b.jpg,Cat\n", "line 3: 'Cat' .* 'cat' on line 2"),
        ("img/a.jgp 1\nimg/b.jpg 2\n", "line 1: 'img/a.jgp' is not an image"),
        ('img/a.jpg,"cat\nimg/b.jpg,dog\nimg/c.jpg,dog\n', "line 1: a quote"),
        ("img/a.jpg 1\nimg/b.jpg 1\nimg/a.jpg 2\n", "line 3: .*another label on line 1.*separator"),
        ("f,label,split\nimg/a.jpg,1,train\nimg/b.jpg,1,dev2\n", "line 3: the split 'dev2'"),
        ("\nnowhere/a.jpg 1\n", "line 2: cannot find 'nowhere/a.jpg'.*root="),
        ("path,label\n", "has a header and no rows"),
        ("\n\n", "is empty"),
        (b"PK\x03\x04\0\0\0\0\0\0", "neither an image nor a text file"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_line(read, content, message):
    with pytest.raises(SelfsupError, match=rf"list\.txt.*{message}"):
        read(content)


def test_an_id_without_an_image_is_a_problem_even_in_the_first_row(layout):
    found = layout("id,breed\nimg/gone,x\nimg/a,y\nimg/lost,x\nimg/b,z\n")
    assert class_names(found.splits["all"]) == ["y", "z"]
    assert "2 row(s)" in found.faults[0] and "'img/gone' on line 2" in found.faults[0]


def test_a_repeated_image_is_kept_once(layout):
    found = layout("img/a.jpg 1\nimg/b.jpg 2\nimg/a.jpg 1\n")
    assert class_names(found.splits["all"]) == ["1", "2"] and "line 3" in found.notes[0]


def test_a_split_column(layout, root):
    rows = "split,file,label\nTrain,img/a.jpg,x\nvalidation,img/b.jpg,y\ntest,img/c.jpg,\n"
    splits = layout(rows).splits
    assert {name: paths(part, root) for name, part in splits.items()} == {
        "train": ["img/a.jpg"],
        "val": ["img/b.jpg"],
        "test": ["img/c.jpg"],
    }
    assert class_names(splits["val"]) == ["y"] and splits["test"].labels is None


@pytest.mark.parametrize(
    ("header", "train", "val", "labelled"),
    [
        ("file label split\n", '{} "red fox" train', "{} 3.0 val", True),
        ("", "{} train 'red fox'", "{} val 3", True),
        ("file,label,stage\n", "{},red fox,train", "{},3,validation", True),
        ("file,label,is_valid\n", "{},red fox,False", "{},3,True", True),
        ("", "{},train", "{},val", False),
        ("file,phase\n", "{},train", "{},val", False),
    ],
)
def test_a_split_is_never_taken_for_a_class(layout, root, header, train, val, labelled):
    found = layout(f"{header}{train.format('img/a.jpg')}\n{val.format('img/b.jpg')}\n")
    assert [paths(found.splits[name], root) for name in ("train", "val")] == [
        ["img/a.jpg"],
        ["img/b.jpg"],
    ]
    assert found.classes == ("3", "red fox") * labelled and not found.notes


@pytest.mark.parametrize(("title", "cell"), [("folder", "test"), ("is_valid", "True")])
def test_a_column_that_says_one_split_for_all_is_no_split(layout, title, cell):
    found = layout(f"file,label,{title}\nimg/a.jpg,x,{cell}\nimg/b.jpg,y,{cell}")
    assert list(found.splits) == ["all"] and "is not split" in found.notes[0]


@pytest.mark.parametrize(
    ("content", "columns", "expected"),
    [
        ("x img/a.jpg\ny img/b.jpg", dict(path=1, label=0), "xy"),
        ("x img/a.jpg 7\ny img/b.jpg 8", dict(path=1, label=0), "xy"),
        ("file,image\nimg/c.jpg,img/a.jpg\nimg/c.jpg,img/b.jpg", dict(path="image"), None),
        ("img/a.jpg 7 x 2\nimg/b.jpg 8 y 2", dict(label=2), "xy"),
        ("f,label,Tree Kind\nimg/a.jpg,1,x\nimg/b.jpg,1,y", dict(label="tree_kind"), "xy"),
        ("f,label\nimg/a.jpg,1\nimg/b.jpg,2", dict(label=None), None),
        ("f,k\nimg/a.jpg,16 0\nimg/b.jpg,0", dict(separator=" "), [[1, 1], [1, 0]]),
        ("f,k\nimg/a.jpg,x\nimg/b.jpg,y\nimg/a.jpg,y", dict(separator=";"), [[1, 1], [0, 1]]),
        ("f,k\nimg/a.jpg,\"['x y', 'z']\"\nimg/b.jpg,['z']", None, [[1, 1], [0, 1]]),
        ("f,x,y\nimg/a.jpg,1.0,\nimg/b.jpg,-1.0,0", dict(label=["x", "y"]), [[1, -1], [-1, 0]]),
        ("f,x,y\nimg/a.jpg,1,\nimg/b.jpg,,1", dict(label=["x", "y"]), [[1, 0], [0, 1]]),
        ("f,x,y\nimg/a.jpg,1,5\nimg/b.jpg,0,6", dict(label=["x"]), [[1], [0]]),
    ],
)
def test_stated_columns(layout, root, content, columns, expected):
    images = layout(content, columns=columns).splits["all"]
    assert paths(images, root) == ["img/a.jpg", "img/b.jpg"]
    if isinstance(expected, str):
        assert class_names(images) == list(expected)
    else:
        assert expected == (None if images.labels is None else images.labels.tolist())


def test_stated_splits_and_groups(layout, root):
    rows = "f,k,fold,who\nimg/a.jpg,x,0,ann\nimg/b.jpg,x,1,bo\nimg/c.jpg,y,2.0,bo"
    splits = layout(rows, columns=dict(label="k", split="fold", val=0, group="who")).splits
    assert paths(splits["val"], root) == ["img/a.jpg"] and len(splits["train"]) == 2
    assert len(set(splits["train"].groups) - set(splits["val"].groups)) == 1
    for columns, message in [
        (dict(label="whoo"), "no column 'whoo'.*Did you mean 'who'"),
        (dict(lable="k"), "no key 'lable'"),
        ("k", "must look like"),
    ]:
        with pytest.raises(SelfsupError, match=message):
            layout(rows, columns=columns)


def test_a_table_that_is_partly_filled_in_is_a_labelled_set(layout, root):
    rows = f'"path","label"\n"{root}/img/a.jpg",""\n"img/b.jpg","x"\n"img/c.jpg","y"\n'
    found = layout(rows)
    assert class_names(found.splits["all"]) == ["x", "y"] and "1 of 3" in found.notes[0]
    assert paths(found.splits["unlabelled"], root) == ["img/a.jpg"]
    assert layout('path,label\nimg/a.jpg,""\nimg/b.jpg,\n').splits["all"].labels is None
    assert class_names(layout("id,label\nimg/a,x\nimg/b\nimg/c\nimg/b").splits["all"]) == ["x"]
    held = layout("f,label,split\nimg/a.jpg,,val\nimg/b.jpg,x,val\nimg/c.jpg,x,train").splits
    assert {name: len(part) for name, part in held.items()} == {"train": 1, "val": 1}


def test_an_encoding_other_than_utf8_is_named_and_can_be_stated(layout):
    content = "file,label\nimg/a.jpg,кот\n".encode("cp1251")
    assert "as cp1252" in (note := layout(content).notes[0]) and "data.encoding" in note
    found = layout(content, encoding="cp1251")
    assert found.classes == ("кот",) and "as cp1251" in found.notes[0]
    assert layout("file,label\nimg/a.jpg,кот\n", encoding="cp1251").notes == []
    for text, encoding in (("img/a.jpg 、".encode("shift_jis"), None), (content, "klingon")):
        with pytest.raises(SelfsupError, match=r"data\.encoding"):
            layout(text, encoding=encoding)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_without_a_byte_order_mark_is_stated(layout, root, encoding):
    with pytest.raises(SelfsupError, match=r"list\.txt.*data\.encoding"):
        layout(TABLE.encode(encoding))
    assert paths(layout(TABLE.encode(encoding), encoding=encoding).splits["all"], root) == FILES


def test_utf8_goes_before_any_other_encoding(layout):
    for encoding in (None, "gbk"):
        found = layout("file,label\nimg/a.jpg,猫\nimg/b.jpg,犬\n", encoding=encoding)
        assert found.classes == ("犬", "猫")


def test_accents_as_macos_stores_them(tmp_path):
    write_images(tmp_path, ["the\u0301/cafe\u0301.png"])
    (tmp_path / "list.txt").write_bytes("thé/café.png 1".encode("cp1252"))
    assert read_list(str(tmp_path / "list.txt")).splits["all"].load(0).shape == (16, 24, 3)


def test_a_file_whose_name_is_not_utf8_is_not_guessed(tmp_path):
    write_images(tmp_path, ["caf\udce9.png"])
    (tmp_path / "list.txt").write_bytes("café.png 1".encode("cp1252"))
    with pytest.raises(SelfsupError, match=r"cannot find 'café\.png'"):
        read_list(str(tmp_path / "list.txt"))


@pytest.mark.parametrize("name", ["a.jpg", "a"])
@pytest.mark.parametrize("separator", ",;\t ")
def test_any_table_reads_to_a_header_and_numbered_rows(tmp_path, name, separator):
    text = f"Ages\n\nscan,age\n{name},2.5\n\n{name},40\n".replace(",", separator)
    (tmp_path / "ages.csv").write_text(text, "utf-8-sig")
    assert list(read_table(tmp_path / "ages.csv").records()) == [
        (4, {"scan": name, "age": "2.5"}),
        (6, {"scan": name, "age": "40"}),
    ]


def test_a_quoted_name_may_hold_a_separator(read, root):
    assert paths(read('"x,y.jpg"\n'), root) == ["x,y.jpg"]
    assert paths(read('"img/my cat"\nimg/a\n'), root) == ["img/my cat.jpg", "img/a.jpg"]


def test_many_tags_take_memory_only_where_they_are_given(tmp_path, monkeypatch):
    write_images(tmp_path, ["0.png"])
    rows = [f"{n}.png,t{n % 700} t{n * 7 % 300}" for n in range(3000)]
    (tmp_path / "tags.csv").write_text("\n".join(["file,tags", *rows]))
    dense = open_splits(DataSettings(source=tmp_path / "tags.csv"))
    monkeypatch.setattr(tag_sets, "_MOST_FLAGS", 1000)
    monkeypatch.setattr(tag_sets.TagSets, "__array__", None)
    sparse = open_splits(DataSettings(source=tmp_path / "tags.csv", max_pixels=10**6))
    assert sparse.bank.labels.rows.nnz <= 2 * len(sparse.bank)
    few = DataSettings(label_fraction=0.1)
    assert paths(label_subset(sparse.bank, few)) == paths(label_subset(dense.bank, few))
    for ours, theirs in ((sparse.bank, dense.bank), (sparse.queries, dense.queries)):
        assert paths(ours) == paths(theirs)
        assert (ours.labels[np.arange(len(ours))] == theirs.labels).all()


@pytest.mark.parametrize(
    "lists",
    [
        {"train.txt": "a.jpg cat train", "val.txt": "b.jpg cat val"},
        {"train.csv": "name,label,is_valid\na.jpg,cat,False\nb.jpg,cat,True"},
    ],
)
def test_lists_in_a_folder_may_state_their_splits(tmp_path, lists):
    write_images(tmp_path, ["a.jpg", "b.jpg"])
    for name, text in lists.items():
        (tmp_path / name).write_text(text)
    splits = open_splits(DataSettings(source=tmp_path))
    assert (paths(splits.queries, tmp_path), splits.bank.classes) == (["b.jpg"], ("cat",))


def test_trains_are_a_class_and_an_unused_column_is_named(layout):
    assert layout("img/a.jpg toy train\nimg/b.jpg train\n").classes == ("toy train", "train")
    assert layout("file,label,fold\nimg/a.jpg,x,1\n").notes[0].endswith("not used: fold.")


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("id,label", "{id},{label}"),
        ("", "{id} {label}"),
        ("id,image_id,label", "{row},{id},{label}"),
        (",scan,label", "{row},{id},{label}"),
        ("id,scan,label", None),
    ],
)
def test_labels_and_row_numbers_are_not_taken_for_numbered_images(tmp_path, header, row):
    write_images(tmp_path, [f"{number}.jpg" for number in range(6)])
    form = row or "{row},{id},{label}"
    rows = [form.format(row=place, id=5 - place, label=place % 2) for place in range(6)]
    (tmp_path / "list.csv").write_text("\n".join([header, *rows]))
    if row is None:
        with pytest.raises(SelfsupError, match="line 2: cannot tell which cell is the image"):
            read_list(str(tmp_path / "list.csv"))
        return
    images = read_list(str(tmp_path / "list.csv")).splits["all"]
    assert paths(images, tmp_path) == [f"{number}.jpg" for number in range(5, -1, -1)]
    assert class_names(images) == list("010101")


def test_a_split_may_happen_to_have_one_label_an_image(layout):
    splits = {
        "train": layout("file,labels\nimg/a.jpg,x;y\n").splits["all"],
        "val": layout("file,labels\nimg/b.jpg,y\nimg/c.jpg,x\n").splits["all"],
    }
    assert Dataset("lists", splits).splits["val"].labels.tolist() == [[0, 1], [1, 0]]
    with pytest.raises(SelfsupError, match="same way"):
        Dataset("lists", splits | {"val": layout("img/b.jpg z").splits["all"]})


def test_the_size_limit_is_checked_first(layout):
    with pytest.raises(SelfsupError, match="max_annotation_mb"):
        layout(PLAIN * 100, max_annotation_mb=0.001)


def test_imagenet_style_lists_beside_their_folders(tmp_path):
    write_images(tmp_path, ["train/n1/a.jpg", "train/n2/a.jpg", "val/a.jpg"])
    (tmp_path / "meta").mkdir()
    (tmp_path / "meta/train.txt").write_text("n1/a.jpg 0\nn2/a.jpg 1\n")
    (tmp_path / "meta/val.txt").write_text("a.jpg 1\n")
    splits = open_splits(DataSettings(source=str(tmp_path)))
    assert paths(splits.queries, tmp_path) == ["val/a.jpg"]
    assert splits.queries.labels.tolist() == [1] and splits.bank.labels.tolist() == [0, 1]


def test_a_config_may_name_the_root(root, tmp_path):
    (tmp_path / "pool.txt").write_text("a.jpg\nb.jpg\n")
    source = dict(type="ImageList", path=str(tmp_path / "pool.txt"), root=str(root / "img"))
    assert paths(open_splits(DataSettings(source=source)).train, root) == ["img/a.jpg", "img/b.jpg"]


WORDS = st.text('abé猫 ,;"#.', min_size=1, max_size=6).map(
    lambda s: "k" + " ".join(s.split()) + "z"
)


@given(
    rows=st.dictionaries(WORDS, WORDS, max_size=5),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    header=st.booleans(),
)
def test_whatever_the_csv_module_writes_reads_back(
    read, root, rows, delimiter, quoting, encoding, header
):
    table = [("img/a.jpg", "first"), *((f"{name}.png", label) for name, label in rows.items())]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting)
    writer.writerows([("image", "class")] * header + table)
    images = read(text.getvalue().encode(encoding))
    assert list(zip(paths(images, root), class_names(images))) == table


PIECES = ["img/a.jpg", "img/b.jpg", "label", "split", "1", "0", "x", *',;\t "\n\n#|']


@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=14), min_size=10, max_size=10))
def test_any_text_is_read_or_explained(layout, texts):
    for pieces in texts:
        try:
            found = layout("".join(pieces))
        except SelfsupError as error:
            assert "list.txt" in str(error)
        else:
            assert all(s.labels is None or len(s.labels) == len(s) for s in found.splits.values())


def test_reading_a_list_loads_no_torch():
    code = "import sys, selfsup.data.readers.lists.read, selfsup.data.pixels.resize\n"
    code += "sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
