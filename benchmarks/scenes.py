"""Does reading a scene in tiles stay linear in time and flat in memory at ten times its size?

Writes two compressed 4-band 16-bit TIFFs, and reads every tile of each once, in a random order.

    python benchmarks/scenes.py
"""

from __future__ import annotations

import argparse
import json
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import tifffile

from selfsup.data.formats import find_format
from selfsup.data.images import FileSet, ImageSet
from selfsup.data.parts import in_parts
from selfsup.data.settings import DataSettings

TILE, BANDS = 256, 4


def write_scene(path: Path, down: int, across: int) -> None:
    ramp = np.add.outer(np.arange(TILE), np.arange(TILE))[..., None] * np.arange(1, BANDS + 1)
    tiles = ((ramp + number % 2000).astype(np.uint16) for number in range(down * across))
    layout = dict(photometric="minisblack", planarconfig="contig", tile=(TILE, TILE))
    shape = (down * TILE, across * TILE, BANDS)
    tifffile.imwrite(path, tiles, shape=shape, dtype="u2", compression="zstd", **layout)


def read_all(path: Path) -> ImageSet:
    tiles = in_parts(FileSet([path]), TILE, [])
    tiles = tiles.in_format(find_format(tiles, DataSettings()).pixels)
    for index in np.random.default_rng(0).permutation(len(tiles)).tolist():
        tiles.load(index)
    return tiles


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tiles", type=int, default=16, help="along a side of the smaller scene")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options, figures = parser.parse_args(), {}
    print("| Scene | Decoded MB | Tiles | CPU seconds | Peak MB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(prefix="selfsup-scenes-") as folder:
        for factor in (1, 10):
            path, down, across = (
                Path(folder, f"{factor}.tif"),
                options.tiles,
                factor * options.tiles,
            )
            write_scene(path, down, across)
            tracemalloc.start()
            count = len(read_all(path))
            peak = tracemalloc.get_traced_memory()[1] / 2**20
            tracemalloc.stop()
            start = time.process_time()
            read_all(path)
            seconds = time.process_time() - start
            figures |= {f"seconds_x{factor}": seconds, f"peak_mb_x{factor}": peak}
            size, whole = (
                f"{across * TILE:,} × {down * TILE:,}",
                count * TILE**2 * BANDS * 2 / 2**20,
            )
            print(f"| {size} | {whole:,.0f} | {count:,} | {seconds:.1f} | {peak:.1f} |", flush=True)
    if options.json:
        options.json.write_text(json.dumps(figures, indent=2) + "\n")


if __name__ == "__main__":
    main()
