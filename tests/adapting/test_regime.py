import runpy

import numpy as np
import pytest
import tifffile
import torch
from mmengine.config import Config
from torch import nn

import selfsup
from selfsup.api.compose import add_hooks, compose
from selfsup.data.views.presets import PRESETS, with_preset
from selfsup.data.views.view import View
from selfsup.engine.adapting import Adapt
from selfsup.models.build import build_backbone
from selfsup.storage.recipes import recipes
from tests.tiny import assert_same_state, last_checkpoint, train_tiny

WEIGHTS = {"weights": "timm:resnet18.a1_in1k"}
QUIET = {"custom_hooks": []}
PROGRESSIVE = "train_dataloader.dataset.progressive"


def changed(folder, start):
    before, after = (selfsup.load_backbone(w).state_dict() for w in (start, folder))
    return {key for key in before if not torch.equal(before[key], after[key])}


def test_only_the_last_stages_learn_and_no_statistics_move(splits, start, tmp_path, capsys):
    run = train_tiny(splits, tmp_path / "adapted", weights=start, epochs=1)
    backbone = selfsup.load_backbone(start)
    names = {id(parameter): name for name, parameter in backbone.named_parameters()}
    last = [part for stage in backbone.stages()[-2:] for part in stage]
    assert changed(run, start) == {names[id(p)] for part in last for p in part.parameters()}
    assert "the last 2 of 3 stages learn" in capsys.readouterr().out
    whole = train_tiny(splits, tmp_path / "all", options={"adapt": False}, weights=start, epochs=1)
    assert changed(whole, start) == set(backbone.state_dict())


@pytest.mark.parametrize(
    ("options", "first_size", "stages"),
    [
        ({"adapt.small_views": 8}, 0.5, 1),
        ({"adapt.small_views": 12}, None, 2),
        ({"adapt.small_views": 8, "adapt.share": 1, PROGRESSIVE: False}, False, 3),
    ],
)
def test_a_cpu_is_spared_on_large_images(options, first_size, stages, splits, start, tmp_path):
    given = dict(weights=start, image_size=16, iters=4)
    whole = train_tiny(splits, tmp_path / "whole", options=QUIET | options, **given)
    config = last_checkpoint(whole.work_dir)["config"]
    assert config["train_dataloader"]["dataset"].get("progressive") == first_size
    assert f"the last {stages} of 3 stages" in (whole.work_dir / "train.log").read_text()
    paused = QUIET | options | {"train_cfg.stop_at_iter": 2}
    train_tiny(splits, tmp_path / "parts", options=paused, **given)
    parts = train_tiny(splits, tmp_path / "parts", options=QUIET | options, resume=True, **given)
    assert_same_state(whole, parts)


@pytest.mark.parametrize(("share", "frozen"), [(None, 4), (0.5, 3), (1, 0)])
def test_a_quarter_of_a_vit_learns(share, frozen):
    vit = build_backbone(dict(type="vit_tiny", dim=16, depth=12, heads=2))
    assert Adapt(share=share).training_keys(vit)["frozen_stages"] == frozen


def test_the_result_is_the_stated_mix_of_start_and_trained(splits, start, tmp_path):
    states = [selfsup.load_backbone(start).state_dict()]
    for share in (0.0, 0.25):
        options = {**QUIET, "adapt.keep_start": share}
        run = train_tiny(splits, tmp_path / str(share), options=options, weights=start, epochs=1)
        states.append(selfsup.load_backbone(run).state_dict())
    before, trained, mixed = states
    for key in (key for key in mixed if key.endswith("weight")):
        torch.testing.assert_close(mixed[key], 0.25 * before[key] + 0.75 * trained[key])


@pytest.mark.parametrize(("recipe", "hooks"), [("byol", []), ("diet", [{"type": "EMAHook"}])])
def test_resuming_is_exact_with_no_flag_repeated(recipe, hooks, splits, start, tmp_path):
    given = dict(recipe=recipe, weights=start, hooks=hooks, views="overhead", iters=8)
    whole = train_tiny(splits, tmp_path / "whole", **given)
    train_tiny(splits, tmp_path / "parts", options={"train_cfg.stop_at_iter": 3}, **given)
    parts = selfsup.train(recipe, resume=tmp_path / "parts", cfg_options={"report": False})
    assert_same_state(whole, parts)
    assert parts.scores == whole.scores


