"""WEIGHTS in every form gives the features of the model that wrote it."""

import argparse
import functools
import json
import pickle
from collections import defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from mmengine.config import ConfigDict
from mmengine.logging import HistoryBuffer
from safetensors.torch import save_file
from torch import nn

from selfsup.api.export import export
from selfsup.errors import SelfsupError
from selfsup.models.build import build_backbone
from selfsup.storage.checkpoint import save_checkpoint
from selfsup.storage.preprocessing import Preprocessing
from selfsup.storage.weights import read_weights_file
from selfsup.weights import foreign, layouts, load
from selfsup.weights.load import load_backbone

CONVNET = {"type": "convnet", "widths": [4, 8]}


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def resnet(disturb):
    net = disturb(torchvision.models.resnet18())
    net.fc = nn.Identity()
    return net


@pytest.fixture(scope="module")
def vit(disturb):
    sizes = {"img_size": 64, "embed_dim": 128, "depth": 2, "num_heads": 2, "num_classes": 0}
    return disturb(timm.create_model("vit_tiny_patch16_224", **sizes))


@pytest.fixture
def checkpoint(tmp_path):
    def write(spec=CONVNET, state=None, **more):
        state = (
            prefixed("backbone.", build_backbone(CONVNET).state_dict()) if state is None else state
        )
        model = {"type": "SimCLR", "backbone": spec, "preprocessing": {"image_size": 16}, **more}
        save_checkpoint({"model": model, "state_dict": state}, tmp_path / "epoch_1.pth")
        return tmp_path / "epoch_1.pth"

    return write


def test_checkpoints_and_run_folders(checkpoint, disturb, images):
    trained = disturb(build_backbone(CONVNET))
    state = {**prefixed("backbone.", trained.state_dict()), "head.weight": torch.ones(1)}
    path = checkpoint({**CONVNET, "frozen_stages": -1}, state)
    for weights in (path, path.parent):
        backbone = load_backbone(weights)
        assert torch.equal(backbone(images), trained(images))
        assert (backbone.spec, backbone.preprocessing.image_size) == (CONVNET, 16)
        assert all(p.requires_grad for p in backbone.parameters())


def test_random_is_seeded_and_leaves_the_generator(images):
    first = load_backbone("random:convnet")
    torch.manual_seed(5)
    state = torch.get_rng_state()
    assert torch.equal(load_backbone("random:convnet")(images), first(images))
    assert torch.equal(torch.get_rng_state(), state)


WRAPPERS = {
    "torchvision": lambda main, other: {**main, "fc.weight": torch.ones(2, 2)},
    "moco v2": lambda main, other: {
        "arch": "resnet18",
        "state_dict": prefixed("module.encoder_k.", other) | prefixed("module.encoder_q.", main),
    },
    "moco v3": lambda main, other: {
        "state_dict": prefixed("module.momentum_encoder.", other)
        | prefixed("module.base_encoder.", main)
    },
    "dino": lambda main, other: {
        "student": prefixed("module.backbone.", other),
        "teacher": prefixed("backbone.", main),
    },
    "simsiam": lambda main, other: {"state_dict": prefixed("module.encoder.", main)},
    "openselfsup": lambda main, other: {
        "state_dict": prefixed("online_net.0.", main)
        | prefixed("target_net.0.", other)
        | prefixed("backbone.", main)
    },
    "mmselfsup": lambda main, other: {
        "state_dict": prefixed("backbone.", main) | prefixed("encoder_k.module.0.", other)
    },
    "lightly": lambda main, other: (
        prefixed("backbone_momentum.", other) | prefixed("backbone.", main)
    ),
    "lightly byol": lambda main, other: (
        prefixed("teacher_backbone.", other) | prefixed("backbone.", main)
    ),
    "lightly dino": lambda main, other: (
        prefixed("student_backbone.", other) | prefixed("teacher_backbone.", main)
    ),
    "compiled": lambda main, other: {"model": prefixed("_orig_mod.", main)},
}


