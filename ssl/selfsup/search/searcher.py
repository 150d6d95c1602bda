"""The steps of a search: score the starts, make brief tries, run the leader, keep the best."""

from __future__ import annotations

import contextlib
import shlex
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from selfsup.backbones.base import Backbone
from selfsup.console import logger
from selfsup.data.formats import with_format
from selfsup.data.opening import open_splits, resolve_settings
from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError
from selfsup.evaluation import names
from selfsup.evaluation.leave_one_out import ClassRanking
from selfsup.methods.distill_teacher import input_size
from selfsup.models.build import with_channels
from selfsup.ops import ranks
from selfsup.ops.device import training_device
from selfsup.ops.distributed import rank, world_size
from selfsup.search import choice
from selfsup.search.starts import starts_and_teachers
from selfsup.storage.atomic import write_text
from selfsup.storage.auto import FILE_NAME, WINNER, Candidate, Search
from selfsup.storage.pixel_format import RGB
from selfsup.storage.run_folder import POINTER, RunFolder, read_summary
from selfsup.tasks.features.task import FeatureTask
from selfsup.weights.load import load_backbone

_TRY_SHARE = 0.06  # of the budget, for each try
_TRIES_END = 0.42  # the share of the budget after which no try begins
_SHORTEST_TRY = 15.0  # seconds. A shorter try tells nothing, so the default gets all the time.
_TIMEOUT = 600


@contextlib.contextmanager
def open_search(
    folder: Path, request: dict[str, Any], resume: bool, device: str | None
) -> Iterator[Search]:
    """Join the other processes, lock `folder`, and yield its new or resumed search."""
    place = training_device(device)
    with ranks.process_group(place, _TIMEOUT), contextlib.ExitStack() as held:
        yield ranks.from_first(lambda: _open(folder, request, resume, place.type == "cuda", held))


def _open(
    folder: Path, request: dict[str, Any], resume: bool, on_gpu: bool, held: contextlib.ExitStack
) -> Search:
    held.enter_context(RunFolder(folder).claim(continuing=False))
    if not (folder / FILE_NAME).exists():
        named = request["weights"], request["teacher"], request["backbone"]
        return Search(folder, request, *starts_and_teachers(*named, on_gpu))
    if not resume:
        raise SelfsupError(f"{folder} holds a search. Add --resume, or use a new --work-dir.")
    search = Search.open(folder)
    if differing := [key for key in request if request[key] != search.request[key]]:
        raise SelfsupError(
            f"Cannot resume: {differing[0]} was {search.request[differing[0]]!r} and is "
            f"{request[differing[0]]!r} now. Restore it, or use a new --work-dir."
        )
    return search


