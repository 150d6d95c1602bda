"""Latency, memory and accuracy in real runtimes."""

import sys
from typing import Any

from selfsup.cli import options as shared
from selfsup.cli.options import Group, Option
from selfsup.cli.table import print_table
from selfsup.storage.atomic import write_json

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
OPTIONS = [
    Option("model", "an .onnx or .engine file, or WEIGHTS (exported as needed)"),
    Option(
        "--backend",
        "any of torch, onnxruntime, openvino, tensorrt (default: the one that suits MODEL)",
        nargs="+",
        action="extend",
        metavar="NAME",
    ),
    Option("--weights", "what torch runs when MODEL is an .onnx file"),
    shared.JSON.but("also write the figures, hardware and versions"),
    Group(
        "runtime",
        shared.DEVICE.but("cpu, cuda or cuda:N; gpu or npu for OpenVINO (default: cpu)"),
        Option("--device-id", "as nvidia-smi counts (default: 0)", type=int),
        Option("--threads", "default: the physical cores", type=int),
        shared.BATCH_SIZE.but("default: 1, or what the model is fixed to"),
        shared.IMAGE_SHAPE.but("for a model that takes any size"),
        Option("--precision", "fp32, fp16, bf16, int8 or auto, which may go below MODEL's own"),
        Option("--stream", "TensorRT: enqueue on a CUDA stream", action="store_true"),
    ),
    Group(
        "measurement",
        Option("--iterations", "timed runs (default: 100, or --data once)", type=int),
        Option("--warmup", "untimed runs first (default: a fifth as many)", type=int),
        Option("--repeats", "runs of each batch (default: 1)", type=int),
        shared.DATA.but("time on these images, and score the results"),
        shared.SPLIT,
        Option("--no-eval", "only time on --data", dest="evaluate", action="store_false"),
        shared.CFG_OPTIONS.but("how to read --data, such as data.encoding=cp1252"),
    ),
    Group(
        "models from elsewhere",
        Option("--mean", "on a scale of 0 to 1 (default: ImageNet's)", type=float, nargs="+"),
        Option("--std", "on a scale of 0 to 1 (default: ImageNet's)", type=float, nargs="+"),
        Option("--detr", "sigmoid or softmax, for a DETR's logits (default: by output names)"),
        Option("--class-ids", "category: a DETR's logit N is category id N; index: the Nth class"),
    ),
]


def run(imports: list[str], json: str | None = None, **options: Any) -> int:
    from selfsup.api.bench import bench

    rows = bench(**options, imports=imports)
    measured = [row for row in rows if "error" not in row]
    if measured:
        _show(measured)
    for row in rows:
        if "error" in row:
            print(f"error: {row['backend']}: {row['error']}", file=sys.stderr)
    if json:
        write_json(json, rows if len(rows) > 1 else rows[0])
    return int(len(measured) < len(rows))


def _show(rows: list[dict[str, Any]]) -> None:
    from selfsup.evaluation import names
    from selfsup.tasks.base import all_tasks

    scores = {
        key: (names.with_key(key), key, ".4f" if task.full_score == 1 else ".2f")
        for task in all_tasks()
        for key in task.bench_scores
    }
    lines = [["", *(row["backend"] for row in rows)]]
    for label, key, style in (*_LINES, *scores.values()):
        cells = ["-" if row.get(key) is None else format(row[key], style) for row in rows]
        if any(key in names.printed_keys(row) for row in rows):
            lines.append([label, *cells])
    print_table(lines)
    first = rows[0]
    machine = next((row["gpu"] for row in rows if "gpu" in row), first["cpu"])
    print(
        f"{machine}, {first['threads']} thread(s); {first['iterations']:,} timed batches of "
        f"{first['batch_size']} after {first['warmup']:,} to warm up.",
        flush=True,
    )
