"""The whole path on scikit-learn's digits, offline and in about a minute."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

from selfsup.api.config import load_config
from selfsup.api.export import export
from selfsup.api.train import train
from selfsup.data.settings import DataSettings
from selfsup.evaluation.build import build_evaluators
from selfsup.evaluation.names import in_words, with_key
from selfsup.models.model import Model
from selfsup.storage.outputs import check_output
from selfsup.storage.run_folder import resolve_checkpoint
from selfsup.tasks.features.validation import FeaturePass
from selfsup.weights.load import load_backbone


def demo(work_dir: str | Path | None = None, epochs: int | None = None) -> str:
    """Pretrain, probe and export. Returns the summary to print."""
    if work_dir is not None:
        check_output(Path(work_dir, "backbone.pth"), "export")
    run = train("demo", work_dir=work_dir, epochs=epochs)
    config = load_config("demo")
    data = DataSettings.from_config(config["data"])
    few_labels = build_evaluators(config["custom_hooks"][0]["evaluators"][:1])
    raw = FeaturePass(few_labels, data).run(lambda images: images.flatten(1))
    last = resolve_checkpoint(run.work_dir)
    backbone = load_backbone(last)
    model = Model(backbone=backbone, preprocessing=backbone.preprocessing.to_dict())
    probed = FeaturePass(build_evaluators(["KNN", "LinearProbe"]), data).run(model)
    exported = export(last, run.work_dir / "backbone.pth")
    return f"""
On held-out digits, the {in_words("knn_top1")} with 5 labels a class:
  raw pixels          {raw["knn_top1"]:5.1f}%
  untrained backbone  {run.history[0]["val/knn_top1"]:5.1f}%
  after pretraining   {run.scores["knn_top1"]:5.1f}%
With all labels it is {probed["knn_top1"]:.1f}%, and \
the {with_key("linear_top1")} is {probed["linear_top1"]:.1f}%.
Exported the backbone to {os.path.relpath(exported)}

Next:
  open {shlex.quote(os.path.relpath(run.work_dir))}/report.html in a browser
  selfsup train simclr --data YOUR_IMAGES
  selfsup probe work_dirs/simclr --data YOUR_LABELLED_IMAGES
  selfsup export work_dirs/simclr backbone.pth --format torchvision"""
