"""HTML built so that text is escaped unless it is already markup."""

from __future__ import annotations

import base64
import html
import io
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image

_VOID = {"img", "meta"}


class Markup(str):
    """HTML that `tag` passes through as it is."""


def _content(child: Any) -> str:
    if child is None:
        return ""
    if isinstance(child, Markup):
        return child
    if isinstance(child, Iterable) and not isinstance(child, str):
        return "".join(map(_content, child))
    return html.escape(str(child))


def tag(selector: str, /, *children: Any, **attributes: Any) -> Markup:
    """An element from `name.class.class`. Children are text, markup, None or lists of those."""
    name, *classes = selector.split(".")
    given = {"class": " ".join(classes) or None, **attributes}
    pairs = "".join(
        f' {key.replace("_", "-")}="{html.escape(str(value))}"'
        for key, value in given.items()
        if value is not None
    )
    return Markup(f"<{name}{pairs}>" + ("" if name in _VOID else f"{_content(children)}</{name}>"))


def picture(pixels: np.ndarray, text: str, selector: str = "img", **attributes: Any) -> Markup:
    """An image inside the page. Tiny ones are shown enlarged, so stay lossless."""
    tiny = max(pixels.shape[:2]) <= 48
    content = io.BytesIO()
    Image.fromarray(pixels).save(content, "png" if tiny else "jpeg", quality=85)
    source = f"data:image/{'png' if tiny else 'jpeg'};base64,"
    source += base64.b64encode(content.getvalue()).decode()
    return tag(selector, src=source, alt=text, title=text, **attributes)


def section(title: str, caption: Any, *body: Any) -> Markup:
    return tag("section", tag("h2", title), tag("p.caption", caption) if caption else None, body)


def table(head: Iterable[Any], rows: Iterable[Iterable[Any]]) -> Markup:
    body = [tag("tr", [tag("td", cell) for cell in row]) for row in rows]
    return tag("div.card.scroll", tag("table", tag("tr", [tag("th", cell) for cell in head]), body))


def colour(index: int) -> str:
    """The CSS colour of a run or a class."""
    return f"var(--c{index})" if index < 10 else f"hsl({index * 137.5 % 360:.0f} 55% 55%)"


def swatch(shade: str, text: Any) -> Markup:
    return tag("span.key", tag("i", style=f"background:{shade}"), text)


def number(value: float) -> str:
    """Three or four significant digits."""
    if not math.isfinite(value):
        return "NaN"
    size = abs(value)
    if size >= 1000:
        return f"{value:,.0f}" if size < 1e9 else f"{value:.3g}"
    return f"{value:.1f}" if size >= 10 else f"{value:.3g}"
