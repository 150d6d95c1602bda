"""The rounds in which a detector or a segmenter learns from a pool."""

from __future__ import annotations

import dataclasses
import time
from typing import Any

import numpy as np
import torch
from mmengine.hooks import Hook

from selfsup.console import logger
from selfsup.data.batches.annotated import ROUND_IMAGES, AnnotatedBatches, PseudoLabels
from selfsup.data.fingerprints import digest
from selfsup.data.identity import image_keys
from selfsup.engine.hooks.validate import leader
from selfsup.engine.randomness import private_randomness
from selfsup.engine.runner import Runner
from selfsup.engine.validation.isolation import borrowed
from selfsup.errors import SelfsupError
from selfsup.evaluation import names
from selfsup.ops import ranks
from selfsup.ops.precision import quick_precision
from selfsup.tasks.teaching import labelling
from selfsup.tasks.teaching.settings import SECTION, Teaching
from selfsup.tasks.teaching.teachers import fit_teacher
from selfsup.tasks.teaching.voting import PLAIN, VotingPredictor, views_for
from selfsup.tasks.validation import seconds_for

# The most of a time budget that goes into labelling.
_STUDENT_SHARE, _TEACHER_SHARE = 0.15, 0.25


@dataclasses.dataclass
class _State:
    """What a checkpoint keeps, besides the pseudo-labels.

    Attributes:
        round: How many rounds have begun.
        teacher: The teacher's score, for as long as it is above the student's.
        start: The `weights` and `scores` of the model that has learned the annotations alone.
        concluded: The step at which the result was compared with the start.
        keeps_start: Whether the start won that comparison, and replaced the result.
        examples: Pictures of the latest pseudo-labels, for the report.
        labelled: Who made those labels: `teacher` or `student`.
        pool: A digest of the pool's images, whose places the pseudo-labels refer to.
    """

    round: int = 0
    teacher: float | None = None
    start: dict[str, Any] = dataclasses.field(default_factory=dict)
    concluded: int | None = None
    keeps_start: bool = False
    examples: list[Any] = dataclasses.field(default_factory=list)
    labelled: str = ""
    pool: str = ""


