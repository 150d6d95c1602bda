"""What a model's inputs and outputs mean. It is stored in and beside an ONNX export."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from selfsup.errors import SelfsupError
from selfsup.storage.preprocessing import Preprocessing

DETR_RULES = ("sigmoid", "softmax")


@dataclass(frozen=True)
class Description:
    """All that inference needs besides the graph.

    Attributes:
        kind: The `kind` of its task. An `other` model can be timed but not scored.
        size_divisor: The input is padded to a multiple of this.
        postprocess: What a detector's graph includes: `full`, `decode` (no NMS) or `none`.
        decoding: Plain values for the steps after the graph, such as thresholds and anchors.
        detr: For a DETR-style detector, how its logits become scores: one of DETR_RULES.
    """

    kind: str
    preprocessing: Preprocessing
    classes: tuple[str, ...] = ()
    category_ids: tuple[int, ...] = ()
    size_divisor: int = 1
    postprocess: str = "full"
    decoding: Mapping[str, Any] = field(default_factory=dict)
    detr: str | None = None

    def to_dict(self) -> dict[str, Any]:
        values = {"kind": self.kind, **self.preprocessing.to_dict()}
        if self.classes:
            values["classes"] = list(self.classes)
        if self.category_ids:
            values["category_ids"] = list(self.category_ids)
        if self.decoding or self.size_divisor > 1:
            values["size_divisor"] = self.size_divisor
            values["postprocess"] = self.postprocess
            values["decoding"] = dict(self.decoding)
        if self.kind == "detector":  # it sees the whole picture
            del values["crop_ratio"]
        if self.detr:
            values["detr"] = self.detr
        return values

    @classmethod
    def from_dict(cls, values: Mapping[str, Any], source: str | Path) -> Description:
        try:
            description = cls(
                kind=values["kind"],
                preprocessing=Preprocessing.from_dict(values),
                classes=tuple(map(str, values.get("classes", ()))),
                category_ids=tuple(map(int, values.get("category_ids", ()))),
                size_divisor=int(values.get("size_divisor", 1)),
                postprocess=values.get("postprocess", "full"),
                decoding=dict(values.get("decoding", {})),
                detr=values.get("detr"),
            )
        except (KeyError, TypeError, ValueError) as error:
            raise SelfsupError(
                f"{source} does not describe an ONNX export ({error!r}). Export the model again."
            ) from error
        if description.detr not in (None, *DETR_RULES):
            raise SelfsupError(f"{source}: detr must be {' or '.join(DETR_RULES)}.")
        if description.kind == "detector" and len(description.classes) != len(
            description.category_ids
        ):
            raise SelfsupError(f"{source}: classes and category_ids must be equally long.")
        return description
