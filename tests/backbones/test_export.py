"""Exports load strictly in the library they are for, and open again as WEIGHTS."""

import json
import pickle
import runpy
import sys
from pathlib import Path

import pytest
import timm
import torch
import torchvision
import yaml
from mmengine import Config
from torch import nn

from selfsup.api.export import export
from selfsup.cli.main import main
from selfsup.errors import SelfsupError
from selfsup.models.build import build_backbone
from selfsup.storage.checkpoint import save_checkpoint
from selfsup.storage.preprocessing import Preprocessing
from selfsup.weights.exporters.classification import to_timm, to_torchvision
from selfsup.weights.load import load_backbone

PREPROCESSING = Preprocessing(64, 1.0, (0.6, 0.5, 0.4), (0.2, 0.25, 0.3))
VIT = {"type": "vit_tiny", "dim": 16, "depth": 2, "heads": 2, "patch_size": 8}
SPECS = {
    "convnet": {"type": "convnet", "widths": [4, 8]},
    "resnet": {"type": "resnet18"},
    "vit": VIT,
    "mae": {**VIT, "pool": "mean", "mlp_ratio": 2},
    "dinov2": {**VIT, "layer_scale": 0.5, "antialias": False},
    "timm": {"type": "timm", "name": "test_vit"},
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, disturb):
    """For each kind, a backbone and its checkpoint."""
    folder, made = tmp_path_factory.mktemp("trained"), {}
    for kind, spec in SPECS.items():
        backbone = disturb(build_backbone(spec))
        model = {"backbone": spec, "preprocessing": PREPROCESSING.to_dict()}
        state = backbone.state_dict(prefix="backbone.")
        save_checkpoint({"model": model, "state_dict": state}, folder / f"{kind}.pth")
        made[kind] = backbone, folder / f"{kind}.pth"
    return made


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def assert_reopens(out, backbone, images):
    reopened = load_backbone(out)
    assert_same(reopened(images), backbone(images))
    assert reopened.preprocessing == PREPROCESSING


def sidecar(out):
    return json.loads(Path(f"{out}.json").read_text())


@pytest.mark.parametrize("name", ["w.pth", "w.safetensors"])
@pytest.mark.parametrize("kind", ["convnet", "mae", "timm"])
def test_native(kind, name, trained, images, tmp_path):
    backbone, checkpoint = trained[kind]
    assert main(["export", str(checkpoint), str(tmp_path / name)]) == 0
    assert_reopens(tmp_path / name, backbone, images)
    assert sidecar(tmp_path / name).items() >= PREPROCESSING.to_dict().items()


def test_the_extract_tool(trained, images, tmp_path, monkeypatch):
    backbone, checkpoint = trained["convnet"]
    tool = Path(__file__).parents[2] / "tools" / "extract_backbone_weights.py"
    monkeypatch.setattr(sys, "argv", [tool.name, str(checkpoint), str(tmp_path / "w.pth")])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(tool), run_name="__main__")
    state = torch.load(tmp_path / "w.pth", weights_only=True)["state_dict"]
    torch.testing.assert_close(state, backbone.state_dict(), atol=0, rtol=0)
    (tmp_path / "w.pth.json").unlink()
    assert_reopens(tmp_path / "w.pth", backbone, images)


def test_torchvision_resnet(trained, images, tmp_path):
    backbone, checkpoint = trained["resnet"]
    out = export(checkpoint, tmp_path / "w.pth", "torchvision")
    peer = torchvision.models.get_model(sidecar(out)["architecture"]).eval()
    peer.fc = nn.Identity()
    peer.load_state_dict(torch.load(out, weights_only=True))
    assert_same(peer(images), backbone(images))
    assert_reopens(out, backbone, images)


@pytest.mark.parametrize("kind", ["vit", "mae", "dinov2", "timm"])
def test_timm(kind, trained, images, tmp_path):
    backbone, checkpoint = trained[kind]
    out = export(checkpoint, tmp_path / "w.pth", "timm")
    peer = timm.create_model(sidecar(out)["architecture"], **sidecar(out)["arguments"]).eval()
    peer.load_state_dict(torch.load(out, weights_only=True))
    assert_same(peer(images), backbone(images))
    assert_reopens(out, backbone, images)
    if kind != "dinov2":
        oblong = images[:, :, :21, :50]
        assert_same(peer(oblong), backbone(oblong))


