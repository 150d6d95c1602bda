"""COCO's box and mask mAP. hotcoco matches and accumulates, with pycocotools' results."""

from __future__ import annotations

import collections
from typing import Any

import numpy as np

from selfsup.data.geometry import to_xywh
from selfsup.data.targets import shapes as masks
from selfsup.errors import SelfsupError
from selfsup.evaluation.checks import whole
from selfsup.evaluation.detections import ClassScores, DetectionEvaluator, DetectionResults
from selfsup.evaluation.outcomes import Measured, precision_effects
from selfsup.registry import EVALUATORS

# Beyond COCO's largest size range, a box is ignored while it still matches by plain IoU. That is
# VOC's `difficult`; as a crowd it would excuse every detection inside it.
_IGNORED_AREA = 1e11
_AT_50, _AT_75 = 0, 5


def _mean(values: np.ndarray) -> float:
    """Without the -1 that marks a class with no ground truth; -1 if all are, as in pycocotools."""
    return float(values[values > -1].mean()) if (values > -1).any() else -1.0


@EVALUATORS.register_module()
class CocoMAP(DetectionEvaluator):
    """COCO's 12 numbers for boxes (`bbox_mAP`, ...), and for masks (`segm_mAP`, ...).

    Args:
        masks: Whether to score masks. None: when both the predictions and the truth have them.
        per_class: Also give `bbox_AP_NAME` for each class.
        max_detections: Of each class in each image. Raise it for crowded images.
    """

    def __init__(
        self, masks: bool | None = None, per_class: bool = False, max_detections: int = 100
    ) -> None:
        self.masks, self.per_class = masks, per_class
        self.max_detections = whole(self, "max_detections", max_detections, least=11)

    def __call__(self, data: DetectionResults) -> dict[str, float]:
        possible = data.truth.has_masks and any(d.masks is not None for d in data.detections)
        if self.masks and not possible and any(map(len, data.detections)):
            raise SelfsupError("Mask mAP needs masks in both the predictions and the ground truth.")
        scores = self._scores(data, "bbox")
        if possible if self.masks is None else self.masks:
            scores |= self._scores(data, "segm")
        return scores

    def _scores(self, data: DetectionResults, kind: str) -> dict[str, float]:
        truth, found, order = _tables(data, kind)
        evaluation = _matched(truth, found, kind, max_dets=[1, 10, self.max_detections])
        evaluation.accumulate()
        precision, recall = (np.asarray(evaluation.eval[key]) for key in ("precision", "recall"))
        all_sizes = {
            key: getattr(evaluation.params, key)[:1] for key in ("area_rng", "area_rng_lbl")
        }
        matches = _matched(truth, found, kind, max_dets=[self.max_detections], **all_sizes)
        effects = _effects(matches.eval_imgs, order)
        precision = precision[..., -1]  # (IoU, recall, class, size), with all detections
        scores = {
            "mAP": data.outcomes(_mean(precision[..., 0]), effects),
            "mAP_50": data.outcomes(_mean(precision[_AT_50, ..., 0]), effects[_AT_50:][:1]),
            "mAP_75": data.outcomes(_mean(precision[_AT_75, ..., 0]), effects[_AT_75:][:1]),
        }
        scores |= {f"mAP_{size}": _mean(precision[..., i]) for i, size in enumerate("sml", 1)}
        limits = enumerate((1, 10, self.max_detections))
        scores |= {f"AR_{limit}": _mean(recall[:, :, 0, i]) for i, limit in limits}
        scores |= {f"AR_{size}": _mean(recall[:, :, i, -1]) for i, size in enumerate("sml", 1)}

        classes = data.per_class[kind] = {}
        for label, name in enumerate(data.truth.classes):
            own = precision[:, :, label, 0]
            if (own > -1).any():
                values = {
                    "AP": _mean(own),
                    "AP_50": _mean(own[_AT_50]),
                    "AP_75": _mean(own[_AT_75]),
                }
                classes[name] = ClassScores(values, np.linspace(0, 1, own.shape[1]), own[_AT_50])
                if self.per_class:
                    scores[f"AP_{name}"] = values["AP"]
        return Measured({f"{kind}_{key}": value for key, value in scores.items()})


