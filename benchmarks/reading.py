"""Tables, Parquet and video at one size and at ten times that: is time linear and memory flat?

    python benchmarks/reading.py [--images 2000] [--json FILE]

The method is that of scaling.py. Tables have five times as many rows as there are images.
"""

from __future__ import annotations

import argparse
import io
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from scaling import epoch, measure

from selfsup.console import logger
from selfsup.data.opening import open_images, open_splits
from selfsup.data.settings import DataSettings
from selfsup.storage.atomic import write_json

ROWS_PER_FILE = 1000
SECONDS_PER_VIDEO = 50


def pictures(count: int) -> list[Image.Image]:
    coarse = np.random.default_rng(0).integers(0, 256, (count, 9, 12, 3), dtype=np.uint8)
    return [Image.fromarray(each).resize((128, 96)) for each in coarse]


def write_tables(root: Path, rows: int) -> None:
    """Empty files do, since indexing opens none. There is a tag for every five rows."""
    for part in range(4):
        (root / f"images_{part}").mkdir(parents=True)
    tags = np.random.default_rng(0).integers(0, rows // 5, (rows, 3))
    with open(root / "labels.csv", "w") as table:
        table.write("file,tags\n")
        for row in range(rows):
            (root / f"images_{row % 4}/{row}.jpg").touch()
            table.write(f"{row}.jpg,{' '.join(f't{tag}' for tag in tags[row])}\n")


def write_parquet(root: Path, count: int) -> None:
    root.mkdir()
    jpegs = []
    for picture in pictures(100):
        picture.save(buffer := io.BytesIO(), "JPEG")
        jpegs.append(buffer.getvalue())
    for start in range(0, count, ROWS_PER_FILE):
        rows = range(start, min(start + ROWS_PER_FILE, count))
        images = [{"bytes": jpegs[row % 100], "path": f"{row}.jpg"} for row in rows]
        table = pa.table({"image": images, "label": [row % 10 for row in rows]})
        pq.write_table(table, root / f"{start:09}.parquet", row_group_size=100)


def write_videos(root: Path, frames: int) -> None:
    root.mkdir()
    with av.open(str(root / "0.mp4"), "w") as video:
        stream = video.add_stream("libx264", rate=10)
        stream.width, stream.height, stream.gop_size = 128, 96, 25
        for picture in pictures(10 * SECONDS_PER_VIDEO):
            video.mux(stream.encode(av.VideoFrame.from_image(picture)))
        video.mux(stream.encode())
    for number in range(1, frames // SECONDS_PER_VIDEO):
        shutil.copy(root / "0.mp4", root / f"{number}.mp4")


STEPS: dict[str, Callable[[Path], object]] = {
    "join folders with a table of tags, and split": lambda root: open_splits(
        DataSettings(source=str(root / "tables"))
    ),
    "index and unpack Parquet": lambda root: open_images(root / "parquet"),
    "shuffled epoch from Parquet": lambda root: epoch(root / "parquet"),
    "index videos, and a shuffled epoch": lambda root: epoch(root / "videos"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=int, default=2000, help="the smaller of the two sizes")
    parser.add_argument("--json", metavar="FILE")
    options = parser.parse_args()
    logger.setLevel("WARNING")
    results: dict[str, list[dict[str, float]]] = {name: [] for name in STEPS}
    for count in (options.images, 10 * options.images):
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["SELFSUP_CACHE"] = f"{scratch}/cache"
            write_tables(Path(scratch, "tables"), 5 * count)
            write_parquet(Path(scratch, "parquet"), count)
            write_videos(Path(scratch, "videos"), count // 10)
            for name, step in STEPS.items():
                results[name].append(measure(step, Path(scratch)))
    print("| Step | CPU s | CPU s, ten times | Ratio | MB | MB, ten times |\n" + "|---" * 6 + "|")
    for name, result in results.items():
        (cpu1, mb1), (cpu10, mb10) = ((r["cpu_seconds"], r["memory_mb"]) for r in result)
        print(
            f"| {name} | {cpu1:.2f} | {cpu10:.2f} | {cpu10 / cpu1:.1f} | {mb1:.0f} | {mb10:.0f} |"
        )
    if options.json:
        write_json(options.json, results)


if __name__ == "__main__":
    main()
