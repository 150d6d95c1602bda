"""The state of a search: its folder, its clock, its runs and their scores."""

from __future__ import annotations

import contextlib
import functools
import operator
import shlex
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from selfsup.console import logger
from selfsup.data.fingerprints import digest, file_state
from selfsup.errors import SelfsupError
from selfsup.evaluation import names
from selfsup.ops import ranks
from selfsup.ops.distributed import rank, world_size
from selfsup.ops.precision import quick_precision
from selfsup.search import choice
from selfsup.search.judges import BackboneJudge, Commands, Judge, ModelJudge
from selfsup.search.starts import starts_and_teachers
from selfsup.storage.atomic import NO_SPACE, CannotWrite, write_text
from selfsup.storage.auto import FILE_NAME, WINNER, Candidate, Search, as_flags
from selfsup.storage.metrics import read_metrics
from selfsup.storage.outputs import Output
from selfsup.storage.records import read_json
from selfsup.storage.run_folder import POINTER, RunFolder, read_summary
from selfsup.tasks.teaching.settings import labelling_limits
from selfsup.weights.history import seen_by

_TRIES_END = 0.42  # the share of the budget after which no try begins
_TIMEOUT = 600
_REPORT = "report.html"
_RELABELLED = (
    "The labels or the starting weights have changed, so every candidate is scored again. Runs "
    "that had finished are not trained again."
)


@contextlib.contextmanager
def open_search(
    folder: Path, request: dict[str, Any], resume: bool, device: torch.device
) -> Iterator[Search]:
    """Join the other processes, lock `folder`, and yield its new or resumed search."""
    with ranks.process_group(device, _TIMEOUT), contextlib.ExitStack() as held:
        yield ranks.from_first(lambda: _open(folder, request, resume, device.type == "cuda", held))


def _open(
    folder: Path, request: dict[str, Any], resume: bool, on_gpu: bool, held: contextlib.ExitStack
) -> Search:
    held.enter_context(RunFolder(folder).claim(continuing=False, command="auto"))
    if not (folder / FILE_NAME).exists():
        return Search(folder, request, *starts_and_teachers(request, on_gpu))
    if not resume:
        raise SelfsupError(f"{folder} holds a search. Add --resume, or use a new --work-dir.")
    search = Search.open(folder)
    if differing := [key for key in request if request[key] != search.request[key]]:
        raise SelfsupError(
            f"Cannot resume: {differing[0]} was {search.request[differing[0]]!r} and is "
            f"{request[differing[0]]!r} now. Restore it, or use a new --work-dir."
        )
    return search


