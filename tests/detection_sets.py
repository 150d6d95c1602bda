"""Small generated detection sets, written in each format."""

import json
import os
import zlib
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

CLASSES = ("blue", "red")
CATEGORY_IDS = (3, 7)
SIZE = (64, 48)
TINY_BACKBONE = dict(type="convnet", widths=(8, 16, 16, 16))


def scenes(count, seed=0, size=SIZE):
    """For each image, [(label, (x1, y1, x2, y2))]: a box in its left half and one in its right."""
    generator, (width, height) = np.random.default_rng(seed), size
    found = []
    for _ in range(count):
        objects = []
        for half, label in enumerate(generator.permutation(2).tolist()):
            w, h = generator.integers(16, 27, 2).tolist()
            x = half * width // 2 + int(generator.integers(1, width // 2 - w))
            y = int(generator.integers(1, height - h))
            objects.append((label, (x, y, x + w, y + h)))
        found.append(objects)
    return found


def write_picture(path, objects, size=SIZE):
    picture = Image.new("RGB", size, (110, 110, 110))
    if not objects:  # so that it is no copy of another empty picture
        name = "/".join(Path(path).parts[-2:])
        picture.putpixel((0, 0), tuple(zlib.crc32(os.fsencode(name)).to_bytes(4, "big")[:3]))
    for label, (x1, y1, x2, y2) in objects:
        ImageDraw.Draw(picture).rectangle((x1, y1, x2 - 1, y2 - 1), fill=CLASSES[label])
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    picture.save(path)


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")
    return path


def coco_content(found, prefix="", stem="img"):
    images, annotations = [], []
    for index, objects in enumerate(found):
        name = f"{prefix}{stem}{index}.png"
        images.append(dict(id=10 * index, file_name=name, width=SIZE[0], height=SIZE[1]))
        for label, (x1, y1, x2, y2) in objects:
            annotations.append(
                dict(
                    id=len(annotations),
                    image_id=10 * index,
                    category_id=CATEGORY_IDS[label],
                    bbox=[x1, y1, x2 - x1, y2 - y1],
                    segmentation=[[x1, y1, x2, y1, x2, y2, x1, y2]],
                )
            )
    categories = [dict(id=number, name=name) for number, name in zip(CATEGORY_IDS, CLASSES)]
    return dict(images=images, annotations=annotations, categories=categories)


def write_coco(file, folder, found, prefix="", stem="img", edit=None):
    for index, objects in enumerate(found):
        write_picture(folder / f"{stem}{index}.png", objects)
    content = coco_content(found, prefix, stem)
    if edit:
        edit(content)
    return write(file, json.dumps(content))


def coco_set(root, train=8, val=5):
    """The official layout. The last image of each split has no objects."""
    for seed, (split, count) in enumerate((("train", train), ("val", val))):
        file = root / "annotations" / f"instances_{split}2017.json"
        write_coco(file, root / f"{split}2017", [*scenes(count - 1, seed), []])
    return root


def voc_xml(objects, name="img.png", size=SIZE, extra=""):
    boxes = "".join(
        f"<object><name>{CLASSES[label]}</name>{extra}<bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
        for label, (x1, y1, x2, y2) in objects
    )
    return (
        f"<annotation>\n<filename>{name}</filename>\n"
        f"<size><width>{size[0]}</width><height>{size[1]}</height></size>\n{boxes}</annotation>\n"
    )


def write_voc(labels, folder, found, stem="img"):
    for index, objects in enumerate(found):
        write_picture(folder / f"{stem}{index}.png", objects)
        write(labels / f"{stem}{index}.xml", voc_xml(objects, f"{stem}{index}.png"))


def write_yolo(labels, folder, found, stem="img"):
    width, height = SIZE
    for index, objects in enumerate(found):
        write_picture(folder / f"{stem}{index}.png", objects)
        lines = (
            f"{label} {(x1 + x2) / 2 / width} {(y1 + y2) / 2 / height} "
            f"{(x2 - x1) / width} {(y2 - y1) / height}\n"
            for label, (x1, y1, x2, y2) in objects
        )
        write(labels / f"{stem}{index}.txt", "".join(lines))


def tiny_options(**more):
    """`cfg_options` that make a light detection recipe tiny."""
    return {
        "model.backbone": TINY_BACKBONE,
        "model.channels": 64,
        "model.strides": (8, 16),
        "data.image_size": 64,
        "train_dataloader.num_workers": 0,
        "report": False,
        **more,
    }
