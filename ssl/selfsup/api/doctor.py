"""Whether this machine, or each machine of a job, is fit to train."""

from __future__ import annotations

from typing import Any

from selfsup.errors import SelfsupError


def doctor(*, device: str | None = None) -> dict[str, Any]:
    """Versions, devices and limits, with `errors` and `warnings` that each name a remedy.

    Under torchrun all processes call this, and it also runs an all-reduce among them.
    """
    try:  # imported here, to report a broken torch too
        from selfsup.engine.diagnosis import examine
    except (ImportError, OSError) as error:
        raise SelfsupError(
            f"A library that selfsup needs cannot be imported: {error}. In the selfsup checkout, "
            "run: pip install --force-reinstall ."
        ) from error
    found = examine(device)
    return {**found.facts, "errors": found.errors, "warnings": found.warnings}
