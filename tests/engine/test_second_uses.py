"""Runs that are continued, repeated or started from elsewhere."""

import shutil
import tarfile

import pytest
import torch

import selfsup
from selfsup import SelfsupError, ValidateHook
from selfsup.api.pack import pack
from selfsup.data.opening import supervised_splits
from selfsup.data.settings import DataSettings
from selfsup.engine.hooks.ema import EMAHook
from selfsup.reports.content import RunContent
from selfsup.storage.run_folder import load_last, read_summary
from tests.opened_sets import scored
from tests.tiny import assert_same_state, last_checkpoint, train_tiny, write_classes

LINEAR = dict(recipe="linear", weights="random:convnet", epochs=1)


def test_a_resume_that_ends_at_the_old_iteration_is_validated_and_drawn_in_place(splits, tmp_path):
    last_only = {"custom_hooks.0.interval": 0}
    halves = {**last_only, "optim_wrapper.accumulative_counts": 2}
    train_tiny(splits, tmp_path, options=halves, batch_size=4)
    run = train_tiny(splits, tmp_path, options=last_only, epochs=4, resume=True)
    content = RunContent("run", run.history, summary=read_summary(tmp_path))
    scored = content.series("val/knn_top1")
    assert [(point.epoch, point.row["iter"]) for point in scored] == [(0, 0), (2, 24), (4, 24)]
    assert [point.epoch for point in content.series("train/loss")] == [1, 2, 3, 4]


def test_hook_instances_forget_their_last_run(splits, tmp_path):
    options = {"custom_hooks": [ValidateHook(evaluators=["KNN"], patience=3), EMAHook()]}
    runs = [train_tiny(splits, tmp_path / name, options=options) for name in "ab"]
    assert_same_state(*runs)
    assert (tmp_path / "b/best.pth").exists()


def test_going_back_to_a_checkpoint_with_no_step_left(splits, tmp_path, capsys):
    rising = iter(range(9))
    hook = dict(type="ValidateHook", evaluators=[lambda features: {"s": next(rising)}])
    options = {"custom_hooks": [hook]}
    train_tiny(splits, tmp_path / "a", options=options, epochs=3)
    first = tmp_path / "a/epoch_1.pth"
    train_tiny(splits, tmp_path / "b", options=options, epochs=1, resume=first)
    assert "best.pth is from epoch 3" in capsys.readouterr().out
    assert last_checkpoint(tmp_path / "b")["meta"]["epoch"] == 1


def test_less_uniformity_is_better_by_default(splits, tmp_path):
    run = train_tiny(splits, tmp_path, options={"custom_hooks.0.evaluators": ["Uniformity"]})
    values = [row["val/uniformity"] for row in run.history if "val/uniformity" in row]
    assert read_summary(tmp_path)["best"]["score"] == min(values) < max(values)


def test_a_classifier_trains_on_data_and_is_scored_on_all_of_val_data(splits, tmp_path):
    apart = train_tiny(splits / "train", tmp_path / "a", val_data=splits / "val", **LINEAR)
    whole = train_tiny(splits, tmp_path / "b", **LINEAR)
    assert_same_state(apart, whole)
    assert apart.scores == whole.scores
    assert len(scored(splits / "val", None, apart.work_dir, "labels")[0]) == 12


def test_a_classifier_takes_the_labels_of_val_data_if_data_has_none(splits, tmp_path):
    run = train_tiny(splits / "val/class0", tmp_path, val_data=splits / "train", **LINEAR)
    assert last_checkpoint(run)["resume"]["images"] == 42
    assert len(scored(splits / "train", None, run.work_dir, "labels")[0]) == 6


def test_a_classifier_is_not_trained_on_a_pool_that_shares_one_class(splits, tmp_path):
    pool, labelled = write_classes(tmp_path / "pool", (8, 8)), tmp_path / "labelled"
    (pool / "class1").rename(pool / "other")
    shutil.copytree(splits / "train", labelled / "train")
    shutil.copytree(splits / "val", labelled / "val")
    other = write_classes(tmp_path / "other", (4, 4, 4), seed=2)
    for data, images in ((pool, 48), (other, 12)):
        chosen = supervised_splits(DataSettings(source=str(data), val_source=str(labelled)))
        assert (len(chosen.bank), chosen.query_split) == (images, "val")
    same = supervised_splits(DataSettings(source=str(pool), val_source=str(pool)))
    assert (len(same.bank), len(same.queries)) == (14, 2)


