"""A kind of model: how it is fed, scored, drawn and exported."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from selfsup.console import logger, warn_once
from selfsup.data.detection import is_detection_set
from selfsup.data.formats import with_format
from selfsup.data.images import FileSet
from selfsup.data.opening import open_images, open_splits, resolve_settings, supervised_splits
from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError, suggest
from selfsup.evaluation.base import Evaluator
from selfsup.registry import MODELS, TASKS
from selfsup.tasks.description import Description
from selfsup.tasks.graph import Graph, PredictGraph
from selfsup.tasks.loaded import LoadedModel, TorchModel
from selfsup.tasks.pipeline import CropPipeline, Pipeline, Size
from selfsup.tasks.ports import Signature
from selfsup.tasks.results import Predictions, Scores, Showcase, TransferData, Workload
from selfsup.tasks.scored_split import ScoredSplit
from selfsup.tasks.sheets import contact_sheet


class Task:
    """What the rest of the toolkit may ask of a kind of model. It keeps no state.

    What a subclass leaves out is refused with a message. This class itself stands for an ONNX
    model of unknown purpose, which can only be timed.

    Attributes:
        kind: What such a model is called, in messages and in an export's description.
        monitors: The scores that a run may be judged by, the most telling first.
        bench_scores: The scores that `bench` prints.
        full_score: The best possible score: 100 for percentages, 1 for shares.
        fixed_shapes: Whether all training batches have one shape.
        has_head: Whether the whole model is deployed, and not only its backbone.
        any_size: Whether an export takes any image size by default, and may be fixed at HxW.
        transfer_options: Keywords for `evaluate` on each run of `transfer`.
    """

    kind = "other"
    monitors: tuple[str, ...] = ()
    bench_scores: tuple[str, ...] = ()
    full_score = 100
    fixed_shapes = True
    has_head = True
    any_size = False
    transfer_options: Mapping[str, Any] = {}

    def open_data(self, data: DataSettings, dataset: Mapping[str, Any]) -> DataSettings:
        """`data` with its sizes and pixels worked out, for training on the config's `dataset`."""
        labelled = dataset.get("labelled")
        splits = (supervised_splits if labelled else open_splits)(data)
        for note in splits.notes:
            logger.info(note)
        return with_format(resolve_settings(data), (labelled and splits.bank) or splits.train)

    def evaluators(self, data: DataSettings, chosen: Any = None) -> list[Evaluator]:
        """The `chosen` evaluators, or else those that suit `data`. By default, the backbone's."""
        return TASKS.build("features").evaluators(data, chosen)

    def showcase(
        self, model: LoadedModel, data: DataSettings, enough: Callable[[int], bool]
    ) -> Showcase | None:
        """Predictions on validation images, taken until `enough(how many so far)`.

        With None, a report shows the backbone's neighbours instead.
        """
        return None

    def log_pictures(self, model: Any, data: DataSettings, images: int) -> dict[str, np.ndarray]:
        """Named RGB pictures of a model in eval mode, from at most `images` validation images."""
        shown = self.showcase(TorchModel(self, model), data, lambda n: n >= min(images, 4))
        if shown is None or not shown.examples:
            return {}
        return {"predictions": contact_sheet([[each.pixels for each in shown.examples]], 400)}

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

    def predict(self, model: LoadedModel, images: str | Path, out: Path) -> Predictions:
        """Write the results for `images` into the folder `out`.

        A subclass adds the options that it has as keywords with defaults, and others are refused.
        """
        raise self._cannot("predict")

    def evaluate(self, model: LoadedModel, data: ScoredSplit) -> Scores:
        """Score the model. Options are added as in `predict`."""
        raise self._cannot("be scored")

    def workload(self, description: Description, data: ScoredSplit, scored: bool) -> Workload:
        """What `bench` times and, if `scored`, scores. Options are added as in `predict`."""
        if is_detection_set(data.data, data.settings):
            if scored:
                warn_once(f"{data.data} has boxes, and this is no detector, so it is only timed.")
            return Workload(FileSet(data.boxes(scored=False).paths))
        if data.split is not None:
            raise SelfsupError(f"--split is for labels that suit the model. {data.data} has none.")
        if scored and type(self) is Task:
            warn_once("The meaning of this model's outputs is unknown, so it is only timed.")
        elif scored:
            warn_once(f"{data.data} has no labels that suit a {self.kind}, so it is only timed.")
        return Workload(open_images(data.data, data.settings))

    def transfer_metrics(self, model_type: Any) -> tuple[str, ...]:
        """The scores that `transfer` may compare by, the default first. Empty: it cannot."""
        return ()

    def transfer_data(self, data: DataSettings, split: str | None) -> TransferData:
        """What `transfer` trains and scores on. A `split` with training images is refused."""
        raise self._cannot("be compared by transfer")

    def options(self, method: Callable[..., Any], **options: Any) -> dict[str, Any]:
        """Those of `options` that are not None. One that `method` does not take is refused."""
        given = {key: value for key, value in options.items() if value is not None}
        parameters = inspect.signature(method).parameters
        if all(each.kind is not each.VAR_KEYWORD for each in parameters.values()):
            for key in sorted(given.keys() - parameters.keys()):
                if getattr(method, "__func__", None) in (Task.predict, Task.evaluate):
                    return {}  # it refuses the whole command, which says more
                raise SelfsupError(f"The option '{key}' is not for a {self.kind}. Leave it out.")
        return given

    def _cannot(self, what: str) -> SelfsupError:
        if type(self) is Task:
            return SelfsupError(
                f"This model cannot {what}: it is not a selfsup export, so the meaning of its "
                "outputs is unknown. `selfsup bench` can still time it."
            )
        return SelfsupError(f"A {self.kind} cannot {what}.")


def task_of(model: Any) -> Task:
    """The task of a model or of its config. A model from elsewhere gives features."""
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