@torch.no_grad()
def test_convnext_in_timm_and_torchvision(disturb, images):
    backbone = disturb(build_backbone("convnext_tiny"))
    for_timm, for_torchvision = to_timm(backbone), to_torchvision(backbone)
    with torch.device("meta"):
        in_timm = timm.create_model(for_timm.architecture, **for_timm.arguments)
        in_torchvision = torchvision.models.get_model(for_torchvision.architecture)
    in_torchvision.classifier[2] = nn.Identity()
    for peer, converted in [(in_timm, for_timm), (in_torchvision, for_torchvision)]:
        peer.load_state_dict(converted.state, assign=True)
        assert_same(peer.eval()(images), backbone(images))


def test_vit_base_has_the_keys_of_torchvision():
    with torch.device("meta"):
        peer = torchvision.models.vit_b_32(image_size=64)
        backbone = build_backbone({"type": "vit_base", "patch_size": 32, "image_size": 64})
    state = {key: torch.empty(value.shape) for key, value in backbone.state_dict().items()}
    backbone.load_state_dict(state, assign=True)
    backbone.preprocessing = PREPROCESSING
    converted = to_torchvision(backbone)
    assert (converted.architecture, converted.arguments) == ("vit_b_32", {"image_size": 64})
    peer.heads = nn.Identity()
    peer.load_state_dict(converted.state, assign=True)


# tests/frameworks/run.sh proves the next two in the frameworks themselves.
def test_detectron2(trained, images, tmp_path):
    backbone, checkpoint = trained["resnet"]
    out = export(checkpoint, tmp_path / "w.pkl", "detectron2")
    arrays = pickle.loads(out.read_bytes())["model"]
    shortcut = backbone.layer2[0].downsample[1].running_var
    assert arrays["res3.0.shortcut.norm.running_var"].tolist() == shortcut.tolist()
    config = yaml.safe_load(Path(f"{out}.yaml").read_text())
    model = config["MODEL"]
    assert (model["WEIGHTS"], config["INPUT"]["FORMAT"]) == (str(out), "RGB")
    assert model["PIXEL_MEAN"] == [153, 127.5, 102]
    resnets = {"DEPTH": 18, "RES2_OUT_CHANNELS": 64, "STRIDE_IN_1X1": False}
    assert model["RESNETS"].items() >= resnets.items()
    assert_reopens(out, backbone, images)


def test_mmdet(trained, images, tmp_path):
    backbone, checkpoint = trained["resnet"]
    out = export(checkpoint, tmp_path / "it's.pth", "mmdet")
    model = Config.fromfile(f"{out}.py").model
    assert (model.backbone.depth, model.backbone.init_cfg.checkpoint) == (18, str(out))
    assert model.neck.in_channels == [64, 128, 256, 512]
    assert model.data_preprocessor.bgr_to_rgb and model.data_preprocessor.std == [51, 63.75, 76.5]
    assert_reopens(out, backbone, images)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("random:convnet w.pth --format torchvision", "not convnet"),
        ("random:convnet w.pth --format timm", "not convnet"),
        ("random:convnet w.pth --format mmdet", "not convnet"),
        ("random:test_vit w.pth --format detectron2", "Use --format timm"),
        ("random:resnet18_small w.pth --format torchvision", "small stem"),
        ("random:resnet18 w.pth --format mmdet --recipe voc", "ResNet-50"),
        ("random:convnet w.pth --recipe voc", "is for --format mmdet or detectron2"),
        ("random:convnet w.pth --precision int8", "is for --format onnx"),
        ("random:convnet w.onnx --format native", "named like an ONNX model"),
        ("random:convnet .", "is a folder"),
    ],
)
def test_refusals_write_nothing(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["export", *arguments.split()]) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_newer_formats_ask_for_an_upgrade(tmp_path):
    out = export("random:convnet", tmp_path / "w.pth")
    torch.save({**torch.load(out, weights_only=True), "format_version": 99}, out)
    bare = export("random:convnet", tmp_path / "w.safetensors")
    Path(f"{bare}.json").write_text(json.dumps({**sidecar(bare), "format_version": 99}))
    for path in (out, bare):
        with pytest.raises(SelfsupError, match="Upgrade selfsup"):
            load_backbone(path)
