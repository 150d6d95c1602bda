"""From a config to the data, the loader and the model that a Runner trains."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from selfsup.backbones.base import Backbone
from selfsup.console import logger
from selfsup.data.batches.base import BatchSet
from selfsup.data.batches.loading import TrainLoader
from selfsup.data.dataset import LABELS
from selfsup.data.opening import open_splits
from selfsup.data.settings import DataSettings
from selfsup.data.views.dataset import ViewDataset
from selfsup.engine import adapting
from selfsup.engine.amp import choose_precision
from selfsup.engine.batching import build_loader
from selfsup.engine.randomness import seed_globally
from selfsup.errors import SelfsupError
from selfsup.models.build import (
    architecture,
    backbone_spec,
    build_backbone,
    full_spec,
    is_vit,
)
from selfsup.models.channels import fit_channels
from selfsup.models.input_scale import check_scale, continuing
from selfsup.models.input_size import TrainedSize
from selfsup.models.model import Model
from selfsup.models.training_data import TrainingData
from selfsup.ops import ranks
from selfsup.registry import BACKBONES, DATASETS, MODELS, argument_names
from selfsup.storage.checkpoint import plain
from selfsup.storage.flat import flatten
from selfsup.storage.pixel_format import RGB
from selfsup.storage.preprocessing import Preprocessing
from selfsup.storage.seen import Seen
from selfsup.tasks.base import task_of
from selfsup.tasks.carrying import carry, shape_of, starting_head
from selfsup.tasks.teaching.pool import add_pool
from selfsup.tasks.teaching.settings import SECTION, Teaching
from selfsup.weights.history import seen_by
from selfsup.weights.load import load_backbone

_TWO_SCALES = (
    "Convert the validation images to the training images' units. If they are only darker or "
    "brighter, state a data.value_range that holds both."
)
_SIZELESS = ("random:", "module:")


@dataclasses.dataclass
class Parts:
    """What a run is made of.

    Attributes:
        description: The plain config that rebuilds `model` without any other file.
    """

    data: DataSettings
    loader: TrainLoader
    model: Model
    description: dict[str, Any]


@dataclasses.dataclass
class _Start:
    spec: dict[str, Any]
    preprocessing: Preprocessing
    state: dict[str, torch.Tensor]
    training_keys: dict[str, Any]
    sparing_keys: dict[str, Any]
    size: TrainedSize
    seen: Seen


def assemble(
    config: dict[str, Any], device: torch.device, checkpoint: Mapping[str, Any] | None = None
) -> Parts:
    """Build the parts. With a `checkpoint` the model takes its shape from there.

    The `adapt` keys that depend on the weights are filled in, in `config`.
    """
    start = None
    if config["weights"] is not None and checkpoint is None:
        start = ranks.from_first(lambda: _read_start(config))
    head = None
    if checkpoint is None:
        head = ranks.from_first(lambda: starting_head(config["model"], config["weights"]))
    inherited, others = ranks.from_first(lambda: _records(config, start, checkpoint))
    with ranks.together():
        data = _settings(config, start, checkpoint, inherited | others)
        may_spare = start and start.sparing_keys and device.type == "cpu"
        if start and may_spare and adapting.spare_the_cpu(config, data.image_size or 0):
            start.training_keys = start.sparing_keys
        if checkpoint is None:
            description = _describe(config, data, start) | (shape_of(head) if head else {})
            build_backbone(description["backbone"])  # report a bad spec before caching images
        else:
            description = {**config["model"], **_saved_keys(checkpoint["model"], config["model"])}
        dataset = DATASETS.build(config["train_dataloader"]["dataset"], {"data": data})
        if not isinstance(dataset, BatchSet):
            raise SelfsupError(
                "train_dataloader.dataset must name a BatchSet, such as ViewDataset."
            )
        add_pool(dataset, task_of(config["model"]), data, Teaching.of(config))
        loader = build_loader(config, dataset, data, device)
        wanted = argument_names(MODELS.lookup(description["type"])) or ()
        offered = {"dataset_size": len(dataset), **dataset.model_arguments()}
        own = dataset.seen if dataset.seen is not None else _usual_record(config, data)
        if checkpoint is not None:
            _check_resumed_data(checkpoint, offered.get("classes"))
        for key in offered.keys() & wanted:
            if description.get(key) is None:
                description[key] = offered[key]
        seed_globally(device, config["randomness"]["seed"])
        model = MODELS.build(copy.deepcopy(description))
    if not isinstance(model, Model):
        raise SelfsupError(f"{type(model).__name__} must subclass selfsup.Model.")
    model.seen_images, model.backbone.seen_images = (
        inherited.after(own),
        start.seen if start else Seen(),
    )
    if isinstance(dataset, ViewDataset) and checkpoint is None:
        _check_small_views(model, dataset.maker.smallest_side())
    if not model.preprocessing.pixels.is_rgb:
        logger.info(f"Pixels: {model.preprocessing.pixels}.")
    if start is not None:
        model.backbone.load_state_dict(fit_channels(start.state, model.backbone))
        model.after_loading_weights()
        _warn_of_pooling(config["weights"], start, model)
    if adapting.Adapt.of(config["adapt"]).enable is True:
        adapting.settle(config, model.backbone, start.preprocessing.channels if start else None)
    elif start is not None:
        logger.info(f"The backbone starts from {config['weights']}.")
    if head is not None:
        logger.info(carry(head, model, description))
    if type(model).initialize_from_data is not Model.initialize_from_data:
        model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        images = TrainingData(
            config,
            data,
            loader,
            preprocessing=model.preprocessing,
            normalize=model.normalize,
            device=device,
            dtype=choose_precision(config["amp"], device).dtype,
            resumed=checkpoint is not None,
        )
        model.initialize_from_data(images)
    description = plain({**description, "backbone": model.backbone.spec})
    return Parts(data, loader, model, description)


def _records(
    config: Mapping[str, Any], start: _Start | None, checkpoint: Mapping[str, Any] | None
) -> tuple[Seen, Seen]:
    """What the model has seen through its start, head and teacher, and what `unseen_by` has."""
    others = seen_by(*DataSettings.from_config(config["data"]).unseen_by)
    if checkpoint is not None:
        own = dataclasses.replace(Seen.of_checkpoint(checkpoint, "the checkpoint"), resumed=True)
        return own, Seen(learned=others.learned)
    taught = seen_by(*map(config["model"].get, ("teacher", "head")))
    taught |= seen_by(config[SECTION].get("teacher"))
    return (start.seen if start else Seen()) | taught, others


def _usual_record(config: Mapping[str, Any], data: DataSettings) -> Seen:
    """For a user's own BatchSet: a model with a head learns the bank, and a backbone nothing."""
    if not (task := task_of(config["model"])).has_head:
        return Seen()
    splits = task.splits(data)
    return splits.record(*filter(None, [splits.bank]))