class PoolHook(Hook):
    """Trains on the annotations alone, then on pseudo-labels too, and keeps the better model."""

    priority = "LOW"  # after validation, and before metrics and checkpoints are written

    def __init__(self, settings: Teaching) -> None:
        self.settings, self._state = settings, _State()
        self._teacher: Any = None
        self._validator: Any = None
        self._restored: Any = ()

    def state_dict(self) -> dict[str, Any]:
        arrays = labelling.as_arrays(self._dataset.pseudo_labels)
        return {**vars(self._state), "labels": {k: torch.from_numpy(v) for k, v in arrays.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = _State(**{key: state[key] for key in state if key != "labels"})
        self._restored = labelling.from_arrays(state["labels"])

    def before_train(self, runner: Runner) -> None:
        validator, state = leader(runner.hooks), self._state
        if validator is None or not validator.chooses:
            raise SelfsupError(
                "--pool and --teacher need held-out annotations that are no test split, to see "
                "whether they help. Keep the ValidateHook, and give a val split or a data.holdout."
            )
        assert isinstance(runner.dataset, AnnotatedBatches) and runner.dataset.pool is not None
        self._validator, self._dataset, self._pool = validator, runner.dataset, runner.dataset.pool
        runner.module.seen_images = validator.seen_if_chosen
        before, state.pool = state.pool, digest(image_keys(self._pool).tolist())
        if runner.iter:
            self._resume(runner, same_pool=before == state.pool)
        may_teach = state.teacher is not None and state.round < self.settings.rounds
        if self.settings.teacher and (not runner.iter or may_teach):
            self._fit_teacher(runner)

    def _resume(self, runner: Runner, same_pool: bool) -> None:
        """A run that is made longer has its rounds later, and labels the pool again in each."""
        state, labels, self._restored = self._state, self._restored, ()
        state.round = min(state.round, self.settings.round_at(runner.iter, runner.max_iters))
        if state.keeps_start and not state.round:  # it holds the start, and goes on to a better one
            state.start = {}
        elif labels and same_pool:
            self._use(labels)
        elif labels:  # this round is labelled again
            state.round = max(0, state.round - 1)
        if not runner.train_loop.finished:
            state.keeps_start = False

    def _fit_teacher(self, runner: Runner) -> None:
        began, weights = time.perf_counter(), str(self.settings.teacher)
        with private_randomness(runner.device):
            self._teacher = fit_teacher(weights, runner.module, self._dataset)
            if not runner.iter:
                key, self._state.teacher = self._validator.main_score(self._teacher)
                shown = names.shown({key: self._state.teacher}, key)
                logger.info(f"The teacher, {weights}, scores {names.with_key(key)} {shown}.")
        runner.seconds["labelling"] += time.perf_counter() - began

    def plan(self, runner: Runner, seconds: float, validation: float) -> float:
        """Fit the labelling to a budget of `seconds`. Returns the time that it will take."""
        settings, most = self.settings, min(len(self._pool), ROUND_IMAGES)

        def fitted(model: Any, stated: int | None, share: float) -> tuple[int, float]:
            with borrowed(model), quick_precision(runner.device).for_validation():
                pace = seconds_for(self._predictor(model), self._pool) / len(self._pool)
            count = ranks.from_first(lambda: stated or max(1, int(share * seconds / pace)))
            return min(count, most), min(count, most) * pace

        rounds = settings.rounds
        images, each = fitted(runner.inference_model(), settings.images, _STUDENT_SHARE / rounds)
        counts: dict[str, Any] = {"images": images}
        needed = rounds * each + validation
        if self._teacher is not None:
            count, once = fitted(self._teacher, settings.teacher_images, _TEACHER_SHARE)
            counts["teacher_images"] = count
            needed += max(0.0, once - each) + (rounds - 1) * validation
        runner.config[SECTION] = {**runner.config[SECTION], **counts}
        self.settings = dataclasses.replace(settings, **counts)
        return needed

    def between_steps(self, runner: Runner) -> None:
        loop, state, validator = runner.train_loop, self._state, self._validator
        due = self.settings.round_at(loop.iter, loop.max_iters)
        if not state.start:
            validator.start_step = self.settings.start_step(loop.max_iters)
        if due <= state.round or loop.stopping:
            return
        if not state.start:
            validator.start_step, validator.last_step = loop.iter, None
        if not state.start or state.teacher is not None:
            validator.validate_now(runner)
        began, state.round = time.perf_counter(), due
        if state.teacher is not None and not self._beats(state.teacher, validator.scores):
            logger.info("The teacher scores no better than the student, and is not used from here.")
            state.teacher = self._teacher = None
        with private_randomness(runner.device):
            self._label(runner)
        if state.round == self.settings.rounds:
            self._teacher = None  # frees its memory
        loop.batches_changed = True
        runner.seconds["labelling"] += time.perf_counter() - began

    def _label(self, runner: Runner) -> None:
        settings, state = self.settings, self._state
        loop, dataset = runner.train_loop, self._dataset
        steps = (loop.max_iters - settings.start_step(loop.max_iters)) // settings.rounds
        count = min(len(self._pool), ROUND_IMAGES, max(1, steps) * loop.dataloader.total_batch)
        model, label, among = self._teacher, labelling.label_once, len(self._pool)
        if model is None:
            model, label = runner.inference_model(), labelling.label
            count = min(among, settings.images or count)
        elif settings.teacher_images:  # the same ones in every round
            count = among = min(among, settings.teacher_images)
        rows = np.sort((np.arange(count) + (state.round - 1) * count) % among)
        state.labelled = "student" if self._teacher is None else "teacher"
        logger.info(
            f"Round {state.round} of {settings.rounds}: the {state.labelled} labels {count:,} of "
            f"the pool's {len(self._pool):,} images."
        )
        with borrowed(model):
            labels = label(self._predictor(model), dataset, rows, loop.dataloader.workers)
        if not labels:
            raise SelfsupError("No image of the pool can be read. `selfsup check` says why.")
        self._use(labels)
        state.examples = labelling.examples(runner.module, dataset)

    def _predictor(self, model: Any) -> VotingPredictor:
        """A teacher is slow, and already better than the student, so it sees one view."""
        views = views_for(model, self._dataset.augmentation.flip > 0)
        return VotingPredictor(model, PLAIN if model is self._teacher else views)

    def _use(self, labels: PseudoLabels) -> None:
        self._dataset.use_pseudo_labels(labels)
        self._dataset.taught = self._state.labelled == "teacher"

    def _beats(self, score: float, scores: dict[str, float]) -> bool:
        record = self._validator.record
        return record.gain(score, scores[record.monitor]) > 0

    def after_val_epoch(self, runner: Runner, metrics: Any = None) -> None:
        validator = self._validator if runner.iter else None
        if validator and not self._state.start and validator.last_step == validator.start_step:
            state = runner.inference_model().state_dict()  # an EMAHook's average, if there is one
            weights = [(key, value.to("cpu", copy=True)) for key, value in state.items()]
            self._state.start = {"weights": weights, "scores": dict(validator.scores)}
            runner.message_hub.update_scalar("pool/start", 1)

    def before_finish(self, runner: Runner) -> None:
        if self._state.concluded != runner.iter and self._validator.last_step == runner.iter:
            self._validator.last_step = None  # else a run that stopped early is not saved again

    def after_train(self, runner: Runner) -> None:
        state, validator = self._state, self._validator
        if not state.labelled:
            logger.warning("The run ended before its first round, so the pool was not used.")
        if state.concluded == runner.iter or not state.start:
            return
        state.concluded, scores = runner.iter, state.start["scores"]
        state.keeps_start = self._beats(scores[validator.record.monitor], validator.scores)
        runner.message_hub.update_scalar("pool/start_kept", int(state.keeps_start))
        if state.keeps_start:
            runner.module.load_state_dict(runner.strategy.scatter(dict(state.start["weights"])))
            validator.scores = dict(scores)

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        if self._state.keeps_start:  # and not an EMAHook's average
            checkpoint["state_dict"] = dict(self._state.start["weights"])
