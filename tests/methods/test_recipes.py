from unittest import mock

import pytest
import torch
from mmengine.optim import OptimWrapper

from selfsup.api.config import load_config
from selfsup.data.batches.base import Moment
from selfsup.engine.assembly import assemble
from selfsup.engine.optimization import build_optimizer
from selfsup.engine.schedules import build_schedules
from selfsup.models.model import Model
from selfsup.registry import MODELS
from selfsup.storage.recipes import recipes
from tests.methods.tiny import METHODS, step

NAMES = [name for name, path in recipes().items() if path.parent.name == "pretrain"]
GENERIC = [name for name in NAMES if "_" not in name]


def test_every_method_has_a_recipe_under_its_own_name():
    assert {load_config(name)["model"]["type"].lower(): name for name in GENERIC} == {
        name.lower(): name.lower() for name in METHODS
    }


def one_step(name, data, size, backbone=None):
    """A step of the whole recipe on meta tensors, which have shapes and cost nothing."""
    config = load_config(name)
    config["data"].update(source=str(data), image_size=size or config["data"]["image_size"])
    config["train_dataloader"].update(batch_size=2, num_workers=0)
    config["backbone"] = backbone
    if name == "distill":
        config["model"].update(teacher="random:convnet", targets="view")
    kind = MODELS.lookup(config["model"]["type"])
    with (
        torch.device("meta"),
        mock.patch.object(kind, "initialize_from_data", Model.initialize_from_data),
    ):
        parts = assemble(config, torch.device("cpu"))
    optimizer = OptimWrapper(build_optimizer(parts.model, config["optim_wrapper"], 1.0))
    assert build_schedules(config["param_scheduler"], optimizer, 10, 1000)
    inputs = parts.loader.dataset.batch([0, 1], Moment())["inputs"]
    return step(parts.model, [view.to("meta") for view in inputs])["loss"]


@pytest.mark.parametrize("name", NAMES)
def test_every_recipe_builds_and_its_views_fit_its_model(name, tinted_images):
    loss = one_step(name, tinted_images, 32 if name in GENERIC else None)
    assert loss.shape == () and loss.requires_grad


@pytest.mark.parametrize("name", ["mae", "ijepa", "dinov2", "dino", "densecl"])
def test_an_image_size_that_no_stride_divides(name, tinted_images):
    loss = one_step(name, tinted_images, 75, "convnet" if name in ("dino", "densecl") else None)
    assert loss.shape == () and loss.requires_grad
