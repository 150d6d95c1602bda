from types import SimpleNamespace

import pytest
import torch

from selfsup.api.embed import embed
from selfsup.api.probe import probe
from selfsup.cli.main import parse
from selfsup.data.targets.detections import category_ids_in
from selfsup.deploy.loading import open_model
from selfsup.errors import SelfsupError
from selfsup.models.build import build_backbone
from selfsup.registry import MODELS
from selfsup.storage.atomic import write_json
from tests.deploy import models
from tests.detection_sets import coco_set

VIT = dict(type="vit_tiny", patch_size=8, image_size=32, dim=32, depth=1, heads=1)
TIMM = dict(type="timm", name="test_vit", img_size=32)


@pytest.mark.parametrize(("method", "spec"), [("DenseCL", VIT), ("MAE", VIT), ("DenseCL", TIMM)])
def test_methods_that_train_patch_tokens_give_their_mean(method, spec):
    model = MODELS.build(dict(type=method, backbone=spec, preprocessing={"image_size": 32})).eval()
    rebuilt = build_backbone(model.backbone.spec).eval()
    rebuilt.load_state_dict(model.backbone.state_dict())
    images = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    for backbone in (model.backbone, rebuilt):
        torch.testing.assert_close(backbone(images), backbone.feature_maps(images)[-1].mean((2, 3)))


def test_an_onnx_backbone_s_options(tmp_path):
    images = models.colour_folders(tmp_path / "images") / "val"
    free = models.channel_means(tmp_path / "free.onnx", ("n", 3, "h", "w"))
    assert embed(free, images, image_size=24, workers=0)[0].shape == (9, 3)
    with pytest.raises(SelfsupError, match="fixed at"):
        embed(models.channel_means(tmp_path / "fixed.onnx"), images, image_size=24)
    with pytest.raises(SelfsupError, match="id is a number"):
        embed(free, images, device="cuda:x")
    with pytest.raises(SelfsupError, match="BoxKNN needs feature maps"):
        probe(free, coco_set(tmp_path / "boxes", train=4), evaluators=["BoxKNN"])


def test_a_dynamic_onnx_detector_takes_an_image_size(tmp_path):
    shape = ("n", 3, "h", "w")
    path = models.detr(tmp_path / "m.onnx", ("dets", "labels"), [[0.5] * 4], [[1, 0]], shape)
    assert open_model(path, image_size=48).preprocessing.image_size == 48


@pytest.mark.parametrize("name", ["timm:resnet18", "hf:owner/name", "random:resnet18"])
def test_a_backbone_s_name_is_no_missing_file(name):
    with pytest.raises(SelfsupError, match=r"is a backbone.*selfsup probe"):
        open_model(name)


def test_a_class_that_the_set_lacks_never_takes_one_of_its_ids():
    truth = SimpleNamespace(classes=("cat", "dog"), category_ids=(1, 2))
    assert category_ids_in(truth, ("ant", "dog", "bee"), (1, 3, 7)) == (8, 2, 7)


def test_transfer_keeps_repeated_options():
    words = ["w", "--data", "d", "--cfg-options", "a=1", "--cfg-options", "b=2"]
    assert parse("transfer", words).cfg_options == {"a": 1, "b": 2}


def test_a_folder_is_no_file_to_write():
    with pytest.raises(SelfsupError, match="it is a folder"):
        write_json(".", {})
