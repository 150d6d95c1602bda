"""The `cfg_options` of commands that read images but do not train."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from selfsup.errors import SelfsupError


def data_keys(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """`{"data.KEY": value}` as keys of the `data` section."""
    for key in options or {}:
        if not key.startswith("data."):
            raise SelfsupError(f"Only data keys apply here, such as data.channels, not '{key}'.")
    return {key.removeprefix("data."): value for key, value in (options or {}).items()}
