"""A kind of model: how it is fed, scored, drawn and exported."""

from __future__ import annotations

import dataclasses
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from selfsup.console import logger, warn_once
from selfsup.data.batches.pictures import verify
from selfsup.data.dataset import LABELS, Dataset, split_title
from selfsup.data.formats import with_format
from selfsup.data.images import ImageSet
from selfsup.data.opening import (
    open_dataset,
    open_images,
    open_splits,
    resolve_settings,
    supervised_splits,
)
from selfsup.data.settings import DataSettings, unopened
from selfsup.data.splits import HOLDOUT, Splits
from selfsup.errors import NoTargets, SelfsupError, suggest
from selfsup.evaluation.base import Evaluator
from selfsup.registry import MODELS, TASKS
from selfsup.tasks.description import Description
from selfsup.tasks.graph import Graph, PredictGraph
from selfsup.tasks.inference import Prediction, Predictor, infer
from selfsup.tasks.loaded import LoadedModel, TorchModel, free_signature
from selfsup.tasks.output_paths import without_earlier_output
from selfsup.tasks.passes import Pass
from selfsup.tasks.pipeline import CropPipeline, Pipeline, Result, Size
from selfsup.tasks.ports import Signature
from selfsup.tasks.results import Example, Predictions, Scores, Showcase, TransferData, Workload
from selfsup.tasks.scored_split import ScoredSplit
from selfsup.tasks.sheets import contact_sheet, thumbnail

_MOST_SHOWCASED = 1500


