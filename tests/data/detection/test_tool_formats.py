"""CSV files of boxes, LabelMe and CVAT, against the same scenes as the other formats."""

import base64
import io
import json
from collections import Counter

import numpy as np
import pytest
from PIL import Image, ImageDraw
from pycocotools import mask as coco_mask

from selfsup.api.check import check
from selfsup.data.opening import open_splits
from selfsup.data.settings import DataSettings
from selfsup.data.targets import shapes as masks
from selfsup.errors import SelfsupError
from tests.data.detection.test_readers import ROBOFLOW, TRAIN, VAL, assert_holds
from tests.detection_sets import CLASSES, scenes, write, write_picture
from tests.opened_sets import is_detection_set, open_detection, open_masks


def pictures(folder, found, stem="img"):
    for n, objects in enumerate(found):
        write_picture(folder / f"{stem}{n}.png", objects)
    return [(f"{stem}{n}", objects) for n, objects in enumerate(found)]


def rows(images, form, **extra):
    return "".join(
        form.format(n=name, c=CLASSES[label], a=a, b=b, r=r, d=d, w=r - a, h=d - b, **extra) + "\n"
        for name, objects in images
        for label, (a, b, r, d) in objects
    )


def tensorflow_csv(root):
    for split, found in ROBOFLOW:
        text = rows(pictures(root / split, found), "{n}.png,64,48,{c},{a},{b},{r},{d}")
        header = "filename,width,height,class,xmin,ymin,xmax,ymax\n"
        write(root / split / "_annotations.csv", header + text)


def retinanet_csv(root):
    for split, found in ROBOFLOW:
        text = rows(pictures(root / "images", found, split), "images/{n}.png,{a},{b},{r},{d},{c}")
        write(root / f"{split}.csv", text)


def kaggle_csv(root):
    text = "image_id;bbox;kind;split\n"
    for split, found in ROBOFLOW:
        images = pictures(root / "images", found, split)
        text += rows(images, "{n};[{a}, {b}, {w}, {h}];{c};{s}", s=split)
    write(root / "boxes.csv", text)


def labelme(root):
    for split, found in ROBOFLOW:
        for name, objects in pictures(root / split, found):
            shapes = [
                dict(label=CLASSES[label], points=[[r, b], [a, d]], shape_type="rectangle")
                for label, (a, b, r, d) in objects
            ]
            content = dict(shapes=shapes, imagePath="..\\old.png", imageData=None)
            write(root / split / f"{name}.json", json.dumps(content))


def cvat(root):
    text = '<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n  <version>1.1</version>'
    for subset, found in (("Train", TRAIN), ("Validation", VAL)):
        for image in pictures(root / "images" / subset, found):
            text += f'<image name="{image[0]}.png" subset="{subset}" width="64" height="48">'
            text += rows([image], '<box label="{c}" xtl="{a}" ytl="{b}" xbr="{r}" ybr="{d}"/>')
            text += "</image>"
    write(root / "annotations.xml", text + "</annotations>")


@pytest.mark.parametrize("layout", [tensorflow_csv, retinanet_csv, kaggle_csv, labelme, cvat])
def test_layouts(layout, tmp_path):
    layout(tmp_path / "unzipped")
    assert_holds(open_detection(tmp_path, "train"), TRAIN)
    assert_holds(open_detection(tmp_path), VAL)
    report = check(tmp_path)
    assert report["problems"] == [] and report["files"]["unused"] == {}


