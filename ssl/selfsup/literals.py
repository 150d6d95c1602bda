"""Values that are written as text, as on the command line."""

from __future__ import annotations

import ast
from typing import Any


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