def _warn_of_pooling(weights: str, start: _Start, model: Model) -> None:
    before, now = (
        {key: value for key, value in flatten(spec).items() if key.endswith("pool")}
        for spec in (start.spec, model.backbone.spec)
    )
    if before != now and not weights.startswith("random:"):
        logger.warning(
            f"{type(model).__name__} takes the mean of the patch tokens as the feature, and "
            f"{weights} does not. So the score at epoch 0 is not the score of those weights: "
            "compare with them in `selfsup probe`."
        )


def _check_small_views(model: Model, side: int) -> None:
    """Multi-crop and progressive resolution make views that a backbone may find too small."""
    if not 0 < side < model.preprocessing.image_size:
        return
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            copy.deepcopy(model.backbone).eval()(
                torch.zeros(1, model.preprocessing.channels, side, side)
            )
    except SelfsupError as error:
        raise SelfsupError(
            f"This recipe's smallest views have {side} px. {error} Their size is set in "
            "train_dataloader.dataset, by size_ratio in views and by progressive."
        ) from error


def _check_resumed_data(checkpoint: Mapping[str, Any], classes: Any) -> None:
    """Refuse changed classes, since labels index the class list."""
    before = checkpoint["model"].get("classes")
    chosen = checkpoint["config"]["model"].get("classes") is not None
    if before and classes and not chosen and list(before) != list(classes):
        gone, new = sorted({*before} - {*classes}), sorted({*classes} - {*before})
        how = f"gone: {gone[:10]}, new: {new[:10]}" if gone or new else "in their order"
        raise SelfsupError(
            f"Cannot resume, because the data's classes have changed ({how}). Restore them, or "
            "start a new run from the checkpoint with --weights."
        )


