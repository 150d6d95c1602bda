"""What `load_model` costs for one image, over the bare runtime and its preprocessing.

    python benchmarks/calling.py PICTURE.jpg MODEL.onnx...

The bare side is what a careful user would write: Pillow or OpenCV to resize, NumPy to normalise,
and one `session.run`. It stops at the raw outputs. Both sides share one session on one thread, take
turns, and are timed by CPU time. Exits with 1 if a ratio is over 1.2.
"""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image
from rows import show_rows

from selfsup.api.load_model import TrainedModel
from selfsup.data.settings import DataSettings
from selfsup.deploy.onnx_model import OnnxModel

LARGEST_RATIO = 1.2


def bare_runner(session, info):
    size, divisor = info["image_size"], info.get("size_divisor", 1)
    offset, spread = (255 * np.float32(info[key]).reshape(3, 1, 1) for key in ("mean", "std"))

    def run(image):
        if isinstance(image, Path):
            image = Image.open(image)
            if info["kind"] == "classifier":
                image.draft(None, (size, size))
        if info["kind"] == "classifier":
            image = image if isinstance(image, Image.Image) else Image.fromarray(image)
            pixels = np.asarray(image.resize((size, size), Image.Resampling.BILINEAR))
        else:
            pixels = np.asarray(image)
            by = size / max(pixels.shape)
            by = min(by, 1) if info["kind"] == "segmenter" else by
            how = cv2.INTER_AREA if info["kind"] == "detector" else cv2.INTER_LINEAR
            pixels = cv2.resize(pixels, None, fx=by, fy=by, interpolation=how)
        height, width = pixels.shape[:2]
        batch = np.zeros((1, 3, height + -height % divisor, width + -width % divisor), np.float32)
        batch[0, :, :height, :width] = (pixels.transpose(2, 0, 1).copy() - offset) / spread
        return session.run(None, {"images": batch})

    return run


def median_milliseconds(functions, image, seconds):
    """The functions take turns, so that drift hits them alike."""
    times, end = [[] for _ in functions], time.process_time() + seconds
    while time.process_time() < end or len(times[0]) < 8:
        for function, own in zip(functions, times):
            start = time.process_time()
            function(image)
            own.append(1000 * (time.process_time() - start))
    return [statistics.median(own[2:]) for own in times]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("picture", type=Path)
    parser.add_argument("models", nargs="+", help="exports; a segmenter's scale must be `fit`")
    parser.add_argument("--seconds", type=float, default=2, help="for each row")
    parser.add_argument("--json", metavar="FILE")
    options = parser.parse_args()
    cv2.setNumThreads(1)
    torch.set_num_threads(1)
    picture = Image.open(options.picture).convert("RGB")
    images = {"array": np.array(picture), "Pillow": picture, "path": options.picture}
    rows = []
    for path in options.models:
        exported, info = OnnxModel(path, threads=1), json.loads(Path(f"{path}.json").read_text())
        sides = (
            TrainedModel(exported, DataSettings(), {}),
            bare_runner(exported.runtime.session, info),
        )
        for name, image in images.items():
            ours, bare = median_milliseconds(sides, image, options.seconds)
            row = {"model": info["kind"], "size": info["image_size"], "image": name}
            rows.append(row | {"load_model, ms": ours, "bare, ms": bare, "ratio": ours / bare})
    show_rows(rows, options.json)
    return int(any(row["ratio"] > LARGEST_RATIO for row in rows))


if __name__ == "__main__":
    sys.exit(main())
