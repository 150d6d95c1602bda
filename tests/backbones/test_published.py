"""Checkpoints as other libraries write them give those libraries' features, or are named."""

import json
import pickle
import re
from unittest import mock

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from torch import nn
from torch.distributed import checkpoint as distributed_checkpoint
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.nn import functional as F

from selfsup.errors import SelfsupError
from selfsup.storage.array_pickle import unpickle
from selfsup.weights import load
from selfsup.weights.load import load_backbone

SIZES = dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, image_size=32)
TIMM = dict(img_size=32, patch_size=16, embed_dim=64, depth=4, num_heads=1, num_classes=0)


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def saved(content, folder, **sidecar):
    torch.save(content, folder / "w.pth")
    if sidecar:
        (folder / "w.pth.json").write_text(json.dumps(sidecar))
    return folder / "w.pth"


def test_the_padding_of_a_small_stem(disturb, images, tmp_path):
    net = torchvision.models.resnet18()
    net.conv1, net.maxpool = nn.Conv2d(3, 64, 3, padding=2, bias=False), nn.Identity()
    net.fc, images = nn.Identity(), images[..., :8, :8]
    state = disturb(net).state_dict(prefix="backbone.")
    solo_learn = {"state_dict": {**state, "classifier.weight": torch.zeros(10, 512)}}
    assert_same(load_backbone(saved(solo_learn, tmp_path))(images), net(images))
    with mock.patch.object(load.logger, "info") as said:
        load_backbone(saved(state, tmp_path))
    assert '{"backbone": {"stem_padding": 1}}, which is assumed' in said.call_args[0][0]
    stated = saved(state, tmp_path, backbone={"stem_padding": 2})
    assert_same(load_backbone(stated)(images), net(images))


def test_dinov2s_own_chunks_and_way_of_resizing(disturb, images, tmp_path):
    peer = disturb(timm.models.VisionTransformer(**TIMM, init_values=1.0))
    peer.pos_embed.data.normal_()
    state = {
        re.sub(r"^blocks\.(\d+)", lambda m: f"blocks.{int(m[1]) // 2}.{m[1]}", key): value
        for key, value in {**peer.state_dict(), "mask_token": torch.zeros(1, 64)}.items()
    }
    ours = load_backbone(saved({"teacher": {"backbone": state}}, tmp_path))
    assert_same(ours(images[..., :32, :32]), peer(images[..., :32, :32]))
    table = peer.pos_embed[:, 1:].mT.unflatten(2, (2, 2))
    resized = F.interpolate(table, scale_factor=(4.1 / 2, 3.1 / 2), mode="bicubic")
    assert_same(ours.positions((4, 3))[:, 1:], resized.flatten(2).mT)


@pytest.mark.parametrize(
    "options",
    [
        dict(global_pool="avg"),
        dict(reg_tokens=4, no_embed_class=True, init_values=1.0),
        dict(mlp_layer=timm.layers.SwiGLUPacked, act_layer=nn.SiLU, mlp_ratio=5),
    ],
    ids=["fc_norm", "registers", "gated"],
)
def test_timms_vits(options, disturb, images, tmp_path):
    peer = disturb(timm.models.VisionTransformer(**TIMM, **options, dynamic_img_size=True))
    assert_same(load_backbone(saved({"model": peer.state_dict()}, tmp_path))(images), peer(images))


