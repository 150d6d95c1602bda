"""selfsup check"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import Any

from selfsup.cli import cfg_options
from selfsup.errors import SelfsupError

EXAMPLE = "selfsup check photos/ --json check.json"

_SHOWN = 10
_SHOWN_FILES = 4
_SHOWN_CLASSES = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", nargs="?", metavar="PATH", help="anything that --data takes")
    parser.add_argument("--json", metavar="FILE", help="write the whole report, with every path")
    parser.add_argument("--strict", action="store_true", help="exit with 1 if there are problems")
    parser.add_argument("--max-pixels", type=int, metavar="N", help="largest image to decode")
    parser.add_argument(
        "--max-annotation-mb", type=float, metavar="N", help="largest list or annotation file"
    )
    parser.add_argument("--weights", help="find labels that this model's features speak against")
    parser.add_argument("--image-size", type=int, metavar="N", help="for --weights")
    parser.add_argument("--device", help="for --weights: cpu, cuda or cuda:1")
    cfg_options.add_argument(parser, "keys of `data`, such as data.encoding=cp1251")


def run(options: argparse.Namespace) -> int:
    from selfsup.api.check import check
    from selfsup.api.outputs import check_json_output
    from selfsup.storage.atomic import write_json

    if options.json:
        check_json_output(options.json, options.path)
    report = check(
        options.path, weights=options.weights, device=options.device, **_settings(options)
    )
    # A file's name need not be valid text.
    print("\n".join(_lines(report)).encode("utf-8", "backslashreplace").decode())
    if options.json:
        write_json(options.json, report)
    return int(options.strict and bool(report["problems"]))


def _settings(options: argparse.Namespace) -> dict[str, Any]:
    limits = {
        key: getattr(options, key) for key in ("max_pixels", "max_annotation_mb", "image_size")
    }
    settings = {key: value for key, value in limits.items() if value is not None}
    for key, value in cfg_options.read(options).items():
        section, *names = key.split(".")
        if section != "data" or not names:
            raise SelfsupError(f"check takes only keys such as data.encoding, not {key}.")
        home = settings
        for name in names[:-1]:
            home = home.setdefault(name, {})
        home[names[-1]] = value
    return settings


def _lines(report: dict[str, Any]) -> Iterator[str]:
    classes = f", {len(report['classes']):,} classes" if report["classes"] else ", no labels"
    several = " (several an image)" if report.get("multi_label") else ""
    yield f"{report['path']}: {report['layout']}, {report['images']:,} images{classes}{several}"
    yield ""
    yield from _table(report)
    if report["sizes"]:
        yield ""
        yield "Sizes: " + ", ".join(f"{key} {w} x {h}" for key, (w, h) in report["sizes"].items())
    if "pixels" in report:
        yield f"Pixels: {report['pixels']}"
    for key in ("mean", "std") if report.get("mean") else ():
        yield f"  {key}, as a share of the range: " + ", ".join(f"{x:.3f}" for x in report[key])
    yield from _files(report["files"])
    yield from _section("Unreadable", [f"{e['path']}: {e['reason']}" for e in report["unreadable"]])
    yield from _section("Duplicates", list(map(_group, report["duplicates"])))
    if report["label_conflicts"]:
        conflicts = list(map(_group, report["label_conflicts"]))
        yield from _section("Duplicates with different labels", conflicts)
    if report["splits"].keys() & {"val", "valid", "test"}:
        leaks = [
            f"{leak['path']} {'=' if leak['identical'] else 'looks like'} {leak['train']}"
            for leak in report["leaks"]
        ]
        yield from _section("Leaks from training into validation", leaks)
    if "suspect_labels" in report:
        doubts = [
            f"{e['path']}: {e['label']} -> {e['likely']} ({e['score']:.2f})"
            for e in report["suspect_labels"]
        ]
        yield from _section("Labels that are probably wrong", doubts)
    if report["notes"]:
        yield from _section("Notes", report["notes"])
    yield ""
    yield from _section("Problems", report["problems"])


def _files(files: dict[str, Any]) -> Iterator[str]:
    yield "Used: " + ", ".join(f"{role} {count:,}" for role, count in files["used"].items())
    count = sum(map(len, files["unused"].values()))
    yield f"Not used: {count:,}" if count else "Not used: none"
    for reason, paths in files["unused"].items():
        more = f" and {len(paths) - _SHOWN_FILES:,} more" if len(paths) > _SHOWN_FILES else ""
        yield f"  {', '.join(paths[:_SHOWN_FILES])}{more}: {reason}"


def _group(paths: list[str]) -> str:
    return " = ".join(paths[:4]) + (f" and {len(paths) - 4:,} more" if len(paths) > 4 else "")


def _section(title: str, entries: list[str]) -> Iterator[str]:
    yield f"{title}: {len(entries):,}" if entries else f"{title}: none"
    yield from (f"  {entry}" for entry in entries[:_SHOWN])
    if len(entries) > _SHOWN:
        yield f"  and {len(entries) - _SHOWN:,} more, which --json lists"


def _table(report: dict[str, Any]) -> Iterator[str]:
    splits, classes = report["splits"].values(), report["classes"]
    totals = dict.fromkeys(key for split in splits for key in split if key != "per_class")
    rows = [["", *report["splits"]]]
    rows += [
        [key.replace("_", " "), *(f"{split.get(key, 0):,}" for split in splits)]
        for key in totals
        if any(split.get(key) for split in splits)
    ]
    for name in classes[:_SHOWN_CLASSES]:
        counts = (split["per_class"].get(name) for split in splits)
        rows.append([f"  {name}", *("-" if count is None else f"{count:,}" for count in counts)])
    widths = [max(map(len, column)) for column in zip(*rows)]
    for title, *cells in rows:
        yield title.ljust(widths[0]) + "".join(c.rjust(w + 3) for c, w in zip(cells, widths[1:]))
    if len(classes) > _SHOWN_CLASSES:
        yield f"  and {len(classes) - _SHOWN_CLASSES:,} more classes, which --json lists"
