"""What every backbone promises."""

import copy
import json
import math

import pytest
import timm
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from selfsup.backbones.positions import resize_positions
from selfsup.backbones.resnet import _pooled
from selfsup.backbones.small_maps import SmallMapConv2d, skip_padding
from selfsup.errors import SelfsupError
from selfsup.models.build import FAMILIES, backbone_spec, build_backbone
from selfsup.models.fuse import for_inference
from selfsup.registry import BACKBONES

TINY_VIT = {"type": "vit_tiny", "dim": 16, "depth": 2, "heads": 2, "patch_size": 8}
BUILT_IN = [name for name in BACKBONES.names() if name not in FAMILIES]
# One of each kind, small enough to compute with.
SMALL = {
    "convnet": {"type": "convnet", "widths": [4, 8, 8, 16], "strides": [2, 2, 1, 2]},
    "resnet": {"type": "resnet18"},
    "vit": TINY_VIT,
    "timm conv": {"type": "timm", "name": "test_efficientnet"},
    "timm vit": {"type": "timm", "name": "test_vit"},
    "timm without intermediates": {"type": "timm", "name": "dla46_c"},
}


@pytest.fixture(scope="module", params=SMALL)
def small(request, disturb):
    torch.manual_seed(0)  # or its weights would depend on the tests that ran before
    return disturb(build_backbone(SMALL[request.param]))


def check_shapes(backbone, device):
    images = torch.randn(2, 3, 64, 96, device=device)
    assert backbone(images).shape == (2, backbone.out_features)
    assert [tuple(one.shape) for one in backbone.feature_maps(images)] == [
        (2, channels, math.ceil(64 / stride), math.ceil(96 / stride))
        for channels, stride in zip(backbone.channels, backbone.strides, strict=True)
    ]
    assert list(backbone.strides) == sorted(set(backbone.strides))
    staged = [
        parameter
        for stage in backbone.stages()
        for part in stage
        for parameter in (part.parameters() if isinstance(part, nn.Module) else [part])
    ]
    assert set(staged) == set(backbone.parameters())
    assert json.loads(json.dumps(backbone.spec)) == backbone.spec


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_registered_backbone_states_its_shapes(name):
    with torch.device("meta"), torch.no_grad():
        check_shapes(build_backbone(name).eval(), "meta")


def test_shapes_gradients_and_rebuilding(small, images):
    backbone = copy.deepcopy(small)
    check_shapes(backbone, "cpu")
    twin = build_backbone(backbone.spec).eval()
    twin.load_state_dict(backbone.state_dict())
    assert torch.equal(twin(images), backbone(images))
    with torch.autocast("cpu"):
        backbone.train()(images).float().square().sum().backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in backbone.parameters())


