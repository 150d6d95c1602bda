"""Scores of a frozen backbone."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from selfsup.api.arguments import Source, StrPath, data_keys
from selfsup.api.encoder import Weights, check_loading, open_encoder
from selfsup.console import forget_warnings, logger
from selfsup.data.opening import has_masks, open_splits
from selfsup.data.settings import DataSettings
from selfsup.data.splits import Splits
from selfsup.errors import SelfsupError
from selfsup.evaluation.build import build_evaluators
from selfsup.evaluation.collapse import collapse_warning
from selfsup.evaluation.outcomes import Measured, with_intervals
from selfsup.evaluation.significance import standings
from selfsup.storage.file_kinds import is_onnx
from selfsup.tasks.classification.saved_probe import check_target, save_probe
from selfsup.tasks.features.task import FeatureTask, has_few
from selfsup.tasks.features.validation import FeaturePass
from selfsup.tasks.passes import Pass
from selfsup.tasks.validation import build_passes
from selfsup.weights.history import seen_by


def probe(
    weights: Weights | Sequence[Weights],
    data: Source,
    *,
    evaluators: Sequence[Any] | None = None,
    image_size: int | None = None,
    batch_size: int | None = None,
    workers: int | None = None,
    device: str | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    save: StrPath | None = None,
    recall: Mapping[str, float] | None = None,
) -> Any:
    """Score the features of `weights` on the held-out part of `data`, split as for training.

    A list of weights gives a list of such dicts, in the same order. Each also has `weights`, size,
    speed, and its `rank` and `difference` from the best. Weights that fail have an `error`.

    Args:
        evaluators: Configs, names or plain functions. By default RankMe and Spread, and with
            labels also KNN and LinearProbe (LinearSVM for several labels an image).
        cfg_options: Keys of a config's `data` section, such as `{"data.holdout": 0.2}`.
        save: A .pth file for the linear head, as a classifier that `predict` and `export` take.
        recall: The share of each named class that the saved classifier is to find.
    """
    forget_warnings()
    check_loading(batch_size, workers)
    for evaluator in build_evaluators(evaluators) if evaluators else ():
        if evaluator.task == "detections":
            name = type(evaluator).__name__
            raise SelfsupError(f"{name} scores a detector's boxes. Use `selfsup evaluate`.")
    if "data.label_fraction" in (cfg_options or {}):
        raise SelfsupError(
            "data.label_fraction is for the linear and finetune recipes. To probe with few labels, "
            "use the evaluator FewShot or KNN(shots=N)."
        )
    source = os.fspath(data) if isinstance(data, os.PathLike) else data
    several = isinstance(weights, list | tuple)
    given: list[Any] = list(weights) if isinstance(weights, list | tuple) else [weights]
    # Only a saved head is calibrated on the scored images. Nothing else follows their scores.
    keys = {"image_size": image_size, "watch_test": save is None, **data_keys(cfg_options)}
    settings = DataSettings.from_config({"source": source, **keys})
    settings = replace(settings, seen=seen_by(*given, *settings.unseen_by))
    task = FeatureTask()
    settings = task.opened(settings)
    if save is not None:
        check_target(weights, settings, Path(save), recall)
    elif recall:
        raise SelfsupError("--recall sets a threshold of the saved classifier. Add --save FILE.")
    encoder = None if several else open_encoder(given[0], settings, device, save is not None)
    splits = open_splits(settings)
    for note in splits.notes:
        logger.info(note)
    evaluators = evaluators or _defaults(settings, splits, given)
    chosen = build_evaluators(evaluators, splits.bank is not None)
    passes = build_passes(task, chosen, settings, batch_size=batch_size, workers=workers)
    if several:
        return _ranked(given, partial(open_encoder, data=settings, device=device), passes, splits)
    scores = _score(encoder, passes, splits)
    if save is not None:
        loading = {"batch_size": batch_size, "workers": workers}
        save_probe(given[0], encoder, settings, Path(save), recall, **loading)
    return scores


def _ranked(weights: list[Any], opener: Any, passes: Sequence[Pass], splits: Splits) -> list[Any]:
    rows: list[Any] = []
    for number, each in enumerate(weights, 1):
        named = isinstance(each, str | os.PathLike)
        name = os.fspath(each) if named else f"{type(each).__name__} {number}"
        logger.info(f"{number}/{len(weights)}: {name}")
        rows.append(row := Measured({"weights": name}))  # type: ignore[dict-item]
        try:
            encoder = opener(each)
            row |= _score(encoder, passes, splits)
            row |= _costs(encoder, passes)
        except SelfsupError as error:
            row |= {"error": str(error)}
    for row, standing in zip(rows, standings(rows)):
        row |= standing
    return rows


def _score(encoder: Any, passes: Sequence[Pass], splits: Splits) -> Measured:
    if any(isinstance(each, FeaturePass) for each in passes):
        bank = "no labels" if splits.bank is None else f"a bank of {len(splits.bank):,}"
        logger.info(
            f"Scoring {len(splits.queries):,} images ({splits.query_split}) at "
            f"{encoder.preprocessing.image_size} px, with {bank}."
        )
    found = Measured()
    with torch.no_grad():
        for each in passes:
            found |= each.run(encoder)
    scores = with_intervals(found)
    if warning := collapse_warning(scores):
        logger.warning(warning)
    return scores


def _costs(encoder: Any, passes: Sequence[Pass]) -> dict[str, float]:
    costs = {"image_size": encoder.preprocessing.image_size}
    if isinstance(encoder, torch.nn.Module):
        costs["parameters"] = sum(each.numel() for each in encoder.parameters())
        costs["size_mb"] = sum(each.nbytes for each in encoder.parameters()) / 1e6
    else:
        costs["size_mb"] = encoder.path.stat().st_size / 1e6
    for each in passes:
        if isinstance(each, FeaturePass):
            costs["images_per_second"] = each.speed
    return costs


def _defaults(settings: DataSettings, splits: Splits, weights: Sequence[Any]) -> list[str]:
    if splits.bank is None or splits.bank.labels is None:
        has_maps = not any(is_onnx(str(each)) for each in weights)
        return [*(["PatchKNN"] if has_maps and has_masks(settings) else []), "RankMe", "Spread"]
    few = has_few(splits, settings.seen)
    single = splits.bank.labels.ndim == 1
    pooled = ["LeaveOneOut", "LinearCV"] if single and len(splits.bank) <= 2000 else ["LeaveOneOut"]
    linear = "LinearProbe" if single else "LinearSVM"
    return [*(pooled if few else []), "KNN", linear, "RankMe", "Spread"]
