"""The error that stands for a user's mistake."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class SelfsupError(Exception):
    """A problem the user can fix. The command line prints it without a traceback."""


class NoTargets(SelfsupError):
    """A source lacks the labels, boxes or masks that were asked for."""


def suggest(name: str, choices: Iterable[str]) -> str:
    """A sentence with the choice nearest to `name`, or with all of them when none is near."""
    by_lower = {choice.lower(): choice for choice in sorted(map(str, choices))}
    near = difflib.get_close_matches(str(name).lower(), by_lower, n=1)
    if near:
        return f"Did you mean '{by_lower[near[0]]}'?"
    shown = list(by_lower.values())
    return f"Choose from: {', '.join(shown[:30])}{', ...' if len(shown) > 30 else ''}."


def missing_extra(what: str, extra: str) -> SelfsupError:
    """The error for an optional dependency that is not installed."""
    return SelfsupError(
        f'{what} is not installed. In the selfsup checkout, run: pip install ".[{extra}]"'
    )
