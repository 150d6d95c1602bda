"""Checks and conversions that several commands make of their arguments."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from selfsup.api.config import set_option
from selfsup.errors import SelfsupError

StrPath = str | os.PathLike[str]
Source = StrPath | Mapping[str, Any]


def data_keys(cfg_options: Mapping[str, Any] | None) -> dict[str, Any]:
    """`{"data.KEY": value}` as a `data` section, for commands that take no other config keys."""
    config: dict[str, Any] = {"data": {}}
    for key, value in (cfg_options or {}).items():
        if not key.startswith("data."):
            raise SelfsupError(f"Only data keys apply here, such as data.channels, not '{key}'.")
        set_option(config, key, value)
    return config["data"]


def check_at_least(least: int, **counts: int | None) -> None:
    for key, value in counts.items():
        if value is not None and value < least:
            raise SelfsupError(f"--{key.replace('_', '-')} must be at least {least}, not {value}.")
