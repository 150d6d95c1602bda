"""`selfsup bench`."""

from __future__ import annotations

import argparse
import inspect
import sys
from typing import Any

from selfsup.cli import cfg_options
from selfsup.cli.onnx_options import image_size
from selfsup.cli.table import print_table

EXAMPLE = "selfsup bench detector.onnx --backend onnxruntime openvino --data bccd/ --json b.json"

# Label, key, format. A line is shown if any back end has its key.
_LINES = [
    ("provider", "provider", ""),
    ("precision", "precision", ""),
    ("input", "input_shape", ""),
    ("runtime only, ms", "runtime_ms", ".2f"),
    *((f"  p{p}", f"runtime_p{p}_ms", ".2f") for p in (50, 90, 99)),
    ("end to end, ms", "end_to_end_ms", ".2f"),
    *((f"  p{p}", f"end_to_end_p{p}_ms", ".2f") for p in (50, 90, 99)),
    ("images/s, end to end", "images_per_second", ",.1f"),
    ("load, ms", "load_ms", ",.0f"),
    ("peak CPU memory, MB", "cpu_memory_mb", ",.0f"),
    ("peak GPU memory, MB", "gpu_memory_mb", ",.0f"),
    ("GPU utilisation, %", "gpu_utilization", ".0f"),
    ("scored split", "split", ""),
    ("scored images", "images", ","),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="an .onnx or .engine file, or WEIGHTS (exported as needed)")
    add(
        "--backend",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="any of torch, onnxruntime, openvino, tensorrt (default: the one that suits MODEL)",
    )
    add("--weights", help="what torch runs when MODEL is an .onnx file")
    add("--json", metavar="FILE", help="also write the figures, hardware and versions")

    add = parser.add_argument_group("runtime").add_argument
    add("--device", help="cpu, cuda or cuda:N; gpu or npu for OpenVINO (default: cpu)")
    add("--device-id", type=int, metavar="N", help="as nvidia-smi counts (default: 0)")
    add("--threads", type=int, metavar="N", help="default: the physical cores")
    add("--batch-size", type=int, metavar="N", help="default: 1, or what the model is fixed to")
    add("--image-size", type=image_size, metavar="N|HxW", help="for a model that takes any size")
    add(
        "--precision",
        choices=("fp32", "fp16", "bf16", "int8", "auto"),
        help="default: as MODEL is stored; auto lets the runtime go lower",
    )
    add("--stream", action="store_true", help="TensorRT: enqueue on a CUDA stream")

    add = parser.add_argument_group("measurement").add_argument
    add("--iterations", type=int, metavar="N", help="timed runs (default: 100, or --data once)")
    add("--warmup", type=int, metavar="N", help="untimed runs first (default: a fifth as many)")
    add("--repeats", type=int, default=1, metavar="N", help="runs of each batch (default: 1)")
    add("--data", metavar="PATH", help="time on these images, and score the results")
    add("--split", metavar="NAME", help="to score on (default: as selfsup evaluate chooses)")
    add("--no-eval", dest="evaluate", action="store_false", help="time on --data without scoring")
    cfg_options.add_argument(parser, "how to read --data, such as data.encoding=cp1252")

    add = parser.add_argument_group("models from elsewhere").add_argument
    add("--mean", type=float, nargs="+", metavar="X", help="0 to 1 scale (default: ImageNet's)")
    add("--std", type=float, nargs="+", metavar="X", help="0 to 1 scale (default: ImageNet's)")
    add(
        "--detr",
        choices=("sigmoid", "softmax"),
        help="how a DETR's logits become scores (default: by the outputs' names)",
    )
    add(
        "--class-ids",
        choices=("category", "index"),
        help="whether a DETR's logit N stands for category id N or for the Nth class",
    )


def run(options: argparse.Namespace) -> int:
    from selfsup.api.bench import bench
    from selfsup.api.outputs import check_json_output
    from selfsup.storage.atomic import write_json

    if options.json:
        check_json_output(options.json, options.data)
    given: dict[str, Any] = vars(options) | {"cfg_options": cfg_options.read(options)}
    rows = bench(**{key: given[key] for key in inspect.signature(bench).parameters})
    measured = [row for row in rows if "error" not in row]
    if measured:
        _show(measured)
    for row in rows:
        if "error" in row:
            print(f"error: {row['backend']}: {row['error']}", file=sys.stderr)
    if options.json:
        write_json(options.json, rows if len(rows) > 1 else rows[0])
    return int(len(measured) < len(rows))


def _show(rows: list[dict[str, Any]]) -> None:
    from selfsup.tasks.base import all_tasks

    scores = {
        key: (key, key, ".4f" if task.full_score == 1 else ".2f")
        for task in all_tasks()
        for key in task.bench_scores
    }
    lines = [["", *(row["backend"] for row in rows)]]
    for label, key, style in (*_LINES, *scores.values()):
        cells = ["-" if row.get(key) is None else format(row[key], style) for row in rows]
        if any(key in row for row in rows):
            lines.append([label, *cells])
    print_table(lines)
    first = rows[0]
    machine = next((row["gpu"] for row in rows if "gpu" in row), first["cpu"])
    print(
        f"{machine}, {first['threads']} thread(s); {first['iterations']:,} timed batches of "
        f"{first['batch_size']} after {first['warmup']:,} to warm up.",
        flush=True,
    )