class Searcher:
    """Runs in every process. Only the first reads the clock and writes.

    Args:
        began: When this command started, as `time.time()` gives it.

    Attributes:
        seconds: The budget, which includes what a resumed search has already spent.
    """

    def __init__(self, search: Search, commands: Commands, minutes: float, began: float) -> None:
        self.search, self._commands, self._began = search, commands, began - search.spent
        self.seconds, search.minutes = 60 * minutes, minutes
        self._report = Output(search.work_dir, "own report", _REPORT, adopt=True)
        self._seen_by = functools.cache(seen_by)
        by_features = search.request["task"] in ("backbone", "classification")
        with ranks.together():
            self.judge: Judge = (BackboneJudge if by_features else ModelJudge)(search, commands)
        search.metric = self.judge.metric

    def elapsed(self) -> float:
        return ranks.from_first(lambda: time.time() - self._began)

    def save(self) -> None:
        self.search.spent = self.elapsed()
        ranks.from_first(self.search.save)

    def note(self, text: str) -> None:
        if text not in self.search.notes:
            self.search.notes.append(text)
            logger.info(text)

    def scored(self, *roles: str) -> list[Candidate]:
        """The candidates with scores, in the order of `roles`."""
        return [each for role in roles for each in choice.scored(self.search.candidates, role)]

    def begin(self) -> bool:
        """Score the starts. False if the search has ended, and its labels are still the same."""
        search = self.search
        before = [each.labels for each in search.candidates if each.outcomes]
        if search.winner and None in before:  # format 1 did not say which labels it had
            return False
        changed = [each for each, _ in self._outdated() if each.labels]
        if search.winner and not changed:
            return False
        ranks.from_first(lambda: self._report.check([_REPORT]))
        for note in search.notes:
            logger.info(note)
        if changed:
            self.note(_RELABELLED)
        if search.winner:
            search.winner = None
            self.save()
        self._score_outdated()
        return True

    def _outdated(self) -> list[tuple[Candidate, str]]:
        """The candidates that have no scores on today's labels, each with the key for those."""
        ready = [each for each in self.search.candidates if each.command or not each.options]
        with ranks.together():
            records = (self._seen_by(self.search.path(each)) for each in self._compared(ready))
            labels = self.judge.look(functools.reduce(operator.or_, records))
        keys = ranks.from_first(
            lambda: [digest([labels, each.options or file_state(each.weights)]) for each in ready]
        )
        return [
            (each, key)
            for each, key in zip(ready, keys)
            if each.labels != key and each.role in self.judge.roles and not each.error
        ]

    @staticmethod
    def _compared(candidates: list[Candidate]) -> list[Candidate]:
        return [each for each in candidates if each.role != "classifier" and not each.error]

    def _score_outdated(self) -> None:
        for candidate, key in self._outdated():
            with self._failure_noted(candidate) if candidate.options else contextlib.nullcontext():
                self._score(candidate)
                candidate.labels = key
            self.save()

    def _score(self, candidate: Candidate) -> None:
        began, metric, is_first = time.time(), self.judge.metric, not self.scored(*self.judge.roles)
        with torch.no_grad(), quick_precision(self._commands.device).for_validation():
            found, speed = self.judge.score(candidate)

        def results() -> tuple[dict[str, float], dict[str, Any], float, float]:
            if metric not in found.outcomes:
                raise SelfsupError(
                    f"{candidate.name} cannot be scored: its outputs are not finite, or no class "
                    "has two labelled images."
                )
            return dict(found), choice.stored(found.outcomes[metric]), speed, time.time() - began

        scores, candidate.outcomes, candidate.speed, candidate.seconds = ranks.from_first(results)
        candidate.scores, name_of = scores, names.with_key if is_first else names.in_words
        shown = (f"{name_of(k)} {names.shown(scores, k)}" for k in names.main_keys(scores)[:2])
        logger.info(f"{candidate.name}: {', '.join(shown)}; {candidate.speed:,.1f} images/s")

    @contextlib.contextmanager
    def _failure_noted(self, run: Candidate) -> Iterator[None]:
        """Whatever is wrong with one run, the others are still worth making. A full disk is not."""
        try:
            yield
        except CannotWrite as error:
            raise CannotWrite(f"{error} To go on, run: {self.search.resume_command()}") from error
        except Exception as error:
            if isinstance(error, OSError) and error.errno in NO_SPACE:
                raise CannotWrite.of(self.search.work_dir, error) from error
            run.error, run.outcomes = str(error) or type(error).__name__, None
            logger.warning(f"{run.name} failed: {run.error}")

    def attempt(self, role: str, name: str, options: dict[str, Any], seconds: float) -> None:
        """A brief run, unless it has been made or the time for tries is over."""
        search = self.search
        if (run := search.named(name)) is None:
            if any(each.role == "final" for each in search.candidates):
                return
            if self.elapsed() + seconds / 2 > _TRIES_END * self.seconds:
                return self.note(f"The time for tries is over, so {name} is left out.")
            run = self._add(role, name, options, seconds)
        # It is scored once, by the judge, so it needs no validation or report of its own.
        self._make(run, {"custom_hooks": [], "report": False})

    def conclude(
        self, role: str, name: str, options: dict[str, Any], end: float, needed: bool = False
    ) -> None:
        """The one long run of this `role`, until the clock shows `end`. Another only if it failed.

        Without time for it, it is left out unless it is `needed`.
        """
        own = (each for each in self.search.candidates if each.role == role and not each.error)
        if (run := next(own, self.search.named(name))) is None:
            earlier = self.scored("start", "try", "fitted")
            scoring = max((each.seconds for each in earlier), default=0.0)
            seconds = end - self.elapsed() - scoring * (role in self.judge.roles) - 1
            if seconds < 2 * scoring and not needed:  # a run is scored at its start and at its end
                return self.note("No time is left for a final run. Raise --minutes.")
            run = self._add(role, name, options, max(seconds, 1.0))
        self._make(run, {})

    def _add(self, role: str, name: str, options: dict[str, Any], seconds: float) -> Candidate:
        # A new run must hold out what the others did, and nothing that they have learned.
        relabelled = _RELABELLED in self.search.notes
        others = (
            self.search.path(each)
            for each in self._compared(self.search.candidates)
            if not each.options or (relabelled and each.command)
        )
        keys = dict(options.get("cfg_options", {}))
        if learned := [weights for weights in others if len(self._seen_by(weights).learned)]:
            keys["data.unseen_by"] = learned
        run = Candidate(name, role, name, options | {"minutes": seconds / 60, "cfg_options": keys})
        self.search.candidates.append(run)
        self.save()
        return run

    def _make(self, run: Candidate, unrepeated: dict[str, Any]) -> None:
        """Train and score `run`, or go on with that."""
        if run.command or run.error:
            return
        logger.info(f"\n{run.name}: {run.options['minutes']:.3g} minutes")
        options, folder = self.judge.arguments | run.options, self.search.work_dir / run.weights
        keys = {f"data.{key}": value for key, value in self.search.request["data_keys"].items()}
        keys |= options.pop("cfg_options", {})
        with self._failure_noted(run):
            train = self._commands.train
            train(**options, work_dir=folder, resume=True, cfg_options=keys | unrepeated)
            run.command = ranks.from_first(lambda: _command(options, keys, folder))
            if "pool" in options and ranks.from_first(lambda: _keeps_start(folder)):
                self.note(f"The pool did harm, so {run.name} holds the model of the labels alone.")
        self.save()
        self._score_outdated()

    def require_a_run(self, *roles: str) -> None:
        """Stop if all runs in `roles` have failed. Resuming then tries them again."""
        runs = [each for each in self.search.candidates if each.role in roles]
        if runs and all(each.error for each in runs):
            cause = f"{runs[-1].name} failed, and no other run can stand in: {runs[-1].error}"
            for run in runs:
                run.error = None
            self.save()
            raise SelfsupError(f"{cause}\nTo try again, run: {self.search.resume_command()}")

    def finish(self, winner: Candidate, reason: str) -> None:
        """Make the folder stand for `winner`. It does so once auto.json names it."""
        search = self.search
        with ranks.together():
            search.winner, search.reason = winner.name, reason
            if rank() == 0:
                self.judge.deliver(winner, search.work_dir / WINNER)
                write_text(search.work_dir / POINTER, WINNER)
                with self._report.draft() as draft:
                    write_text(draft / _REPORT, choice.page(search))
        self.save()


def _keeps_start(folder: Path) -> bool:
    return bool(read_metrics(folder)[-1].get("pool/start_kept"))


def _command(options: dict[str, Any], keys: dict[str, Any], folder: Path) -> str:
    """The `train` command that repeats the run in `folder`."""
    summary = read_summary(folder)
    flags = {k: v for k, v in options.items() if k not in ("config", "minutes")}
    flags["iters"] = summary["max_iters"]
    keys = keys | labelling_limits(read_json(folder / "config.json"))
    if summary["iter"] < summary["max_iters"]:
        keys = {**keys, "train_cfg.end_at_iter": summary["iter"]}
    launcher = f"torchrun --nproc_per_node {world_size()} -m " if world_size() > 1 else ""
    return f"{launcher}selfsup train {shlex.quote(options['config'])} {as_flags(flags, keys)}"
