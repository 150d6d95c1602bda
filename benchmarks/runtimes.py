"""A trained detector in torch, ONNX Runtime and OpenVINO: latency, memory and mAP.

    python benchmarks/runtimes.py work_dirs/fcos --data bccd --split test

Exits with 1 if an fp32 mAP is more than 0.002 from torch's, or if the runtime-only latency is more
than 5% from a bare loop over the same session.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import cv2

from selfsup.api.bench import bench
from selfsup.deploy.bench.machine import usable_cores
from selfsup.deploy.bench.meters import Meter
from selfsup.deploy.bench.timing import Stopwatch
from selfsup.deploy.description import stored_description
from selfsup.deploy.onnx.export import export_onnx
from selfsup.deploy.runtimes.backends import open_runtime
from selfsup.deploy.runtimes.base import RuntimeOptions
from selfsup.deploy.signature import read_signature
from selfsup.errors import SelfsupError
from selfsup.storage.atomic import write_json
from selfsup.tasks.base import build_pipeline
from selfsup.tasks.scored_split import ScoredSplit

RUNTIMES = ["onnxruntime", "openvino"]
LARGEST_MAP_GAP, LARGEST_TIMING_GAP = 0.002, 0.05
BLOCK = 10


def against_bare_loop(path, backend, picture, threads, runs):
    """Our figure and a plain loop's. They take turns, so that drift hits both alike."""
    signature = read_signature(path)
    pipeline = build_pipeline(signature, stored_description(path, signature))
    options = RuntimeOptions(threads=threads, shapes=pipeline.shapes(1, 1))
    runtime = open_runtime(backend, path, signature, options)
    watch, inputs = Stopwatch(runtime, pipeline, Meter()), pipeline.prepare([picture])[0]
    watch.run([picture], BLOCK, timed=False)
    rounds, seconds = max(runs // BLOCK, 1), 0.0
    for _ in range(rounds):
        watch.run([picture], BLOCK, timed=True)
        start = time.perf_counter()
        for _ in range(BLOCK):
            if backend == "onnxruntime":
                runtime.session.run(None, inputs)
            else:
                runtime.request.infer(inputs, share_inputs=True)
        seconds += time.perf_counter() - start
    ours, bare = watch.figures(1)["runtime_ms"], 1000 * seconds / (rounds * BLOCK)
    return {"backend": backend, "runtime_ms": ours, "bare_ms": bare, "gap": ours / bare - 1}


def measure(options, folder):
    fp32 = export_onnx(options.run, folder / "fp32.onnx")
    int8 = export_onnx(
        options.run,
        folder / "int8.onnx",
        precision="int8",
        calibration=options.data,
        calibration_images=options.calibration_images,
    )
    shared = {key: getattr(options, key) for key in ("data", "split", "threads", "repeats")}
    rows = []
    for path, backends in ((fp32, ["torch", *RUNTIMES]), (int8, RUNTIMES)):
        for row in bench(path, backends, weights=options.run, **shared):
            if "error" in row:
                raise SelfsupError(f"{row['backend']}: {row['error']}")
            size = None if row["backend"] == "torch" else path.stat().st_size / 2**20
            rows.append(row | {"model": path.name, "file_mb": size})
    cv2.setNumThreads(1)  # as in the processes of `selfsup bench`
    choice = ScoredSplit(options.data, options.split)
    picture = choice.choose(choice.settings.source)[0].load(0)
    loops = [against_bare_loop(fp32, b, picture, options.threads, options.runs) for b in RUNTIMES]
    return rows, loops


def table(header, lines):
    for cells in (header, ["---"] * len(header), *lines):
        print("| " + " | ".join(cells) + " |")
    print()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", metavar="RUN", help="a detector's run folder or checkpoint")
    parser.add_argument("--data", required=True, help="a detection set with a train split")
    parser.add_argument("--split", help="to score on (default: val, else test)")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--repeats", type=int, default=3, help="timed runs of each image")
    parser.add_argument("--runs", type=int, default=200, help="length of the bare loop")
    parser.add_argument("--calibration-images", type=int, default=64)
    parser.add_argument("--json", metavar="FILE")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rows, loops = measure(options, Path(folder))

    first = rows[0]
    print(
        f"\n{first['cpu']}, {first['threads']} thread(s), input {first['input_shape']}, "
        f"{first['images']} images of {first['split']}\n"
    )
    columns = {
        "Runtime only, ms": ("runtime_ms", ".1f"),
        "p99": ("runtime_p99_ms", ".1f"),
        "End to end, ms": ("end_to_end_ms", ".1f"),
        "Peak memory, MB": ("cpu_memory_mb", ".0f"),
        "File, MB": ("file_mb", ".1f"),
        "mAP": ("bbox_mAP", ".4f"),
        "AP50": ("bbox_mAP_50", ".4f"),
    }
    lines = [
        [f"{row['backend']} {row['backend_version']}", row["precision"]]
        + ["" if row[key] is None else format(row[key], style) for key, style in columns.values()]
        for row in rows
    ]
    table(["Back end", "Precision", *columns], lines)
    lines = [
        [row["backend"], f"{row['runtime_ms']:.2f}", f"{row['bare_ms']:.2f}", f"{row['gap']:+.1%}"]
        for row in loops
    ]
    table(["Back end", "Runtime only, ms", "Bare loop, ms", "Difference"], lines)

    map_gap = max(abs(row["bbox_mAP"] - first["bbox_mAP"]) for row in rows[1:3])
    print(f"Largest fp32 difference from torch's mAP: {map_gap:.5f}")
    if options.json:
        write_json(options.json, {"runtimes": rows, "bare_loop": loops, "fp32_mAP_gap": map_gap})
    return int(map_gap > LARGEST_MAP_GAP or any(abs(r["gap"]) > LARGEST_TIMING_GAP for r in loops))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except SelfsupError as error:
        sys.exit(f"error: {error}")