@dataclass
class Searcher:
    """Runs in every process. Only the first reads the clock, scores and writes.

    Attributes:
        seconds: The budget, which includes what a resumed search has already spent.
        began: When this command started, as `time.time()` gives it.
        train, probe, export: The commands that a search is made of.
    """

    search: Search
    seconds: float
    began: float
    train: Callable[..., Any]
    probe: Callable[..., Any]
    export: Callable[..., Any]

    def __post_init__(self) -> None:
        self.began -= self.search.spent
        request = self.search.request
        self.options = {f"data.{key}": value for key, value in request["data_keys"].items()}
        places = {"source": request["data"], "val_source": request["val_data"]}
        settings = DataSettings.from_config(
            {**places, "image_size": request["image_size"], **request["data_keys"]}
        )
        with ranks.together():
            settings = FeatureTask().opened(settings)
            size, self.splits = resolve_settings(settings).image_size, open_splits(settings)
            assert size is not None
            self.size = size
            self.pixels = with_format(settings, self.splits.train).pixels or RGB
        self.labelled = len(self.splits.queries) + len(self.splits.bank or ())

    def elapsed(self) -> float:
        return ranks.from_first(lambda: time.time() - self.began)

    def save(self) -> None:
        self.search.spent = self.elapsed()
        ranks.from_first(self.search.save)

    def note(self, text: str) -> None:
        if text not in self.search.notes:
            self.search.notes.append(text)
            logger.info(text)

    def run(self) -> None:
        search = self.search
        for note in search.notes:
            logger.info(note)
        for candidate in search.candidates:
            if candidate.role in ("start", "teacher") and not candidate.outcomes:
                self.score(candidate)
        start = choice.best(choice.scored(search.candidates, "start"))
        self.deliver(start)
        default = _default(start)
        self.attempt("final", self.explore(start, default), None)
        self.attempt("final", default, None)  # does nothing unless that run failed
        runs = [run for role in ("final", "try") for run in choice.scored(search.candidates, role)]
        winner, search.reason = choice.decide(start, runs)
        self.deliver(winner)
        search.winner = winner.name
        ranks.from_first(lambda: write_text(search.work_dir / "report.html", choice.page(search)))
        self.save()

    def explore(self, start: Candidate, default: dict[str, Any]) -> dict[str, Any]:
        """The options of the leading try. The views are chosen first, and then the teacher."""
        candidates, brief = self.search.candidates, _TRY_SHARE * self.seconds
        pretrained = "weights" in default
        teachers = choice.scored(candidates, "teacher")
        teacher = choice.best(teachers) if teachers else None
        if teacher and (teacher.weights == start.weights or choice.best([start, teacher]) is start):
            teacher = None
            self.note(f"No teacher scores above {start.name}, so distill is not tried.")
        distilling = teacher and {"config": "distill", "teacher": teacher.weights}

        def lead() -> dict[str, Any]:
            tries = choice.scored(candidates, "try")
            return {**choice.leader(tries).options} if tries else default

        if brief < _SHORTEST_TRY:  # random weights gain most from a teacher
            plan = default | (distilling if distilling and not pretrained else {})
            self.note(f"The time is too short for tries, so all of it goes to {plan['config']}.")
            return plan
        for views in (None, "overhead", "photo" if pretrained else "microscopy"):
            self.attempt("try", default | ({"views": views} if views else {}), brief)
        if teacher and distilling:
            # The teacher's pass over the pool is cached for the final run, if there is time for it.
            one_pass = teacher.seconds * len(self.splits.train) / self.labelled
            more = one_pass if one_pass < 3 * brief else brief
            self.attempt("try", lead() | distilling, brief + more)
        return lead()

    def attempt(self, role: str, options: dict[str, Any], seconds: float | None) -> None:
        """Train and score, unless that is done. `seconds=None` takes the time that is left."""
        search = self.search
        name = "_".join(filter(None, [role, options["config"], options.get("views")]))
        finals = [each for each in search.candidates if each.role == "final"]
        run = search.named(name)
        if role == "final":  # there is only one final run, unless it fails
            run = next((each for each in finals if not each.error), run)
        if run is None:
            now, scoring = self.elapsed(), search.candidates[0].seconds
            if seconds is None:
                seconds = self.seconds - now - scoring - 1
                if seconds < 2 * scoring:  # a run is scored at its start and at its end
                    return self.note("No time is left for a final run. Raise --minutes.")
            elif now + seconds / 2 > _TRIES_END * self.seconds or finals:
                return
            run = Candidate(name, role, name, options | {"minutes": seconds / 60})
            search.candidates.append(run)
            self.save()
        if run.outcomes or run.error:
            return
        logger.info(f"\n{run.name}: {run.options['minutes']:.3g} minutes")
        request, folder = search.request, search.work_dir / run.weights
        shared = {key: request[key] for key in ("data", "val_data", "seed")}
        shared["image_size"] = self.size
        # A try is scored once, below, so it needs no validation or report of its own.
        unvalidated = {"custom_hooks": [], "report": False} if role == "try" else {}
        try:
            self.train(
                **run.options,
                **shared,
                work_dir=folder,
                resume=True,
                cfg_options=self.options | unvalidated,
            )
            run.command = ranks.from_first(
                lambda: _command(run.options | shared, self.options, folder)
            )
            self.score(run)
        except Exception as error:  # whatever went wrong, the other tries are still worth making
            run.error = str(error) or type(error).__name__
            logger.warning(f"{run.name} failed: {run.error}")
            self.save()

    def path(self, candidate: Candidate) -> str:
        is_run = candidate.role in ("try", "final")
        return str(self.search.work_dir / candidate.weights) if is_run else candidate.weights

    def score(self, candidate: Candidate) -> None:
        began, size = time.time(), self.size
        weights: str | Backbone = self.path(candidate)
        if candidate.role in ("start", "teacher"):
            weights = backbone = load_backbone(candidate.weights)
            size = input_size(backbone, self.size) if candidate.role == "teacher" else size
            if backbone.in_channels != self.pixels.channels:  # convert them as training would
                weights = backbone = with_channels(backbone, self.pixels.channels)
                backbone.preprocessing = backbone.preprocessing.with_pixels(self.pixels, True)
        found = self.probe(
            weights,
            self.search.request["val_data"],
            evaluators=[ClassRanking(), "LeaveOneOut" if self.labelled <= 5000 else "KNN"],
            image_size=size,
            cfg_options=self.options,
        )

        def results() -> tuple[dict[str, float], dict[str, Any], float]:
            if choice.KEY not in found.outcomes:
                raise SelfsupError(
                    f"{candidate.name} cannot be scored: its features are not finite, or no class "
                    "has two labelled images."
                )
            return dict(found), choice.stored(found.outcomes[choice.KEY]), time.time() - began

        candidate.scores, candidate.outcomes, candidate.seconds = ranks.from_first(results)
        name_of = names.with_key if candidate is self.search.candidates[0] else names.in_words
        keys = names.main_keys(candidate.scores)
        shown = (f"{name_of(key)} {names.shown(candidate.scores, key)}" for key in keys)
        logger.info(f"{candidate.name}: {', '.join(shown)}")
        self.save()

    def deliver(self, candidate: Candidate) -> None:
        """Export `candidate` as the weights that the folder gives when it is used as WEIGHTS."""
        with ranks.together():
            if rank() == 0:
                self.export(self.path(candidate), self.search.work_dir / WINNER)
                write_text(self.search.work_dir / POINTER, WINNER)


def _default(start: Candidate) -> dict[str, Any]:
    # As `weights`, a random backbone would get the low rate that pretrained ones need.
    origin = "backbone" if start.weights.startswith("random:") else "weights"
    return {"config": "simclr", origin: start.weights.removeprefix("random:")}


def _command(options: dict[str, Any], keys: dict[str, Any], folder: Path) -> str:
    """The `train` command that repeats the run in `folder`."""
    summary = read_summary(folder)
    flags = {k: v for k, v in options.items() if k not in ("config", "minutes")}
    flags["iters"] = summary["max_iters"]
    if summary["iter"] < summary["max_iters"]:
        keys = {**keys, "train_cfg.end_at_iter": summary["iter"]}
    words = [word for k, v in flags.items() for word in (f"--{k.replace('_', '-')}", str(v))]
    words += ["--cfg-options", *(f"{k}={v!r}" for k, v in keys.items())] if keys else []
    launcher = f"torchrun --nproc_per_node {world_size()} -m " if world_size() > 1 else ""
    return f"{launcher}selfsup train {shlex.join([options['config'], *words])}"