@pytest.mark.parametrize("project", WRAPPERS)
def test_the_evaluated_copy_is_picked(project, resnet):
    main = resnet.state_dict()
    other = {**main, "conv1.weight": -main["conv1.weight"]}
    found = foreign.find_backbone(foreign.flatten(WRAPPERS[project](main, other)), "file")
    assert all(found.state[key] is value for key, value in main.items())
    assert foreign.infer_spec(found, "file") == {"type": "resnet18"}


def test_moco_v3_has_twelve_heads_in_mmselfsup_too(disturb, images, tmp_path):
    sizes = {"img_size": 64, "depth": 1, "num_heads": 12, "num_classes": 0}
    vit = disturb(timm.create_model("vit_small_patch16_224", **sizes))
    state = vit.state_dict()
    content = prefixed("backbone.", state) | prefixed("momentum_encoder.module.0.", state)
    torch.save(content, tmp_path / "a.pth")
    assert_same(load_backbone(tmp_path / "a.pth")(images), vit(images))
    home_made = prefixed("backbone.", state) | prefixed("momentum_encoder.", state)
    assert not foreign.find_backbone(home_made, "file").is_moco_v3
    (tmp_path / "a.pth.json").write_text('{"means": [0.5, 0.5, 0.5]}')
    with pytest.raises(SelfsupError, match="Did you mean 'mean'"):
        load_backbone(tmp_path / "a.pth")


def test_a_lightning_file_of_a_lightly_model(resnet, images, tmp_path):
    from lightning_fabric.utilities.data import AttributeDict

    model = nn.Module()
    model.backbone = nn.Sequential(*list(resnet.children())[:-1])
    model.projection_head = nn.Linear(512, 4)
    settings = AttributeDict(root=Path("data"), lr=np.float32(0.1))
    torch.save(
        {"state_dict": model.state_dict(), "hyper_parameters": settings}, tmp_path / "a.ckpt"
    )
    assert_same(load_backbone(tmp_path / "a.ckpt")(images), resnet(images))


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_objects_beside_the_weights(zipped, vit, images, tmp_path):
    content = {
        "meta": {"seed": np.int64(3), "cfg": ConfigDict(model={"depth": 2}), "seen": deque([1])},
        "message_hub": {"log_scalars": {"loss": HistoryBuffer([1.0, 2.0], [1, 1])}},
        "args": argparse.Namespace(lr=np.ones(3), counts=defaultdict(list, a=[1])),
        "state_dict": prefixed("backbone.", vit.state_dict()),
    }
    torch.save(content, tmp_path / "a.pth", _use_new_zipfile_serialization=zipped)
    assert_same(load_backbone(tmp_path / "a.pth")(images), vit(images))


@pytest.mark.parametrize(
    "name", ["resnet34", "resnet101", "resnext50_32x4d", "resnext101_32x8d", "convnext_small"]
)
def test_the_architecture_is_told_from_the_keys(name):
    with torch.device("meta"):
        peers = [torchvision.models.get_model(name), timm.create_model(name)]
    for peer in peers:
        found = foreign.find_backbone(peer.state_dict(), "file")
        assert foreign.infer_spec(found, "file") == {"type": name}


def test_safetensors_and_half_precision(vit, images, tmp_path):
    path = tmp_path / "weights.safetensors"
    save_file({key: value.half() for key, value in vit.state_dict().items()}, path)
    torch.testing.assert_close(load_backbone(path)(images), vit(images), atol=0.02, rtol=0)
    with pytest.raises(SelfsupError, match=r"extension must say what it is: \.safetensors"):
        load_backbone(path.rename(tmp_path / "weights"))


def test_a_native_export_opens_under_detectron2s_extension(images, tmp_path):
    path = export("random:convnet", tmp_path / "a.pkl")
    assert_same(load_backbone(path)(images), load_backbone("random:convnet")(images))