def test_stated_box_columns_and_groups(tmp_path):
    images = pictures(tmp_path, found := scenes(8))
    text = "".join(
        rows([image], "{n}.png,{c},{a},{b},{r},{d},{g}", g=n // 4) for n, image in enumerate(images)
    )
    path = write(tmp_path / "t.csv", "f,what,p,q,r,s,site\n" + text)
    settings = DataSettings(columns=dict(label="what", box=list("pqrs"), group="site"))
    assert_holds(open_detection(path, "all", settings), found)
    assert len({int(name[3:]) // 4 for name in open_detection(path, None, settings).image_ids}) == 1
    assert len(open_detection(path, None, settings)) == 4


def test_shares_blank_rows_and_mistakes_in_a_table(tmp_path):
    pictures(tmp_path, scenes(3))
    header = "ImageID,LabelName,XMin,XMax,YMin,YMax\n"
    path = write(tmp_path / "t.csv", header + "img0,a,0.25,0.5,0,0.5\nimg1,,,,,\n")
    found = open_detection(path, "all")
    assert [image.boxes.tolist() for image in found.images] == [[[16, 0, 32, 24]], []]
    assert found.unlabelled == (str(tmp_path / "img2.png"),)
    for text, message in {
        header + "img0,a,1,2,3,4\nimg1,a,1,x,3,4": "line 3: a box needs four numbers",
        header + "img0,oak,1,2,3,4\nimg0,Oak,1,2,3,4": "line 3: 'Oak' is nearly the same",
        header + "img0,,1,2,3,4": "line 2: this box has no label",
        "file,class,x,y,w,h\n" + "img0.png,a,.5,.5,.2,.2\n" * 2: "centres or corners",
    }.items():
        with pytest.raises(SelfsupError, match=message):
            open_detection(write(path, text), "all")


def test_tables_of_one_label_an_image_stay_so(tmp_path):
    pictures(tmp_path / "cat", scenes(2)), pictures(tmp_path / "dog", scenes(2))
    text = "".join(f"{c}/img{n}.png,{c},1,2,9,9\n" for c in ("cat", "dog") for n in (0, 1))
    tiles = write(tmp_path / "tiles.csv", "file,label,x,y,width,height\n" + text)
    boxes = write(tmp_path / "boxes.csv", "file,label,xmin,ymin,xmax,ymax\n" + text)
    assert list(map(is_detection_set, (tmp_path, tiles, boxes))) == [False, False, True]
    splits = open_splits(DataSettings(source=boxes, columns=dict(box=None)))
    assert splits.bank.classes == ("cat", "dog")


def test_labelme_shapes(tmp_path):
    pictures(tmp_path, [[]])
    shapes = [
        dict(label="a", points=[[0, 0], [8, 0], [8, 8]], group_id=1),
        dict(label="a", points=[[20, 0], [28, 0], [28, 8]], group_id=1, shape_type="polygon"),
        dict(label="b", points=[[30, 30], [33, 34]], shape_type="circle"),
        dict(label="c", points=[[1, 1]], shape_type="point"),
    ]
    write(tmp_path / "img0.json", json.dumps(dict(shapes=shapes, imagePath="img0.png")))
    found = open_detection(tmp_path, "all")
    np.testing.assert_allclose(found.images[0].boxes, [[0, 0, 28, 8], [25, 25, 35, 35]])
    np.testing.assert_allclose(found.images[0].areas, [64, 25 * np.pi], rtol=0.01)
    assert found.classes == ("a", "b") and "1 point shape(s) are no boxes." in found.notes
    write(tmp_path / "img0.json", json.dumps(dict(shapes=[dict(label="a")], imagePath="x")))
    with pytest.raises(SelfsupError, match=r"img0\.json .* lacks 'points'"):
        open_detection(tmp_path, "all")


def test_cvat_shapes_and_tracks(tmp_path):
    write_picture(tmp_path / "images/frame_000003.PNG", [])
    shapes = (
        '<box frame="3" xtl="10" ytl="20" xbr="30" ybr="24" rotation="90"/>'
        '<mask frame="3" rle="1, 2, 2, 1" left="4" top="5" width="3" height="2"/>'
        '<polygon frame="3" points="1,1;9,1;9,5"/>'
        '<box frame="4" outside="1" xtl="0" ytl="0" xbr="5" ybr="5"/>'
    )
    write(tmp_path / "a.xml", f'<annotations><track label="car">{shapes}</track></annotations>')
    (image,) = open_detection(tmp_path / "a.xml", "all").images
    np.testing.assert_allclose(image.boxes, [[18, 12, 22, 32], [5, 5, 7, 7], [1, 1, 9, 5]])
    drawn = coco_mask.decode(masks.to_rle(image.masks[1], image.boxes[1], image.size))
    assert drawn[5:7, 4:7].tolist() == [[0, 1, 1], [0, 0, 1]] and drawn.sum() == 3


def square(label, low, high):
    return dict(label=label, points=[[low, low], [high, low], [high, high], [low, high]])


def drawn(root, shapes=None, **more):
    """The pixels of each class in the mask of one image, by LabelMe's `shapes` if given."""
    if shapes is not None:
        pictures(root, [[]])
        content = dict(shapes=shapes, imagePath="img0.png", **more)
        write(root / "img0.json", json.dumps(content, indent=2))
    images = open_masks(root).splits["all"]
    return Counter(np.array([*images.classes, "ignored"])[images.masks.mask(0)].ravel().tolist())


def test_labelme_draws_in_order_and_has_reserved_names(tmp_path):
    found = drawn(tmp_path, [square("below", 0, 20), square("above", 10, 40)])
    assert (found["below"], found["above"]) == (300, 900)
    shapes = [square("ring", 0, 30), square("_background_", 10, 20), square("__ignore__", 30, 40)]
    assert drawn(tmp_path, shapes) == dict(ring=800, ignored=100, background=64 * 48 - 900)
    report = check(tmp_path)
    assert (report["classes"], report["splits"]["all"]["boxes"]) == (["ring"], 1)


def test_labelme_bitmaps_and_strokes(tmp_path):
    Image.fromarray(np.eye(40, dtype=bool)).save(file := io.BytesIO(), "PNG")
    text = base64.b64encode(file.getvalue()).decode()
    brush = dict(label="crack", points=[[20, 4], [59, 43]], shape_type="mask", mask=text)
    assert drawn(tmp_path, [brush])["crack"] == 40
    assert open_detection(tmp_path, "all").images[0].boxes.tolist() == [[20, 4, 60, 44]]
    line, canvas = [(3, 5), (30, 20), (70, 22)], Image.new("1", (64, 48))
    ImageDraw.Draw(canvas).line(line, 1, 10)  # as LabelMe's shape_to_mask does
    stroke = dict(label="vein", points=line, shape_type="linestrip")
    assert drawn(tmp_path, [stroke])["vein"] == np.sum(canvas)


def test_labelme_with_many_points_and_an_embedded_image(tmp_path):
    turn = np.linspace(0, 6.2, 30)
    cell = dict(label="cell", points=(np.c_[np.cos(turn), np.sin(turn)] * 20 + 24).tolist())
    assert drawn(tmp_path, [cell] * 40, imageData="A" * 200_000)["cell"] > 1200
    assert check(tmp_path)["splits"]["all"]["masks"] == 40


def test_cvat_draws_by_z_order_and_names_frames_without_an_extension(tmp_path):
    write_picture(tmp_path / "images/frame_000000.PNG", [])
    shapes = (
        '<polygon label="above" z_order="2" points="10,10;40,10;40,40;10,40"/>'
        '<polygon label="below" z_order="-1" points="0,0;20,0;20,20;0,20"/>'
    )
    image = f'<image name="frame_000000" width="64" height="48">{shapes}</image>'
    write(tmp_path / "annotations.xml", f"<annotations>{image}</annotations>")
    assert drawn(tmp_path) == dict(above=900, below=300, background=64 * 48 - 1200)
