"""What the keys of scores mean, and which of them are shown to people.

A key may follow a prefix that ends in a slash, such as `val/` or a hook's name. The words are in
one table because reports name the scores in a run's logs without building its evaluators.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

# The most telling first: a run is judged by the first of these that it has.
LABELLED = (
    *("knn_loo_balanced", "knn_loo_top1", "knn_balanced", "knn_top1", "knn_loo_mAP", "knn_mAP"),
    *("bbox_mAP", "mIoU", "head0_balanced", "head0_top1", "head0_mAP", "linear_cv_balanced"),
    *("linear_cv_top1", "linear_balanced", "linear_top1", "patch_knn_mIoU", "box_knn_top1"),
    *("bbox_mAP_50", "bbox_mAP_75", "segm_mAP", "voc_mAP", "balanced_accuracy", "svm_mAP"),
    *("fewshot_top1", "online_top1"),
)
LABEL_FREE = (
    *("teacher_agreement", "rankme", "view_match", "lidar"),
    *("spread", "uniformity", "alignment"),
)
LESS_IS_BETTER = ("uniformity", "alignment")

# A pattern of keys, and their words. The first pattern that matches the whole key counts.
_PERCENTAGES = {
    r"(head0_)?top1": "accuracy",
    r"(head0_)?top(\d+)": r"top-\2 accuracy",
    r"(head0_)?mAP": "mean average precision",
    "balanced_accuracy|head0_balanced": "balanced accuracy",
    "knn_balanced": "balanced nearest-neighbour accuracy",
    "knn_loo_balanced": "balanced nearest-neighbour accuracy on all labels",
    "(linear|probe)_balanced": "balanced linear-probe accuracy",
    "linear_cv_balanced": "cross-validated balanced linear-probe accuracy",
    "selftrain_balanced": "balanced self-training accuracy",
    "(head0_)?auroc": "AUROC",
    "linear_auroc": "linear-probe AUROC",
    "linear_cv_auroc": "cross-validated linear-probe AUROC",
    "(head0_|linear_|linear_cv_)?majority": "accuracy of the commonest answer",
    "head0_recall_(.+)": r"recall of \1",
    "linear_recall_(.+)": r"linear-probe recall of \1",
    "linear_cv_recall_(.+)": r"cross-validated recall of \1",
    "macro_f1": "mean F1",
    "calibration_error": "calibration error",
    "knn_top1": "nearest-neighbour accuracy",
    "knn_top5": "nearest-neighbour top-5 accuracy",
    "knn_mAP": "nearest-neighbour mAP",
    "knn_loo_top1": "nearest-neighbour accuracy on all labels",
    "knn_loo_mAP": "nearest-neighbour mAP on all labels",
    "ranking_mAP": "same-class retrieval mAP",
    r"recall_at_(\d+)": r"recall in the nearest \1",
    r".+_index_recall": "recall of the approximate search",
    "(linear|probe)_top1": "linear-probe accuracy",
    "linear_top5": "linear-probe top-5 accuracy",
    "linear_cv_top1": "cross-validated linear-probe accuracy",
    "online_top1": "online linear-probe accuracy",
    "selftrain_top1": "self-training accuracy",
    "svm_top1": "SVM accuracy",
    "svm_mAP": "SVM mAP",
    "fewshot_top1": "few-shot accuracy",
    "box_knn_top1": "nearest-neighbour accuracy on boxes",
    "box_knn_top5": "nearest-neighbour top-5 accuracy on boxes",
    "box_knn_balanced": "balanced nearest-neighbour accuracy on boxes",
    "mIoU": "mean IoU",
    "mDice": "mean Dice",
    "pixel_accuracy": "pixel accuracy",
    "patch_knn_mIoU": "nearest-patch mean IoU",
    "class_top1_(.+)": r"nearest-neighbour accuracy of \1",
    "class_(IoU|Dice|AP|precision|recall)_(.+)": r"\1 of \2",
    "class_f1_(.+)": r"F1 of \1",
    "teacher_agreement": "agreement with the teacher",
    "view_match": "share of views matched",
}
_OTHERS = {
    "bbox_mAP": "box mAP",
    "segm_mAP": "mask mAP",
    "voc_mAP": "VOC box mAP",
    r"bbox_AR_(\d+)": r"box recall at \1 per image",
    r"segm_AR_(\d+)": r"mask recall at \1 per image",
    "bbox_AR": "box recall",
    "segm_AR": "mask recall",
    "bbox_AP_(.+)": r"box AP of \1",
    "segm_AP_(.+)": r"mask AP of \1",
    "voc_AP_(.+)": r"VOC box AP of \1",
    "linear_cost": "linear probe's C",
    "kmeans_nmi": "k-means mutual information",
    "kmeans_ari": "k-means Rand index",
    "rankme": "effective rank",
    "lidar": "effective rank across views",
    "spread": "feature spread",
    "uniformity": "feature uniformity",
    "alignment": "distance between views",
}
# Variants of the keys above. `{}` stands for the words of the `base` key.
_VARIANTS = {
    r"(?P<base>.+)_k(\d+)": r"{} with \2 neighbours",
    r"(?P<base>.+)_s(\d+)": r"{} with \2 shots",
    r"(?P<base>.+)_(50|75)": r"{} at IoU 0.\2",
    r"(?P<base>.+)_s": "{} on small objects",
    r"(?P<base>.+)_m": "{} on medium objects",
    r"(?P<base>.+)_l": "{} on large objects",
    r"(?P<base>.+)_11point": "11-point {}",
    r"(?P<base>.+)_std": "standard deviation of {}",
    r"head(\d+)_(?P<base>.+)": r"{} of head \1",
}
# The start of the keys that score one class: what they measure, and their highest value.
PER_CLASS = {
    "class_top1_": ("Nearest-neighbour accuracy in percent", 100),
    "head0_recall_": ("Recall in percent", 100),
    "bbox_AP_": ("Box AP", 1),
    "segm_AP_": ("Mask AP", 1),
    "voc_AP_": ("VOC AP", 1),
    "class_IoU_": ("IoU in percent", 100),
    "class_Dice_": ("Dice in percent", 100),
}
_OF_ONE_CLASS = re.compile(f"(.+/)?({'|'.join(PER_CLASS)})")
_OF_A_HEAD = re.compile(r"head\d+_.+|mIoU|(bbox|segm|voc)_mAP.*")
_DETAIL = re.compile("(.+)_(low|high|gain|gain_error|units|images)")
_TOP_5 = re.compile(r"(.+[/_])?top5(_k\d+)?")
_NAMED = 5  # classes in a sentence
_UNPRINTED = re.compile(
    "(.+/)?(cross_validated|probe_kept|(probe|selftrain)_(top5|auroc|majority|recall_.+))"
)


def _look_up(name: str) -> tuple[str, str] | None:
    """The words and the unit of a key without a prefix. None for a key that is not ours."""
    for table, symbol in ((_PERCENTAGES, "%"), (_OTHERS, "")):
        for pattern, words in table.items():
            if match := re.fullmatch(pattern, name):
                return match.expand(words), symbol
    for pattern, words in _VARIANTS.items():
        if (match := re.fullmatch(pattern, name)) and (base := _look_up(match["base"])):
            return match.expand(words).format(base[0]), base[1]
    return None


def in_words(key: str) -> str:
    """`knn_top1` is `nearest-neighbour accuracy`. A key of a user's evaluator stays as it is."""
    hook, _, name = key.removeprefix("val/").rpartition("/")
    found = _look_up(name)
    if found is None:
        return key.removeprefix("val/")
    return f"{hook}: {found[0]}" if hook else found[0]


