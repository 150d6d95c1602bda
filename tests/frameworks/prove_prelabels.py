"""Pre-labels in Datumaro, which CVAT imports with, and in Label Studio's converter.

pip install datumaro label-studio-sdk
python tests/frameworks/prove_prelabels.py DETECTOR SEGMENTER THRESHOLD IMAGE...
"""

import json
import sys
import tempfile
from pathlib import Path
from urllib.parse import unquote

import datumaro
import numpy as np
from label_studio_sdk.converter.imports.coco import convert_coco_to_ls
from pycocotools import mask as coco_masks

import selfsup

COCO_FILE = "annotations/instances_default.json"
IMPORTERS = {"coco": "coco_instances", "voc": "voc", "yolo": "yolo"}


def in_datumaro(folder, importer):
    """For each image's stem, its annotations with their class names."""
    dataset = datumaro.Dataset.import_from(str(folder), importer)
    names = dataset.categories()[datumaro.AnnotationType.label]
    assert all(item.media.data is not None for item in dataset)
    if importer != "yolo":  # its YOLO export is Darknet's, which tests/data covers
        again = folder.with_name(f"{folder.name}-corrected")
        dataset.export(str(again), importer, save_media=True)
        found = selfsup.check(again)
        assert (found["images"], found["problems"]) == (len(dataset), []), found
    return {
        Path(item.id).name: [(names[each.label].name, each) for each in item.annotations]
        for item in dataset
    }


def in_label_studio(folder):
    """For each image's stem, the values of its regions."""
    tasks = folder.with_suffix(".json")
    convert_coco_to_ls(str(folder / COCO_FILE), str(tasks), image_root_url="/")
    return {
        Path(unquote(task["data"]["image"])).stem: [
            r["value"] for r in task["annotations"][0]["result"]
        ]
        for task in json.loads(tasks.read_text())
    }


def check_boxes(reader, format, found, expected):
    """`found` has (name, x1, y1, x2, y2) rows. VOC is in whole pixels."""
    assert found.keys() == expected.keys()
    for stem, result in expected.items():
        assert len(found[stem]) == len(result.boxes), stem
        for name, *box in found[stem]:
            gaps = abs(result.boxes[result.labels == name] - box).max(1)
            assert gaps.min() <= (1 if format == "voc" else 0.02), stem
    print(f"{reader}, {format}: the same {sum(map(len, found.values()))} boxes")


def check_masks(reader, format, found, expected):
    """`found` has (name, mask) pairs."""
    assert found.keys() == expected.keys()
    shares = []
    for stem, result in expected.items():
        mask = np.zeros_like(result.mask)
        for name, inside in found[stem]:
            mask[inside > 0] = result.classes.index(name)
        shares.append((mask == result.mask).mean())
    print(f"{reader}, {format}: {np.mean(shares):.2%} of the pixels agree")
    assert np.mean(shares) >= (1 if format == "voc" else 0.97)


def prove_detector(weights, threshold, images, out):
    results = selfsup.load_model(weights, threshold=threshold)(images)
    expected = {image.stem: result for image, result in zip(images, results)}
    sizes = {stem: np.tile(result.draw().size, 2) for stem, result in expected.items()}

    def corners(value, stem):
        x, y, width, height = (value[key] / 100 for key in ("x", "y", "width", "height"))
        return value["rectanglelabels"][0], *(sizes[stem] * (x, y, x + width, y + height))

    for format in IMPORTERS:
        folder = selfsup.predict(weights, images, out / format, format=format, threshold=threshold)
        read = in_datumaro(folder.path, IMPORTERS[format])
        found = {stem: [(name, *box.points) for name, box in own] for stem, own in read.items()}
        check_boxes("Datumaro", format, found, expected)
        if format == "coco":
            read = in_label_studio(folder.path)
            found = {stem: [corners(value, stem) for value in own] for stem, own in read.items()}
            check_boxes("Label Studio", format, found, expected)


def prove_segmenter(weights, images, out):
    expected = {image.stem: r for image, r in zip(images, selfsup.load_model(weights)(images))}

    def filled(points, stem, percent=False):
        shape = expected[stem].mask.shape
        points = np.array(points) * (np.divide(shape[::-1], 100) if percent else 1)
        return coco_masks.decode(coco_masks.frPyObjects([points.ravel().tolist()], *shape))[..., 0]

    voc, coco = (selfsup.predict(weights, images, out / f, format=f).path for f in ("voc", "coco"))
    found = {
        s: [(n, mask.image) for n, mask in own]
        for s, own in in_datumaro(voc, "voc_segmentation").items()
    }
    check_masks("Datumaro", "voc", found, expected)
    found = {
        stem: [(n, filled(each.points, stem)) for n, each in own if each.type.name == "polygon"]
        for stem, own in in_datumaro(coco, "coco_instances").items()
    }
    check_masks("Datumaro", "coco", found, expected)
    found = {
        stem: [
            (v["polygonlabels"][0], filled(v["points"], stem, True)) for v in own if "points" in v
        ]
        for stem, own in in_label_studio(coco).items()
    }
    check_masks("Label Studio", "coco", found, expected)


if __name__ == "__main__":
    detector, segmenter, threshold, *paths = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        prove_detector(detector, float(threshold), list(map(Path, paths)), Path(scratch, "boxes"))
        prove_segmenter(segmenter, list(map(Path, paths)), Path(scratch, "masks"))
