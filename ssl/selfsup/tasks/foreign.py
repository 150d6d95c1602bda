"""What the ports of an ONNX model from elsewhere usually mean. No torch."""

from __future__ import annotations

import dataclasses

from selfsup.errors import SelfsupError
from selfsup.storage.pixel_format import PixelFormat
from selfsup.storage.preprocessing import Preprocessing
from selfsup.tasks.description import Description
from selfsup.tasks.ports import Port, Signature

_DETR_BOXES = ("dets", "pred_boxes")
_DETR_LOGITS = ("labels", "logits", "pred_logits")


def completed(
    description: Description | None, signature: Signature, detr: str | None = None
) -> Description:
    """`description`, or else what the ports suggest. A `detr` rule makes it a DETR's."""
    if description is not None and detr is None:
        return description
    inferred = infer_description(signature, detr)  # refuses outputs that do not fit
    if description is None:
        return inferred
    return dataclasses.replace(
        description,
        kind=inferred.kind,
        detr=detr,
        classes=description.classes or inferred.classes,
        category_ids=description.category_ids or inferred.category_ids,
    )


def infer_description(signature: Signature, detr: str | None = None) -> Description:
    """The usual meaning of these ports, with ImageNet's mean and std for RGB and grey."""
    usual = Preprocessing()
    if signature.channels and signature.channels not in (1, 3):
        usual = usual.with_pixels(PixelFormat(signature.channels))
    fixed = [side for side in signature.size if side]
    ports = detr_ports(signature, by_shape=detr is not None)
    if ports is not None:
        logits = ports[1]
        rule = detr or ("sigmoid" if logits.name == "labels" else "softmax")
        count = max((logits.shape[2] or 0) - (rule == "softmax"), 0)
        return Description(
            "detector",
            usual.at(max(fixed, default=800 if rule == "softmax" else 560), None),
            classes=tuple(map(str, range(count))),
            category_ids=tuple(range(count)),
            detr=rule,
        )
    if detr is not None:
        raise SelfsupError(
            "--detr needs outputs of boxes (N, Q, 4) and logits (N, Q, C), but the model gives: "
            f"{', '.join(map(str, signature.outputs))}."
        )
    pooled = len(signature.outputs) == 1 and len(signature.outputs[0].shape) == 2
    kind = "backbone" if pooled and signature.size[0] == signature.size[1] else "other"
    return Description(kind, usual.at(max(fixed, default=224), None))


def detr_ports(signature: Signature, by_shape: bool) -> tuple[Port, Port] | None:
    """The boxes and logits of a DETR-style model: by name, or if allowed by shape alone."""
    ports = [p for p in signature.outputs if len(p.shape) == 3 and p.dtype.startswith("float")]
    boxes = [port for port in ports if port.name in _DETR_BOXES and port.shape[2] in (4, None)]
    logits = [port for port in ports if port.name in _DETR_LOGITS]
    if boxes and logits:
        return boxes[0], logits[0]
    if by_shape and len(ports) >= 2:
        first, second = sorted(ports[:2], key=lambda port: port.shape[2] != 4)
        if first.shape[2] == 4:
            return first, second
    return None