def test_the_saved_config_repeats_the_run(splits, start, tmp_path):
    options = {**QUIET, "train_dataloader.dataset.views.0.scale": (0.1, 1.0)}
    run = train_tiny(splits, tmp_path / "one", options=options, weights=start, epochs=1)
    saved = runpy.run_path(str(run.work_dir / "config.py"))
    view = saved["train_dataloader"]["dataset"]["views"][0]
    assert tuple(view["scale"]) == (0.1, 1.0) and view["gray_prob"] == PRESETS["gentle"].gray_prob
    assert_same_state(run, selfsup.train(run.work_dir / "config.py", work_dir=tmp_path / "two"))


def test_a_step_changes_small_and_large_weights_by_the_same_share(splits, start, tmp_path):
    content = last_checkpoint(start)
    for key, value in content["state_dict"].items():
        content["state_dict"][key] = value / 10 if value.ndim > 1 else value
    torch.save(content, tmp_path / "small.pth")
    rates = []
    for name, weights in (("large", start), ("small", tmp_path / "small.pth")):
        run = train_tiny(splits, tmp_path / name, options=QUIET, weights=weights, iters=1)
        rates.append(last_checkpoint(run)["config"]["optim_wrapper"]["pretrained_lr_mult"])
    assert rates[0] == pytest.approx(10 * rates[1])


@pytest.mark.parametrize("name", recipes())
def test_only_recipes_for_any_folder_adapt_and_only_real_weights(name):
    plain = compose(name, {})
    assert plain["adapt"] is None
    for weights in ("random:resnet18", *WEIGHTS.values()):
        config = compose(name, {"weights": weights})
        paper = name.endswith(("_imagenet", "_cifar10")) or name == "demo"
        pretrains = recipes()[name].parent.name == "pretrain"
        adapts = name in ("selftrain", "detr", "detect", "segment") or (pretrains and not paper)
        if adapts and weights in WEIGHTS.values():
            assert config["adapt"]["enable"] is True
        else:
            assert config == {**plain, "weights": weights}


def test_what_the_user_states_wins_wherever_it_is_stated(tmp_path):
    own = "optim_wrapper = dict(pretrained_lr_mult=0.3)\ntrain_cfg = dict(max_epochs=7)\n"
    (tmp_path / "named.py").write_text(f"recipe = 'dino'\n{own}")
    (tmp_path / "based.py").write_text(f"_base_ = [{str(recipes()['dino'])!r}]\n{own}")
    changed = Config.fromfile(recipes()["dino"])
    changed.optim_wrapper.pretrained_lr_mult, changed.train_cfg.max_epochs = 0.3, 7
    options = {"optim_wrapper.pretrained_lr_mult": 0.3, "train_cfg.max_epochs": 7}
    sources = [(tmp_path / "named.py", {}), (tmp_path / "based.py", {}), (changed, {})]
    for source, given in [*sources, ("dino", options)]:
        config = compose(source, {**WEIGHTS, **given})
        assert config["optim_wrapper"]["pretrained_lr_mult"] == 0.3
        assert config["train_cfg"]["max_epochs"] == 7
        assert (config["views"], config["train_dataloader"]["max_batch_size"]) == ("gentle", 64)
    views = [{"type": "View", "count": 2}]
    mine = {"recipe": "simclr", "train_dataloader": {"dataset": {"views": views}}}
    assert compose(mine, WEIGHTS)["train_dataloader"]["dataset"]["views"] == views


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_only_softens_and_twice_is_once(name):
    dataset = compose("dino", {})["train_dataloader"]["dataset"]
    once = with_preset(name, dataset)
    assert with_preset(name, once) == once
    for pair in zip(dataset["views"], once["views"]):
        before, after = (View(**{k: v for k, v in each.items() if k != "type"}) for each in pair)
        assert after.scale[0] >= before.scale[0] and after.gray_prob <= before.gray_prob
        assert all(now <= then for now, then in zip(after.jitter, before.jitter))
        assert (after.quarter_turns > 0) == (name in ("overhead", "microscopy", "inspection"))
        assert (after.flip == 0) == (name == "radiology")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(views="overheat"), "Did you mean 'overhead'"),
        (dict(views="photo", options={"train_dataloader.dataset.views": []}), "has none"),
        (dict(options={"adapt": True}), "nothing to adapt"),
        (dict(options={"adapt.share": 0}), "adapt.share must be"),
        (dict(options={"adapt.keep": 0.5}), "Unknown key 'keep'"),
        (dict(minutes=1), "not two of them"),
    ],
)
def test_mistakes(arguments, message, splits, tmp_path):
    with pytest.raises(selfsup.SelfsupError, match=message):
        train_tiny(splits, tmp_path, **arguments)