class Task:
    """What the rest of the toolkit may ask of a kind of model. It keeps no state.

    A subclass says how to `read` its data, and how to `score`, `draw` and `write` its results.
    Validation and the commands at the end of this class are built on those. Keywords with defaults
    that it adds to `predictor`, `prepare`, `score` or `write` become the commands' options.

    What a subclass leaves out is refused with a message. This class itself stands for an ONNX
    model of unknown purpose, which can only be timed.

    Attributes:
        kind: What such a model is called, in messages and in an export's description.
        targets: What its images carry: LABELS, BOXES or MASKS.
        evaluator_task: The `task` of the evaluators that `score` takes as `metrics`.
        passes: For evaluators with another `task`, the pass that feeds them.
        marker: The file by which a folder of its earlier predictions is recognised.
        examples: How many predictions a report shows.
        monitors: The scores that a run may be judged by, the most telling first.
        bench_scores: The scores that `bench` prints.
        full_score: The best possible score: 100 for percentages, 1 for shares.
        fixed_shapes: Whether all training batches have one shape.
        has_head: Whether the whole model is deployed, and not only its backbone.
        any_size: Whether an export takes any image size by default, and may be fixed at HxW.
        transfer_options: Keywords for `evaluate` on each run of `transfer`.
    """

    kind = "other"
    targets = LABELS
    evaluator_task: str | None = None
    passes: Mapping[str, type[Pass]] = {}
    marker: str | None = None
    examples = 6
    monitors: tuple[str, ...] = ()
    bench_scores: tuple[str, ...] = ()
    full_score = 100
    fixed_shapes = True
    has_head = True
    any_size = False
    transfer_options: Mapping[str, Any] = {}

    # Its data

    def read(self, source: Any, settings: DataSettings) -> Dataset:
        """The set at `source`, with the targets that this kind of model learns."""
        return open_dataset(source, settings, self.targets)

    def opened(self, data: DataSettings) -> DataSettings:
        """`data` with its sources read, so that nothing after this reads them again."""
        for key in ("source", "val_source"):
            if (source := getattr(data, key)) is not None and source is unopened(source):
                found: dict[str, Any] = {key: self.read(source, data)}
                data = dataclasses.replace(data, **found)
        return data

    def splits(self, data: DataSettings) -> Splits:
        """A run's parts. It learns from the `bank`, and the `queries` are held out."""
        return supervised_splits(self.opened(data), self.targets)

    def open_data(self, data: DataSettings, dataset: Mapping[str, Any]) -> DataSettings:
        """`data` opened, with its sizes and pixels settled, to train on the config's `dataset`."""
        data, labelled = self.opened(data), dataset.get("labelled")
        splits = announced(self.splits(data) if labelled else open_splits(data))
        return with_format(resolve_settings(data), (labelled and splits.bank) or splits.train)

    def evaluators(self, data: DataSettings, chosen: Any = None) -> list[Evaluator]:
        """The `chosen` evaluators. By default none if the task can `score`, else the backbone's."""
        if chosen is None and self.can("score"):
            return []
        return TASKS.build("features").evaluators(data, chosen)

    # Its model

    def describe(self, model: Any) -> Description:
        """All that inference needs besides the graph."""
        return Description(self.kind, model.preprocessing, tuple(getattr(model, "classes", ())))

    def graph(self, model: Any, postprocess: str = "full") -> Graph:
        """The module that is exported. Only a task with a `postprocess` step offers less of it."""
        return PredictGraph(model)

    def pipeline(self, description: Description) -> type[Pipeline]:
        """The steps around that graph."""
        return Pipeline if type(self) is Task else CropPipeline

    def features(self, model: LoadedModel, images: Tensor) -> Tensor:
        """The pooled features among the outputs of an exported model."""
        if type(self) is Task:
            raise self._cannot("give features")
        if "features" not in (outputs := model.outputs(images)):
            raise SelfsupError(
                f"{model.name} gives no features. It is a {self.kind}; export it with "
                "--backbone-only."
            )
        return outputs["features"]

    def load(
        self, model: Any, image_size: int | None = None, name: str = "The model"
    ) -> TorchModel:
        """A torch model that is in eval mode, behind the same steps as its export."""
        description = self.describe(model)
        steps = self.pipeline(description)(free_signature(description), description, image_size)
        return TorchModel(name, steps, self.graph(model))

    def predictor(self, model: LoadedModel, *, batch_size: int | None = None) -> Predictor:
        return Predictor(model, batch_size)

    # Its results

    def prepare(self, model: Description, images: ImageSet) -> ImageSet:
        """`images` with their targets matched to the model, which may fail before the long pass."""
        return images

    def keep(self, images: ImageSet, prediction: Prediction) -> Any:
        """The part of a prediction that `score` needs."""
        return prediction.result

    def score(self, model: Description, images: ImageSet, results: Sequence[Any]) -> Scores:
        """The scores of one result for each of `images`."""
        raise self._cannot("be scored")

    def draw(self, model: Description, picture: np.ndarray, result: Any) -> np.ndarray:
        """An RGB `picture` with its result drawn in."""
        raise self._cannot("draw")

    def write(
        self, model: LoadedModel, images: ImageSet, predictions: Iterable[Prediction], out: Path
    ) -> Predictions:
        """Write the predictions into the folder `out`, as they are made."""
        raise self._cannot("predict")

    def example(self, model: Description, images: ImageSet, prediction: Prediction) -> Example:
        """A prediction as a report shows it."""
        drawn = self.draw(model, images.pixels.picture(prediction.picture), prediction.result)
        return Example(Path(images.path(prediction.number)).name, thumbnail(drawn, 480))

    # The commands

    def predict(
        self, model: LoadedModel, images: Any, out: Path, split: str | None = None, **options: Any
    ) -> Predictions:
        """Write the results for `images`, or for one `split` of them, into the folder `out`."""
        running, writing = self._divide(options, "predict", self.predictor, self.write)
        found = self.images_to_predict(model, images, split)
        found = without_earlier_output(found, out, self.marker) if self.marker else found
        predictor, done = self.predictor(model, **running), 0

        def counted() -> Iterator[Prediction]:
            nonlocal done
            for prediction in infer(predictor, found.with_targets(None), skip_unreadable=True):
                done += 1
                yield prediction

        made = self.write(model, found, counted(), out, **writing)
        summary = made.summary or f"Predicted {done:,} images."
        return dataclasses.replace(made, images=done, skipped=len(found) - done, summary=summary)

    def images_to_predict(self, model: LoadedModel, source: Any, split: str | None) -> ImageSet:
        if split is None:
            return model.open(source)
        choice = ScoredSplit(open_dataset(source, model.data, None), split, stated=vars(model.data))
        return choice.choose(choice.settings.source)[0]

    def evaluate(self, model: LoadedModel, data: ScoredSplit, **options: Any) -> Scores:
        """Score the model on the images that `data` chooses."""
        steps = self.predictor, self.prepare, self.score
        running, preparing, scoring = self._divide(options, "be scored", *steps)
        predictor, lenient = self.predictor(model, **running), data.settings.skip_unreadable_val
        images, split = self.scored_images(model.description, data, **preparing)
        predictions = infer(predictor, images, skip_unreadable=lenient)
        kept = {each.number: self.keep(images, each) for each in predictions}
        scores = self.score_kept(model.description, images, kept, **scoring)
        scores.about = f"{len(kept):,} images of {split_title(data.data, split)}"
        return scores

    def scored_images(
        self, model: Description, data: ScoredSplit, **options: Any
    ) -> tuple[ImageSet, str]:
        """The images that `data` chooses, ready to be scored, and their split's name."""
        images, split = data.scored(self.read(data.data, data.settings))
        images = self.prepare(model, images, **options)
        verify(images, data.settings.skip_unreadable_val)
        return images.in_format(model.preprocessing.pixels), split

    def score_kept(
        self, model: Description, images: ImageSet, kept: Mapping[int, Any], **options: Any
    ) -> Scores:
        """`score` for those of `images` that have a result, which `kept` holds by their number."""
        if not kept:
            raise SelfsupError("None of the images can be read. `selfsup check` says why.")
        return self.score(model, images.subset(list(kept)), list(kept.values()), **options)

    def workload(self, description: Description, data: ScoredSplit, scored: bool) -> Workload:
        """What `bench` times and, if `scored`, scores. Further keywords become its options."""
        if scored and self.can("score"):
            try:
                return self.scored_workload(description, *self.scored_images(description, data))
            except NoTargets:
                pass
        if scored and type(self) is Task:
            warn_once("The meaning of this model's outputs is unknown, so it is only timed.")
        elif scored:
            warn_once(f"{data.data} has no labels that suit a {self.kind}, so it is only timed.")
        source = data.settings.source
        if data.split or (isinstance(source, Dataset) and source.targets != LABELS):
            return Workload(data.choose(open_dataset(source, data.settings, None))[0])
        return Workload(open_images(source, data.settings))

    def scored_workload(self, model: Description, images: ImageSet, split: str) -> Workload:
        def score(results: list[Result], *_: Any) -> dict[str, Any]:
            scores = self.score(model, images, results).items()
            return {"split": split} | {k: v for k, v in scores if not k.startswith("class_")}

        return Workload(images, score)

    def showcase(
        self, model: LoadedModel, data: DataSettings, enough: Callable[[int], bool]
    ) -> Showcase | None:
        """Predictions on validation images, taken until `enough(how many so far)`.

        With None, a report shows the backbone's neighbours instead.
        """
        if not (self.can("draw") or self.can("example")) or not (splits := self.splits(data)).bank:
            return None
        order = np.random.default_rng(0).permutation(len(splits.queries))[:_MOST_SHOWCASED]
        described = model.description
        images = self.prepare(described, splits.queries.subset(order))
        images = images.in_format(model.preprocessing.pixels)
        predictor = self.predictor(model, batch_size=max(1, self.examples // 3))
        kept, examples = {}, list[Example]()
        for prediction in infer(predictor, images, skip_unreadable=True, workers=0):
            kept[prediction.number] = self.keep(images, prediction)
            if len(examples) < self.examples:
                examples.append(self.example(described, images, prediction))
            if enough(len(kept)):
                break
        scores = self.score_kept(described, images, kept) if self.can("score") else Scores()
        counted = f"{len(kept):,} of the {len(splits.queries):,} validation images"
        caption = f"{scores.class_metric} on {counted}."
        return Showcase(examples, scores.class_scores, caption, self.full_score)

    def log_pictures(self, model: Any, data: DataSettings, images: int) -> dict[str, np.ndarray]:
        """Named RGB pictures of a model in eval mode, from at most `images` validation images."""
        shown = self.showcase(self.load(model), data, lambda count: count >= min(images, 4))
        if shown is None or not shown.examples:
            return {}
        return {"predictions": contact_sheet([[each.pixels for each in shown.examples]], 400)}

    def transfer_metrics(self, model_type: Any) -> tuple[str, ...]:
        """The scores that `transfer` may compare by, the default first. Empty: it cannot."""
        return ()

    def transfer_data(self, data: DataSettings, split: str | None) -> TransferData:
        """What `transfer` trains and scores on. A `split` with training images is refused."""
        splits = self.splits(data := self.opened(data))
        if not splits.bank:
            raise SelfsupError(f"{data.source} has no {self.targets} to learn from and hold out.")
        # A classifier may take all its labels from --val-data, so its `split` is one of that set.
        elsewhere = data.val_source is not None and (split is None or self.targets == LABELS)
        dataset = data.val_source if elsewhere else data.source
        split = split or (HOLDOUT if splits.query_split == HOLDOUT else None)
        choice = ScoredSplit(dataset, split, stated={**vars(data), "val_source": None})
        scored, split = choice.scored(dataset)
        files = [set(map(os.path.realpath, images.paths())) for images in (scored, splits.bank)]
        if files[0] & files[1]:
            raise SelfsupError(
                f"{dataset} ({split}) has training images. Choose a --split that is held out."
            )
        name = "val-data" if elsewhere else split
        return TransferData(str(dataset), split, name, scored.digest(), splits.bank.digest())

    def can(self, method: str) -> bool:
        """Whether this task defines `method` for itself."""
        return getattr(type(self), method) is not getattr(Task, method)

    def options(self, method: Callable[..., Any], **options: Any) -> dict[str, Any]:
        """Those of `options` that are not None. One that `method` does not take is refused."""
        given = {key: value for key, value in options.items() if value is not None}
        parameters = inspect.signature(method).parameters.values()
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        return given if takes_all else self._divide(given, None, method)[0]

    def _divide(
        self, options: Mapping[str, Any], command: str | None, *methods: Any
    ) -> list[dict[str, Any]]:
        """The options that each method takes. The last method is what the `command` needs."""
        if command is not None and not self.can(methods[-1].__name__):
            raise self._cannot(command)
        taken = [inspect.signature(method).parameters for method in methods]
        for key in sorted(set(options).difference(*taken)):
            raise SelfsupError(f"The option '{key}' is not for a {self.kind}. Leave it out.")
        return [{key: options[key] for key in options if key in names} for names in taken]

    def _cannot(self, what: str) -> SelfsupError:
        if type(self) is Task:
            return SelfsupError(
                f"This model cannot {what}: it is not a selfsup export, so the meaning of its "
                "outputs is unknown. `selfsup bench` can still time it."
            )
        return SelfsupError(f"A {self.kind} cannot {what}.")


def announced(splits: Splits) -> Splits:
    """Log how a run's data was read and split."""
    for note in splits.notes:
        logger.info(note)
    if splits.bank and splits.query_split == "test":
        logger.info("There is no labelled val split, so best.pth is being picked on test data.")
    return splits


def task_of(model: Any) -> Task:
    """The task of a model, loaded or not, or of its config. One from elsewhere gives features."""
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
    TASKS.names()
    tasks = {task.kind: task for task in [*reversed(TASKS.module_dict.values()), Task]}
    if description.kind not in tasks:
        raise SelfsupError(
            f"Unknown kind of model '{description.kind}'. {suggest(description.kind, tasks)} "
            "For a task of your own, add --import FILE."
        )
    return tasks[description.kind]()
