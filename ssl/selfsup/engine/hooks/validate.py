"""ValidateHook: scores on held-out data while a model trains."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Mapping, Sequence
from typing import Any

from mmengine.hooks import EarlyStoppingHook, Hook, LoggerHook, RuntimeInfoHook
from mmengine.model import is_model_wrapper
from mmengine.registry import HOOKS as MMENGINE_HOOKS
from torch.utils.data import Dataset

from selfsup.console import logger
from selfsup.data.batches.base import BatchSet
from selfsup.data.identity import keys_of
from selfsup.data.settings import DataSettings
from selfsup.engine.loops import TrainLoop
from selfsup.engine.randomness import private_randomness
from selfsup.engine.validation.best import BestScore
from selfsup.engine.validation.gain import Start
from selfsup.engine.validation.isolation import borrowed
from selfsup.engine.validation.own_scores import OwnScores
from selfsup.errors import NoTargets, SelfsupError
from selfsup.evaluation import names
from selfsup.evaluation.build import build_evaluators
from selfsup.evaluation.collapse import collapse_warning
from selfsup.evaluation.outcomes import Measured, with_intervals
from selfsup.ops import ranks
from selfsup.ops.device import device_of
from selfsup.ops.precision import quick_precision
from selfsup.registry import DATASETS, HOOKS, argument_names, check_keys
from selfsup.storage.seen import Seen
from selfsup.tasks.base import task_of
from selfsup.tasks.validation import TaskPass, build_passes

_SHOWN = 6  # scores on the console; all go to the logs


@HOOKS.register_module()
class ValidateHook(Hook):
    """Scores the model before training, at intervals and at the end, never twice for one step.

    It works in selfsup's Runner and in a stock mmengine one.

    Args:
        dataset: For OpenSelfSup's form: a Dataset, or its config, with an `evaluate` method.
        evaluators: Configs, names or plain functions. By default they follow the data.
        data: Keys that replace those of the run's `data` section, for another held-out set.
        name: Scores become `val/NAME/...`. Several hooks need different names.
        interval: Epochs between runs. 0: only the last. None: a tenth of the run, at least 1.
        by_epoch: False counts `interval` in iterations.
        initial: Also run before training.
        monitor: The score behind `best.pth` and `patience`. See `BestScore`.
        rule: Whether `max` or `min` is best. By default it follows `monitor`.
        save_best: Keep `best.pth`. By default the first hook does; others write `best_NAME.pth`.
        patience: Stop training after this many runs without a gain above `min_delta`.
        imgs_per_gpu: Batch size on each process.
        workers_per_gpu: Loader workers of each process.
        dist_mode: False leaves `dataset` to the first process.
        eval_param: Further arguments of `dataset.evaluate`.

    Attributes:
        scores: The latest scores, on every process.
        start_step: The step whose scores the later ones are compared with.
        chooses: False if it scores a test split. `best.pth` is then the latest weights.
    """

    priority = "BELOW_NORMAL"

    def __init__(
        self,
        dataset: Dataset | Mapping[str, Any] | None = None,
        *,
        evaluators: Sequence[Any] | None = None,
        data: Mapping[str, Any] | None = None,
        name: str | None = None,
        interval: int | None = 1,
        by_epoch: bool = True,
        initial: bool = True,
        monitor: str | None = None,
        rule: str | None = None,
        save_best: bool | None = None,
        patience: int | None = None,
        min_delta: float = 0.0,
        imgs_per_gpu: int | None = None,
        workers_per_gpu: int | None = None,
        dist_mode: bool = True,
        eval_param: Mapping[str, Any] | None = None,
    ) -> None:
        if dataset is not None and not isinstance(dataset, Dataset | BatchSet | Mapping):
            raise TypeError(f"dataset must be a Dataset or a dict, not {type(dataset).__name__}")
        if dataset is not None and evaluators is not None:
            raise SelfsupError(
                "ValidateHook takes `dataset` or `evaluators`, not both. To run evaluators on "
                "another set, pass data=dict(source=...)."
            )
        if interval is not None and (not isinstance(interval, int) or interval < 0):
            raise SelfsupError(f"ValidateHook's interval must be 0 or more, not {interval!r}.")
        check_keys(data or {}, argument_names(DataSettings), "ValidateHook's data")
        if evaluators is not None:
            build_evaluators(evaluators)  # so that a mistake shows before any data is read
        self.dataset, self.evaluators, self.data = dataset, evaluators, dict(data or {})
        self.name, self.prefix = name, f"{name}/" if name else ""
        self.interval, self.by_epoch, self.initial = interval, by_epoch, initial
        if monitor is not None:
            monitor = monitor.removeprefix("val/").removeprefix(self.prefix)
        self._blank_record = BestScore(monitor, rule, min_delta)
        self.save_best, self.patience = save_best, patience
        self.loading = {"batch_size": imgs_per_gpu, "workers": workers_per_gpu}
        self.dist_mode, self.eval_param = dist_mode, dict(eval_param or {})
        self.reset()

    def reset(self) -> None:
        """Forget an earlier run."""
        self.record = dataclasses.replace(self._blank_record)
        self.scores: dict[str, float] = {}
        self.last_step: int | None = None
        self.start_step = 0
        self._postponed = False
        self._introduced: set[str] = set()  # keys that the console has shown beside their words
        self._start: Start | None = None  # on the first process
        self._passes: list[Any] = []
        self.chooses, self.seen_if_chosen = True, Seen()

    def before_train(self, runner: Any) -> None:
        peers = [hook for hook in runner.hooks if isinstance(hook, ValidateHook)]
        if [peer.name for peer in peers].count(self.name) > 1:
            raise SelfsupError("Several ValidateHooks need different values of `name`.")
        self._is_leader = leader(peers) is self
        with private_randomness(device_of(runner.model)):
            self._passes = self._open(runner)
        self.chooses = all(each.chooses for each in self._passes)
        self._record_choice(runner)
        if self.initial and runner.iter == 0:
            self._validate(runner, 0, 0)
        elif self._postponed and not runner.train_loop.finished:
            self._validate(runner, runner.iter, runner.train_loop.epoch_at(runner.iter))

    def after_train_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        due = self._due_by_budget(runner)
        if due is None:
            due = not self.by_epoch and self._due(runner.iter + 1, runner.max_iters)
        if due:
            self._validate_unless_saving(runner, runner.iter + 1)

    def after_train_epoch(self, runner: Any) -> None:
        by_epoch = self.by_epoch and self._due_by_budget(runner) is None
        if by_epoch and self._due(runner.epoch + 1, runner.max_epochs):
            self._validate_unless_saving(runner, runner.iter)

    def after_train(self, runner: Any) -> None:
        self.validate_now(runner)

    def validate_now(self, runner: Any) -> None:
        loop = runner.train_loop
        ours = isinstance(loop, TrainLoop)
        self._validate(runner, runner.iter, loop.epoch_at(runner.iter) if ours else runner.epoch)

    def main_score(self, model: Any) -> tuple[str, float]:
        """The monitored key, and the score of another model in eval mode. Nothing is logged."""
        found, record = Measured(), dataclasses.replace(self._blank_record)
        with borrowed(model), quick_precision(device_of(model)).for_validation():
            for each in self._passes:
                found |= each.run(model)
        scores = ranks.from_first(lambda: dict(found))
        record.update(scores, 0, 0, task_of(model).monitors)
        return str(record.monitor), scores[str(record.monitor)]

    def expected_seconds(self, runner: Any) -> float:
        """How long a validation of the whole model takes. 0 if it scores only a backbone."""
        with private_randomness(runner.device), borrowed(model := runner.inference_model()):
            own = (each for each in self._passes if isinstance(each, TaskPass))
            return sum(each.expected_seconds(model) for each in own)

    def before_save_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint.setdefault("validation", {})[self.prefix] = {
            **dataclasses.asdict(self.record),
            "scores": self.scores,
            "last_step": self.last_step,
            "postponed": self._postponed,
            "start": self._start and dataclasses.asdict(self._start),
        }

    def after_load_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get("validation", {}).get(self.prefix)
        if saved is None or not runner._resume:
            return
        self.scores, self.last_step = saved["scores"], saved["last_step"]
        self._postponed = saved["postponed"]
        self._start = Start(**saved["start"]) if saved.get("start") else None
        then = checkpoint["meta"]["iter"]
        if isinstance(runner.train_loop, TrainLoop) and runner.iter != then:  # another batch size
            self.last_step = runner.iter if self.last_step == then else None
        record = self.record
        if record.monitor in (None, saved["monitor"]) and record.rule in (None, saved["rule"]):
            record.monitor, record.rule = saved["monitor"], saved["rule"]
            record.best, record.waited = saved["best"], saved["waited"]
            record.to_beat = saved["to_beat"]

    def _may_stop(self, runner: Any) -> bool:
        stoppers = (hook for hook in runner.hooks if isinstance(hook, EarlyStoppingHook))
        return self.patience is not None or any(
            hook.monitor.startswith(self.prefix) if self.name else "/" not in hook.monitor
            for hook in stoppers
        )

    def _keeps_best(self) -> bool:
        return self._is_leader if self.save_best is None else self.save_best

    def _record_choice(self, runner: Any) -> None:
        """Work out the record of weights that these scores pick, or whose run they may stop."""
        if not self.chooses and self._may_stop(runner):
            raise SelfsupError(
                "Early stopping would follow a test split, and flatter its score. Leave it out, "
                "or validate on a val split or on a hold-out, with data.watch_test=False."
            )
        if isinstance(runner.train_loop, TrainLoop):
            scored = (each.scored for each in self._passes if self.chooses and each.scored)
            self.seen_if_chosen = runner.module.seen_images | Seen(chose=keys_of(*scored))
            if self._may_stop(runner):
                runner.module.seen_images = self.seen_if_chosen

    def _due_by_budget(self, runner: Any) -> bool | None:
        """None unless a time budget decides when this hook runs."""
        paced = self.interval is None and isinstance(runner.train_loop, TrainLoop)
        return runner.train_loop.validation_due if paced else None

    def _due(self, count: int, total: int) -> bool:
        interval = max(1, total // 10) if self.interval is None else self.interval
        return interval > 0 and count % interval == 0

    def _open(self, runner: Any) -> list[Any]:
        data = getattr(runner, "data", None)
        data = data if isinstance(data, DataSettings) else DataSettings()
        own = {"val_source": None, **self.data} if "source" in self.data else self.data
        if own or (isinstance(self.dataset, Mapping) and "source" in self.dataset):
            # Another set may hold images that this run learns.
            seen = data.seen | getattr(_unwrap(runner), "seen_images", Seen())
            watch = data.watch_test or not (self._keeps_best() or self._may_stop(runner))
            own = {"seen": dataclasses.replace(seen, resumed=False), "watch_test": watch, **own}
            data = dataclasses.replace(data.plain(), **own)
        if self.dataset is not None:
            dataset = self.dataset
            with ranks.together():
                if isinstance(dataset, Mapping):
                    wanted = argument_names(DATASETS.lookup(dataset.get("type"))) or ()
                    offered = {"data": data}
                    for key in ("preprocessing", "classes"):
                        if (value := getattr(_unwrap(runner), key, None)) is not None:
                            offered[key] = value
                    dataset = DATASETS.build(
                        dataset, {key: offered[key] for key in offered if key in wanted}
                    )
            options = {"eval_param": self.eval_param, "logger": runner.logger, **self.loading}
            return [OwnScores(dataset, shared=self.dist_mode, **options)]
        if data.source is None and data.val_source is None:
            raise SelfsupError("ValidateHook needs `dataset`, or data=dict(source=...).")
        model = _unwrap(runner)
        task = task_of(model)
        with ranks.together():
            with contextlib.suppress(NoTargets):  # the evaluators may need other targets
                data = task.opened(data)
            evaluators = task.evaluators(data, self.evaluators)
        passes = build_passes(task, evaluators, data, **self.loading)
        for each in passes:
            each.check(model)
        return passes

    def _validate_unless_saving(self, runner: Any, step: int) -> None:
        """Validate now, or postpone it until after the checkpoint if the run ends or stops here."""
        loop = runner.train_loop
        if isinstance(loop, TrainLoop) and (loop.stopping or step == loop.max_iters):
            self._postponed = True
        else:
            self._validate(runner, step, runner.epoch + 1)

    def _validate(self, runner: Any, step: int, epoch: int) -> None:
        if step == self.last_step:
            return
        self.last_step, self._postponed = step, False
        began = time.perf_counter()
        with private_randomness(device_of(_unwrap(runner))):
            _fire(runner, "before_val")
            _fire(runner, "before_val_epoch")
            ours = isinstance(runner.train_loop, TrainLoop)
            model = runner.inference_model() if ours else _unwrap(runner)
            midway = ours and step not in (0, self.start_step) and not runner.train_loop.finished
            precision = runner.precision.for_validation() if midway else contextlib.nullcontext()
            with borrowed(model), precision:
                found = Measured()
                for each in self._passes:
                    found |= each.run(model)
            self.scores = ranks.from_first(lambda: self._with_intervals(found, step))
            improved = self.record.update(self.scores, epoch, step, task_of(model).monitors)
            if self.scores and (not self.chooses or self._monitor_misleads(runner)):
                improved = self.record.prefer_latest(self.scores, epoch, step)
            if step == self.start_step and (key := self.record.monitor) in found.outcomes:
                self._start = Start.of(key, found.outcomes[key])
            named = {self.prefix + key: value for key, value in self.scores.items()}
            self._publish(runner, named, step, epoch, time.perf_counter() - began)
            _fire(runner, "after_val_epoch", metrics=named)
            _fire(runner, "after_val")
        if self.patience is not None and self.record.waited >= max(1, self.patience):
            score = names.in_words(f"{self.prefix}{self.record.monitor}")
            runner.logger.info(
                f"Stopping early: {score} has not improved in {self.record.waited} validations."
            )
            runner.train_loop.stop_training = True
        if improved and self._keeps_best():
            self._save(runner, "best.pth" if self._is_leader else f"best_{self.name}.pth", step)

    def _monitor_misleads(self, runner: Any) -> bool:
        """Whether the default monitor is label-free, in a run from pretrained weights.

        In such runs only `teacher_agreement` tracks accuracy: see benchmarks/label_free.py.
        """
        weights = runner.config["weights"] if isinstance(runner.train_loop, TrainLoop) else None
        if weights is None or str(weights).startswith("random:") or self._blank_record.monitor:
            return False
        key = str(self.record.monitor)
        return bool(self.scores) and names.is_label_free(key) and key != "teacher_agreement"

    def _with_intervals(self, found: Measured, step: int) -> dict[str, float]:
        """The scores with their intervals, and the monitored one's gain over the start."""
        try:
            scores = dict(with_intervals(found))
        except (TypeError, ValueError, RuntimeError):
            raise SelfsupError(f"Scores must be numbers, but got {found!r:.200}.") from None
        return scores | (self._start.gain(found.outcomes) if self._start and step else {})

    def _publish(
        self, runner: Any, named: dict[str, float], step: int, epoch: int, seconds: float
    ) -> None:
        scalars = {f"val/{key}": value for key, value in named.items()}
        for key, value in scalars.items():
            runner.message_hub.update_scalar(key, value)
        if isinstance(runner.train_loop, TrainLoop):
            runner.seconds["validation"] += seconds
        else:  # a stock LoggerHook would never pass them on
            runner.visualizer.add_scalars(scalars, step=step)
        shown = []
        for key in names.main_keys(named)[:_SHOWN]:
            label = names.in_words(key) if key in self._introduced else names.with_key(key)
            shown.append(f"{label} {names.shown(named, key)}")
            self._introduced.add(key)
        runner.logger.info(
            f"validation  epoch {epoch}  iter {step}  {'  '.join(shown)}  ({seconds:.1f} s)"
        )
        if warning := collapse_warning(self.scores):
            logger.warning(warning)

    def _save(self, runner: Any, file_name: str, step: int) -> None:
        if isinstance(runner.train_loop, TrainLoop):
            runner.save_weights(file_name, step, self.seen_if_chosen)
        else:
            runner.save_checkpoint(
                runner.work_dir, file_name, save_optimizer=False, save_param_scheduler=False
            )


if "ValidateHook" not in MMENGINE_HOOKS.module_dict:
    MMENGINE_HOOKS.register_module(module=ValidateHook)


def leader(hooks: Sequence[Hook]) -> ValidateHook | None:
    """The ValidateHook that gives the run's main score: the unnamed one, else the first."""
    found = [hook for hook in hooks if isinstance(hook, ValidateHook)]
    return min(found, key=lambda hook: hook.name is not None, default=None)


def _unwrap(runner: Any) -> Any:
    return runner.model.module if is_model_wrapper(runner.model) else runner.model


def _fire(runner: Any, event: str, **arguments: Any) -> None:
    """Fire a validation event, so that EMA, early-stopping and save-best hooks work.

    A runner with a validation loop keeps those events for that loop's metrics. The stock logging
    hooks are skipped because they read that loop.
    """
    if runner._val_loop is None:
        for hook in runner.hooks:
            if not isinstance(hook, LoggerHook | RuntimeInfoHook):
                getattr(hook, event)(runner, **arguments)
