"""transformers' detectors, against the library's own models."""

import functools
import json
import shutil

import numpy as np
import pytest
import torch
from torchvision.ops import box_convert

import selfsup
from selfsup.deploy.loading import open_model
from selfsup.errors import SelfsupError
from selfsup.storage.metrics import read_metrics
from selfsup.tasks.carrying import build_detector
from selfsup.tasks.detection import class_fit
from selfsup.tasks.detection.agreement import count_matches
from selfsup.weights.heads import is_whole_detector, read_head
from selfsup.weights.whole_model import load_model
from tests.detection_sets import coco_set
from tests.library_detectors import CLASSES, CONFIGS, HYBRID, library_detector
from tests.processes import on_processes
from tests.tiny import assert_same_state, last_checkpoint

transformers = pytest.importorskip("transformers")
IMAGES = torch.randn(2, 3, 64, 96, generator=torch.Generator().manual_seed(0))
STILL = {"optim_wrapper.optimizer.lr": 0.0}
LABELS = [
    dict(boxes=torch.tensor([[8.0, 4, 40, 60], [50, 10, 90, 30]]), labels=torch.tensor([0, 3])),
    dict(boxes=torch.zeros(0, 4), labels=torch.zeros(0).long()),
]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return coco_set(tmp_path_factory.mktemp("boxes"), 4, 2)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(kind):
        library_detector(kind).save_pretrained(folder := tmp_path_factory.mktemp(kind))
        return str(folder)

    return save


def train(data, folder, weights, options=None, **arguments):
    given = dict(image_size=64, batch_size=2, iters=2, workers=0, val_interval=0) | arguments
    options = {"report": False, "custom_hooks": [], **(options or {})}
    return selfsup.train(
        "detr", data=data, work_dir=folder, weights=weights, cfg_options=options, **given
    )


@pytest.fixture(scope="module")
def runs(data, saved, tmp_path_factory):
    return functools.cache(lambda kind: train(data, tmp_path_factory.mktemp("run"), saved(kind)))


