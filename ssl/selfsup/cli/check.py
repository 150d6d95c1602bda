"""What a data set holds and what is wrong with it."""

from typing import Any

from selfsup.cli import options as shared
from selfsup.cli.options import Option
from selfsup.cli.table import print_table
from selfsup.storage.atomic import write_json

EXAMPLE = "selfsup check photos/ --json check.json"
OPTIONS = [
    shared.SOURCE.but(nargs="?"),
    shared.JSON.but("write the whole report, with every path"),
    Option("--strict", "exit with 1 if there are problems", action="store_true"),
    shared.MAX_PIXELS,
    Option("--max-annotation-mb", "the largest list or annotation file to read", type=float),
    Option("--weights", "find the labels that this model's features suggest are wrong"),
    shared.IMAGE_SIZE.but("for --weights"),
    shared.DEVICE,
    shared.CFG_OPTIONS,
]
_SHOWN_ENTRIES = 10
_SHOWN_PATHS = 4
_SHOWN_CLASSES = 30


def run(json: str | None = None, strict: bool = False, **options: Any) -> int:
    from selfsup.api.check import check

    report = check(**options)
    _show_contents(report)
    _show_faults(report)
    if json:
        write_json(json, report)
    return int(strict and bool(report["problems"]))


def _show_contents(report: dict[str, Any]) -> None:
    classes = f"{len(report['classes']):,} classes" if report["classes"] else "no labels"
    several = " (several an image)" if report.get("multi_label") else ""
    print(f"{report['path']}: {report['layout']}, {report['images']:,} images, {classes}{several}")
    print()
    _show_counts(report["splits"], report["classes"])
    if sizes := report["sizes"]:
        print("\nSizes:", ", ".join(f"{key} {w} x {h}" for key, (w, h) in sizes.items()))
    if "pixels" in report:
        print(f"Pixels: {report['pixels']}")
    if report.get("mean"):
        for key in ("mean", "std"):
            print(f"  {key}, as a share of the range:", ", ".join(f"{x:.3f}" for x in report[key]))
    used, unused = report["files"]["used"], report["files"]["unused"]
    print("Used:", ", ".join(f"{role} {count:,}" for role, count in used.items()))
    count = sum(map(len, unused.values()))
    print(f"Not used: {count:,}" if count else "Not used: none")
    for reason, paths in unused.items():
        print(f"  {_first_paths(paths, ', ')}: {reason}")


def _show_counts(splits: dict[str, Any], classes: list[str]) -> None:
    rows = [["", *splits]]
    for key in dict.fromkeys(key for split in splits.values() for key in split):
        counts = [split.get(key, 0) for split in splits.values()]
        if key != "per_class" and any(counts):
            rows.append([key.replace("_", " "), *(f"{count:,}" for count in counts)])
    for name in classes[:_SHOWN_CLASSES]:
        counts = [split["per_class"].get(name) for split in splits.values()]
        rows.append([f"  {name}", *("-" if count is None else f"{count:,}" for count in counts)])
    print_table(rows)
    if len(classes) > _SHOWN_CLASSES:
        print(f"  and {len(classes) - _SHOWN_CLASSES:,} more classes, which --json lists")


def _show_faults(report: dict[str, Any]) -> None:
    _show_list("Unreadable", [f"{e['path']}: {e['reason']}" for e in report["unreadable"]])
    _show_list("Duplicates", [_first_paths(group, " = ") for group in report["duplicates"]])
    if conflicts := [_first_paths(group, " = ") for group in report["label_conflicts"]]:
        _show_list("Duplicates with different labels", conflicts)
    if report["splits"].keys() & {"val", "valid", "test"}:
        leaks = [
            f"{leak['path']} {'=' if leak['identical'] else 'looks like'} {leak['train']}"
            for leak in report["leaks"]
        ]
        _show_list("Leaks from training into validation", leaks)
    if "suspect_labels" in report:
        line = "{path}: {label} -> {likely} ({score:.2f})".format_map
        _show_list("Labels that are probably wrong", list(map(line, report["suspect_labels"])))
    if report["notes"]:
        _show_list("Notes", report["notes"])
    _show_list("\nProblems", report["problems"])


def _show_list(title: str, entries: list[str]) -> None:
    print(f"{title}: {len(entries):,}" if entries else f"{title}: none")
    for entry in entries[:_SHOWN_ENTRIES]:
        print(f"  {entry}")
    if len(entries) > _SHOWN_ENTRIES:
        print(f"  and {len(entries) - _SHOWN_ENTRIES:,} more, which --json lists")


def _first_paths(paths: list[str], separator: str) -> str:
    more = f" and {len(paths) - _SHOWN_PATHS:,} more" if len(paths) > _SHOWN_PATHS else ""
    return separator.join(paths[:_SHOWN_PATHS]) + more
