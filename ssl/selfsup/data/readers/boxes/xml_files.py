"""XML annotation files, read without expanding entities."""

from __future__ import annotations

import re
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from selfsup.data.readers.files import peek
from selfsup.data.readers.texts import Texts
from selfsup.errors import SelfsupError

_DECLARED = re.compile(rb"\s*<\?xml[^>]*encoding=[\"'](?!(?i:utf|unicode))([\w.-]+)")


def parse_xml(path: Path, texts: Texts) -> Element:
    def refuse(*_: object) -> None:
        raise SelfsupError(f"{path} declares XML entities, which are not expanded. Remove them.")

    builder, parser = TreeBuilder(), expat.ParserCreate()
    parser.buffer_text = True
    parser.StartElementHandler = lambda tag, keys: builder.start(tag.split(":")[-1].lower(), keys)
    parser.EndElementHandler = lambda tag: builder.end(tag.split(":")[-1].lower())
    parser.CharacterDataHandler = builder.data
    parser.EntityDeclHandler = parser.SkippedEntityHandler = refuse
    declared = _DECLARED.match(peek(path, 200))
    text = texts.text(path, declared[1].decode() if declared else None)
    blank_lines = text.count("\n", 0, len(text) - len(text.lstrip()))
    try:
        parser.Parse(text.lstrip(), True)
    except expat.ExpatError as error:
        raise SelfsupError(
            f"{path}, line {error.lineno + blank_lines}: not valid XML "
            f"({expat.ErrorString(error.code)}). Fix it or export it again."
        ) from None
    return builder.close()
