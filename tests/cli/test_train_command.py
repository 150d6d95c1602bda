import ast
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import selfsup
from selfsup.api.config import check, load_config
from selfsup.cli.main import COMMANDS, main
from selfsup.cli.train import resume_command
from selfsup.literals import parse_value
from selfsup.storage.metrics import read_metrics
from selfsup.storage.recipes import recipes
from selfsup.weights.whole_model import load_model
from tests.tiny import command, last_checkpoint, train_tiny, validated_at


@pytest.mark.parametrize(
    ("more", "said"),
    [
        (["model.temprature=0.1"], "Did you mean 'temperature'"),
        (["modle.temperature=0.1"], "Did you mean 'model'"),
        (["model.type=SimCRL"], "Did you mean 'SimCLR'"),
        (["model.backbone.width=3"], "Did you mean 'widths'"),
        (["train_cfg.max_epoch=3"], "Did you mean 'max_epochs'"),
        (["train_dataloader.batchsize=3"], "Did you mean 'batch_size'"),
        (["optim_wrapper.optimiser.lr=3"], "Did you mean 'optimizer'"),
        (["optim_wrapper.optimizer.lrr=3"], "Did you mean 'lr'"),
        (["optim_wrapper.optimizer.lr=-1"], "learning rate"),
        (["data.cache=3"], "Did you mean 'cache_mb'"),
        (["param_scheduler.0.warmp=3"], "Did you mean 'warmup'"),
        (["custom_hooks.0.intervall=3"], "Did you mean 'interval'"),
        (["custom_hooks.0.evaluators=[kNNN]"], "Did you mean 'KNN'"),
        (["custom_hooks.4.interval=3"], "a list of 1"),
        (["amp.keep_fp32=[projektor]", "--amp"], "Did you mean 'projector'"),
        (["amp.enable=sometimes"], "or 'auto'"),
        (["model.temperature"], "KEY=VALUE"),
        (["optim_wrapper.clip_grad=3.0"], "must be a dict"),
        (["optim_wrapper.optimizer=AdamW"], "must be a dict"),
        (["param_scheduler=WarmupCosine"], "must be a dict"),
        (["param_scheduler=dict(type=ReduceOnPlateauLR)"], "could not be resumed"),
        (["sync_bn=no"], "True or False"),
        (["--resume", "."], "not a run folder"),
        (["--epochs", "0"], "from 1 up"),
        (["--backbone", "resnet81"], "Did you mean 'resnet18'"),
        (["--data", "no/such/folder"], "no/such/folder"),
        (["--weights", "no/such.pth"], "no/such.pth"),
        (["--resume", "no/such.pth"], "no/such.pth"),
        (["--device", "gpu"], "Unknown device"),
    ],
)
def test_mistakes_fail_before_training_and_block_nothing(splits, tmp_path, capsys, more, said):
    assert main(["train", *command(splits, tmp_path, *more)]) == 1
    assert said in capsys.readouterr().err
    assert main(["train", *command(splits, tmp_path, "custom_hooks=[]", "--iters", 1)]) == 0


def test_missing_things_are_named(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "broken.py").write_text("model = dict(")
    for arguments, said in [
        (["simclrr"], "Did you mean 'simclr'"),
        (["simclr"], "--data"),
        (["simclr", "--data", "empty"], "empty"),
        (["linear", "--data", "digits"], "--weights"),
        (["broken.py"], "broken.py"),
    ]:
        assert main(["train", *arguments]) == 1
        assert said in capsys.readouterr().err


@pytest.mark.parametrize(
    ("key", "said"),
    [
        ({"custom_hook": []}, "Did you mean 'custom_hooks'"),
        ({"load_from": "w.pth"}, "Use weights"),
        ({"optimizer": dict(type="SGD", lr=1)}, "Use optim_wrapper.optimizer"),
    ],
)
def test_keys_that_would_do_nothing_are_refused(key, said):
    check(load_config({"recipe": "simclr", "data_root": "x", "load_from": None}))
    with pytest.raises(selfsup.SelfsupError, match=said):
        check(load_config({"recipe": "simclr", **key}))


def test_val_interval_counts_iterations_with_iters(splits, tmp_path):
    assert main(["train", *command(splits, tmp_path, "--iters", 5, "--val-interval", 2)]) == 0
    assert validated_at(read_metrics(tmp_path)) == [0, 2, 4, 5]


literals = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)


@given(literals)
def test_option_values_are_python_literals(value):
    assert parse_value(repr(value)) == ast.literal_eval(repr(value))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("true", True),
        ("1e-3", 0.001),
        ("1,5", [1, 5]),
        ("[KNN,dict(type=RankMe)]", ["KNN", {"type": "RankMe"}]),
        ("/data/my set", "/data/my set"),
        ("data/set-1", "data/set-1"),
        ("hf:facebook/dinov2-small", "hf:facebook/dinov2-small"),
        ("open('x')", "open('x')"),
    ],
)
def test_option_values_as_people_type_them(text, value):
    assert parse_value(text) == value


