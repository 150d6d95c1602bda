"""What the names of scores mean. Any of them may follow a prefix that ends in a slash."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

# The most telling first: a run is judged by the first of these that it has.
LABELLED = (
    *("knn_loo_top1", "knn_top1", "knn_loo_mAP", "knn_mAP", "bbox_mAP", "mIoU", "head0_top1"),
    *(
        "head0_mAP",
        "linear_cv_top1",
        "linear_top1",
        "patch_knn_mIoU",
        "box_knn_top1",
        "bbox_mAP_50",
        "bbox_mAP_75",
    ),
    *("segm_mAP", "voc_mAP", "balanced_accuracy", "svm_mAP", "fewshot_top1", "online_top1"),
)
LABEL_FREE = (
    *("teacher_agreement", "rankme", "view_match", "lidar"),
    *("spread", "uniformity", "alignment"),
)
LESS_IS_BETTER = ("uniformity", "alignment")
# The start of the keys that score one class: what they measure, and their highest value.
PER_CLASS = {
    "class_top1_": ("kNN accuracy in percent", 100),
    "bbox_AP_": ("Box AP", 1),
    "segm_AP_": ("Mask AP", 1),
    "voc_AP_": ("VOC AP", 1),
    "class_IoU_": ("IoU in percent", 100),
    "class_Dice_": ("Dice in percent", 100),
}
_OF_ONE_CLASS = re.compile(f"(.+/)?({'|'.join(PER_CLASS)})")
_OF_A_HEAD = re.compile(r"head\d+_.+|mIoU|(bbox|segm|voc)_mAP.*")
_DETAIL = re.compile("(.+)_(low|high|gain|gain_error|units|images)")


def importance(key: str) -> int:
    """The place of `key` in an order that has the most telling scores first."""
    name = key.rpartition("/")[2]
    return (*LABELLED, *LABEL_FREE, name).index(name)


def is_label_free(key: str) -> bool:
    return key.rpartition("/")[2] in LABEL_FREE


def is_of_a_head(key: str) -> bool:
    """Whether the score is of a head that the run trains, and not of the backbone alone."""
    return bool(_OF_A_HEAD.fullmatch(key.rpartition("/")[2]))


def main_keys(keys: Iterable[str]) -> list[str]:
    """`keys` less those of one class, and less those that only qualify another of them."""
    known = dict.fromkeys(keys)
    details = {key for key in known if (match := _DETAIL.fullmatch(key)) and match[1] in known}
    return [key for key in known if key not in details and not _OF_ONE_CLASS.match(key)]


def shown(scores: Mapping[str, float], key: str) -> str:
    """A score for people, with its interval if it has one: `87.3 (79.1 to 92.4)`."""
    low, high = scores.get(f"{key}_low"), scores.get(f"{key}_high")
    if low is None or high is None:
        return f"{scores[key]:.4g}"
    return f"{scores[key]:.4g} ({low:.3g} to {high:.3g})"
