"""Every method at a size that takes milliseconds."""

import torch

from selfsup.methods import Method
from selfsup.registry import MODELS

METHODS = [name for name in MODELS.names() if issubclass(MODELS.lookup(name), Method)]
CONVNET = dict(type="convnet", widths=(4, 8))
VIT = dict(type="vit_tiny", dim=32, depth=1, heads=2, patch_size=4, image_size=16)
MULTI_CROP = ("SwAV", "DINO", "LeJEPA", "IBOT", "DINOv2")
MASKED = ("MAE", "IBOT", "DINOv2", "IJEPA")


def options(name):
    extra = dict(teacher="random:convnet", teacher_size=16) if name == "Distill" else {}
    return dict(backbone=VIT if name in MASKED else CONVNET, **extra)


def build(name, **overrides):
    torch.manual_seed(0)
    config = dict(type=name, preprocessing=dict(image_size=16), dataset_size=40, **options(name))
    return MODELS.build({**config, **overrides})


def views(name, count=8, seed=1):
    sides = [16] if name in ("MAE", "IJEPA") else [16, 16, 8, 8] if name in MULTI_CROP else [16, 16]
    generator = torch.Generator().manual_seed(seed)
    # A colour of its own for each image, or pooling would make all of them look alike.
    tint = torch.randn(count, 3, 1, 1, generator=generator)
    return [tint + torch.randn(count, 3, side, side, generator=generator) for side in sides]


def step(model, batch, first=0):
    """The losses of `batch`, whose images are numbered from `first`."""
    numbers = first + torch.arange(len(batch[0]), device=batch[0].device)
    return model(batch, mode="loss", indices=numbers)


def gradients(model, loss):
    weights = {name: p for name, p in model.named_parameters() if p.requires_grad}
    return dict(zip(weights, torch.autograd.grad(loss, list(weights.values()))))