def test_other_shards_are_not_taken_for_moved_ones(splits, tmp_path):
    for name in "ab":
        with tarfile.open(tmp_path / f"{name}-0.tar", "w") as archive:
            for number, image in enumerate(sorted(splits.glob("val/*/*"))):
                archive.add(image, f"{number}{image.suffix}")
    train_tiny(f"{tmp_path}/a-*.tar", tmp_path / "run", epochs=1)
    with pytest.raises(SelfsupError, match=r"data\.source"):
        train_tiny(f"{tmp_path}/b-*.tar", tmp_path / "run", resume=True)
    (tmp_path / "a-0.tar").unlink()
    train_tiny(f"{tmp_path}/b-*.tar", tmp_path / "run", resume=True)


def test_checkpoints_are_ordered_by_progress_when_epochs_get_shorter(splits, tmp_path):
    often = {"default_hooks.checkpoint.iters": 2}
    halves = {**often, "optim_wrapper.accumulative_counts": 2}
    train_tiny(splits, tmp_path, options=halves, batch_size=4, iters=22)
    train_tiny(splits, tmp_path, options=often, iters=14, resume=True)
    assert not list(tmp_path.glob("superseded*"))
    (tmp_path / "last_checkpoint").unlink()
    assert load_last(tmp_path)[0].name == "iter_14.pth"


def test_a_classifier_is_not_resumed_with_other_classes(splits, tmp_path):
    data = shutil.copytree(splits / "train", tmp_path / "set")
    train_tiny(data, tmp_path / "run", **LINEAR)
    shutil.rmtree(data / "class0")
    with pytest.raises(SelfsupError, match=r"gone: \['class0'\]"):
        train_tiny(data, tmp_path / "run", **LINEAR | {"epochs": 2}, resume=True)


def test_a_pack_and_a_teacher_are_the_same_from_any_folder(splits, tmp_path, monkeypatch):
    shutil.copytree(splits / "train", tmp_path / "set")
    monkeypatch.chdir(tmp_path)
    pack("set", "set.pack")
    train_tiny("set", "teacher", epochs=1)
    train_tiny("set.pack", "run", "distill", val_data="set", teacher="teacher", epochs=1)
    monkeypatch.chdir(tmp_path / "run")
    run = train_tiny(None, ".", "distill", teacher="../teacher", resume=True)
    assert last_checkpoint(run)["resume"]["images"] == 42  # less the 6 that are held out


def test_a_paper_recipe_s_resnet_can_be_replaced(splits, tmp_path):
    options = {"model.backbone.type": "convnet", "model.hidden_dim": 8, "report": False}
    small = dict(batch_size=4, image_size=16, iters=1, workers=0, cfg_options=options)
    run = selfsup.train("mocov3_imagenet", data=splits, work_dir=tmp_path, **small)
    assert last_checkpoint(run)["model"]["backbone"] == {"type": "convnet"}


def test_mistakes_that_would_pass_silently_or_as_a_traceback(splits, tmp_path):
    backbone = selfsup.load_backbone("random:convnet")
    mistakes = {
        "smallest views have": lambda: selfsup.train(
            "swav", data=splits, work_dir=tmp_path / "c", backbone="convnext_atto", image_size=32
        ),
        "single image": lambda: train_tiny(splits, tmp_path / "a", batch_size=1, **LINEAR),
        "not as a ConvNet": lambda: selfsup.export(backbone, tmp_path / "b.pth"),
        "the path or the name": lambda: train_tiny(splits, tmp_path / "b", weights=backbone),
        "one colour image": lambda: selfsup.embed(backbone, torch.zeros(3, 32, 32)),
        "FewShot": lambda: selfsup.probe(
            backbone, splits, cfg_options={"data.label_fraction": 0.1}
        ),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(SelfsupError, match=message):
            mistake()
