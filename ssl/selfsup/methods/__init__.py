"""Pretraining methods, one to a file. `MODELS` imports each file here."""

from selfsup.methods.base import Method
from selfsup.methods.teacher import MomentumMethod

__all__ = ["Method", "MomentumMethod"]
