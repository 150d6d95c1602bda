"""The course of a self-training run: its trials, its rounds, and the choice of its result."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from selfsup.console import logger
from selfsup.data.fingerprints import digest
from selfsup.data.images import ImageSet
from selfsup.data.opening import open_splits
from selfsup.data.views.view import is_number
from selfsup.errors import SelfsupError
from selfsup.evaluation.arrays import sample_rows
from selfsup.evaluation.calibration import Unseen
from selfsup.evaluation.linear import LinearProbe, unseen_scores
from selfsup.evaluation.outcomes import Measured, compare, with_intervals
from selfsup.registry import HOOKS
from selfsup.tasks.classification.calibration import (
    Assessment,
    CalibrateHook,
    assess,
    raw_logits,
    unseen_by,
)
from selfsup.tasks.classification.selftrain import SelfTrain
from selfsup.tasks.classification.trials import Trials
from selfsup.tasks.features.embedding import forward_all
from selfsup.tasks.passes import Pass

_REFERENCE = 256  # images of the pool, on which the trials' scores are matched


class SelfTrainPass(Pass):
    """Reports the logits that SelfTrainHook has just computed."""

    def check(self, model: Any) -> None:
        if getattr(model, "holds_out", False):
            splits = open_splits(self.data)
            self.scored, self.chooses = splits.queries, splits.chooses

    def run(self, model: Any) -> dict[str, float]:
        if not isinstance(model, SelfTrain) or (unseen := model.shared.unseen) is None:
            raise SelfsupError("SelfTrainScores is for a selftrain run, with its SelfTrainHook.")
        scores = unseen_scores("head0", unseen, model.classes)
        scores |= {"cross_validated": len(unseen.labels)} if unseen.cross_validated else {}
        return scores


@HOOKS.register_module()
class SelfTrainHook(CalibrateHook):
    """Runs the trials and the rounds, and at the end goes back to a probe that is clearly better.

    It adds the scores of both, `probe_top1` and `selftrain_top1`, to the last validation.

    Args:
        rounds: How often labels are spread at most: once at the start, then at epochs' ends.
    """

    priority = "NORMAL"  # after an EMAHook has put its average in, and before ValidateHook

    def __init__(self, rounds: int = 10) -> None:
        if not is_number(rounds, 1, whole=True):
            raise SelfsupError(f"SelfTrainHook's rounds is a count above 0, not {rounds!r}.")
        self.rounds = rounds
        self._saved: dict[str, Any] | None = None
        self._next: dict[str, Tensor] | None = None
        self._compared: dict[str, float] = {}

    def calibration_images(self, runner: Any) -> ImageSet | None:
        if not runner.dataset.holds_out:
            return runner.dataset.known
        splits = open_splits(runner.data)
        self._held_out = splits.queries
        return splits.queries if splits.chooses else None

    def usual_images(self, runner: Any) -> ImageSet:
        return runner.dataset.images.subset(np.arange(runner.dataset.distinct))

    def before_run(self, runner: Any) -> None:
        if not isinstance(runner.module, SelfTrain):
            raise SelfsupError("SelfTrainHook is for the model SelfTrain.")
        super().before_run(runner)
        self._model, self._pool = runner.module, runner.dataset
        self._labels, self._names = self._pool.known.digest(), digest(self._pool.images.paths())
        for hook in () if self._pool.holds_out else runner.validators:
            if hook.data:
                continue
            if hook.evaluators != ["SelfTrainScores"]:
                raise SelfsupError(
                    "selftrain learns from all of these few labels, so a ValidateHook can only "
                    "have evaluators=['SelfTrainScores']. To hold some out for others, set "
                    "train_dataloader.dataset.cross_validate=False."
                )
            hook.interval = 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "probe": {"weights": list(self._start.items()), "cost": self._cost},
            "pool": {"targets": self._model.targets, "seen": self._model.seen},
            "trials": self._trials and vars(self._trials),
            "learned": torch.from_numpy(self._learned),
            "stage": self._stage,
            "labels": self._labels,
            "names": self._names,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state

    def before_train(self, runner: Any) -> None:
        saved, self._saved = self._saved, None
        if saved is not None:
            self._resume(runner, saved)
            return
        state, shared = runner.inference_model().state_dict(), self._model.shared
        self._start = {key: value.to("cpu", copy=True) for key, value in state.items()}
        assert shared.probe is not None
        self._cost, self._learned = shared.probe.cost, self._pool.learned
        self._trials: Trials | None = None
        self._stage = 0
        if not self._pool.holds_out:
            rows = self._model.labelled_rows()
            self._trials = Trials.plan(rows, shared.probe.folds, shared.probe.unseen.logits)
            logger.info(
                f"With so few labels, the hold-out is learned too: all {len(rows):,}. To score "
                f"that fairly, {self._trials.count} short trials come first, each hiding some."
            )
        self._next = self._begin()  # loaded after the first validation, which is the probe's

    def _resume(self, runner: Any, saved: dict[str, Any]) -> None:
        model, pool = self._model, saved["pool"]
        self._start, self._cost = dict(saved["probe"]["weights"]), saved["probe"].get("cost")
        self._trials = Trials(**saved["trials"]) if saved.get("trials") else None
        self._stage, self._learned = saved.get("stage", 0), np.asarray(saved.get("learned", ()))
        changed = self._trials and saved["labels"] != self._labels
        if changed or self._pool.holds_out == bool(self._trials):
            raise SelfsupError(
                "Cannot resume, because the labels have changed since they were cross-validated. "
                "Restore them, or start a new run from the checkpoint with --weights."
            )
        model.records = not self._in_trial
        if len(pool["seen"]) == len(model.seen) and saved.get("names") in (None, self._names):
            model.seen.copy_(pool["seen"])
            model.use_targets(pool["targets"])
            return
        encoder = runner.inference_model() if model.records else self._starting_model(runner)

        def features(pixels: Tensor) -> Tensor:
            return encoder.norm(encoder(pixels)) if model.records else encoder(pixels)

        workers, images = runner.train_dataloader.workers, self.usual_images(runner)
        rows, kept = forward_all(encoder, images, runner.data, features, workers=workers)
        model.seen[kept] = rows.to(model.seen)
        if model.records:
            model.relabel(encoder.head)
        else:
            self._begin()

    @property
    def _in_trial(self) -> bool:
        return self._trials is not None and self._stage < self._trials.count

    def _starting_model(self, runner: Any) -> Any:
        model = runner.inference_model()
        shared = (model.targets, model.seen, model.shared, model.fitted)
        model = copy.deepcopy(model, {id(each): each for each in shared})
        model.load_state_dict(self._start)
        return model

    def _begin(self) -> dict[str, Tensor] | None:
        """Set the targets of the current stage. For a trial, return the weights to start from."""
        model = self._model
        if not (self._trials and self._in_trial):
            model.begin(self._start)
            return None
        hidden, rows = self._trials.hidden(self._stage), model.labelled_rows()
        probe = LinearProbe(self._cost)
        head = model.fit_probe(rows[~torch.isin(rows, hidden)], probe, self._learned)
        model.begin(state := model.with_head(self._start, head), hidden)
        return state

    def _restart(self, runner: Any, state: dict[str, Tensor]) -> None:
        """The optimiser too must forget the labels that are now hidden."""
        self._model.load_state_dict(runner.strategy.scatter(state))
        for moments in runner.optim_wrapper.optimizer.state.values():
            for value in filter(torch.is_tensor, moments.values()):
                value.zero_()

    def _reference(self, runner: Any) -> Tensor:
        images, known = self.usual_images(runner), len(self._pool.known)
        sample = images.subset(known + sample_rows(len(images) - known, _REFERENCE).numpy())
        return raw_logits(runner.inference_model(), sample, runner)[0]

    def _advance(self, runner: Any, step: float) -> None:
        """End the trials that are due by `step`, and begin what follows each."""
        trials = self._trials
        while trials and self._in_trial:
            if self._next is not None:
                self._restart(runner, self._next)
                self._next = None
            if step < trials.span(self._stage, runner.max_iters)[1]:
                return
            hidden = self._pool.known.subset(trials.hidden(self._stage).numpy())
            logits, _ = raw_logits(runner.inference_model(), hidden, runner)
            trials.record(logits, self._reference(runner))
            self._stage += 1
            self._next = self._begin()

    def between_steps(self, runner: Any) -> None:
        if self._trials is None:
            return
        if runner.iter % runner.train_dataloader.accumulation == 0:
            self._advance(runner, runner.iter)
        # Each stage goes through the whole schedule.
        start, end = self._trials.span(self._stage, runner.max_iters)
        done = min(max((runner.iter - start + 0.5) / max(1, end - start), 0), 1)
        for schedule in runner.param_schedulers:
            if hasattr(schedule, "seek"):
                schedule.seek(min(int(done * runner.max_iters), runner.max_iters - 1))

    def after_train_epoch(self, runner: Any) -> None:
        loop = runner.train_loop
        before, now = ((runner.epoch + n) * self.rounds // runner.max_epochs for n in (0, 1))
        start = self._trials.span(self._stage, runner.max_iters)[0] if self._trials else 0
        is_fresh = self._model.records and runner.iter - start >= loop.steps_per_epoch
        if before < now and is_fresh and not loop.finished:
            self._model.relabel(runner.inference_model().head)

    def before_finish(self, runner: Any) -> None:
        self._advance(runner, np.inf)
        for hook in runner.validators:  # a run that stopped early has had its last validation
            if hook.last_step == runner.iter and "probe_top1" not in hook.scores:
                hook.last_step = None

    def assessed(self, runner: Any) -> Assessment | None:
        is_start = not runner.iter and not any(hook.last_step for hook in runner.validators)
        if self._compared or (self._in_trial and not is_start):  # for a further ValidateHook
            return None
        ours = self._assess(runner, is_start)
        if runner.train_loop.finished:
            ours = self._choose(runner, self._assess(runner, probe=True), ours)
        self._model.shared.unseen = ours.calibrated()
        return ours

    def _assess(self, runner: Any, probe: bool) -> Assessment:
        """Of the probe, whose offsets are in its head already, or of the model as it is now."""
        if trials := self._trials:
            images, logits = self._pool.known.subset(trials.rows.numpy()), trials.probe
            if not probe:
                logits = trials.as_if_from(self._reference(runner))
            unseen = Unseen(logits, torch.tensor(images.labels), images.groups, True)
        else:
            model = self._starting_model(runner) if probe else runner.inference_model()
            images, unseen = unseen_by(model, self._held_out, runner)
        if self._images is None:  # a test split
            return Assessment(images, unseen, None)
        return assess(self._model, images, unseen, shift=not probe)

    def _choose(self, runner: Any, probe: Assessment, ours: Assessment) -> Assessment:
        """Self-training usually gains, so the probe must lead by more than a standard error."""
        scores, classes = Measured(), self._model.classes
        for name, each in (("probe", probe), ("selftrain", ours)):
            scores |= unseen_scores(name, each.calibrated(), classes)
        key = "balanced" if "probe_balanced" in scores else "top1"
        lead = compare(scores.outcomes[f"probe_{key}"], scores.outcomes[f"selftrain_{key}"])
        keeps = self._images is not None and lead.value > lead.error
        self._compared = {**with_intervals(scores), "probe_kept": float(keeps)}
        if keeps:
            self._model.load_state_dict(runner.strategy.scatter(self._start))
        how = "Cross-validated on {:,} labels" if self._trials else "On {:,} held-out images"
        score = "balanced accuracy" if key == "balanced" else "accuracy"
        noise = ", which is within noise" if 0 < lead.value <= lead.error else ""
        logger.info(
            f"{how.format(len(ours.images))}, the {score} is {scores[f'probe_{key}']:.1f}% for a "
            f"linear probe and {scores[f'selftrain_{key}']:.1f}% for self-training{noise}, so the "
            f"result is the {'probe' if keeps else 'self-trained model'}."
        )
        return probe if keeps else ours

    def after_val_epoch(self, runner: Any, metrics: Any = None) -> None:
        runner.validators[0].scores.update(self._compared)
        runner.message_hub.update_scalars({f"val/{k}": v for k, v in self._compared.items()})

    def before_save_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        super().before_save_checkpoint(runner, checkpoint)
        if self._compared.get("probe_kept"):
            checkpoint["state_dict"] = dict(self._start)  # and not an EMAHook's average
