"""Tar shards and Parquet files: one, a pattern or a folder of them, on disk or at a URL."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence

from selfsup.data.dataset import Dataset
from selfsup.data.names import (
    SHARD_SUFFIXES,
    TABLE_SUFFIXES,
    is_hidden,
    is_url,
    split_name,
    without_query,
)
from selfsup.data.readers.lists.read import join_lists, read_stated_list
from selfsup.data.settings import DataSettings
from selfsup.data.store import remote
from selfsup.data.store.parquet import holds_images, read_parquet
from selfsup.data.store.shard_names import by_split, expand
from selfsup.data.store.stored import StoredFile
from selfsup.data.store.tars import read_tars
from selfsup.errors import SelfsupError


def read_shards(paths: Sequence[str], settings: DataSettings, root: str | None = None) -> Dataset:
    notes: list[str] = []
    # img2dataset writes a table of captions beside each tar shard.
    tars = [path for path in paths if without_query(path).lower().endswith(".tar")]
    if tars and len(tars) < len(paths):
        notes.append(
            f"The {len(paths) - len(tars):,} Parquet file(s) beside the shards are not used."
        )
    paths = tars or paths
    files = remote.fetch(paths, notes) if is_url(paths[0]) else list(map(StoredFile, paths))
    by_name = dict(zip(paths, files))
    splits = {s: [by_name[p] for p in own] for s, own in by_split(paths, root).items()}
    if tars:
        dataset = read_tars(splits, settings.max_pixels)
    elif len(files) == 1 and not holds_images(files[0]):
        dataset = read_stated_list(paths[0], None, settings)
    else:
        dataset = read_parquet(splits, settings)
    dataset.notes += notes
    return dataset


def read_url(url: str, settings: DataSettings) -> Dataset:
    name = without_query(url).lower()
    if name.endswith(SHARD_SUFFIXES):
        if not (urls := expand(url, functools.partial(remote.find, pattern=True))):
            raise SelfsupError(f"No file matches {url}.")
        return read_shards(urls, settings)
    if name.endswith(TABLE_SUFFIXES):
        return read_stated_list(url, None, settings)
    root = url.rstrip("/")
    found = [u for u in remote.find(root) if not any(map(is_hidden, u[len(root) :].split("/")))]
    if shards := [each for each in found if each.lower().endswith(SHARD_SUFFIXES)]:
        return read_shards(shards, settings, root)
    tables = [u for u in found if u.lower().endswith(TABLE_SUFFIXES)]
    lists = {split_name(os.path.splitext(os.path.basename(u))[0]): u for u in tables}
    if "train" in lists:
        return join_lists({s: read_stated_list(u, None, settings) for s, u in lists.items() if s})
    raise SelfsupError(
        f"{url} has no tar shard, Parquet file or train list. At a URL, give those or a list of "
        "images. Download or mount any other layout."
    )
