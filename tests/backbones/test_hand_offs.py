"""Exports give equal features in the user's library, and a step there moves them."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image

from selfsup.api.embed import embed
from selfsup.api.export import export
from selfsup.errors import SelfsupError
from selfsup.models.build import build_backbone
from selfsup.storage.export import save_native
from selfsup.storage.pixel_format import PixelFormat
from selfsup.storage.preprocessing import Preprocessing
from selfsup.weights.load import load_backbone

PREPROCESSING = Preprocessing(64, 0.8, (0.6, 0.5, 0.4), (0.2, 0.25, 0.3))
VIT = {"type": "vit_tiny", "dim": 24, "depth": 2, "heads": 2, "patch_size": 8}
SPECS = {
    "resnet": {"type": "resnet18"},
    "convnext": {"type": "convnext_tiny"},
    "vit": VIT,
    "dinov2": {**VIT, "layer_scale": 0.5, "antialias": False, "resize_offset": 0.1},
    "dinov2_with_registers": {**VIT, "registers": 2, "gated_mlp": True, "mlp_ratio": 8 / 3},
    "dinov3_vit": {**VIT, "registers": 2, "rope": 100, "gated_mlp": True},
}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture
def trained(tmp_path, disturb):
    def write(spec, preprocessing=PREPROCESSING):
        torch.manual_seed(0)
        backbone = disturb(build_backbone(spec))
        save_native(spec, backbone.state_dict(), preprocessing, tmp_path / "run.pth")
        return backbone, tmp_path / "run.pth"

    return write


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def assert_a_step_moves(module, loss):
    stem = next(p for p in module.parameters() if p.ndim == 4)
    before = stem.detach().clone()
    loss.backward()
    torch.optim.Adam([stem]).step()
    assert loss.isfinite() and not torch.equal(stem, before)


def run_snippet(containing, **names):
    """The block of docs/weights.md that has these words."""
    page = (Path(__file__).parents[2] / "docs" / "weights.md").read_text()
    (code,) = (c for c in re.findall(r"```python\n(.*?)```", page, re.S) if containing in c)
    exec(code, names)
    return names


@pytest.mark.parametrize("kind", SPECS)
def test_transformers_opens_the_folder(kind, trained, images, tmp_path):
    backbone, weights = trained(SPECS[kind])
    out = export(weights, tmp_path / "out", "transformers")
    peer, report = transformers.AutoModel.from_pretrained(out, output_loading_info=True)
    assert peer.config.model_type == kind and not any(report.values())
    features = peer(images).pooler_output.flatten(1)
    assert_same(features, backbone(images))
    assert_a_step_moves(peer, features[:, 0].sum())
    assert load_backbone(out).preprocessing == PREPROCESSING
    assert_same(load_backbone(out)(images), backbone(images))
    Path(f"{out}.json").unlink()  # as after an upload
    assert load_backbone(out).preprocessing == PREPROCESSING
    assert_same(load_backbone(out)(images), backbone(images))


def test_its_processor_prepares_an_image_as_we_do(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export(trained(VIT)[1], "backbone", "transformers")
    Path("photos").mkdir()
    coarse = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)
    image = Image.fromarray(coarse).resize((150, 100))
    image.save("photos/a.png")
    theirs = run_snippet("AutoImageProcessor", image=image)["features"]
    ours, _ = embed("run.pth", "photos", workers=0)
    np.testing.assert_allclose(theirs.detach(), ours, atol=0.02)


@pytest.mark.parametrize("kind", ["resnet", "dinov2"])
def test_as_the_backbone_of_a_transformers_detector(kind, trained, images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    backbone, weights = trained(SPECS[kind])
    export(weights, "backbone", "transformers")
    detector = run_snippet("DetrForObjectDetection")["detector"].eval()
    inside = next(m for m in detector.modules() if type(m).__name__.endswith("Backbone"))
    assert_same(inside(images).feature_maps[-1], backbone.feature_maps(images)[-1])
    labels = [dict(class_labels=torch.tensor([1]), boxes=torch.full((1, 4), 0.4))] * 2
    assert_a_step_moves(inside, detector.train()(images, labels=labels).loss)


def test_as_the_encoder_of_timm_and_of_a_unet(trained, images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    backbone, weights = trained(SPECS["resnet"])
    export(weights, "backbone.pth", "timm")
    classifier = run_snippet("reset_classifier")["model"].eval()
    assert_same(classifier.forward_features(images), backbone.feature_maps(images)[-1])
    assert_a_step_moves(classifier, classifier.train()(images)[:, 0].square().sum())
    pytest.importorskip("segmentation_models_pytorch")
    unet = run_snippet("smp.Unet")["unet"].eval()
    assert_same(unet.encoder(images)[-4:], backbone.feature_maps(images))
    assert_a_step_moves(unet.encoder, unet.train()(images).square().mean())


@pytest.mark.parametrize(
    "changes", [SPECS["dinov2_with_registers"], SPECS["dinov2"], {"fc_norm": True, "pool": "mean"}]
)
def test_newer_vits_in_timm(changes, trained, images, tmp_path):
    backbone, weights = trained({**VIT, **changes})
    out = export(weights, tmp_path / "w.pth", "timm")
    info = json.loads(Path(f"{out}.json").read_text())
    peer = timm.create_model(info["architecture"], **info["arguments"]).eval()
    peer.load_state_dict(torch.load(out))
    assert_same(peer(images), backbone(images))
    assert_same(load_backbone(out)(images), backbone(images))


def test_four_channels_travel_where_they_can(trained, tmp_path):
    expects = PREPROCESSING.with_pixels(PixelFormat(4, "uint16", (0, 4095)))
    backbone, weights = trained({**VIT, "in_channels": 4}, expects)
    images = torch.randn(1, 4, 64, 64)
    folder = export(weights, tmp_path / "folder", "transformers")
    peer = transformers.AutoModel.from_pretrained(folder)
    assert_same(peer(images).pooler_output, backbone(images))
    for out in (folder, export(weights, tmp_path / "w.pth", "timm")):
        assert load_backbone(out).preprocessing == expects
    with pytest.raises(SelfsupError, match="takes 3 channels"):
        export(weights, tmp_path / "w.pth", "torchvision")


def test_what_a_format_cannot_hold_is_refused_before_writing(trained, tmp_path):
    _, weights = trained({**VIT, "rope": 100, "fc_norm": True})
    for format, out, message in [
        ("transformers", "out", "shaped like ViT"),
        ("transformers", "run.pth", "a folder of its own"),
        ("timm", "out.pth", "rotary"),
        ("ultralytics", "out.pt", "--backbone ultralytics:yolo11n"),
    ]:
        with pytest.raises(SelfsupError, match=message):
            export(weights, tmp_path / out, format)
    assert list(tmp_path.iterdir()) == [weights]
