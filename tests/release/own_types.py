"""Types of a user's own, written against the first release. Do not modernise this file."""

import torch
from mmengine.hooks import Hook
from torchvision import transforms

import selfsup
from selfsup import MODELS
from selfsup.methods import MomentumMethod
from selfsup.methods.heads import mlp
from selfsup.ops.losses import batch_contrast


@selfsup.BACKBONES.register_module()
class Patches(selfsup.Backbone):
    out_features, channels, strides = 16, (16,), (4,)

    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 16, kernel_size=4, stride=4)

    def feature_maps(self, images):
        return [self.conv(images).relu()]


@selfsup.MODELS.register_module()
class Match(selfsup.Model):
    def loss(self, inputs, labels=None):
        one, other = (torch.nn.functional.normalize(self.backbone(view)) for view in inputs)
        target = torch.arange(len(one), device=one.device)
        return {"loss": torch.nn.functional.cross_entropy(one @ other.T / 0.2, target)}


@MODELS.register_module()
class TinyMoCo(MomentumMethod):
    def __init__(self, *, temperature=0.2, **model):
        super().__init__(momentum=0.99, final_momentum=None, **model)
        self.temperature = temperature
        self.projector = mlp(self.backbone.out_features, 512, 128)
        self.add_teacher("backbone", "projector")

    def loss(self, inputs, labels=None):
        first, second = self.views(inputs, 2)
        queries = self.projector(self.backbone(first))
        keys = self.teacher["projector"](self.teacher["backbone"](second))
        return {"loss": batch_contrast(queries, keys, self.temperature)}


@selfsup.EVALUATORS.register_module()
def mean_norm(data):
    return {"mean_norm": data.queries.norm(dim=1).mean()}


@selfsup.TRANSFORMS.register_module()
class Crop(transforms.Compose):
    def __init__(self, size):
        super().__init__([transforms.RandomResizedCrop(size)])


@selfsup.HOOKS.register_module()
class Count(Hook):
    steps = 0

    def after_train_iter(self, runner, **_):
        Count.steps += 1
