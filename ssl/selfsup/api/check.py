"""What a data set holds, and what is wrong with it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from selfsup.api.arguments import data_keys
from selfsup.data.opening import open_dataset
from selfsup.data.settings import DataSettings
from selfsup.data.summary import summarise


def check(
    path: Any = None,
    *,
    weights: Any = None,
    device: str | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Decode every image of a source and report on it. `settings` are keys of the `data` config.

    The result is plain data; docs/data.md lists its keys. `problems` has a sentence for each
    kind of fault that stops a run or skews a score, and is empty for a good set. With `weights`,
    `suspect_labels` lists the labels that their features suggest are wrong.
    """
    data = DataSettings.from_config(settings | data_keys(cfg_options))
    dataset = open_dataset(data.source if path is None else path, data, None)
    data = dataclasses.replace(data, source=dataset)
    report = summarise(dataset, data)
    if weights is not None:
        from selfsup.api.encoder import open_encoder
        from selfsup.tasks.classification.suspects import suspect_labels

        splits = dict(open_dataset(dataset, data).splits)
        report["suspect_labels"] = suspect_labels(open_encoder(weights, data, device), splits, data)
    return report
