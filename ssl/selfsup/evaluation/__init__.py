"""Scores: arrays in, numbers out."""

# Importing these registers their evaluators.
from selfsup.evaluation import (  # noqa: F401
    clustering,
    coco,
    detections,
    few_shot,
    knn,
    label_free,
    leave_one_out,
    linear,
    svm,
    voc,
)
