"""One offline HTML page about one run or several."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import torch

from selfsup.api.arguments import StrPath, check_at_least
from selfsup.api.encoder import open_encoder
from selfsup.console import logger
from selfsup.deploy.loading import open_model
from selfsup.errors import SelfsupError
from selfsup.ops.device import pick_device
from selfsup.reports.content import read_run
from selfsup.reports.illustrator import Illustrator
from selfsup.reports.page import render
from selfsup.search import choice
from selfsup.storage import auto
from selfsup.storage.atomic import write_text
from selfsup.storage.outputs import Output

FILE_NAME = "report.html"


def report(
    runs: StrPath | Sequence[StrPath],
    out: StrPath | None = None,
    *,
    data: StrPath | None = None,
    images: int | None = None,
    device: str | None = None,
) -> Path:
    """Write the page and return its path. Nothing in a run folder is executed.

    Args:
        runs: A folder of `auto` gives the page of its search. Among several, its winning run.
        out: By default report.html, in the folder of a single run and else in the current one.
        data: Where the runs' images are now.
        images: How many to sample for pictures. None: what takes a few seconds. 0: no pictures.
    """
    folders = [Path(run) for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    if not folders:
        raise SelfsupError("Name at least one run folder.")
    target = Path(out or (folders[0] / FILE_NAME if len(folders) == 1 else FILE_NAME))
    if target.suffix.lower() not in (".html", ".htm"):
        raise SelfsupError(f"The report goes into a file named like report.html, not {target}.")
    check_at_least(0, images=images)
    # A run's own report is one of its files, which no report about other runs may replace.
    own = len(folders) == 1 and target.resolve() == (folders[0] / FILE_NAME).resolve()
    output = Output(target.parent, "own report" if own else "report", target.name, adopt=own)
    with output.draft(target.name) as draft:
        write_text(draft / target.name, _page(folders, data, images, device))
    return target


def _page(folders: list[Path], data: StrPath | None, images: int | None, device: str | None) -> str:
    searches = {f: auto.Search.open(f) for f in folders if (f / auto.FILE_NAME).is_file()}
    for folder, search in searches.items():
        search.require_winner()
        if len(folders) == 1:
            return choice.page(search)
        if search.winning_run is None:
            raise SelfsupError(f"No run won in {folder}. Name one of the run folders inside it.")
        folders[folders.index(folder)] = search.winning_run
    source, where = os.fspath(data) if data else None, pick_device(device)
    contents = [read_run(folder, name) for folder, name in zip(folders, _names(folders))]
    for folder, content in zip(folders, contents):
        if images != 0:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                Illustrator(
                    folder, content, source, images, where, open_encoder, open_model
                ).illustrate()
        for note in content.notes:
            logger.info(f"{content.name}: {note}")
    return render(contents)


def _names(folders: Sequence[Path]) -> list[str]:
    """The shortest ends of the paths that tell the runs apart."""
    paths = [folder.resolve().parts for folder in folders]
    depth = 1
    while len({parts[-depth:] for parts in paths}) < len(set(paths)):
        depth += 1
    return [os.path.join(*parts[-depth:]) for parts in paths]