def test_the_inference_copy_is_equal_and_leaves_the_original(small, images):
    before = copy.deepcopy(small.state_dict())
    fused = for_inference(small)
    torch.testing.assert_close(fused(images), small(images), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(small.state_dict(), before, atol=0, rtol=0)
    if small.spec["type"] != "timm":
        assert not any("running_mean" in key for key in fused.state_dict())


@given(st.integers(1, 3), st.integers(1, 3), st.integers(1, 2), st.booleans(), st.booleans())
def test_skipping_padding_changes_no_value_or_gradient(height, width, stride, bias, channels_last):
    torch.manual_seed(0)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    plain = nn.Conv2d(3, 5, 3, stride, 1, bias=bias).to(memory_format=layout)
    fast = copy.deepcopy(plain)
    skip_padding(fast)
    assert isinstance(fast, SmallMapConv2d)
    x = torch.randn(8, 3, height, width).contiguous(memory_format=layout).requires_grad_()
    ours, theirs = (
        (conv(x), *torch.autograd.grad(conv(x).square().sum(), [x, *conv.parameters()]))
        for conv in (fast, plain)
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-5)


@given(st.integers(1, 5), st.integers(1, 5), st.integers(1, 2), st.booleans())
def test_few_cells_in_bfloat16_give_the_convolutions_gradients(height, width, stride, bias):
    torch.manual_seed(0)
    plain = nn.Conv2d(64, 5, 3, stride, 1, bias=bias)
    skip_padding(fast := copy.deepcopy(plain))
    x = torch.randn(2, 64, height, width, requires_grad=True)
    with torch.autocast("cpu"):
        found = fast(x)
    assert "Convolution" not in found.grad_fn.name()
    ours, theirs = (
        (y.float(), *torch.autograd.grad(y.float().square().sum(), [x, *conv.parameters()]))
        for y, conv in ((found, fast), (plain(x), plain))
    )
    for own, expected in zip(ours, theirs):
        torch.testing.assert_close(own, expected, atol=0.03 * expected.abs().max().item(), rtol=0)


@given(st.integers(1, 9), st.integers(1, 9), st.booleans())
def test_pooling_without_indices_is_torchs(height, width, channels_last):
    layout = torch.channels_last if channels_last else torch.contiguous_format
    x = torch.randn(2, 3, height, width).contiguous(memory_format=layout)
    expected = F.max_pool2d(x, 3, 2, 1)
    assert torch.equal(found := _pooled(x), expected)
    assert found.is_contiguous(memory_format=layout)


def test_a_norm_before_its_convolution_is_not_folded(disturb, images):
    from mmcv.cnn import ConvModule

    block = ConvModule(3, 3, 3, norm_cfg={"type": "BN"}, order=("norm", "act", "conv"))
    disturb(block)
    torch.testing.assert_close(for_inference(block)(images), block(images))


@pytest.mark.parametrize("name", ["resnet50", "resnext50_32x4d", "wide_resnet50_2"])
def test_resnets_have_the_keys_of_torchvision_and_timm(name):
    with torch.device("meta"):
        ours = build_backbone(name)
        peers = [torchvision.models.get_model(name), timm.create_model(name)]
    for peer in peers:
        theirs = {k: v.shape for k, v in peer.state_dict().items() if not k.startswith("fc.")}
        assert {k: v.shape for k, v in ours.state_dict().items()} == theirs


@pytest.mark.parametrize("size", [(8, 8), (9, 21), (33, 40)])
@pytest.mark.parametrize("spec", ["convnet", TINY_VIT])
def test_any_image_size(spec, size):
    backbone = build_backbone(spec)
    maps = backbone.feature_maps(torch.randn(2, 3, *size))
    assert maps[-1].shape[2:] == tuple(math.ceil(side / backbone.strides[-1]) for side in size)


@pytest.mark.parametrize(
    ("keys", "learning", "tracking"),
    [
        ({}, "ccccnnnn", 4),
        ({"frozen_stages": 1}, "cccnnn", 3),
        ({"frozen_stages": -1}, "", 0),
        ({"norm_eval": True}, "ccccnnnn", 0),
        ({"norm": "frozen"}, "cccc", 0),
    ],
)
def test_freezing_keeps_keys_and_survives_train_and_syncbn(keys, learning, tracking, images):
    plain = build_backbone("convnet").eval()
    backbone = build_backbone({"type": "convnet", **keys})
    backbone.load_state_dict(plain.state_dict())
    torch.testing.assert_close(backbone.eval()(images), plain(images))
    backbone = nn.SyncBatchNorm.convert_sync_batchnorm(backbone).train()
    backbone(images)
    weights = [k for k, p in backbone.named_parameters() if p.requires_grad and "weight" in k]
    assert "".join(sorted("c" if "conv" in key else "n" for key in weights)) == learning
    means = [value for key, value in backbone.state_dict().items() if "running_mean" in key]
    assert sum(bool(mean.any()) for mean in means) == tracking


def test_frozen_timm_norms_keep_their_activation(disturb, images):
    plain = disturb(build_backbone(SMALL["timm conv"]))
    frozen = build_backbone({**SMALL["timm conv"], "norm": "frozen", "frozen_stages": 1})
    frozen.load_state_dict(plain.state_dict())
    torch.testing.assert_close(frozen.train()(images), plain(images))
    assert not frozen.model.conv_stem.weight.requires_grad


def test_feature_maps_reach_every_parameter_when_distributed(monkeypatch, images):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    backbone = build_backbone(SMALL["timm conv"])
    backbone.feature_maps(images)[-1].sum().backward()
    assert all(p.grad is not None for p in backbone.parameters())
    assert not backbone.model.conv_head.weight.grad.any()


@given(st.integers(1, 37), st.tuples(st.integers(2, 40), st.integers(2, 40)), st.booleans())
def test_positions_resize_like_torch(side, grid, antialias):
    table = torch.randn(1, side * side, 3, generator=torch.Generator().manual_seed(side))
    picture = table.reshape(1, side, side, 3).permute(0, 3, 1, 2).double()
    expected = F.interpolate(picture, grid, mode="bicubic", antialias=antialias).flatten(2).mT
    resized = resize_positions(table, side, grid, antialias)
    torch.testing.assert_close(resized, expected.float(), atol=5e-5, rtol=0)


def test_kept_tokens_see_only_their_patches(images):
    vit = build_backbone(TINY_VIT)
    keep = torch.tensor([[9, 0], [1, 9]])
    changed = images.clone()
    changed[:, :, 16:] += 1
    assert torch.equal(vit.tokens(images, keep), vit.tokens(changed, keep))
    order = torch.arange(63, -1, -1).expand(2, -1)
    torch.testing.assert_close(vit.tokens(images, order)[:, 1:].flip(1), vit.tokens(images)[:, 1:])


@pytest.mark.parametrize("key", ["token_drop", "drop_path"])
def test_vit_drops_only_in_training(key, images):
    torch.manual_seed(0)
    vit, plain = build_backbone({**TINY_VIT, key: 0.5}), build_backbone(TINY_VIT)
    plain.load_state_dict(vit.state_dict())
    assert not torch.allclose(vit(images), plain(images))
    assert torch.equal(vit.eval()(images), plain(images))


@pytest.mark.filterwarnings("ignore")
def test_a_traced_vit_takes_other_sizes():
    vit = build_backbone({**TINY_VIT, "image_size": 32}).eval()
    traced = torch.jit.trace(vit, torch.randn(2, 3, 32, 32), check_trace=False)
    other = torch.randn(3, 3, 21, 50)
    torch.testing.assert_close(traced(other), vit(other))


def test_names():
    assert backbone_spec("resnet18") == {"type": "resnet18"}
    assert backbone_spec("timm:resnet18") == {"type": "timm", "name": "resnet18"}
    assert backbone_spec("efficientnet_b0") == {"type": "timm", "name": "efficientnet_b0"}


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("resnet_18", "Did you mean 'resnet18'"),
        ("timm:efficientnet_bo", "timm has no model"),
        ("timm:resnet18.a9_in1k", "timm has no weights"),
        ({"type": "resnet18", "stme": "small"}, "Did you mean 'stem'"),
        ({"type": "convnet", "frozen_stages": 5}, "has 4 stages"),
        ({"type": "convnet", "strides": [2]}, "for each layer"),
        ({"type": "convnet", "norm": "gn"}, "'bn' or 'frozen'"),
        ({**TINY_VIT, "heads": 3}, "multiple of its heads"),
    ],
)
def test_mistakes_are_explained(spec, message):
    with pytest.raises(SelfsupError, match=message):
        build_backbone(spec)


def test_sizes_that_a_backbone_cannot_take_are_explained():
    with torch.device("meta"):
        with pytest.raises(SelfsupError, match="at least 32 px"):
            build_backbone("convnext_tiny")(torch.zeros(1, 3, 16, 16))
        with pytest.raises(SelfsupError, match=r"built for images of \(224, 224\)"):
            build_backbone("timm:mixer_s32_224")(torch.zeros(1, 3, 64, 64))