def test_the_resume_command_repeats_the_options(monkeypatch):
    typed = ["simclr", "--resume", "old.pth", "--data", "my set", "--work_dir=x", "--amp"]
    ending = "--data 'my set' --amp --work-dir run --resume"
    assert resume_command(typed, "run") == f"selfsup train simclr {ending}"
    monkeypatch.setenv("SELFSUP_COMMAND", "tools/dist_train.sh simclr 2")
    launched = resume_command([*typed, "--launcher", "pytorch"], "run")
    assert launched == f"tools/dist_train.sh simclr 2 {ending}"


def test_every_recipe_passes_the_checks():
    assert len(recipes()) > 40
    for name in recipes():
        config = load_config(name)
        check(config)
        assert config["model"]["backbone"]["type"] in selfsup.BACKBONES.names(), name


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help_with_an_example(name, capsys):
    with pytest.raises(SystemExit):
        main([name, "--help"])
    assert f"example:\n  selfsup {name}" in capsys.readouterr().out


def test_help_loads_no_heavy_library():
    code = (
        "import sys, importlib, selfsup.cli.main as m\n"
        "[importlib.import_module('selfsup.cli.' + name) for name in m.COMMANDS]\n"
        "print(sorted({'torch', 'numpy', 'mmengine'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_list(capsys):
    assert main(["list"]) == 0
    said = capsys.readouterr().out
    assert all(name in said for name in ("mocov2", "linear", "fcos", "resnet50", "RankMe"))


PLUGIN = """
import numpy as np, torch, selfsup

@selfsup.BACKBONES.register_module()
class OneConv(selfsup.Backbone):
    out_features, channels, strides = 6, (6,), (4,)
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 6, 4, 4)
    def feature_maps(self, images):
        return [self.conv(images)]

@selfsup.MODELS.register_module()
class Agree(selfsup.Model):
    def loss(self, inputs, labels=None):
        return {"loss": (self.backbone(inputs[0]) - self.backbone(inputs[1])).square().mean()}

@selfsup.DATASETS.register_module()
class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 40
    def __getitem__(self, index):
        return np.random.default_rng(index).integers(0, 255, (16, 16, 3), np.uint8), index % 2

@selfsup.EVALUATORS.register_module()
class Width(selfsup.Evaluator):
    def __call__(self, data):
        return {"width": data.queries.shape[1], "bank": len(data.bank)}
"""
CONFIG = """
recipe = "simclr"
custom_imports = dict(imports=["my_types.py"])
model = dict(_delete_=True, type="Agree", backbone=dict(type="OneConv"))
data = dict(source=dict(type="Noise"))
custom_hooks = [dict(type="ValidateHook", evaluators=["Width"])]
report = False
"""


def test_own_types_register_from_a_file(tmp_path):
    (tmp_path / "my_types.py").write_text(PLUGIN)
    (tmp_path / "mine.py").write_text(CONFIG)
    try:
        run = selfsup.train(tmp_path / "mine.py", epochs=1, work_dir=tmp_path / "run")
        assert run.scores == {"width": 6, "bank": 36}
        plugin, out = str(tmp_path / "my_types.py"), str(tmp_path / "w.pth")
        assert main(["export", str(run), out, "--import", plugin]) == 0
        assert type(selfsup.load_backbone(out)).__name__ == "OneConv"
    finally:
        for registry in (selfsup.BACKBONES, selfsup.MODELS, selfsup.DATASETS, selfsup.EVALUATORS):
            for name in ("OneConv", "Agree", "Noise", "Width"):
                registry.module_dict.pop(name, None)


def test_a_checkpoint_cannot_name_a_function(splits, tmp_path):
    checkpoint = last_checkpoint(train_tiny(splits, tmp_path, iters=1))
    checkpoint["model"] = {"type": "os.mkdir", "path": str(tmp_path / "made")}
    torch.save(checkpoint, tmp_path / "hostile.pth")
    with pytest.raises(selfsup.SelfsupError, match="Unknown model"):
        load_model(tmp_path / "hostile.pth")
    assert not (tmp_path / "made").exists()
    wrapped = {"type": "RepeatDataset", "times": 1, "dataset": checkpoint["model"]}
    with pytest.raises(selfsup.SelfsupError, match="Unknown type"):
        selfsup.DATASETS.build(wrapped)
    checkpoint["config"]["data"]["source"] = wrapped
    torch.save(checkpoint, tmp_path / "hostile.pth")
    with pytest.raises(selfsup.SelfsupError, match=r"data\.source"):
        train_tiny(None, tmp_path / "resumed", resume=tmp_path / "hostile.pth")
    assert not (tmp_path / "made").exists()
    torch.save({**checkpoint, "format_version": 99}, tmp_path / "future.pth")
    with pytest.raises(selfsup.SelfsupError, match="Upgrade selfsup"):
        load_model(tmp_path / "future.pth")
