"""Check this machine's libraries, devices and processes."""

import os
from typing import Any

from selfsup.api.doctor import doctor
from selfsup.cli.options import DEVICE, JSON
from selfsup.storage.atomic import write_json

EXAMPLE = "selfsup doctor\n  torchrun --nproc_per_node 8 -m selfsup doctor"
OPTIONS = [DEVICE, JSON]


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return (", ".join(value) if isinstance(value, list) else str(value or "")) or "none"


def run(json: str | None = None, **options: Any) -> int:
    found = doctor(**options)
    if os.environ.get("RANK", "0") == "0":
        _show(found)
        if json:
            write_json(json, found)
    elif found["all_reduce"]:  # the first process has this one's errors, and prints them
        return 0
    for text in found["errors"]:
        print(f"error: {text}")
    return 1 if found["errors"] else 0


def _show(found: dict[str, Any]) -> None:
    for key, value in found.items():
        if key not in ("errors", "warnings"):
            print(f"{key.replace('_', ' '):<26}{_shown(value)}")
    print()
    if missing := found["missing_extras"]:
        print(f'Add an extra, if you need it, in the checkout: pip install ".[{missing[0]}]"')
    for text in found["warnings"]:
        print(f"warning: {text}")
    if not found["errors"] and not found["warnings"]:
        print("No faults found.")
