"""Whole models, heads included, from checkpoints."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from selfsup.console import quoted
from selfsup.errors import SelfsupError
from selfsup.models.model import Model
from selfsup.registry import MODELS
from selfsup.storage.checkpoint import is_checkpoint, load_tensors
from selfsup.storage.run_folder import resolve_checkpoint


def _only_backbone(names: Iterable[str]) -> bool:
    return all(name.startswith("backbone.") for name in names)


def load_model(weights: str | Path) -> Model:
    """The model in a checkpoint or a run folder, on the CPU and in eval mode."""
    if str(weights).startswith(("timm:", "hf:", "random:")) and not Path(weights).exists():
        raise SelfsupError(
            f"{weights} is a backbone, and has no head. Score it with `selfsup probe`, or train "
            f"a head: selfsup train detect (or linear) --weights {quoted(weights)} --data DIR"
        )
    path = resolve_checkpoint(weights) if Path(weights).is_dir() else Path(weights)
    checkpoint = load_tensors(path)
    if not is_checkpoint(checkpoint, path):
        raise SelfsupError(f"{path} holds no whole model. Pass a run folder or a checkpoint.")
    model = MODELS.build(checkpoint["model"])
    if _only_backbone(checkpoint["state_dict"]) and not _only_backbone(model.state_dict()):
        raise SelfsupError(
            f"{path} holds only a backbone, and no head. Pass its run folder, or score it with "
            "`selfsup probe`."
        )
    try:
        model.load_state_dict(checkpoint["state_dict"])
    except RuntimeError as error:
        raise SelfsupError(f"The weights in {path} do not fit their model. {error}") from None
    model.result_key = checkpoint.get("result_key", "backbone")  # the one that the run scored
    return model.eval()
