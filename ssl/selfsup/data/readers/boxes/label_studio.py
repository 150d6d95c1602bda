"""Recognises the exports of Label Studio that are not read, to say which one to choose."""

from __future__ import annotations

import re
from pathlib import Path

from selfsup.data.readers.boxes.files import start_of

_BRUSH = re.compile(r"task-\d+-annotation-\d+-by-.+-\d+\.(png|npy)")
_TASKS = re.compile(r'"(from_name|lead_time|annotation_id)"\s*:')
_TRIED = 3


def unread_export(folder: Path, names: list[str]) -> str | None:
    """The cause and the remedy, if these files of `folder` are such an export."""
    if brush := next(filter(_BRUSH.fullmatch, names), None):
        return (
            f"{folder / brush} is from a brush export of Label Studio, whose files do not name "
            "their images. Export 'Brush labels to COCO' instead."
        )
    for name in [name for name in names if name.endswith(".json")][:_TRIED]:
        if _TASKS.search(start_of(folder / name)):
            return (
                f"{folder / name} is Label Studio's own JSON, which is not read. Export boxes and "
                "polygons as COCO, brushes as 'Brush labels to COCO', and choices as CSV."
            )
    return None
