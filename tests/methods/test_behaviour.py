"""What every method promises, and what some promise besides, without the engine."""

import copy

import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from selfsup.errors import SelfsupError
from selfsup.methods import MomentumMethod, distill
from selfsup.methods.distill_teacher import FrozenTeacher
from selfsup.methods.simclr import nt_xent
from selfsup.models.build import build_backbone
from selfsup.ops.lars import LARS
from selfsup.ops.losses import batch_contrast, queue_contrast, swapped_prediction
from selfsup.registry import MODELS
from selfsup.storage.preprocessing import Preprocessing
from tests.methods.tiny import CONVNET, MASKED, METHODS, VIT, build, gradients, step, views

WITH_TEACHER = [name for name in METHODS if issubclass(MODELS.lookup(name), MomentumMethod)]


class Operators(TorchDispatchMode):
    """Records each operator and the type of its result."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.calls.append((func, getattr(result, "dtype", None)))
        return result


@pytest.mark.parametrize("name", METHODS)
def test_a_step_never_reads_a_value_on_the_host(name):
    # Meta tensors have no values, so anything that would wait for a GPU raises.
    model = build(name).to("meta")
    optimizer = LARS(model.parameters(), lr=0.1)
    for model.progress in (0.0, 0.5):
        loss = step(model, [view.to("meta") for view in views(name, 4)])["loss"]
        loss.backward()
        optimizer.step()
        model.after_step()
    assert loss.is_meta


@pytest.mark.parametrize("name", METHODS)
def test_under_autocast_only_the_networks_run_in_half_precision(name):
    model, batch = build(name), views(name)
    with torch.autocast("cpu", torch.bfloat16), Operators() as seen:
        found = step(model, batch)
    sensitive = ("softmax", "exp", "cos", "sum", "vector_norm", "mse_loss", "pow", "sqrt")
    half = {func.__name__ for func, dtype in seen.calls if dtype == torch.bfloat16}
    assert half and not {op for op in half if op.split(".")[0].rstrip("_").endswith(sensitive)}
    assert {value.dtype for value in found.values()} == {torch.float32}
    assert all(gradient.isfinite().all() for gradient in gradients(model, found["loss"]).values())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_large_logits_under_autocast_give_the_fp32_loss(dtype):
    torch.manual_seed(0)
    a, b, c = F.normalize(torch.randn(3, 6, 4), dim=2).to(dtype)

    def losses(a, b, c):
        return [
            nt_xent(a, b, 1e-5),
            batch_contrast(a, b, 1e-5),
            queue_contrast(a, b, c, 1e-5),
            swapped_prediction(c.abs()[None], torch.stack([a, b]), 1e-5),
        ]

    with torch.autocast("cpu", dtype):
        found = torch.stack(losses(a, b, c))
    assert found.isfinite().all()
    assert torch.equal(found, torch.stack(losses(a.float(), b.float(), c.float())))


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("backbone", [CONVNET, VIT], ids=["convnet", "vit"])
def test_two_images_reach_every_weight_or_the_backbone_is_refused(name, backbone):
    if name in MASKED and backbone is CONVNET:
        with pytest.raises(SelfsupError, match=r"a ViT, not ConvNet.*--backbone vit_tiny"):
            build(name, backbone=backbone)
        return
    model = build(name, backbone=backbone)
    found = gradients(model, step(model, views(name, 2))["loss"])
    assert all(gradient.isfinite().all() for gradient in found.values())
    assert any(gradient.any() for key, gradient in found.items() if key.startswith("backbone."))
    assert model.backbone.state_dict().keys() == build_backbone(backbone).state_dict().keys()


@pytest.mark.parametrize("name", WITH_TEACHER)
def test_the_teacher_is_a_moving_average_on_a_cosine_schedule(name):
    model = build(name, momentum=0.6, final_momentum=1.0)
    before = copy.deepcopy(model.teacher)
    with torch.no_grad():
        for weight in model.student().parameters():
            weight.add_(1)
    model.progress = 1 / 3
    model.after_step()
    for old, new in zip(before.parameters(), model.teacher.parameters()):
        torch.testing.assert_close(new, old + 0.3)
        assert not new.requires_grad


def test_the_teacher_drops_no_tokens_or_paths():
    model = build("BYOL", backbone=dict(VIT, depth=2, token_drop=0.5, drop_path=0.5)).train()
    x, teacher = views("BYOL")[0], model.teacher["backbone"]
    assert torch.equal(teacher(x), teacher(x))
    assert not torch.equal(model.backbone(x), model.backbone(x))
    assert model.teacher["projector"][1].training
    assert not model.eval().teacher["projector"][1].training


@pytest.mark.parametrize("count", [2, 3, 4, 7, 64])
def test_on_one_process_a_key_never_shares_its_querys_statistics(count):
    model = build("MoCoV2", head_norm=True)
    images = views("MoCoV2", count)[0]
    changed = torch.cat([images[:1] + 1, images[1:]])
    queries, keys = (
        {i for i, hit in enumerate((f(images) != f(changed)).any(1)) if hit}
        for f in (model.queries, model.keys)
    )
    assert 0 in queries & keys
    assert len(queries & keys) <= (len(queries) + 1) // 2
    assert model.teacher["projector"][1].training


def test_shuffled_keys_come_back_in_order():
    model, images = build("MoCoV2"), views("MoCoV2", 7)[0]
    keys = model.keys(images)
    for group in (slice(0, 7, 2), slice(1, 7, 2)):
        expected = model.teacher["projector"](model.teacher["backbone"](images[group]))
        torch.testing.assert_close(keys[group], expected)


def test_moco_queues_the_keys_of_the_step():
    model, batch = build("MoCoV2"), views("MoCoV2")
    step(model, batch)
    torch.testing.assert_close(model.queue.entries[:8], F.normalize(model.keys(batch[1])))


@pytest.mark.parametrize(("images", "queue", "prototypes"), [(300, 150, 30), (10**6, 4096, 128)])
def test_queues_and_prototypes_follow_the_data_unless_given(images, queue, prototypes):
    assert len(build("MoCoV2", dataset_size=images).queue.entries) == queue
    assert len(build("SwAV", dataset_size=images).prototypes.weight) == prototypes
    assert len(build("MoCoV2", dataset_size=images, queue_size=777).queue.entries) == 777


@pytest.mark.parametrize("name", ["SwAV", "DINO", "DINOv2"])
def test_prototypes_wait_at_the_start(name):
    model = build(name, freeze_prototypes=0.1)
    for model.progress in (0.0, 0.1):
        found = gradients(model, step(model, views(name))["loss"])["prototypes.weight"]
        assert found.any() == (model.progress > 0)


def test_densecl_takes_the_last_map_that_has_several_cells():
    deep = dict(type="convnet", widths=(4, 6, 8, 10), strides=(2, 2, 2, 2))
    model = build("DenseCL", backbone=deep)
    assert model.dense_projector[0].in_features == 8
    assert model(views("DenseCL"), mode="loss")["loss"].isfinite()


@pytest.mark.parametrize("name", ["efficientnet_b0", "mobilenetv3_small_050"])
def test_densecl_trains_the_layers_after_the_last_map(name):
    model = build("DenseCL", backbone={"type": "timm", "name": name}, bn_groups=1)
    model.loss([torch.randn(4, 3, 32, 32) for _ in range(2)])["loss"].backward()
    assert model.backbone.model.conv_head.weight.grad.abs().sum() > 0
    images = torch.randn(2, 3, 32, 32)
    assert torch.equal(model.backbone.eval()(images), model.backbone.features_and_maps(images)[0])


def test_mae_cannot_see_the_patches_it_predicts():
    model, (images,) = build("MAE"), views("MAE", 1)
    torch.manual_seed(3)
    hidden = torch.rand(1, 16).argsort(1)[0, 4:]
    predictions = []
    model.decoder.register_forward_hook(lambda _, __, output: predictions.append(output))
    for patch in (None, *range(16)):
        changed = images.clone()
        if patch is not None:
            changed[..., patch // 4 * 4, patch % 4 * 4] += 1
        torch.manual_seed(3)
        model([changed], mode="loss")
    same = [i for i, output in enumerate(predictions[1:]) if torch.equal(output, predictions[0])]
    assert same == sorted(hidden.tolist())


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("SimCLR", dict(temperature=0), "model.temperature must be a number above 0"),
        ("SimCLR", dict(temperature="hot"), "model.temperature"),
        ("SimCLR", dict(temprature=0.1), "Did you mean 'temperature'"),
        ("MoCoV2", dict(queue_size=0), "model.queue_size must be a whole number"),
        ("BYOL", dict(momentum=99), "model.momentum must be a number from 0 to 1"),
        ("VICReg", dict(variance_weight=-1), "model.variance_weight"),
        ("MAE", dict(mask_ratio=0.99), "shows 0 of 16"),
        ("MAE", dict(decoder_dim=50), "multiple of 32"),
        ("IBOT", dict(mask_ratio=0.3), r"mask_ratio must be \(low, high\)"),
        ("DINOv2", dict(centering="sk"), "'sinkhorn' or 'mean'"),
        ("DINO", dict(export="both"), "'student' or 'teacher'"),
        ("IJEPA", dict(targets=6), "no context among 16"),
        ("DenseCL", dict(backbone=dict(VIT, patch_size=16)), "at least 2x2 cells"),
        ("Distill", dict(teacher=None), "needs --teacher"),
    ],
)
def test_bad_settings_are_refused_at_the_start(name, options, message):
    with pytest.raises(SelfsupError, match=message):
        build(name, **options)


@pytest.mark.parametrize(("name", "count"), [("SimCLR", 1), ("BYOL", 3), ("DINO", 1)])
def test_a_wrong_number_of_views_is_explained(name, count):
    with pytest.raises(SelfsupError, match=f"2 views of each image, but gets {count}"):
        build(name)(views(name)[:1] * count, mode="loss")


def test_distill_opens_its_teacher_only_to_train(monkeypatch):
    opened, teacher = [], build_backbone(CONVNET)
    monkeypatch.setattr(distill, "load_backbone", lambda w: opened.append(w) or teacher)
    model = build("Distill", teacher="hf:some/teacher")
    keys = set(model.state_dict())
    model.load_state_dict(model.state_dict())
    model.eval()(views("Distill")[0])
    assert not opened
    random_state = torch.get_rng_state()
    model.before_training()
    model.train()(views("Distill"), mode="loss")
    assert opened == ["hf:some/teacher"]
    assert set(model.state_dict()) == keys
    assert torch.equal(torch.get_rng_state(), random_state)


def test_distill_names_the_remedy_for_a_wide_teacher():
    with pytest.raises(SelfsupError, match="max_teacher_dim=256"):
        build("Distill", max_teacher_dim=8).before_training()


@pytest.mark.parametrize(
    ("student", "own", "expected"), [(32, 224, 112), (32, 518, 112), (224, 518, 224), (224, 30, 28)]
)
def test_the_teacher_gets_its_own_normalisation_and_whole_patches(student, own, expected):
    backbone = build_backbone(dict(VIT, patch_size=14))
    backbone.preprocessing = Preprocessing(own, mean=(0.5, 0.5, 0.5), std=(0.5, 0.25, 0.125))
    backbone.forward = lambda images: images
    model = build("Distill", preprocessing=dict(image_size=student))
    red = torch.zeros(1, 3, student, student, dtype=torch.uint8).index_fill(1, torch.tensor(0), 255)
    teacher = FrozenTeacher(backbone, model.preprocessing, None, torch.device("cpu"))
    wanted = torch.tensor([1.0, -2, -4]).view(1, 3, 1, 1).expand(1, 3, expected, expected)
    torch.testing.assert_close(teacher(model.normalize(red)), wanted)
