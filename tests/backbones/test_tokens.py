"""The token interface of our ViTs and timm's, and images that are not RGB."""

import pytest
import torch
from torch import nn

from selfsup import Backbone
from selfsup.errors import SelfsupError
from selfsup.models.build import build_backbone, is_vit, with_channels
from selfsup.registry import BACKBONES

OURS = {"type": "vit_tiny", "dim": 16, "depth": 2, "heads": 2, "patch_size": 16}
TIMM = {"type": "timm", "embed_dim": 32, "depth": 2, "num_heads": 2}
VITS = {
    "plain": OURS,
    "registers": {**OURS, "registers": 2, "pool": "mean", "fc_norm": True},
    "rotary": {**OURS, "registers": 2, "rope": 100, "gated_mlp": True},
    "timm": {**TIMM, "name": "vit_tiny_patch16_224"},
    "timm registers": {**TIMM, "name": "vit_small_patch14_reg4_dinov2", "img_size": 56},
    "timm without a class token": {**TIMM, "name": "vit_wee_patch16_reg1_gap_256"},
    "timm distilled": {**TIMM, "name": "deit_tiny_distilled_patch16_224"},
    "timm rotary": {**TIMM, "name": "vit_small_patch16_dinov3", "init_values": 1.0},
    "timm rotary and a table": {**TIMM, "name": "eva02_tiny_patch14_224"},
    "timm mixed rotary": {**TIMM, "name": "vit_small_patch16_rope_mixed_224", "init_values": 1.0},
}
ODD = torch.randn(2, 3, 40, 55, generator=torch.Generator().manual_seed(0))  # 3 x 4 patches


@pytest.fixture(scope="module", params=VITS)
def vit(request, disturb):
    torch.manual_seed(0)
    return disturb(build_backbone(VITS[request.param]))


def test_tokens_pool_to_the_feature_and_are_the_map(vit):
    tokens = vit.tokens(ODD)
    assert vit.has_tokens and vit.grid(ODD) == (3, 4)
    assert tokens.shape[1] == vit.prefix_tokens + 12
    torch.testing.assert_close(vit.pool_tokens(tokens), vit(ODD))
    patches = vit.feature_maps(ODD)[-1].flatten(2).mT
    torch.testing.assert_close(tokens[:, vit.prefix_tokens :], patches)


def test_kept_patches_keep_their_positions(vit):
    order = torch.stack([torch.randperm(12), torch.randperm(12)])
    shuffled, plain = (vit.tokens(ODD, keep)[:, vit.prefix_tokens :] for keep in (order, None))
    torch.testing.assert_close(shuffled, plain.take_along_dim(order[..., None], 1))


def test_dropped_and_masked_patches_are_not_seen(vit):
    changed = ODD.clone()
    changed[:, :, vit.strides[-1] :] += 1
    keep, mask = torch.tensor([[3, 0], [1, 2]]), (torch.arange(12) >= 4).expand(2, -1)
    assert torch.equal(vit.tokens(ODD, keep), vit.tokens(changed, keep))
    assert torch.equal(vit.tokens(ODD, mask=mask), vit.tokens(changed, mask=mask))
    token = torch.randn(vit.channels[-1], requires_grad=True)
    filled = vit.tokens(ODD, mask=mask, mask_token=token)
    assert torch.autograd.grad(filled[:, 0, 0].sum(), token)[0].any()
    assert torch.equal(vit.tokens(ODD, mask=mask & False, mask_token=token), vit.tokens(ODD))


def test_mean_pooling_is_rebuilt_from_the_spec(vit):
    pooled = build_backbone(vit.spec).eval()
    pooled.use_mean_pooling()
    twin = build_backbone(pooled.spec).eval()
    twin.load_state_dict(pooled.state_dict())
    assert torch.equal(twin(ODD), pooled(ODD))


def test_layers_are_the_stem_and_each_block(vit):
    layers = [
        {
            p
            for part in layer
            for p in (part.parameters() if isinstance(part, nn.Module) else [part])
        }
        for layer in vit.depth_groups()
    ]
    blocks = getattr(vit, "model", vit).blocks
    assert set().union(*layers) == set(vit.parameters())
    assert all(set(block.parameters()) <= layer for block, layer in zip(blocks, layers[1:]))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("spec", [VITS["rotary"], {**OURS, "resize_offset": 0.1}])
def test_a_trace_takes_other_sizes(spec):
    vit = build_backbone({**spec, "image_size": 32}).eval()
    traced = torch.jit.trace(vit, torch.randn(2, 3, 48, 48), check_trace=False)
    for images in (ODD, torch.randn(1, 3, 32, 32)):
        torch.testing.assert_close(traced(images), vit(images))


class Vitamin(Backbone):
    out_features, channels, strides = 4, (4,), (2,)

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 2, 2)

    def feature_maps(self, images):
        return [self.conv(images)]


def test_a_name_does_not_make_a_vit(monkeypatch):
    monkeypatch.setitem(BACKBONES.module_dict, "vitamin", Vitamin)
    assert is_vit(OURS)
    assert not any(is_vit({"type": name}) for name in ("vitamin", "resnet18", "timm"))
    assert not build_backbone("timm:test_efficientnet").has_tokens


@pytest.mark.parametrize(
    "spec", ["convnet", "resnet18", OURS, VITS["timm"], "timm:test_efficientnet", {"type": Vitamin}]
)
def test_rgb_weights_give_the_rgb_features_on_other_channels(spec, disturb, images, monkeypatch):
    monkeypatch.setitem(BACKBONES.module_dict, "Vitamin", Vitamin)
    rgb = disturb(build_backbone(spec))
    five, one = with_channels(rgb, 5), with_channels(rgb, 1)
    close = {"atol": 1e-4, "rtol": 1e-4}
    torch.testing.assert_close(five(torch.cat([images, images[:, :2]], 1)), rgb(images), **close)
    torch.testing.assert_close(one(images[:, :1]), rgb(images[:, [0, 0, 0]]), **close)
    assert build_backbone(five.spec).in_channels == five.spec["in_channels"] == 5


def test_channels_must_be_a_count():
    with pytest.raises(SelfsupError, match="in_channels is a count"):
        build_backbone({"type": "convnet", "in_channels": 0})