def test_dinov2s_own_names_for_registers_and_gates(disturb, images, tmp_path):
    shape = dict(TIMM, patch_size=14, img_size=28, mlp_ratio=4, dynamic_img_size=True)
    peer = disturb(timm.create_model("vit_giant_patch14_reg4_dinov2", **shape))
    state = {k.replace("fc1", "w12").replace("fc2", "w3"): v for k, v in peer.state_dict().items()}
    state["register_tokens"], place = state.pop("reg_token"), torch.randn(1, 1, 64)
    state["pos_embed"] = torch.cat([place, state["pos_embed"]], 1)
    state |= {"cls_token": state["cls_token"] - place, "mask_token": torch.zeros(1, 64)}
    images = images[..., :56, :42]
    assert_same(load_backbone(saved(state, tmp_path))(images), peer(images))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Dinov2", dict(use_swiglu_ffn=True)),
        ("Dinov2WithRegisters", {}),
        ("DINOv3ViT", dict(num_register_tokens=4, intermediate_size=64)),
        ("DINOv3ViT", dict(use_gated_mlp=True, hidden_act="silu", rope_theta=50.0)),
    ],
)
def test_transformers_vits(kind, options, disturb, images, tmp_path):
    config = getattr(transformers, f"{kind}Config")(
        **SIZES, patch_size=8, initializer_range=0.2, **options
    )
    peer = disturb(transformers.AutoModel.from_config(config))
    peer.save_pretrained(tmp_path, max_shard_size="50KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    ours = load_backbone(tmp_path)
    for some in (images[..., :48], images[..., :24, :16]):
        assert_same(ours.tokens(some), peer(some).last_hidden_state)
    assert ours.preprocessing.image_size == 32


@torch.no_grad()
def test_dinov3s_convnext(disturb, images, tmp_path):
    peer = disturb(transformers.AutoModel.from_config(transformers.DINOv3ConvNextConfig()))
    peer.save_pretrained(tmp_path)
    assert_same(load_backbone(tmp_path)(images), peer(images).pooler_output)


@pytest.mark.parametrize(
    "options",
    [{}, dict(do_normalize=False), dict(do_rescale=False), dict(rescale_factor=1 / 127.5)],
)
def test_images_are_scaled_as_by_the_repositorys_processor(options, tmp_path):
    transformers.ViTModel(transformers.ViTConfig(**SIZES)).save_pretrained(tmp_path)
    processor = transformers.ViTImageProcessor(size=dict(height=16, width=16), **options)
    processor.save_pretrained(tmp_path)
    pixels = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
    expects = load_backbone(tmp_path).preprocessing
    theirs = processor(Image.fromarray(pixels), return_tensors="pt").pixel_values
    assert_same(expects.normalize(torch.from_numpy(pixels).permute(2, 0, 1)[None]), theirs)
    assert (expects.image_size, expects.crop_ratio) == (16, 1)


def test_other_channels_need_their_scale_stated(disturb, tmp_path):
    peer = disturb(timm.models.VisionTransformer(**TIMM, in_chans=4))
    with pytest.raises(SelfsupError, match="takes 4 channels"):
        load_backbone(saved(peer.state_dict(), tmp_path))
    pixels = {"channels": 4, "dtype": "uint16", "value_range": [0, 10000]}
    ours = load_backbone(saved(peer.state_dict(), tmp_path, mean=0.2, std=0.1, pixels=pixels))
    images = torch.randn(1, 4, 32, 32)
    assert_same(ours(images), peer(images))


@pytest.mark.filterwarnings("ignore")
def test_a_distributed_checkpoint_is_named_with_a_remedy_that_works(images, tmp_path):
    peer, images = timm.models.VisionTransformer(**TIMM).eval(), images[..., :32, :32]
    distributed_checkpoint.save({"model": peer.state_dict()}, checkpoint_id=tmp_path / "d")
    with pytest.raises(SelfsupError, match="dcp_to_torch"):
        load_backbone(tmp_path / "d")
    dcp_to_torch_save(tmp_path / "d", tmp_path / "whole.pth")
    assert_same(load_backbone(tmp_path / "whole.pth")(images), peer(images))


@pytest.mark.filterwarnings("ignore")
def test_other_formats_are_named(tmp_path, monkeypatch):
    torch.jit.trace(nn.Linear(1, 1), torch.ones(1)).save(tmp_path / "clip.pt")
    np.savez(tmp_path / "vit.npz", a=np.ones(1))
    dinov3 = saved({"rope_embed.periods": torch.ones(1)}, tmp_path)
    for path, name in [("clip.pt", "TorchScript"), ("vit.npz", "numpy"), (dinov3, "DINOv3's own")]:
        with pytest.raises(SelfsupError, match=name):
            load_backbone(tmp_path / path)


def test_a_gated_repository_asks_for_a_login(monkeypatch):
    gated = huggingface_hub.errors.GatedRepoError("401", response=mock.MagicMock())
    monkeypatch.setattr(huggingface_hub, "snapshot_download", mock.Mock(side_effect=gated))
    with pytest.raises(SelfsupError, match="Log in"):
        load_backbone("hf:owner/name")


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_pickle_with_byte_strings(protocol, tmp_path):
    content = {b"data": np.arange(6, dtype=np.uint8).reshape(2, 3), b"names": [b"cat"]}
    (tmp_path / "batch").write_bytes(pickle.dumps(content, protocol))
    found = unpickle(tmp_path / "batch")
    assert (found["data"].tolist(), found["names"]) == ([[0, 1, 2], [3, 4, 5]], ["cat"])
