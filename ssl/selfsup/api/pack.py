"""Turn any source into a pack of memory-mapped shards."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from selfsup.api.arguments import check_at_least, data_keys
from selfsup.console import logger
from selfsup.data.doubts import refuse_doubts
from selfsup.data.opening import open_dataset
from selfsup.data.settings import DataSettings, absolute
from selfsup.data.store.packs import write_pack
from selfsup.errors import SelfsupError


def pack(
    path: str | Path | Any,
    out: str | Path,
    *,
    size: int = 256,
    jpeg: int | None = None,
    shard_mb: float = 2048,
    cfg_options: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Path:
    """Write the images of `path`, with their splits and labels, to the new folder `out`.

    Args:
        size: Larger images are shrunk until their shorter side is this. 0 keeps every size.
        jpeg: Store JPEGs of this quality, which are smaller than raw pixels but need decoding.
        shard_mb: Size at which the next shard starts.
        settings: Keys of the `data` config, such as `skip_unreadable_val`.
    """
    check_at_least(0, size=size)
    if jpeg is not None and not 1 <= jpeg <= 100:
        raise SelfsupError(f"--jpeg takes a quality from 1 to 100, not {jpeg}.")
    if not shard_mb > 0:
        raise SelfsupError(f"--shard-mb must be above 0, not {shard_mb}.")
    limits = DataSettings.from_config(data_keys(cfg_options) | settings)
    dataset, out = open_dataset(absolute(path), limits), Path(out).expanduser()
    refuse_doubts(dataset, limits)  # a pack no longer shows what its source was
    for note in dataset.notes:
        logger.info(note)
    splits = write_pack(dataset, out, size or None, jpeg, shard_mb, limits)["splits"]
    counts = ", ".join(f"{name} {entry['count']:,}" for name, entry in splits.items())
    megabytes = sum(file.stat().st_size for file in out.iterdir()) / 2**20
    logger.info(f"Packed the images ({counts}) into {out}: {megabytes:,.1f} MB.")
    return out
