"""selfsup doctor"""

from __future__ import annotations

import argparse
import os
from typing import Any

EXAMPLE = "selfsup doctor\n  torchrun --nproc_per_node 8 -m selfsup doctor"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", metavar="NAME", help="default: a GPU if there is one")
    parser.add_argument("--json", metavar="FILE", help="also write the findings there")


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return (", ".join(value) if isinstance(value, list) else str(value or "")) or "none"


def run(options: argparse.Namespace) -> int:
    from selfsup.api.doctor import doctor
    from selfsup.storage.atomic import write_json

    found = doctor(device=options.device)
    errors, warnings, missing = found["errors"], found["warnings"], found["missing_extras"]
    first = os.environ.get("RANK", "0") == "0"
    if first:
        for key, value in found.items():
            if key not in ("errors", "warnings"):
                print(f"{key.replace('_', ' '):<26}{_shown(value)}")
        print()
        if missing:
            print(f'Add an extra, if you need it, in the checkout: pip install ".[{missing[0]}]"')
        for text in warnings:
            print(f"warning: {text}")
        if not errors and not warnings:
            print("No faults found.")
        if options.json:
            write_json(options.json, found)
    if first or not found["all_reduce"]:  # else the first has heard of them
        for text in errors:
            print(f"error: {text}")
        return 1 if errors else 0
    return 0