def _saved_keys(saved: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The model's keys that were derived when the run began. The config supplies the others."""
    return {key: saved[key] for key in saved if key == "backbone" or given.get(key) is None}


def _read_start(config: Mapping[str, Any]) -> _Start:
    weights, asked = config["weights"], config["backbone"]
    adapt = adapting.Adapt.of(config["adapt"])
    backbone = load_backbone(weights)
    if asked is not None and not is_a(backbone, asked):
        found = backbone.spec
        raise SelfsupError(
            f"--backbone is {asked}, but {weights} holds a {found.get('name', found['type'])}. "
            "Leave --backbone out: the weights decide it."
        )
    keys = adapt.training_keys(backbone) if adapt.enable is True else {}
    sparing = adapt.training_keys(backbone, True) if keys and not backbone.has_tokens else {}
    spec, size = architecture(backbone.spec), TrainedSize.of(backbone)
    state, seen = backbone.state_dict(), backbone.seen_images
    return _Start(spec, backbone.preprocessing, state, keys, sparing, size, seen)


def is_a(backbone: Backbone, name: str) -> bool:
    """Whether `backbone` has the architecture that `--backbone name` asks for."""
    wanted = backbone_spec(name)
    same_name = all(backbone.spec.get(key) == value for key, value in wanted.items())
    return same_name or _shapes(build_backbone(wanted)) == _shapes(backbone)


def _shapes(module: torch.nn.Module) -> dict[str, torch.Size]:
    return {key: value.shape for key, value in module.state_dict().items()}


def _settings(
    config: Mapping[str, Any],
    start: _Start | None,
    checkpoint: Mapping[str, Any] | None,
    seen: Seen,
) -> DataSettings:
    data = DataSettings.from_config({**config["data"], "seen": seen})
    task = task_of(config["model"])
    if checkpoint is not None:
        known = Preprocessing.from_dict(checkpoint["model"]["preprocessing"])
        data = dataclasses.replace(data, pixels=known.pixels)
        if data.image_size in (None, known.image_size):
            crop_ratio = data.crop_ratio or (None if known.whole_image else known.crop_ratio)
            data = dataclasses.replace(data, image_size=known.image_size, crop_ratio=crop_ratio)
    elif start and task.targets == LABELS and not config["weights"].startswith(_SIZELESS):
        data = start.size.applied_to(task.opened(data))
    data = task.open_data(data, config["train_dataloader"]["dataset"])
    data = dataclasses.replace(data, pixels=(pixels := data.pixels or RGB))
    if pixels.typical and checkpoint is None and data.value_range is None:
        supervised = task.targets != LABELS or config["train_dataloader"]["dataset"].get("labelled")
        splits = task.splits(data) if supervised else open_splits(data)
        check_scale(pixels, splits.queries, _TWO_SCALES)
    return continuing(data, start.preprocessing.pixels) if start else data


def _describe(
    config: Mapping[str, Any], data: DataSettings, start: _Start | None
) -> dict[str, Any]:
    description = dict(config["model"])
    recipe = full_spec(description.get("backbone") or "resnet18")
    if "zero_init_residual" in recipe:  # set by paper recipes, and only ResNets take it
        takes = argument_names(BACKBONES.lookup(recipe.get("type"))) or ()
        if "zero_init_residual" not in takes:
            del recipe["zero_init_residual"]
    spec = recipe
    if start is not None:  # the weights decide the shape, and the config how it trains
        carried = _keys_for(recipe, start.spec)
        own = {key: carried[key] for key in carried if key not in architecture(carried)}
        spec = {**start.spec, **start.training_keys, **own}
    elif config["backbone"] is not None:
        named = backbone_spec(config["backbone"])
        spec = {**_keys_for(recipe, named), **named}
    assert data.image_size is not None
    if start is None and is_vit(spec):
        patch = 16 if data.image_size >= 128 else 8 if data.image_size >= 64 else 4
        spec["patch_size"] = spec.get("patch_size") or patch
        spec["image_size"] = spec.get("image_size") or data.image_size
    pixels = data.pixels or RGB
    spec.pop("in_channels", None)
    description["backbone"] = (
        spec if pixels.channels == 3 else {**spec, "in_channels": pixels.channels}
    )
    # Some architectures expect their input on a scale of their own.
    usual = getattr(BACKBONES.lookup(spec["type"]), "preprocessing", None) or Preprocessing()
    pretrained = start is not None and not config["weights"].startswith("random:")
    base = (start.preprocessing if start else usual).with_pixels(pixels, pretrained)
    stated = Preprocessing.from_dict(base.to_dict() | (description.get("preprocessing") or {}))
    description["preprocessing"] = stated.for_new_model(data.image_size, data.crop_ratio).to_dict()
    return description


def _keys_for(recipe: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, Any]:
    """The recipe's backbone keys that apply to `other`. Unknown keys stay, to be refused later."""
    takes, other_takes = (
        argument_names(BACKBONES.lookup(spec["type"])) if spec["type"] != "timm" else {"name"}
        for spec in (recipe, other)
    )
    own = {"type", *(takes or ())} - {*(other_takes or ())}
    return {key: value for key, value in recipe.items() if key not in own}
