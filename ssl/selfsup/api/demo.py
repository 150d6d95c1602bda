"""The whole path on scikit-learn's digits, offline and in about a minute."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from selfsup.api.config import load_config
from selfsup.api.export import export
from selfsup.api.train import train
from selfsup.data.settings import DataSettings
from selfsup.evaluation.build import build_evaluators
from selfsup.models.model import Model
from selfsup.storage.run_folder import resolve_checkpoint
from selfsup.tasks.features.validation import FeaturePass
from selfsup.weights.load import load_backbone


@dataclass(frozen=True)
class Demo:
    """Few-label kNN accuracy of pixels and of the backbone, and its scores with all labels."""

    work_dir: Path
    raw_pixels: float
    untrained: float
    trained: float
    probe: dict[str, float]
    exported: Path


def demo(work_dir: str | Path | None = None, epochs: int | None = None) -> Demo:
    run = train("demo", work_dir=work_dir, epochs=epochs)
    config = load_config("demo")
    data = DataSettings.from_config(config["data"])
    few_labels = build_evaluators(config["custom_hooks"][0]["evaluators"][:1])
    raw = FeaturePass(few_labels, data).run(lambda images: images.flatten(1))
    last = resolve_checkpoint(run.work_dir)
    backbone = load_backbone(last)
    model = Model(backbone=backbone, preprocessing=backbone.preprocessing.to_dict())
    return Demo(
        work_dir=run.work_dir,
        raw_pixels=raw["knn_top1"],
        untrained=run.history[0]["val/knn_top1"],
        trained=run.scores["knn_top1"],
        probe=FeaturePass(build_evaluators(["KNN", "LinearProbe"]), data).run(model),
        exported=export(last, run.work_dir / "backbone.pth"),
    )
