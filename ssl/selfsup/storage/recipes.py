"""The configs that ship with the package."""

from __future__ import annotations

from pathlib import Path

KINDS = ("pretrain", "linear", "detection", "segmentation")


def config_root() -> Path:
    """Inside the package when installed from a wheel, beside ssl/ in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parents[1] / "configs"


def recipes() -> dict[str, Path]:
    """Each recipe's file by its name."""
    root = config_root()
    return {path.stem: path for kind in KINDS for path in sorted((root / kind).glob("*.py"))}
