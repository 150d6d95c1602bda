import copy

import numpy as np
import pytest
import torch
import torchvision
from torchvision.models.detection.backbone_utils import BackboneWithFPN

from selfsup.api.config import check, load_config
from selfsup.errors import SelfsupError
from selfsup.registry import MODELS
from selfsup.storage.recipes import recipes
from selfsup.tasks.detection.predictor import BoxPredictor
from selfsup.tasks.detection.task import DetectionTask
from tests.detection_sets import TINY_BACKBONE

SMALL_RCNN = dict(hidden=16, proposals=(20, 10), sampled=8, score_threshold=0.0)
KINDS = {
    "LightDetector": dict(score_threshold=0.0),
    "FCOS": dict(head_convs=1, score_threshold=0.0),
    "RetinaNet": dict(head_convs=1, score_threshold=0.0),
    "FasterRCNN": SMALL_RCNN,
    "MaskRCNN": dict(SMALL_RCNN, mask_convs=1),
}
VIT = dict(type="vit_tiny", depth=2, dim=24, heads=2, image_size=64)


def build(kind, backbone=TINY_BACKBONE, **options):
    torch.manual_seed(0)
    shared = dict(classes=["a", "b"], channels=32, preprocessing=dict(image_size=64))
    return MODELS.build(dict(type=kind, backbone=backbone, **{**shared, **KINDS[kind], **options}))


def batch(*counts):
    pixels = torch.randint(0, 256, (len(counts), 3, 50, 70), dtype=torch.uint8)
    boxes = torch.tensor([[4.0, 6, 36, 40], [30, 10, 60, 34]])
    masks = torch.ones(2, 50, 70, dtype=torch.uint8)
    labels = [dict(boxes=boxes[:n], labels=torch.arange(n), masks=masks[:n]) for n in counts]
    return dict(inputs=pixels, labels=labels)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("counts", [(2, 0), (0, 0)])
def test_images_without_boxes_give_a_finite_loss_and_every_gradient(kind, counts):
    model = build(kind)
    terms = model(**batch(*counts), mode="loss")
    loss = terms.pop("loss")
    loss.backward()
    assert loss > 0 and loss.item() == pytest.approx(sum(terms.values()).item())
    # DistributedDataParallel waits for a gradient of each parameter on each process.
    assert [n for n, p in model.named_parameters() if p.grad is None] == []
    assert all(p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("kind", KINDS)
def test_losses_and_boxes_stay_in_fp32_under_autocast(kind):
    model = build(kind)
    with torch.autocast("cpu", torch.bfloat16):
        terms = model(**batch(2, 1), mode="loss")
        found = model.eval()(batch(0)["inputs"], mode="predict")[0]
    assert {value.dtype for value in (*terms.values(), found["boxes"])} == {torch.float32}
    assert terms["loss"].isfinite()


@pytest.mark.parametrize(
    "backbone",
    [TINY_BACKBONE, dict(VIT, patch_size=16), dict(VIT, patch_size=14), dict(VIT, patch_size=8)],
)
def test_the_pyramid_has_its_strides_over_any_backbone(backbone):
    model = build("FasterRCNN", backbone)
    levels = model.pyramid_features(torch.randn(1, 3, 64, 128))
    assert [level.shape[1:] for level in levels] == [(32, 64 // s, 128 // s) for s in model.strides]
    model(**batch(2), mode="loss")["loss"].backward()
    assert [n for n, p in model.named_parameters() if p.grad is None] == []


@pytest.mark.parametrize("kind", ["FCOS", "FasterRCNN"])
def test_equal_to_torchvision_with_its_own_backbone_and_pyramid(kind):
    strides = (4, 8, 16, 32) if kind == "FCOS" else (4, 8, 16, 32, 64)
    model = build(kind, "resnet18", strides=strides).eval()
    body = torchvision.models.resnet18()
    body.load_state_dict(model.backbone.state_dict(), strict=False)
    layers = {f"layer{i + 1}": str(i) for i in range(4)}
    theirs = copy.deepcopy(model.network)
    theirs.backbone = BackboneWithFPN(body, layers, [64, 128, 256, 512], 32)
    theirs.backbone.fpn.load_state_dict(model.pyramid.fpn.state_dict())
    anchors = torchvision.models.detection.anchor_utils.AnchorGenerator
    if kind == "FCOS":
        theirs.backbone.fpn.extra_blocks = None
        theirs.anchor_generator = anchors([(s,) for s in strides], [(1.0,)] * 4)
    else:
        theirs.rpn.anchor_generator = anchors([(8 * s,) for s in strides], [(0.5, 1.0, 2.0)] * 5)
        theirs.roi_heads.box_roi_pool = torchvision.ops.MultiScaleRoIAlign(list("0123"), 7, 2)
    theirs.transform.min_size, theirs.transform.max_size = (60,), 128
    pixels = torch.randint(0, 256, (1, 3, 60, 128), dtype=torch.uint8)
    with torch.no_grad():
        ours, expected = model(pixels, mode="predict")[0], theirs.eval()([pixels[0] / 255])[0]
    assert len(ours["boxes"]) > 3
    torch.testing.assert_close(ours["boxes"][:4], expected["boxes"][:4], atol=1e-2, rtol=0)
    assert torch.equal(ours["labels"][:4], expected["labels"][:4] - int(kind != "FCOS"))


def test_a_result_does_not_depend_on_the_rest_of_its_batch():
    predictor = BoxPredictor(DetectionTask().load(build("MaskRCNN").eval()))
    generator = np.random.default_rng(0)
    wide, tall = (generator.integers(0, 256, s, np.uint8) for s in ((40, 150, 3), (90, 30, 3)))
    alone, together = predictor([wide])[0], predictor([tall, wide])[1]
    assert len(alone) and np.array_equal(alone.boxes, together.boxes)
    assert (alone.boxes <= [150, 40, 150, 40]).all() and alone.boxes[:, 2].max() > 64
    assert alone.masks[0]["size"] == [40, 150]


def test_standard_models_have_torchvisions_size():
    with torch.device("meta"):
        ours = MODELS.build(dict(type="MaskRCNN", backbone="resnet50", classes=["c"] * 90))
    published = torchvision.models.detection.MaskRCNN_ResNet50_FPN_Weights.COCO_V1.meta
    frozen_there = sum(p.numel() for p in ours.backbone.parameters() if p.ndim == 1)  # BatchNorm
    assert sum(p.numel() for p in ours.parameters()) - frozen_there == published["num_params"]


@pytest.mark.parametrize("name", [n for n, p in recipes().items() if p.parent.name == "detection"])
def test_recipes_build(name):
    config = load_config(name)
    check(config)
    with torch.device("meta"):
        model = MODELS.build({**config["model"], "classes": ["a"]})
    assert name in ("detr", "detect") or config["data"]["image_size"] >= 512
    assert model.has_masks == config["train_dataloader"]["dataset"].get("masks", False)


def test_mistakes():
    with pytest.raises(SelfsupError, match="powers of two"):
        build("FCOS", strides=(8, 32))
    with pytest.raises(SelfsupError, match="masks=True"):
        build("MaskRCNN")(batch(1)["inputs"], [dict(boxes=torch.ones(0, 4))], mode="loss")


def test_a_backbone_learns_only_after_its_thaw():
    model = build("LightDetector", thaw=0.5)
    for model.progress in (0.4, 0.5):
        model(**batch(2, 1), mode="loss")["loss"].backward()
        assert {p.grad is None for p in model.backbone.parameters()} == {model.progress < 0.5}
