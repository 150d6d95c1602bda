"""XML annotation files, read without expanding entities."""

from __future__ import annotations

from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from selfsup.data.readers.texts import Texts
from selfsup.errors import SelfsupError


def parse_xml(path: Path, texts: Texts) -> Element:
    """The root element, with tags in lower case. `data.encoding` overrides the declared one."""

    def refuse(*_: object) -> None:
        raise SelfsupError(f"{path} declares XML entities, which are not expanded. Remove them.")

    builder, parser = TreeBuilder(), expat.ParserCreate()
    parser.buffer_text = True
    parser.StartElementHandler = lambda tag, keys: builder.start(tag.split(":")[-1].lower(), keys)
    parser.EndElementHandler = lambda tag: builder.end(tag.split(":")[-1].lower())
    parser.CharacterDataHandler = builder.data
    parser.EntityDeclHandler = parser.SkippedEntityHandler = refuse
    try:
        parser.Parse(texts.text(path) if texts.encoding else texts.raw(path), True)
    except (expat.ExpatError, ValueError, LookupError) as error:
        raise SelfsupError(
            f"{path}, line {parser.ErrorLineNumber}: not valid XML ({error}). Fix it or export it "
            "again. If it is not in UTF-8, set data.encoding, such as cp1252 or gbk."
        ) from None
    return builder.close()