def test_a_torchvision_vit(disturb, images, tmp_path):
    peer = disturb(torchvision.models.VisionTransformer(64, 16, 2, 1, 64, 96))
    torch.save(peer.state_dict(), tmp_path / "a.pth")
    peer.heads = nn.Identity()
    assert_same(load_backbone(tmp_path / "a.pth")(images), peer(images))


def test_a_sidecar_states_what_keys_cannot(images, tmp_path):
    peer = timm.create_model("test_efficientnet").eval()
    torch.save(peer.state_dict(), tmp_path / "a.pth")
    with pytest.raises(SelfsupError, match="holds no backbone"):
        load_backbone(tmp_path / "a.pth")
    sidecar = {"backbone": "timm:test_efficientnet", "image_size": 64, "mean": [0.5] * 3}
    (tmp_path / "a.pth.json").write_text(json.dumps(sidecar))
    backbone = load_backbone(tmp_path / "a.pth")
    assert_same(backbone(images), peer.forward_head(peer.forward_features(images), pre_logits=True))
    assert backbone.preprocessing == Preprocessing(image_size=64, mean=(0.5,) * 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.pop("blocks.1.mlp.fc2.bias"), "Missing: blocks.1.mlp.fc2.bias"),
        (lambda s: s.pop("pos_embed"), "lacks pos_embed"),
        (lambda s: s.update(dist_token=torch.ones(1)), "Unexpected: dist_token"),
        (lambda s: s.update({"norm.bias": torch.ones(3)}), r"norm.bias is \(3,\), not \(128,\)"),
        (lambda s: s.update(pos_embed=torch.ones(1, 15, 128)), "square grid"),
        (lambda s: s.update(prefixed("b.", {k: -v for k, v in s.items()})), "different backbones"),
        (lambda s: s.clear(), "holds no backbone"),
    ],
)
def test_keys_that_do_not_match_are_an_error(change, message, vit, tmp_path):
    state = dict(vit.state_dict())
    change(state)
    torch.save(state, tmp_path / "a.pth")
    with pytest.raises(SelfsupError, match=message):
        load_backbone(tmp_path / "a.pth")


def test_a_resnet_with_a_stage_missing_is_an_error(resnet, monkeypatch):
    state = {k: v for k, v in resnet.state_dict().items() if not k.startswith("layer4")}
    monkeypatch.setattr(load, "read_weights_file", lambda path: state)
    with pytest.raises(SelfsupError, match=r"Missing: layer4.0.conv1.weight.* and 17 more"):
        load_backbone(__file__)


class Payload:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("zipped", [True, False])
def test_a_file_runs_no_code(zipped, vit, images, tmp_path):
    import os

    mark = tmp_path / "ran"
    save = functools.partial(torch.save, _use_new_zipfile_serialization=zipped)
    save({"model": vit.state_dict(), "x": Payload(open, str(mark), "w")}, tmp_path / "a.pth")
    assert_same(load_backbone(tmp_path / "a.pth")(images), vit(images))
    save({"x": Payload(os.mkdir, str(mark))}, tmp_path / "b.pth")
    (tmp_path / "c.pkl").write_bytes(pickle.dumps({"model": Payload(open, str(mark), "w")}))
    for name in ("b.pth", "c.pkl"):
        with pytest.raises(SelfsupError, match="could run code"):
            load_backbone(tmp_path / name)
    assert not mark.exists()
    with pytest.raises(pickle.UnpicklingError):  # the stand-ins are gone again
        torch.load(tmp_path / "a.pth", weights_only=True)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"type": "os.mkdir", "path": "ran"}, "Unknown backbone 'os.mkdir'.*--import FILE"),
        ({"type": "timm", "name": "local-dir:."}, "timm has no model"),
        ({"type": "timm", "name": "test_vit", "checkpoint_path": "a.pth"}, "Unknown key"),
        ({"type": "timm", "name": "test_vit", "pretrained_cfg": {"file": "a"}}, "Unknown key"),
        ({"type": "convnet", "widths": "wide"}, "Cannot build the backbone"),
        ({"widths": [4]}, "does not name"),
        (None, "holds no backbone"),
    ],
)
def test_a_spec_in_a_file_only_shapes_registered_types(spec, message, checkpoint):
    with pytest.raises(SelfsupError, match=message):
        load_backbone(checkpoint(spec))


