"""Hooks of the training loop."""

from selfsup.engine.hooks import (
    checkpoint,
    ema,
    metrics,
    pictures,
    profiler,
    progress,
    unreadable,
    validate,
)
from selfsup.engine.validation import online_probe

__all__ = [
    "checkpoint",
    "ema",
    "metrics",
    "online_probe",
    "pictures",
    "profiler",
    "progress",
    "unreadable",
    "validate",
]
