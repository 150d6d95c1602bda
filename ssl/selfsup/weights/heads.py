"""What WEIGHTS hold besides a backbone: the neck and head of a detector or a segmenter."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from selfsup.storage.checkpoint import is_checkpoint
from selfsup.storage.records import read_json
from selfsup.storage.weights import read_weights_file
from selfsup.weights.detectors import DETECTORS, detector_values, read_network
from selfsup.weights.foreign import flatten
from selfsup.weights.layouts import State
from selfsup.weights.load import weights_file
from selfsup.weights.repository import WEIGHT_FILES, read_state


@dataclass
class TrainedHead:
    """A trained model without its backbone.

    Attributes:
        source: The WEIGHTS that it is from.
        model: The keys that build the model, with `type` and `classes`.
    """

    source: str
    model: dict[str, Any]
    state: State

    @property
    def config(self) -> dict[str, Any]:
        """For a `DETR`, the keys of transformers' config."""
        return detector_values(*map(self.model.get, ("head", "config", "options")))


def read_head(weights: str) -> TrainedHead | None:
    """The head of one of our checkpoints that has classes, or of a detector of transformers."""
    path = weights_file(weights)
    if (config := _detector_config(path)) is not None:
        assert path is not None
        values, classes, state = read_network(config, read_state(path), weights)
        model = {"type": "DETR", "classes": classes, "config": values}
        return TrainedHead(weights, model, {f"network.{k}": v for k, v in state.items()})
    checkpoint = _checkpoint(path)
    if not checkpoint.get("model", {}).get("classes"):
        return None
    state = flatten(checkpoint.get("state_dict"))
    rest = {key: state[key] for key in state if not key.startswith("backbone.")}
    return TrainedHead(weights, checkpoint["model"], rest) if rest else None


def is_whole_detector(weights: str) -> bool:
    """Whether WEIGHTS is one of transformers' detectors, or a run of the `detr` recipe."""
    return _detector_config(weights_file(weights)) is not None or is_detr_run(weights)


def is_detr_run(weights: str) -> bool:
    checkpoint = _checkpoint(weights_file(weights))
    is_whole = any(key.startswith("network.") for key in checkpoint.get("state_dict", ()))
    return is_whole and checkpoint["model"].get("type") == "DETR"


def began_from(weights: str) -> str | None:
    """The WEIGHTS that the run behind `weights` started from."""
    start = (_checkpoint(weights_file(weights)).get("config") or {}).get("weights")
    return start if isinstance(start, str) else None


def _detector_config(path: Path | None) -> dict[str, Any] | None:
    if path is None or path.name not in WEIGHT_FILES or not path.with_name("config.json").is_file():
        return None
    config = read_json(path.with_name("config.json"))
    return config if config.get("model_type") in DETECTORS else None


def _checkpoint(path: Path | None) -> dict[str, Any]:
    """The content of one of our checkpoints. Empty for any other file."""
    if path is None or path.name in WEIGHT_FILES:
        return {}
    content = read_weights_file(path)
    return content if is_checkpoint(content, path) else {}
