"""Task: the commands that every kind of model shares, and how a model's task is found."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from selfsup.console import warn_once
from selfsup.data.batches.pictures import verify
from selfsup.data.dataset import LABELS, Dataset
from selfsup.data.images import ImageSet
from selfsup.data.opening import open_dataset, open_images
from selfsup.data.settings import DataSettings
from selfsup.errors import NoTargets, SelfsupError, suggest
from selfsup.registry import MODELS, TASKS
from selfsup.storage.outputs import Output, final_path
from selfsup.tasks.collect import NOTHING_READABLE
from selfsup.tasks.definition import TaskDefinition
from selfsup.tasks.description import Description
from selfsup.tasks.inference import Prediction, infer
from selfsup.tasks.loaded import LoadedModel
from selfsup.tasks.output_paths import without_earlier_output
from selfsup.tasks.pipeline import Pipeline, Result, Size
from selfsup.tasks.ports import Signature
from selfsup.tasks.results import Example, Predictions, Scores, Showcase, TransferData, Workload
from selfsup.tasks.scored_split import ScoredSplit, transfer_data
from selfsup.tasks.sheets import contact_sheet

_MOST_SHOWCASED = 1500


class Task(TaskDefinition):
    """A kind of model: how it is fed, scored, drawn and exported.

    A subclass fills in the methods of `TaskDefinition`, above all `read`, `score`, `draw` and
    `write`. The commands here are built on those, and a subclass may also replace a whole command.
    """

    def predict(
        self, model: LoadedModel, images: Any, out: Path, split: str | None = None, **options: Any
    ) -> Predictions:
        """Write the results for `images`, or for one `split` of them, into the folder `out`."""
        if not self.can("write"):
            raise self._cannot("predict")
        running, writing = self.options_of([self.predictor, self.write], options)
        predictor, done = self.predictor(model, **running), 0
        found = without_earlier_output(self.images_to_predict(model, images, split), out)
        inputs = [images, map(found.path, range(len(found)))]

        def counted() -> Iterator[Prediction]:
            nonlocal done
            for prediction in infer(predictor, found.with_targets(None), skip_unreadable=True):
                done += 1
                yield prediction

        is_set = "format" in writing  # a set replaces the earlier output, and does not add to it
        with Output(out, "predictions", inputs=inputs).draft(prune=is_set) as draft:
            made = self.write(model, found, counted(), draft, **writing)
            made = dataclasses.replace(made, path=final_path(Path(made.path)))
        summary = made.summary or f"Predicted {done:,} images."
        return dataclasses.replace(made, images=done, skipped=len(found) - done, summary=summary)

    def images_to_predict(self, model: LoadedModel, source: Any, split: str | None) -> ImageSet:
        if split is None:
            return model.open(source)
        dataset = self.read(source, model.data)
        return ScoredSplit(dataset, split, stated=vars(model.data)).choose(dataset)[0]

    def evaluate(self, model: LoadedModel, data: ScoredSplit, **options: Any) -> Scores:
        """Score the model on the images that `data` chooses."""
        if not self.can("score"):
            raise self._cannot("be scored")
        steps = [self.predictor, self.prepare, self.score]
        running, preparing, scoring = self.options_of(steps, options)
        predictor = self.predictor(model, **running)
        images, split = self.scored_images(model.description, data, **preparing)
        predictions = infer(predictor, images, skip_unreadable=data.settings.skip_unreadable_val)
        kept = {each.number: self.keep(images, each) for each in predictions}
        scores = self.score_kept(model.description, images, kept, **scoring)
        scores.about = f"{len(kept):,} images of {data.title(split)}"
        return scores

    def scored_images(
        self, model: Description, data: ScoredSplit, **options: Any
    ) -> tuple[ImageSet, str]:
        """The images that `data` chooses, ready to be scored, and their split's name."""
        dataset = self.read(data.data, data.settings)
        images, split = data.scored(dataset, warn=options.get("metrics") != [])
        images = self.prepare(model, images, **options)
        verify(images, data.settings.skip_unreadable_val)
        return images.in_format(model.preprocessing.pixels), split

    def score_kept(
        self, model: Description, images: ImageSet, kept: Mapping[int, Any], **options: Any
    ) -> Scores:
        """Score the images that could be read. `kept` maps their numbers to what `keep` gave."""
        if not kept:
            raise SelfsupError(NOTHING_READABLE)
        return self.score(model, images.subset(list(kept)), list(kept.values()), **options)

    def workload(self, description: Description, data: ScoredSplit, scored: bool) -> Workload:
        """What `bench` times and, if `scored`, scores. Further keywords become its options.

        `bench` runs only the pipeline, so a task with its own `predictor` or `keep` overrides this.
        """
        if scored and self.can("score"):
            with contextlib.suppress(NoTargets):
                images, split = self.scored_images(description, data)

                def score(results: list[Result], *_: Any) -> dict[str, Any]:
                    scores = self.score(description, images, results)
                    overall = {key: scores[key] for key in scores if not key.startswith("class_")}
                    return {"split": split, **overall}

                return Workload(images, score)
        if scored:
            warn_once(f"{data.data} has no labels that suit a {self.kind}, so it is only timed.")
        source = data.settings.source
        if data.split or (isinstance(source, Dataset) and source.targets != LABELS):
            return Workload(data.choose(open_dataset(source, data.settings, None))[0])
        return Workload(open_images(source, data.settings))

    def showcase(
        self, model: LoadedModel, data: DataSettings, enough: Callable[[int], bool]
    ) -> Showcase | None:
        """Predictions on validation images, taken until `enough(how many so far)`.

        If it returns None, a report shows the backbone's nearest neighbours instead.
        """
        if not (self.can("draw") or self.can("example")):
            return None
        if not (splits := self.splits(data)).bank or not splits.queries:
            return None
        order = np.random.default_rng(0).permutation(len(splits.queries))[:_MOST_SHOWCASED]
        description = model.description
        images = self.prepare(description, splits.queries.subset(order))
        images = images.in_format(model.preprocessing.pixels)
        # The batches are small, so that little is computed after `enough`.
        predictor = self.predictor(model, batch_size=max(1, self.examples // 3))
        kept, examples = {}, list[Example]()
        for prediction in infer(predictor, images, skip_unreadable=True, workers=0):
            kept[prediction.number] = self.keep(images, prediction)
            if len(examples) < self.examples:
                examples.append(self.example(description, images, prediction))
            if enough(len(kept)):
                break
        scores = self.score_kept(description, images, kept) if self.can("score") else Scores()
        counted = f"{len(kept):,} of the {len(splits.queries):,} validation images"
        caption = f"{scores.class_metric} on {counted}."
        return Showcase(examples, scores.class_scores, caption, self.full_score)

    def log_pictures(self, model: Any, data: DataSettings, images: int) -> dict[str, np.ndarray]:
        """Named RGB pictures of a model in eval mode, from at most `images` validation images."""
        shown = self.showcase(self.load(model), data, lambda count: count >= min(images, 4))
        if shown is None or not shown.examples:
            return {}
        return {"predictions": contact_sheet([[each.pixels for each in shown.examples]], 400)}

    def transfer_data(self, data: DataSettings, split: str | None) -> TransferData:
        """What `transfer` trains and scores on. A `split` with training images is refused."""
        data = self.opened(data)
        return transfer_data(data, self.splits(data), split)

    def options(self, method: Callable[..., Any], **options: Any) -> dict[str, Any]:
        """Those of `options` that are not None. One that `method` does not take is refused."""
        given = {key: value for key, value in options.items() if value is not None}
        parameters = inspect.signature(method).parameters.values()
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        return given if takes_all else self.options_of([method], given)[0]

    def options_of(self, methods: list[Any], options: Mapping[str, Any]) -> list[dict[str, Any]]:
        """For each of `methods`, the options that it takes. One that none takes is refused."""
        taken = [inspect.signature(method).parameters for method in methods]
        if unknown := set(options).difference(*taken):
            raise SelfsupError(
                f"The option '{min(unknown)}' is not for a {self.kind}. Leave it out."
            )
        return [{key: options[key] for key in options if key in names} for names in taken]


class UnknownTask(Task):
    """An ONNX model from elsewhere whose outputs have no known meaning. It can only be timed."""

    def pipeline(self, description: Description) -> type[Pipeline]:
        return Pipeline

    def features(self, model: LoadedModel, images: Tensor) -> Tensor:
        raise self._cannot("give features")

    def workload(self, description: Description, data: ScoredSplit, scored: bool) -> Workload:
        if scored:
            warn_once("The meaning of this model's outputs is unknown, so it is only timed.")
        return super().workload(description, data, scored=False)

    def _cannot(self, what: str) -> SelfsupError:
        return SelfsupError(
            f"This model cannot {what}: it is not a selfsup export, so the meaning of its "
            "outputs is unknown. `selfsup bench` can still time it."
        )


def task_of(model: Any) -> Task:
    """The task of a model, loaded or not, or of its config. The default is `features`."""
    if isinstance(model, LoadedModel):
        return task_for(model.description) if model.module is None else task_of(model.module)
    kind = MODELS.lookup(model["type"]) if isinstance(model, Mapping) else model
    return TASKS.build(getattr(kind, "task_name", "features"))


def all_tasks() -> list[Task]:
    return [TASKS.build(name) for name in TASKS.names()]


def build_pipeline(
    signature: Signature, description: Description, size: int | Size | None = None
) -> Pipeline:
    """`size` replaces the model's own: its `image_size`, or an exact (height, width)."""
    return task_for(description).pipeline(description)(signature, description, size)


def task_for(description: Description) -> Task:
    """The task of an exported model. Of several with its kind, the first that was registered."""
    TASKS.names()  # imports the built-in tasks
    tasks = {task.kind: task for task in [*reversed(TASKS.module_dict.values()), UnknownTask]}
    if description.kind not in tasks:
        raise SelfsupError(
            f"Unknown kind of model '{description.kind}'. {suggest(description.kind, tasks)} "
            "For a task of your own, add --import FILE."
        )
    return tasks[description.kind]()