def test_mistakes_are_explained(checkpoint, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "lfs.pth").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "cut.pth").write_bytes(checkpoint().read_bytes()[:2000])
    for weights, message in [
        ("resnet18", "No such file or folder"),
        ("random:", "lacks a name"),
        ("random:resnet19", "Did you mean"),
        ("hf:not a name", "Cannot fetch"),
        (tmp_path / "empty", "holds no checkpoint"),
        (tmp_path / "lfs.pth", "Git LFS"),
        (tmp_path / "cut.pth", "damaged"),
    ]:
        with pytest.raises(SelfsupError, match=message):
            load_backbone(weights)
    with pytest.raises(SelfsupError, match="holds no backbone"):
        load_backbone(checkpoint(state={"head.weight": torch.ones(1)}))
    with pytest.raises(SelfsupError, match="0 to 1 scale"):
        load_backbone(checkpoint(preprocessing={"mean": [124, 116, 104]}))


@given(st.binary(max_size=40), st.sampled_from(["a.pth", "a.pkl"]))
def test_junk_is_a_plain_error(tmp_path, junk, name):
    (tmp_path / name).write_bytes(junk)
    with pytest.raises(SelfsupError):
        load_backbone(tmp_path / name)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_numpy_pickles(protocol, tmp_path):
    arrays = {"a": np.arange(6, dtype=np.float32).reshape(2, 3), "b": np.eye(3, 2, order="F")}
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"model": arrays}, protocol))
    expected = {key: torch.tensor(array) for key, array in arrays.items()}
    torch.testing.assert_close(read_weights_file(tmp_path / "a.pkl"), expected)


def test_openmmlab_vit_names():
    theirs = ["layers.11.ffn.layers.0.0.weight", "layers.1.attn.qkv.bias", "ln1.bias"]
    ours = ["blocks.11.mlp.fc1.weight", "blocks.1.attn.qkv.bias", "norm.bias"]
    assert list(layouts.to_ours(dict.fromkeys(theirs), layouts.VIT_OPENMMLAB)) == ours


@pytest.mark.parametrize("kind", ["Dinov2", "ViT"])
def test_a_transformers_folder(kind, disturb, images, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = getattr(transformers, f"{kind}Config")(**sizes, patch_size=8, image_size=80)
    peer = disturb(getattr(transformers, f"{kind}Model")(config))
    peer.save_pretrained(tmp_path)
    expected = peer(images, interpolate_pos_encoding=True).last_hidden_state
    assert_same(load_backbone(tmp_path).tokens(images), expected)


@pytest.mark.hub
def test_pretrained_timm_resnet_is_our_resnet(images):
    peer = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    for weights in ("timm:resnet18.a1_in1k", "hf:timm/resnet18.a1_in1k"):
        backbone = load_backbone(weights)
        assert backbone.spec == {"type": "resnet18"}
        assert backbone.preprocessing == Preprocessing(crop_ratio=0.95)
        assert_same(backbone(images), peer(images))


@pytest.mark.hub
@torch.no_grad()
def test_pretrained_dinov2_equals_transformers():
    transformers = pytest.importorskip("transformers")
    peer = transformers.Dinov2Model.from_pretrained("facebook/dinov2-small")
    backbone = load_backbone("hf:facebook/dinov2-small")
    assert backbone.preprocessing == Preprocessing()
    images = torch.randn(1, 3, 56, 98, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(backbone(images), peer(images).pooler_output, atol=1e-3, rtol=0)
