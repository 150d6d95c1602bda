"""Reading the words of --cfg-options."""

from __future__ import annotations

import argparse
import ast
from typing import Any

from selfsup.errors import SelfsupError


class ReadPairs(argparse.Action):
    """Collects KEY=VALUE words in a dict, also when the flag is repeated."""

    def __call__(self, parser: Any, options: Any, words: Any, flag: str | None = None) -> None:
        values = vars(options).setdefault(self.dest, {})
        for word in words:
            key, equals, text = word.partition("=")
            if not (key and equals):
                raise SelfsupError(f"{flag} takes KEY=VALUE, not '{word}'.")
            values[key] = parse_value(text)


def parse_value(text: str) -> Any:
    """A Python literal, in which bare words are strings and `dict(...)` is allowed."""

    def convert(node: ast.expr) -> Any:
        if isinstance(node, ast.List | ast.Tuple):
            return [convert(item) for item in node.elts]
        if isinstance(node, ast.Dict):
            return {convert(k): convert(v) for k, v in zip(node.keys, node.values) if k}
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "dict" and not node.args:
            return {keyword.arg: convert(keyword.value) for keyword in node.keywords}
        try:
            return ast.literal_eval(node)
        except (ValueError, TypeError):
            word = ast.get_source_segment(text, node) or text
            return {"true": True, "false": False, "none": None}.get(word.lower(), word)

    try:
        return convert(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, TypeError):
        return text
