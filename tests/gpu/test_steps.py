"""What makes a step fast or small on a GPU, as far as a CPU can show it."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from mmengine.hooks import Hook
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from selfsup import SelfsupError
from selfsup.api.config import load_config
from selfsup.backbones.base import Backbone
from selfsup.engine import batching
from selfsup.engine.amp import choose_precision
from selfsup.engine.blocks import StepPatches, blocks
from selfsup.engine.optimization import _fuses
from selfsup.models.build import build_backbone
from selfsup.ops import split_norm, sync_norm
from selfsup.ops.device import copied_ahead, inference_batch
from tests.engine.test_resume import At
from tests.engine.test_training import PLAIN_SGD, Sized
from tests.gpu.small import train_small, write_data
from tests.tiny import assert_same_state, last_checkpoint, train_tiny

CUDA = torch.device("cuda")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data"))


@pytest.mark.parametrize(("has_bfloat16", "dtype"), [(True, torch.bfloat16), (False, None)])
def test_the_defaults_on_cuda(monkeypatch, has_bfloat16, dtype):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *_: has_bfloat16)
    amp = load_config("simclr_imagenet")["amp"]
    precision = choose_precision(amp, CUDA)
    assert precision.dtype == dtype and choose_precision(amp, torch.device("cpu")).dtype is None
    monkeypatch.setenv("SELFSUP_BFLOAT16", "1")
    assert choose_precision(amp, torch.device("cpu")).dtype == torch.bfloat16
    with precision.products():
        assert torch.backends.cuda.matmul.allow_tf32 and torch.backends.cudnn.allow_tf32
    assert not torch.backends.cuda.matmul.allow_tf32
    assert _fuses(dict(type="SGD"), "cuda") and _fuses(dict(type="AdamW"), "cuda")


def test_fused_sgd_resumes_and_learns_as_the_plain_one(splits, tmp_path):
    """DINO's last layer gets no gradient at first, which torch's fused SGD cannot take alone."""

    def run(name, fused, stop=None):
        optimizer = dict(type="SGD", lr=0.1, momentum=0.9, fused=fused)
        options = {**PLAIN_SGD, "optim_wrapper.optimizer": optimizer, "model.hidden_dim": 16}
        options |= {"model.freeze_prototypes": 0.5, "train_cfg.stop_at_iter": stop}
        return train_tiny(splits, tmp_path / name, "dino", options, iters=3, resume=True)

    run("fused", True, stop=1)
    states = (last_checkpoint(r)["state_dict"] for r in (run("fused", True), run("plain", False)))
    torch.testing.assert_close(*states, atol=1e-4, rtol=1e-3)


def test_cuda_gets_torchs_own_sync_batchnorm(monkeypatch):
    monkeypatch.setattr(sync_norm, "world_size", lambda: 8)
    net = nn.Sequential(nn.BatchNorm2d(4), nn.Flatten(), nn.BatchNorm1d(16))
    keys, x = list(net.state_dict()), torch.randn(3, 4, 2, 2)
    expected = copy.deepcopy(net)(x)
    sync_norm.convert_sync_batchnorm(net, CUDA)
    assert type(net[0]) is type(net[2]) is nn.SyncBatchNorm and list(net.state_dict()) == keys
    torch.testing.assert_close(net(x), expected)


class Count(TorchDispatchMode):
    kernels = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.kernels += not func.is_view
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("recompute", [False, True])
def test_batchnorm_in_groups_equals_the_network_in_groups_with_fewer_kernels(recompute):
    torch.manual_seed(0)
    images = torch.randn(32, 3, 16, 16).contiguous(memory_format=torch.channels_last)
    by_turns = build_backbone(dict(type="convnet", widths=[4, 8]))
    at_once = copy.deepcopy(by_turns)
    with Count() as slow:
        expected = torch.cat([by_turns(group) for group in images.chunk(8)])
        expected.square().sum().backward()
    with Count() as fast:
        with StepPatches(at_once, False, recompute, False).applied(), split_norm.grouping(8):
            found = at_once(images)
        found.square().sum().backward()
    torch.testing.assert_close(found, expected)
    for ours, theirs in zip(at_once.parameters(), by_turns.parameters()):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-4, rtol=1e-4)
    ours, theirs = (net.layers[0].bn.running_var for net in (at_once, by_turns))
    torch.testing.assert_close(ours, theirs, atol=0.02, rtol=0)
    assert recompute or fast.kernels < slow.kernels / 3


def test_each_batch_is_copied_while_the_one_before_is_used(monkeypatch):
    events = []
    main = mock.Mock(wait_stream=lambda _: events.append("wait"))
    monkeypatch.setattr(torch.cuda, "Stream", mock.Mock())
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: main)
    monkeypatch.setattr(torch.cuda, "stream", lambda _: contextlib.nullcontext())
    for batch in copied_ahead((events.append(f"copy {n}") or {"n": n} for n in range(2)), CUDA):
        events.append(f"use {batch['n']}")
    assert events == ["copy 0", "wait", "copy 1", "use 0", "wait", "use 1"]


@pytest.mark.parametrize(
    ("processes", "given", "batch", "passes"),
    [
        (1, None, 4, 4),
        (8, None, 2, 1),
        (16, None, 1, 1),
        (2, 2, 2, 4),
        (3, None, 1, 5),
        (8, 4, 4, 1),
    ],
)
def test_a_total_batch_on_any_number_of_gpus(monkeypatch, capsys, processes, given, batch, passes):
    monkeypatch.setattr(batching, "world_size", lambda: processes)
    config = load_config("faster_rcnn_coco_1x")
    config["train_dataloader"]["batch_size"] = given
    loader = batching.build_loader(config, Sized(1000), mock.Mock(image_size=1067), CUDA)
    assert (loader.batch_size, loader.passes) == (batch, passes)
    assert ("A step takes" in capsys.readouterr().out) == (loader.total_batch != 16)


def fits(images):
    """A hook under which the backbone runs out of memory beyond so many `images`."""

    def refuse(_, inputs):
        if len(inputs[0]) > images:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    class Limit(Hook):
        def before_run(self, runner):
            runner.module.backbone.register_forward_pre_hook(refuse)

    return Limit()


def test_validation_halves_a_batch_that_does_not_fit(splits, tmp_path, capsys):
    free = train_tiny(splits, tmp_path / "free", iters=1)
    tight = train_tiny(splits, tmp_path / "tight", iters=1, hooks=[fits(16)])
    assert tight.scores == pytest.approx(free.scores, rel=1e-4)
    assert "goes on in batches of 12" in capsys.readouterr().out
    with pytest.raises(SelfsupError, match=r"a single image\. Lower --image-size"):
        train_tiny(splits, tmp_path / "none", iters=1, hooks=[fits(0)])
    assert [inference_batch(size, CUDA) for size in (32, 224, 1024)] == [256, 256, 12]


def test_a_step_that_does_not_fit_names_flags_that_help(splits, tmp_path):
    with pytest.raises(SelfsupError, match="out of memory") as error:
        train_tiny(
            splits, tmp_path / "a", options={"custom_hooks": []}, batch_size=32, hooks=[fits(32)]
        )
    assert "--batch-size 16 --cfg-options train_dataloader.total_batch=32" in str(error.value)
    options = {"custom_hooks": [], "train_dataloader.total_batch": 32}
    run = train_tiny(splits, tmp_path / "a", options=options, batch_size=16, hooks=[fits(32)])
    assert run.history[-1]["iter"] == 2


def test_amp_validates_in_half_precision_too(splits, tmp_path):
    seen = set()
    watch = At(1, lambda runner: runner.module.backbone.register_forward_hook(
        lambda module, _, output: seen.add((module.training, output.dtype))
    ))  # fmt: skip
    train_tiny(splits, tmp_path, iters=1, amp=True, hooks=[watch])
    assert seen == {(True, torch.bfloat16), (False, torch.bfloat16)}


@pytest.mark.parametrize("recipe", ["mocov2", "mae"])
def test_activation_checkpointing_keeps_less_and_changes_nothing(recipe, data, tmp_path):
    kept = {}
    for on in (False, True):
        kept[on], options = [], {"activation_checkpointing": on, "custom_hooks": []}
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor, on=on: kept[on].append(tensor.numel()) or tensor, lambda tensor: tensor
        ):
            small = (
                {"model.backbone.drop_path": 0.5, "model.backbone.depth": 2}
                if recipe == "mae"
                else {}
            )
            train_small(
                recipe, data, tmp_path / str(on), {**small, **options}, iters=2, device="cpu"
            )
    assert_same_state(tmp_path / "False", tmp_path / "True")
    assert sum(kept[True]) < 0.7 * sum(kept[False])


@pytest.mark.parametrize(
    ("name", "count"), [("resnet50", 16), ("vit_tiny", 12), ("convnext_tiny", 18)]
)
def test_blocks_are_what_the_architecture_repeats(name, count):
    with torch.device("meta"):
        found = blocks(build_backbone(name))
    kinds = [type(block) for block in found]
    assert max(map(kinds.count, kinds)) == count


@pytest.mark.parametrize("recipe", ["mae", "densecl", "dino", "fcos"])
def test_compile_takes_in_each_backbone_whole(recipe, data, tmp_path):
    compiled, eager = [], []

    class Outside(Hook):
        """Notes the layers of any backbone, a teacher's too, that a step runs uncompiled."""

        def before_train_iter(self, runner, **_):
            parts = (part for part in runner.module.modules() if isinstance(part, Backbone))
            for layer in (layer for part in parts for layer in part.modules()):
                if isinstance(layer, nn.Conv2d | nn.Linear):
                    layer.register_forward_pre_hook(note)

    def note(layer, _):
        if not torch.compiler.is_compiling():
            eager.append(layer)

    def backend(graph, _):
        compiled.append(graph)
        return graph

    torch._dynamo.reset()
    options = {"compile": dict(backend=backend, fullgraph=True), "custom_hooks": []}
    train_small(recipe, data, tmp_path, options, iters=1, device="cpu", hooks=[Outside()])
    assert compiled and not eager


@pytest.mark.parametrize("name", ["resnet18", "convnext_tiny"])
def test_the_other_backbones_have_no_graph_break(name):
    torch._dynamo.reset()
    model = nn.ModuleDict({"backbone": build_backbone(name)})
    images = torch.randn(2, 3, 32, 32).contiguous(memory_format=torch.channels_last)
    expected = model["backbone"](images)
    with StepPatches(model, dict(backend="eager", fullgraph=True), False, False).applied():
        torch.testing.assert_close(model["backbone"](images), expected)
