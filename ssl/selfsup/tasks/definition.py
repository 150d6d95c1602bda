"""What a task declares: its data, its model, and how its results are scored, drawn and written."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from selfsup.console import logger
from selfsup.data.dataset import LABELS, Dataset
from selfsup.data.formats import with_format
from selfsup.data.images import ImageSet
from selfsup.data.opening import open_dataset, open_splits, resolve_settings, supervised_splits
from selfsup.data.settings import DataSettings, unopened
from selfsup.data.splits import Splits
from selfsup.errors import SelfsupError
from selfsup.evaluation.base import Evaluator
from selfsup.registry import TASKS
from selfsup.tasks.answers import Answerer
from selfsup.tasks.description import Description
from selfsup.tasks.graph import Graph, PredictGraph
from selfsup.tasks.inference import Prediction, Predictor
from selfsup.tasks.loaded import LoadedModel, TorchModel, free_signature
from selfsup.tasks.passes import Pass
from selfsup.tasks.pipeline import CropPipeline, Pipeline
from selfsup.tasks.results import Example, Predictions, Scores
from selfsup.tasks.sheets import thumbnail


class TaskDefinition:
    """The part of a `Task` that differs between kinds of model. It keeps no state.

    Most tasks define only `read`, `score`, `draw` and `write`. A command that needs a method
    which the task leaves out is refused with a message. Keywords with defaults that a task adds
    to `predictor`, `prepare`, `score` or `write` become options of `evaluate` and `predict`.

    Attributes:
        kind: What such a model is called, in messages and in an export's description.
        targets: What its images carry: LABELS, BOXES or MASKS.
        evaluator_task: The `task` of the evaluators that `score` takes as `metrics`.
        passes: For evaluators with another `task`, the pass that feeds them.
        answerer: Makes the results of a model that is called from Python.
        examples: How many predictions a report shows.
        monitors: The scores that a run may be judged by, in order of preference.
        bench_scores: The scores that `bench` prints.
        full_score: The best possible score: 100 for percentages, 1 for fractions.
        fixed_shapes: Whether all training batches have one shape.
        has_head: Whether the whole model is deployed, and not only its backbone.
        any_size: Whether an export takes any image size by default, and may be fixed at HxW.
        transfer_options: Keywords for `evaluate` on each run of `transfer`.
    """

    kind = "other"
    targets = LABELS
    evaluator_task: str | None = None
    passes: Mapping[str, type[Pass]] = {}
    answerer: type[Answerer] = Answerer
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
        """`data` opened, with the image size and pixel format for training on `dataset`."""
        data, labelled = self.opened(data), dataset.get("labelled")
        splits = announced(self.splits(data) if labelled else open_splits(data))
        return with_format(resolve_settings(data), (labelled and splits.bank) or splits.train)

    def evaluators(self, data: DataSettings, chosen: Any = None) -> list[Evaluator]:
        """The `chosen` evaluators. By default none if the task can `score`, else the backbone's."""
        if chosen is None and self.can("score"):
            return []
        return TASKS.build("features").evaluators(data, chosen)

    def transfer_metrics(self, model_type: Any) -> tuple[str, ...]:
        """The scores that `transfer` may compare by, the default first. Without any it refuses."""
        return ()

    # Its model

    def describe(self, model: Any) -> Description:
        """All that inference needs besides the graph."""
        return Description(self.kind, model.preprocessing, tuple(getattr(model, "classes", ())))

    def graph(self, model: Any, postprocess: str = "full") -> Graph:
        """The module that is exported. `postprocess` lets a detector's graph end early."""
        return PredictGraph(model)

    def pipeline(self, description: Description) -> type[Pipeline]:
        """The steps before and after that graph."""
        return CropPipeline

    def features(self, model: LoadedModel, images: Tensor) -> Tensor:
        """The pooled features among the outputs of an exported model."""
        if "features" not in (outputs := model.outputs(images)):
            raise SelfsupError(
                f"{model.name} gives no features. It is a {self.kind}; export it with "
                "--backbone-only."
            )
        return outputs["features"]

    def load(
        self, model: Any, image_size: int | None = None, name: str = "The model"
    ) -> TorchModel:
        """Wrap a torch model that is in eval mode, so that it runs as its export would."""
        description = self.describe(model)
        steps = self.pipeline(description)(free_signature(description), description, image_size)
        return TorchModel(name, steps, self.graph(model))

    def predictor(self, model: LoadedModel, *, batch_size: int | None = None) -> Predictor:
        """What turns pictures into the results that `keep`, `draw` and `write` get."""
        return Predictor(model, batch_size)

    def validation_predictor(self, model: Any, batch_size: int | None) -> Predictor:
        """The predictor for a torch model that is being trained. A task may have a faster one."""
        return self.predictor(self.load(model), batch_size=batch_size)

    # Its results

    def prepare(self, model: Description, images: ImageSet) -> ImageSet:
        """Match the targets of `images` to the model, or refuse them before the model is run."""
        return images

    def keep(self, images: ImageSet, prediction: Prediction) -> Any:
        """The part of a prediction that `score` needs."""
        return prediction.result

    def score(self, model: Description, images: ImageSet, results: Sequence[Any]) -> Scores:
        """Score `results`, which has one item for each of `images`."""
        raise self._cannot("be scored")

    def draw(self, model: Description, picture: np.ndarray, result: Any) -> np.ndarray:
        """An RGB `picture` with its result drawn in."""
        raise self._cannot("draw")

    def write(
        self, model: LoadedModel, images: ImageSet, predictions: Iterable[Prediction], out: Path
    ) -> Predictions:
        """Write the predictions into the folder `out`, as they are made.

        `out` is an empty draft, whose files are moved to the user's folder if all goes well.
        """
        raise self._cannot("predict")

    def example(self, model: Description, images: ImageSet, prediction: Prediction) -> Example:
        """A prediction as a report shows it."""
        drawn = self.draw(model, images.pixels.picture(prediction.picture), prediction.result)
        return Example(Path(images.path(prediction.number)).name, thumbnail(drawn, 480))

    def can(self, method: str) -> bool:
        """Whether this task overrides one of the methods above."""
        return getattr(type(self), method) is not getattr(TaskDefinition, method)

    def _cannot(self, what: str) -> SelfsupError:
        return SelfsupError(f"A {self.kind} cannot {what}.")


def announced(splits: Splits) -> Splits:
    """Log how a run's data was read and split."""
    for note in splits.notes:
        logger.info(note)
    return splits
