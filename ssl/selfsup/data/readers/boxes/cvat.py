"""CVAT's own XML, "for images" and "for video"."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from selfsup.data.names import IMAGE_SUFFIXES, split_word
from selfsup.data.readers import files
from selfsup.data.readers.boxes.collected import Collected, ellipse, outlined, painted, written_by
from selfsup.data.readers.boxes.files import MOST_TRIED, Recognised, start_of
from selfsup.data.readers.boxes.xml_files import parse_xml
from selfsup.data.readers.texts import Texts
from selfsup.data.targets.boxes import Box, class_name
from selfsup.errors import SelfsupError

_MARKER = re.compile(r"<annotations>\s*<(version|meta|image|track)\b")
_ENDINGS = ("", ".PNG", ".png", ".jpg")

_Shape = tuple[Any, Element, str]  # the picture, the shape and its class


def _files(folder: Path) -> list[Path]:
    found = [folder] if folder.is_file() else files.files_in(folder, ".xml")[:MOST_TRIED]
    return [p for p in found if p.suffix.lower() == ".xml" and _MARKER.search(start_of(p))]


def find(path: Path, texts: Texts) -> Recognised | None:
    found = [(split_word(file.stem) if file != path else None, file) for file in _files(path)]
    for split, folders in () if found else files.split_folders(path).items():
        found += [(split, file) for folder in folders for file in _files(folder)]
    return Collected("cvat", partial(_collect, found, texts)).recognised() if found else None


def _collect(paths: list[tuple[str | None, Path]], texts: Texts, found: Collected) -> None:
    for split, path in paths:
        root = parse_xml(path, texts)
        shapes: list[_Shape] = []
        with written_by("CVAT", path):
            for image in root.findall("image"):
                name, subset = image.attrib["name"], image.get("subset", "")
                homes = [path.parent / n for n in (f"images/{subset}", "images", subset, "")]
                # The frames of a video are named without their extension.
                located = (files.locate(name + ending, homes) for ending in _ENDINGS)
                file = next(filter(None, located), homes[0] / name)
                size = int(image.get("width", 0)), int(image.get("height", 0))
                picture = found.picture(split or split_word(subset), file, size)
                shapes += [(picture, shape, shape.get("label", "")) for shape in image]
            shapes += _tracks(root, path, split, found)
            layers = []
            for picture, shape, name in shapes:
                for box in _object(shape, name, picture.size, found):
                    picture.boxes.append(box)
                    layers.append((int(shape.get("z_order", 0)), picture, class_name(name), box))
            for _, picture, name, box in sorted(layers, key=lambda layer: layer[0]):
                picture.layers.append((name, box))


def _tracks(root: Element, path: Path, split: str | None, found: Collected) -> Iterator[_Shape]:
    tracks = root.findall("track")
    if len({track.get("task_id") for track in tracks}) > 1:
        raise SelfsupError(f"{path} has tracks of several tasks. Export it as 'CVAT for images'.")
    pictures = files.files_in(path.parent, *IMAGE_SUFFIXES, deep=True) if tracks else []
    frames = files.by_stem(pictures)
    for track, shape in ((own, shape) for own in tracks for shape in own):
        if shape.get("outside") != "1":
            stem = f"frame_{int(shape.attrib['frame']):06}"
            if len(images := frames.get(stem, [])) != 1:
                raise SelfsupError(
                    f"{path} needs one image {stem}, and has {len(images)}. Export it with its "
                    "images, into a folder of its own."
                )
            yield found.picture(split, images[0], (0, 0)), shape, track.attrib["label"]


def _object(shape: Element, name: str, size: tuple[int, int], found: Collected) -> list[Box]:
    def numbers(*keys: str) -> np.ndarray:
        return np.array([re.split("[,;]", shape.attrib[key]) for key in keys], np.float64).ravel()

    if shape.tag not in ("box", "polygon", "ellipse", "mask"):
        found.skipped[shape.tag] += 1
        return []
    label, angle = found.label(name), np.radians(float(shape.get("rotation", 0)))
    if shape.tag == "mask":
        left, top, width, height = numbers("left", "top", "width", "height").astype(int).tolist()
        runs = numbers("rle").astype(int)
        if runs.sum() != width * height or width * height > size[0] * size[1] or runs.min() < 0:
            raise ValueError("a mask's runs do not fill its box")
        patch = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(height, width)
        return [painted(label, patch, left, top, size)]
    if shape.tag == "polygon":
        points = numbers("points").reshape(-1, 2)
    elif shape.tag == "ellipse":
        points = ellipse(numbers("cx", "cy"), numbers("rx", "ry"))
    else:
        x1, y1, x2, y2 = numbers("xtl", "ytl", "xbr", "ybr").tolist()
        if not angle:
            return [Box(label, (x1, y1, x2, y2))]
        points = np.array([(x1, y1), (x2, y1), (x2, y2), (x1, y2)])
    if angle:  # clockwise, about the centre
        turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        points = (points - points.mean(axis=0)) @ turn + points.mean(axis=0)
    return [outlined(label, [points], size)]