def _effects(matches: list[dict[str, Any] | None], order: list[int]) -> np.ndarray:
    """(IoU thresholds, images): each image's effect on the mean AP over the classes."""
    by_class = collections.defaultdict(list)
    for match in filter(None, matches):
        by_class[match["category_id"]].append(match)
    effects = []
    for own in by_class.values():
        images, positives = [order[match["image_id"] - 1] for match in own], np.zeros(len(order))
        positives[images] = [len(match["gtIgnore"]) - sum(match["gtIgnore"]) for match in own]
        if positives.any():
            owners = np.repeat(images, [len(match["dtScores"]) for match in own])
            scores = np.concatenate([match["dtScores"] for match in own])
            hits, ignored = (
                np.hstack([match[key] for match in own]) > 0 for key in ("dtMatches", "dtIgnore")
            )
            effects.append(
                [
                    precision_effects(scores[kept], hit[kept], owners[kept], positives)
                    for hit, kept in zip(hits, ~ignored)
                ]
            )
    return np.mean(effects, 0) if effects else np.zeros((0, len(order)))


def _matched(truth: Any, found: Any, kind: str, **settings: Any) -> Any:
    from hotcoco import COCOeval

    evaluation = COCOeval(truth, found, kind)
    parameters = evaluation.params
    for key, value in settings.items():
        setattr(parameters, key, value)
    evaluation.params = parameters
    evaluation.evaluate()
    return evaluation


def _tables(data: DetectionResults, kind: str) -> tuple[Any, Any, list[int]]:
    """The truth and the detections for hotcoco, and the images in the order of their new ids."""
    from hotcoco import COCO

    images, found = data.truth.images, data.detections
    # Ids are renumbered from 1: the tools cannot take text, and mistake an id 0 for "no match".
    # Their order is kept, because it decides between equal scores.
    order = sorted(range(len(images)), key=lambda i: _sort_key(images[i].image_id))
    numbers = np.argsort(order) + 1
    sizes = [(max(image.size[0], 1), max(image.size[1], 1)) for image in images]
    tables = (
        [{"id": int(n), "width": w, "height": h} for n, (w, h) in zip(numbers, sizes)],
        [{"id": label + 1, "name": name} for label, name in enumerate(data.truth.classes)],
    )
    shapes = None
    if kind == "segm":
        shapes = [
            masks.to_rle(shape, box, size)
            for image, size in zip(images, sizes)
            for shape, box in zip(image.masks, image.boxes)
        ]
    truth = COCO.from_arrays(
        *tables,
        np.repeat(numbers, [len(image.labels) for image in images]),
        np.concatenate([image.labels for image in images]) + 1,
        to_xywh(np.concatenate([image.boxes for image in images])),
        area=np.concatenate([np.where(i.difficult, _IGNORED_AREA, i.areas) for i in images]),
        iscrowd=np.concatenate([image.crowd for image in images]),
        segmentation=shapes,  # type: ignore[arg-type]
    )
    rows = np.column_stack(
        [
            np.repeat(numbers, [len(item) for item in found]),
            to_xywh(np.concatenate([item.boxes for item in found])),
            np.concatenate([item.scores for item in found]),
            np.concatenate([item.labels for item in found]) + 1,
        ]
    )
    codes: Any = [code for item in found for code in item.masks or ()] if kind == "segm" else None
    results = truth.load_res(rows, segmentation=codes)
    areas = [item.areas for item in found if item.areas is not None]
    if len(areas) == len(found):
        results.update_anns(ids=np.arange(len(rows)) + 1, area=np.concatenate(areas))
    return truth, results, order


def _sort_key(image_id: int | str) -> tuple[bool, int | str]:
    return isinstance(image_id, str), image_id
