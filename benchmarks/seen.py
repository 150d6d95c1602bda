"""The size and speed of a record of seen images, and what identifying a set costs.

python benchmarks/seen.py [--images 10000000] [--data DIR...]
"""

import argparse
import json
import os
import tempfile
import time

import numpy as np

from selfsup.data.identity import image_keys
from selfsup.data.opening import open_images
from selfsup.storage.seen import KEY_BYTES, Seen, as_keys, contains


def timed(label, work):
    began = time.process_time()
    result = work()
    print(f"{label}: {time.process_time() - began:.2f} s of CPU")
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=10_000_000)
    parser.add_argument("--data", nargs="*", default=[])
    options = parser.parse_args()
    # The keys of images are hashes, and so as random as these.
    keys, new = 2 * np.random.default_rng(0).integers(
        2 ** (8 * KEY_BYTES - 1), size=(2, options.images)
    )
    seen = timed("build", lambda: Seen(as_keys(keys)))
    text = timed("encode, once a run", lambda: json.dumps(seen.to_dict()))
    print(f"stored: {len(text) / 1e6:.1f} MB, {len(text) / options.images:.1f} bytes an image")
    timed("decode", lambda: Seen.from_dict(json.loads(text), "the record"))
    timed("look up 50,000", lambda: contains(seen.learned, new[:50_000]))
    wrong = timed("look up as many", lambda: contains(seen.learned, new)).sum()
    print(f"new images taken for seen ones: {wrong} of {options.images:,}")
    with tempfile.TemporaryDirectory() as os.environ["SELFSUP_CACHE"]:
        for source in options.data:
            for state in ("first", "cached"):
                images = open_images(source)
                timed(f"identify {len(images):,} of {source}, {state}", lambda: image_keys(images))  # noqa: B023


if __name__ == "__main__":
    main()
