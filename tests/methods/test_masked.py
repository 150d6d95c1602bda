"""The masks of iBOT and I-JEPA, and the masked methods on ViTs of every kind."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from selfsup.errors import SelfsupError
from selfsup.methods.ibot import draw_masks
from selfsup.methods.swav import sinkhorn
from tests.methods.tiny import MASKED, VIT, build, gradients, views

TIMM = dict(type="timm", embed_dim=32, depth=1, num_heads=2, patch_size=4, img_size=16)
VITS = {
    "registers and rotary positions": dict(VIT, registers=2, rope=100),
    "timm's, with registers": dict(TIMM, name="vit_small_patch14_reg4_dinov2"),
    "timm's, without a class token": dict(TIMM, name="vit_base_patch16_gap_224"),
    "five channels": dict(VIT, in_channels=5),
}


@pytest.mark.parametrize("name", MASKED)
@pytest.mark.parametrize("kind", VITS)
def test_any_vit_learns_in_every_weight(name, kind):
    model = build(name, backbone=VITS[kind])
    bands = [0, 1, 2, 0, 1][: model.backbone.in_channels]
    found = gradients(model, model.loss([view[:, bands] for view in views(name, 4)])["loss"])
    assert all(g.isfinite().all() for g in found.values())
    assert all(g.any() for key, g in found.items() if key.startswith("backbone."))


@settings(max_examples=30, deadline=None)
@given(count=st.integers(1, 9), rows=st.integers(1, 8), columns=st.integers(1, 8))
def test_the_list_of_hidden_patches_is_the_mask(count, rows, columns):
    masks = draw_masks(count, (rows, columns), 0.5, (0.1, 0.5), torch.device("cpu"))
    listed = sorted(map(list, zip(masks.view.tolist(), masks.patch.tolist())))
    assert listed and listed == masks.hidden.nonzero().tolist()
    assert masks.weight.sum() == pytest.approx(masks.hidden.any(1).sum().item())


def test_half_the_views_hide_a_tenth_to_a_half_in_blocks():
    torch.manual_seed(0)
    hidden = draw_masks(512, (14, 14), 0.5, (0.1, 0.5), torch.device("cpu")).hidden.float()
    hidden = hidden[hidden.any(1)].view(-1, 14, 14)
    shares = hidden.mean((1, 2))
    assert len(hidden) == pytest.approx(512, abs=2)
    assert [shares.min(), shares.mean(), shares.max()] == pytest.approx([0.1, 0.3, 0.5], abs=0.015)
    # Scattered patches would have a hidden neighbour a third of the time.
    assert (hidden[:, 1:] * hidden[:, :-1]).sum() / hidden[:, 1:].sum() > 0.75
    assert hidden.mean(0).min() > 0


def test_ijepa_predicts_blocks_that_its_context_never_shows():
    context, targets = build("IJEPA").draw(torch.zeros(256, 3, 56, 56))
    assert context.shape == (256, 49) and targets.shape == (256, 4, 34)
    for seen, blocks in zip(context.tolist(), targets.flatten(1).tolist()):
        assert len({*seen}) == 49 and not {*seen} & {*blocks}
    height, width = (1 + one.amax(2) - one.amin(2) for one in (targets // 14, targets % 14))
    assert (height * width <= 34 + 14).all()
    assert {*targets.flatten().tolist()} == {*context.flatten().tolist()} == {*range(196)}


def test_a_process_with_no_hidden_patch_has_no_targets():
    assert sinkhorn(torch.zeros(0, 5), 0.07, 3, spread=True).shape == (0, 5)


def test_dinov2_rates_fall_towards_the_input():
    model = build("DINOv2", backbone=dict(VIT, depth=2), layer_decay=0.5)
    names = ["projector.0.weight", *(f"backbone.blocks.{i}.norm1.bias" for i in (1, 0))]
    names += ["backbone.pos_embed", "mask_token"]
    assert [model.rate_factor(name) for name in names] == [1, 0.5, 0.25, 0.125, 0.125]


def test_the_gram_anchor_is_the_loaded_weights_and_stays():
    model = build("DINOv2", gram_weight=1.0, backbone=dict(VIT, depth=2, drop_path=0.5)).train()
    with pytest.raises(SelfsupError, match="needs --weights"):
        model.before_training()
    with torch.no_grad():
        start = model.backbone.cls_token.add_(1).clone()
        model.after_loading_weights()
        model.backbone.cls_token.add_(1)
        model.after_step()
    model.before_training()
    assert torch.equal(model.anchor.cls_token, start) and not model.anchor.training
