"""Reading the words of --cfg-options."""

from __future__ import annotations

import argparse
from typing import Any

from selfsup.errors import SelfsupError
from selfsup.literals import parse_value


class ReadPairs(argparse.Action):
    """Collects KEY=VALUE words in a dict, also when the flag is repeated."""

    def __call__(self, parser: Any, options: Any, words: Any, flag: str | None = None) -> None:
        values = vars(options).setdefault(self.dest, {})
        for word in words:
            key, equals, text = word.partition("=")
            if not (key and equals):
                raise SelfsupError(f"{flag} takes KEY=VALUE, not '{word}'.")
            values[key] = parse_value(text)