def test_resuming_under_other_settings_is_refused(splits, start, tmp_path):
    train_tiny(splits, tmp_path, options={"train_cfg.stop_at_iter": 1}, weights=start)
    for changes in ({"adapt": False}, {"adapt.share": 1}, {"views": "overhead"}):
        with pytest.raises(selfsup.SelfsupError, match="Cannot resume"):
            train_tiny(splits, tmp_path, options=changes, weights=start, resume=True)


@pytest.mark.parametrize("recipe", ["simclr", "distill"])
def test_a_fourth_band_is_learned_although_the_stem_is_frozen(recipe, start, tmp_path):
    (tmp_path / "tiles").mkdir()
    for index, tile in enumerate(np.random.default_rng(0).integers(0, 4096, (16, 16, 16, 4))):
        tifffile.imwrite(tmp_path / "tiles" / f"{index}.tif", tile.astype(np.uint16))
    teacher = {"teacher": start} if recipe == "distill" else {}
    run = train_tiny(tmp_path / "tiles", tmp_path / "run", recipe, weights=start, **teacher)
    stem = next(selfsup.load_backbone(run).parameters())
    assert stem.shape[1] == 4 and stem[:, 3].abs().sum() > 0


def test_layers_without_weights_are_no_stages(splits, tmp_path):
    layers = [nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 8, 3), nn.ReLU()]
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    run = train_tiny(splits, tmp_path, options=QUIET, weights=network, iters=2)
    assert changed(run, run.work_dir / "initial.pth") == {"network.2.weight", "network.2.bias"}


def test_adapt_true_in_a_config_keeps_the_recipes_regime():
    assert compose({"recipe": "simclr", "adapt": True}, WEIGHTS) == compose("simclr", WEIGHTS)


def test_adapt_true_keeps_the_regime_of_a_base(tmp_path):
    (tmp_path / "a.py").write_text(f"_base_ = '{recipes()['simclr']}'\nadapt = dict(share=0.3)")
    (file := tmp_path / "b.py").write_text("_base_ = 'a.py'\nadapt = True")
    wanted = compose("simclr", WEIGHTS | {"adapt.share": 0.3})
    assert compose(file, WEIGHTS) == compose(Config.fromfile(file), WEIGHTS) == wanted
    assert wanted["views"] == "gentle" and wanted["adapt"]["keep_start"] == 0.25


def test_an_adapt_dict_as_an_option_keeps_the_other_keys():
    wanted = compose("simclr", WEIGHTS | {"adapt.share": 0.3})
    assert compose("simclr", WEIGHTS | {"adapt": {"share": 0.3}}) == wanted
    alone = compose("simclr", WEIGHTS | {"adapt": {"_delete_": True, "share": 0.3}})
    assert alone["views"] is None and alone["adapt"]["keep_start"] == 0


def test_ema_applies_to_a_saved_config():
    config = compose("simclr", WEIGHTS)
    add_hooks(config, [], resuming=False)
    add_hooks(config, [{"type": "EMAHook"}], resuming=False)
    assert config["custom_hooks"][1:] == [{"type": "EMAHook"}]


def test_a_change_of_pooling_is_pointed_out(splits, tmp_path, capsys):
    vit = dict(type="vit_tiny", dim=16, depth=2, heads=2, patch_size=4, image_size=16)
    given = dict(data=splits, iters=1, device="cpu", cfg_options={**QUIET, "report": False})
    weights = train_tiny(splits, tmp_path / "0", options={**QUIET, "model.backbone": vit}, iters=1)
    for number, (recipe, changes) in enumerate(
        [("simclr", False), ("mae", True), ("mae", False)], 1
    ):
        weights = selfsup.train(recipe, weights=weights, work_dir=tmp_path / str(number), **given)
        assert ("not the score of those weights" in "".join(capsys.readouterr())) == changes