def with_key(key: str) -> str:
    """`nearest-neighbour accuracy (knn_top1)`, for the first time that a score is named."""
    words, key = in_words(key), key.removeprefix("val/")
    return key if words == key else f"{words} ({key})"


def heading(key: str) -> str:
    """`with_key` for the start of a sentence or a title. A bare key keeps its spelling."""
    text = with_key(key)
    return text[0].upper() + text[1:] if _look_up(key.removeprefix("val/")) else text


def subject(key: str) -> str:
    """The words alone, to start a sentence that goes on to count the labels."""
    return heading(key).partition(" (")[0].removesuffix(" on all labels")


def unit(key: str) -> str:
    """`%` for a percentage, and otherwise nothing."""
    found = _look_up(key.rpartition("/")[2])
    return found[1] if found else ""


def importance(key: str) -> int:
    """The place of `key` in an order that has the most telling scores first."""
    name = key.rpartition("/")[2]
    return (*LABELLED, *LABEL_FREE, name).index(name)


def is_label_free(key: str) -> bool:
    return key.rpartition("/")[2] in LABEL_FREE


def is_of_a_head(key: str) -> bool:
    """Whether the score is of a head that the run trains, and not of the backbone alone."""
    return bool(_OF_A_HEAD.fullmatch(key.rpartition("/")[2]))


def printed_keys(scores: Mapping[str, float]) -> list[str]:
    """The keys worth a line of their own.

    Left out are those that qualify another, such as `KEY_low`, and a top-5 accuracy that adds
    nothing: 100, as on five classes or fewer, or equal to the top-1, as with one neighbour.
    """
    return [
        key
        for key, value in scores.items()
        if not ((detail := _DETAIL.fullmatch(key)) and detail[1] in scores)
        and not (_TOP_5.fullmatch(key) and value in (100, scores.get(key.replace("top5", "top1"))))
        and not _UNPRINTED.fullmatch(key)
    ]


def main_keys(scores: Mapping[str, float]) -> list[str]:
    """`printed_keys` without the scores of single classes."""
    return [key for key in printed_keys(scores) if not _OF_ONE_CLASS.match(key)]


def by_class(scores: Mapping[str, float], key: str) -> str:
    """What the balanced score `key` is made of, in sentences. For any other key, nothing."""
    prefix = key.removesuffix("balanced")
    if scores.get(f"{prefix}majority") is None:
        return ""
    start = f"{prefix}recall_"
    recalls = sorted((v, k.removeprefix(start)) for k, v in scores.items() if k.startswith(start))
    *first, last = (f"{value:.0f}% of {name}" for value, name in recalls[:_NAMED])
    text = f"It finds {', '.join(first)} and {last}"
    text += ", its worst classes" if len(recalls) > _NAMED else ""
    if (area := scores.get(f"{prefix}auroc")) is not None:
        text += f", with an AUROC of {area:.0f}%"
    return (
        f"{text}. Its plain accuracy is {scores[f'{prefix}top1']:.0f}%, and always giving the "
        f"commonest answer would score {scores[f'{prefix}majority']:.0f}%."
    )


def shown(scores: Mapping[str, float], key: str) -> str:
    """A score for people, with its interval if it has one: `87.3 (79.1 to 92.4)`."""
    low, high = scores.get(f"{key}_low"), scores.get(f"{key}_high")
    if low is None or high is None:
        return f"{scores[key]:.4g}"
    return f"{scores[key]:.4g} ({low:.3g} to {high:.3g})"