def assert_same_queries(ours, theirs):
    with torch.no_grad():
        (logits, boxes), expected = ours.queries(IMAGES), theirs(IMAGES)
    corners = box_convert(expected.pred_boxes, "cxcywh", "xyxy") * torch.tensor([96, 64] * 2)
    torch.testing.assert_close(logits, expected.logits, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(boxes, corners, atol=1e-2, rtol=0)
    assert (logits[0] - logits[1]).abs().max() > 0.01


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_repository_gives_the_librarys_outputs_and_loss(kind, saved):
    assert is_whole_detector(saved(kind))
    ours, theirs = build_detector(saved(kind), CLASSES, 96), library_detector(kind)
    assert_same_queries(ours, theirs)
    shares = torch.tensor(
        [[24 / 96, 32 / 64, 32 / 96, 56 / 64], [70 / 96, 20 / 64, 40 / 96, 20 / 64]]
    )
    targets = [dict(boxes=shares[: len(t["labels"])], class_labels=t["labels"]) for t in LABELS]
    torch.manual_seed(0)
    expected = theirs.train()(IMAGES, labels=targets).loss
    ours.network.train()
    torch.manual_seed(0)
    torch.testing.assert_close(ours.loss(IMAGES, LABELS)["loss"], expected, atol=1e-3, rtol=1e-3)
    with torch.autocast("cpu", torch.bfloat16):
        ours.loss(IMAGES, LABELS)["loss"].backward()
        assert ours.eval().network(IMAGES).pred_boxes.dtype == torch.float32


@pytest.mark.parametrize("has_background", [True, False])
def test_the_fit_tells_apart_two_classes_that_the_detector_knew_as_one(has_background):
    """Feature 0 says "an object", and feature 1, which the earlier layer ignores, which one."""
    torch.manual_seed(0)
    weight, bias = torch.zeros(2 + has_background, 4), torch.zeros(2 + has_background)
    weight[0, 0], bias[:2] = 8, -4
    boxes = torch.arange(5.0)[:, None] * 10 + torch.tensor([0, 0, 8, 8])

    def image():
        features, rows = 0.1 * torch.randn(5, 4), torch.randperm(5)[:2]
        features[rows, :2] += torch.tensor([[1.0, -1], [1, 1]])
        truth = dict(boxes=boxes[rows], labels=torch.tensor([0, 1]))
        return class_fit.Queries(features, features @ weight.T + bias, boxes, truth), rows

    earlier = class_fit.ClassLayers(["fruit", "car"], {"last.weight": weight, "last.bias": bias})
    images = [image()[0] for _ in range(100)]
    fitted = class_fit.fitted_layers(earlier, ["a", "b", "unseen"], "last", images, has_background)
    new, rows = image()
    logits = new.features @ fitted["last.weight"].T + fitted["last.bias"]
    scores = logits.softmax(1)[:, :-1] if has_background else logits.sigmoid()
    assert (scores > 0.5).nonzero().tolist() == sorted([[rows[0], 0], [rows[1], 1]])


@pytest.mark.parametrize("kind", ["detr", "d_fine"])
def test_the_fit_lowers_the_librarys_class_loss(kind, saved):
    with torch.no_grad():
        _, boxes = build_detector(saved(kind), CLASSES, 96).queries(IMAGES)
        truth = [dict(boxes=own[[2, 7]], labels=torch.tensor([1, 0])) for own in boxes]
        model, term = build_detector(saved(kind), "xy", 96), "ce" if kind == "detr" else "vfl"
        model.network.config.eos_coefficient = 1.0  # the fit weighs all queries alike
        before = model.loss(IMAGES, truth)[term]
        model.fit_classes([dict(inputs=IMAGES, labels=truth)])
        assert model.loss(IMAGES, truth)[term] < before


@pytest.mark.parametrize(("kind", "postprocess"), [("detr", "none"), ("d_fine", "full")])
def test_a_run_finds_the_same_in_onnx_runtime(kind, postprocess, runs, tmp_path):
    exported = selfsup.export(runs(kind), tmp_path / "model.onnx", postprocess=postprocess)
    picture = np.random.default_rng(0).integers(0, 256, (30, 90, 3), np.uint8)
    (ours,), (theirs,) = (open_model(m).run([picture]) for m in (runs(kind).work_dir, exported))
    assert count_matches(ours, theirs, exact=True) == len(ours["scores"]) > 5


@pytest.mark.parametrize("kind", ["detr", "d_fine"])
def test_transformers_opens_the_export_and_so_do_we(kind, runs, tmp_path):
    out = selfsup.export(runs(kind), tmp_path / "out", format="transformers")
    theirs = transformers.AutoModelForObjectDetection.from_pretrained(out)
    ours = load_model(runs(kind).work_dir)
    assert tuple(theirs.config.id2label.values()) == ours.classes
    assert len(selfsup.load_backbone(out).seen_images.learned) == 4
    assert_same_queries(ours, theirs)
    assert_same_queries(build_detector(str(out), ours.classes, 96), theirs)
    picture = torch.randint(0, 256, (3, 64, 64), dtype=torch.uint8)
    processed = transformers.AutoImageProcessor.from_pretrained(out)(picture, return_tensors="pt")
    torch.testing.assert_close(processed["pixel_values"], ours.normalize(picture[None]))


@pytest.mark.parametrize(
    ("kind", "steps", "refitted"), [("detr", 4, 2), ("detr", 3, 0), ("d_fine", 4, 0)]
)
def test_only_the_original_detr_is_fitted_again_and_only_after_a_step_for_each_image(
    kind, steps, refitted, runs, data, tmp_path
):
    train(data, tmp_path, runs(kind).work_dir, STILL, iters=steps)
    before, after = (
        dict(load_model(f).named_parameters()) for f in (runs(kind).work_dir, tmp_path)
    )
    changed = [key for key in before if not torch.equal(before[key], after[key])]
    assert len(changed) == refitted and all("class_labels_classifier" in key for key in changed)


@pytest.mark.parametrize(
    ("whole", "schedule", "rate"),
    [(True, {}, 1e-4 * 2 / 1000), (True, {"full_rate_iters": 0}, 1e-4), (False, {}, 1e-4)],
)
def test_a_short_run_slows_only_a_trained_head(whole, schedule, rate, data, saved, tmp_path):
    options = {
        "param_scheduler": [dict(type="WarmupSteps", **schedule)],
        "auto_scale_lr.base_batch_size": 2,
    }
    train(data, tmp_path, saved("detr") if whole else None, options)
    assert read_metrics(tmp_path)[-1]["train/lr"] == pytest.approx(rate)


@pytest.mark.parametrize("kind", ["detr", "d_fine"])
def test_resuming_is_exact(kind, data, saved, tmp_path):
    whole = train(data, tmp_path / "whole", saved(kind), iters=4)
    train(data, tmp_path / "cut", saved(kind), {"train_cfg.stop_at_iter": 1}, iters=4)
    assert_same_state(whole, train(data, tmp_path / "cut", saved(kind), iters=4, resume=True))
    assert last_checkpoint(tmp_path / "cut")["model"]["trained"]


def _on_two(data, folder, weights):
    validated = {"custom_hooks": [dict(type="ValidateHook", initial=False)]}
    for strategy in ("ddp", "fsdp"):
        train(data, folder / strategy, weights, validated | {"strategy": strategy}, batch_size=1)


def test_two_processes_train_and_validate(data, saved, tmp_path):
    on_processes(2, _on_two, data, tmp_path, saved("detr"))
    replicated, sharded = (last_checkpoint(tmp_path / name) for name in ("ddp", "fsdp"))
    assert "bbox_mAP" in replicated["validation"][""]["scores"]
    states = (dict(each["state_dict"]) for each in (replicated, sharded))
    torch.testing.assert_close(*states, atol=1e-3, rtol=0)


def test_an_adapted_backbone_goes_back_under_its_head(data, saved, tmp_path):
    small = dict(image_size=32, batch_size=4, iters=2, workers=0, work_dir=tmp_path / "a")
    options = {"report": False, "custom_hooks": [], "model.hidden_dim": 8, "model.out_dim": 8}
    adapted = selfsup.train(
        "simclr", data=data, weights=saved("detr"), cfg_options=options, **small
    )
    state = last_checkpoint(train(data, tmp_path / "b", adapted, STILL))["state_dict"]
    start, changed = library_detector("detr").state_dict(), 0
    for key, value in selfsup.load_backbone(adapted).state_dict().items():
        assert torch.equal(state[f"backbone.{key}"], value)
        changed += not torch.equal(value, start.get(f"model.backbone.{key}", value))
    key = "model.decoder.layers.1.self_attn.q_proj.weight"
    assert changed and torch.equal(state[f"network.{key}"], start[key])


def test_a_vit_goes_under_a_head_that_wants_three_maps_and_many_cells():
    vit = dict(type="vit_tiny", dim=16, depth=1, heads=2, patch_size=14)
    options = {**HYBRID, "num_queries": 50}
    model = selfsup.MODELS.build(dict(type="DETR", backbone=vit, classes="abcd", options=options))
    model.loss(IMAGES[:, :, :20], [LABELS[0]] * 2)["loss"].backward()
    assert model.backbone.patch_embed.proj.weight.grad.any()


def test_a_config_cannot_make_transformers_fetch_or_run_anything(saved, tmp_path):
    folder = shutil.copytree(saved("detr"), tmp_path / "copy")
    config = json.loads((folder / "config.json").read_text())
    foreign = {"auto_map": {"AutoModel": "mine.Model"}, "attn_implementation": "missing"}
    (folder / "config.json").write_text(json.dumps(config | foreign))
    assert not read_head(str(folder)).config.keys() & foreign.keys()
    (folder / "config.json").write_text(json.dumps(config | {"decoder_layers": 3}))
    with pytest.raises(SelfsupError, match=r"does not match its config\.json in model\.decoder"):
        read_head(str(folder))


def test_mistakes(data, tmp_path):
    with pytest.raises(SelfsupError, match=r"model\.head is 'dfine', but must be one of detr,"):
        train(data, tmp_path, None, {"model.head": "dfine"})
    with pytest.raises(SelfsupError, match="Did you mean 'num_queries'"):
        selfsup.MODELS.build(
            dict(type="DETR", backbone="convnet", classes="a", options={"queries": 5})
        )
