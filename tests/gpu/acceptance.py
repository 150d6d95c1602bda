"""Everything that only a GPU can show, in one run without a network. See docs/gpus.md.

    python -m tests.gpu.acceptance [--device cpu --small] [--only PART...] [--out FILE]

Each part runs in a process of its own, so that a crash or a hang costs only that part.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

import psutil

import selfsup
from selfsup.storage.atomic import write_json, write_text
from tests.gpu import parts
from tests.gpu.small import write_data


def _serve(name, setup, pipe):
    """Send the outcome of each of the part's checks."""
    log = (setup.folder / "output.txt").open("a")
    for stream in (1, 2):
        os.dup2(log.fileno(), stream)
    multiprocessing.set_start_method(None, force=True)  # loaders start as in a user's run
    for title, check in parts.PARTS[name](setup):
        pipe.send(title)
        began = time.perf_counter()
        try:
            status, detail = "passed", check()
        except parts.Skipped as reason:
            status, detail = "skipped", str(reason)
        except Exception as error:
            print(traceback.format_exc(), file=log, flush=True)
            status, detail = "failed", " ".join(f"{type(error).__name__}: {error}".split())[:400]
        pipe.send((status, detail, time.perf_counter() - began))


def run_part(name, setup, limit, context):
    """Rows for the report. A check that never answered has failed."""
    setup.folder.mkdir()
    heard, said = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(name, setup, said))
    process.start()
    title, began, rows = "start", time.monotonic(), []

    def add(status, detail, seconds):
        rows.append(dict(part=name, check=title, status=status, detail=detail))
        rows[-1]["seconds"] = round(seconds, 1)
        print(f"{status:<8}{name}: {title}. {detail}", flush=True)

    while (process.is_alive() or heard.poll()) and time.monotonic() - began < limit:
        if heard.poll(0.1):
            message = heard.recv()
            if isinstance(message, str):
                title = message
            else:
                add(*message)
    if process.is_alive():
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            member.kill()
        add("failed", f"No answer within {limit:g} s. The part's later checks did not run.", limit)
    elif process.exitcode or not rows:
        add("failed", f"The process ended with {process.exitcode}. Later checks did not run.", 0)
    return rows


def write_report(out, figures, rows, outputs):
    counts = {s: sum(row["status"] == s for row in rows) for s in ("passed", "failed", "skipped")}
    summary = ", ".join(f"{count} {status}" for status, count in counts.items())
    lines = ["# selfsup acceptance run", "", f"{summary}.", ""]
    lines += [f"- {key}: {value}" for key, value in figures.items()]
    lines += ["", "| Part | Check | Status | Detail | Seconds |", "|---|---|---|---|---|"]
    lines += ["| " + " | ".join(str(v).replace("|", "/") for v in r.values()) + " |" for r in rows]
    for name, text in outputs.items():
        lines += ["", f"## The last output of {name}", "", "```", text[-4000:], "```"]
    write_text(out, "\n".join(lines) + "\n")
    return counts, summary


def main(arguments=None, context=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--device", default="cuda", choices=("cuda", "cpu", "mps"))
    add(
        "--small",
        action="store_true",
        help="few recipes and tiny models: it only shows that it runs",
    )
    add("--only", nargs="+", choices=parts.PARTS, metavar="PART", help=", ".join(parts.PARTS))
    add("--limit", type=float, default=600, help="seconds after which a part counts as hung")
    add("--out", type=Path, default=Path("gpu_report.md"))
    add("--json", type=Path, help="also write the counts and each check's status there")
    options = parser.parse_args(arguments)
    began, context = time.monotonic(), context or multiprocessing.get_context("spawn")
    machine = selfsup.doctor(device=options.device)
    if machine["errors"]:
        sys.exit("\n".join([*machine["errors"], 'Without a GPU: ARGS="--device cpu --small"']))
    rows, outputs = [], {}
    with tempfile.TemporaryDirectory(prefix="selfsup-acceptance-") as scratch:
        os.environ.update(SELFSUP_CACHE=f"{scratch}/cache", HF_HUB_OFFLINE="1")
        data = write_data(Path(scratch, "data"))
        for name in parts.PARTS:
            if name not in (options.only or parts.PARTS):
                left_out = dict(status="skipped", detail="Left out by --only.", seconds=0)
                rows.append(dict(part=name, check="all", **left_out))
                continue
            setup = parts.Setup(options.device, options.small, data, Path(scratch, name))
            rows += (own := run_part(name, setup, options.limit, context))
            if any(row["status"] == "failed" for row in own):
                log = setup.folder / "output.txt"
                outputs[name] = log.read_text(errors="replace") if log.exists() else ""
    shown = ("selfsup", "python", "torch", "cuda", "gpus", "cores", "device", "warnings")
    figures = {key: machine[key] for key in shown}
    figures |= {"small": options.small, "seconds": round(time.monotonic() - began)}
    counts, summary = write_report(options.out, figures, rows, outputs)
    if options.json:
        statuses = {f"{row['part']}: {row['check']}": row["status"] for row in rows}
        write_json(options.json, {**figures, **counts, **statuses})
    print(f"\n{summary}. The report is {options.out}.")
    return 1 if counts["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
