"""Detectors and segmenters that learn from a pool, from the command to the exported model."""

import json
import logging
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import selfsup
from selfsup.data.batches.masks import SegmentationDataset
from selfsup.data.settings import DataSettings
from selfsup.engine.hooks.pool import PoolHook
from selfsup.errors import SelfsupError
from selfsup.registry import TASKS
from selfsup.reports.content import read_run
from selfsup.storage.metrics import read_metrics
from selfsup.tasks.teaching import labelling
from selfsup.tasks.teaching.pool import add_pool
from selfsup.tasks.teaching.settings import Teaching
from tests.deploy import models
from tests.detection_sets import TINY_BACKBONE, coco_set, scenes, tiny_options, write_picture
from tests.library_detectors import library_detector
from tests.mask_sets import mask_set, save, scene, train_segmenter
from tests.processes import on_processes
from tests.tiny import assert_same_state, last_checkpoint


@pytest.fixture(scope="module")
def masks(tmp_path_factory):
    root = tmp_path_factory.mktemp("masks")
    for seed in range(200, 210):
        save(root / "pool" / f"{seed}.png", scene(seed)[0])
    return mask_set(root / "set", train=4, val=4), root / "pool"


@pytest.fixture(scope="module")
def boxes(tmp_path_factory):
    root = tmp_path_factory.mktemp("boxes")
    for number, objects in enumerate(scenes(12, seed=7)):
        write_picture(root / "pool" / f"{number}.png", objects)
    return coco_set(root / "set"), root / "pool"


def segment(masks, folder, options=None, **arguments):
    arguments = {"pool": masks[1], "iters": 12, "val_interval": 0, **arguments}
    start = None if "teacher" in arguments else 0.5
    options = {"pseudo_labels.start": start, "pseudo_labels.rounds": 2, **(options or {})}
    return train_segmenter(masks[0], folder, options, **arguments)


def detect(boxes, folder, recipe="detect", options=None, **arguments):
    arguments = {"pool": boxes[1], "iters": 8, "val_interval": 0, **arguments}
    options = tiny_options(**options or {})
    return selfsup.train(recipe, data=boxes[0], work_dir=folder, cfg_options=options, **arguments)


def state_of(folder):
    return last_checkpoint(folder)["resume"]["hooks"]["PoolHook.1"]


@pytest.fixture(scope="module")
def segmenter(masks, tmp_path_factory):
    return segment(masks, tmp_path_factory.mktemp("run"), {"report": True}, iters=48)


def test_the_verdict_compares_with_the_model_of_the_labels_alone(segmenter):
    rows = [row for row in read_metrics(segmenter.work_dir) if "val/mIoU" in row]
    assert [(row["iter"], row.get("pool/start")) for row in rows] == [(24, 1), (48, None)]
    start, last = (row["val/mIoU"] for row in rows)
    assert rows[1]["val/mIoU_gain"] == pytest.approx(last - start)
    assert (segmenter.verdict.start, segmenter.verdict.last) == (start, last) and last > 80
    page = (segmenter.work_dir / "report.html").read_text()
    assert "labelled by the student" in page and "true, predicted, mistakes" in page


def test_a_pool_that_does_harm_leaves_the_start(masks, tmp_path, monkeypatch):
    def mislabel(self, result):
        return pack(self, ((result[0] + 1) % 3, result[1]))

    pack = SegmentationDataset.pack
    monkeypatch.setattr(SegmentationDataset, "pack", mislabel)
    monkeypatch.setattr(SegmentationDataset, "from_pool", lambda self, _: bool(self.pseudo_labels))
    options = {"pseudo_labels.rounds": 1}
    run = segment(masks, tmp_path / "run", options, iters=36, hooks=[{"type": "EMAHook"}])
    assert run.verdict.headline == "The start is kept" and run.verdict.last < run.verdict.start
    stored = json.loads((tmp_path / "run" / "run.json").read_text())["scores"]["mIoU"]
    scored = selfsup.evaluate(tmp_path / "run", data=masks[0])["mIoU"]
    assert scored == pytest.approx(run.verdict.start, abs=0.05) and stored == run.verdict.start
    by_class = read_run(tmp_path / "run").class_scores.after
    assert np.mean(list(by_class.values())) == pytest.approx(stored, abs=0.05)

    longer = segment(masks, tmp_path / "run", options, iters=74, resume=True)
    starts = [row for row in read_metrics(longer.work_dir) if row.get("pool/start")]
    assert [row["iter"] for row in starts] == [18, 37]
    assert longer.verdict.start == starts[1]["val/mIoU"]


@pytest.mark.parametrize("stop", [3, 6, 8])  # before the first round, at its start, and in it
def test_a_resumed_run_is_the_same_run(masks, tmp_path_factory, tmp_path, stop):
    whole = tmp_path_factory.getbasetemp() / "whole_pool_run"
    if not whole.exists():
        segment(masks, whole, workers=1)
    segment(masks, tmp_path, {"train_cfg.stop_at_iter": stop})
    segment(masks, tmp_path, resume=True)
    assert_same_state(whole, tmp_path)


def test_a_run_resumes_after_the_pool_has_changed_but_not_without_it(masks, tmp_path):
    own = masks[0], shutil.copytree(masks[1], tmp_path / "pool")
    segment(own, tmp_path / "run", {"train_cfg.stop_at_iter": 10})
    (own[1] / "200.png").unlink()
    with pytest.raises(SelfsupError, match=r"pseudo_labels\.pool"):
        segment(own, tmp_path / "run", resume=True, pool=masks[0])
    segment(own, tmp_path / "run", resume=True)
    assert sorted(state_of(tmp_path / "run")["labels"]["rows"].tolist()) == list(range(9))


def test_the_pool_has_each_unannotated_image_once_and_no_held_out_one(masks, tmp_path, caplog):
    data = shutil.copytree(masks[0], tmp_path / "set")
    pool = shutil.copytree(masks[1], tmp_path / "pool")
    save(data / "train" / "images" / "bare.png", scene(300)[0])
    for name, source in dict(
        val="val/images/100", known="train/images/0", twice="train/images/bare"
    ).items():
        shutil.copy(data / f"{source}.png", pool / f"{name}.png")
    with caplog.at_level(logging.INFO, "selfsup"):
        segment((data, pool), tmp_path / "run", iters=1)
    assert "The pool has 11 images" in caplog.text


def pool_of(source, pool, **keys):
    task = TASKS.build("segmentation")
    data = task.opened(DataSettings(str(source), image_size=32, **keys))
    add_pool(crops := SegmentationDataset(data=data, scale=1.0), task, data, Teaching(pool=pool))
    return crops.pool


@pytest.mark.parametrize(("name", "columns"), [("patient_", None), ("ward ", {"group": ".."})])
def test_the_group_of_a_held_out_image_stays_out_of_the_pool(tmp_path, name, columns):
    for number, split in enumerate(["train", "train", "val", "val"]):
        for kind, content in zip(("images", "masks"), scene(number)):
            save(tmp_path / "set" / split / kind / f"{name}{number}" / f"{number}.png", content)
    files = [tmp_path / "pool" / f"{name}{number}" / "new.png" for number in range(5)]
    for number, file in enumerate(files):
        save(file, scene(50 + number)[0])
    for pool in (files, str(tmp_path / "pool")):
        found = pool_of(tmp_path / "set", pool, columns=columns).paths()
        assert sorted(found) == [str(files[number]) for number in (0, 1, 4)]


def test_each_set_in_a_list_keeps_its_val_split_out_of_the_pool(masks, tmp_path):
    for seed, split in enumerate(["train", "val"], 300):
        save(tmp_path / split / f"{seed}.png", scene(seed)[0])
    assert len(pool_of(masks[0], [str(masks[1]), str(tmp_path)])) == 11


def test_scenes_are_cut_into_tiles_but_not_the_annotated_ones(masks, tmp_path):
    data = shutil.copytree(masks[0], tmp_path / "set")
    save(data / "train" / "images" / "bare.png", scene(300, (64, 96))[0])
    pool = pool_of(data, str(data), tile=32)
    assert [pool.size(index) for index in range(len(pool))] == [(32, 32)] * 6


def test_an_unreadable_pool_is_refused_before_training(masks, tmp_path):
    save(tmp_path / "broken.png", "no picture")
    with pytest.raises(SelfsupError, match=r"drawn from the pool.*broken\.png"):
        pool_of(masks[0], str(tmp_path))


def test_a_longer_run_labels_the_pool_again(masks, segmenter, tmp_path, caplog):
    shutil.copytree(segmenter.work_dir, tmp_path / "run")
    with caplog.at_level(logging.INFO, "selfsup"):
        segment(masks, tmp_path / "run", {"report": False}, iters=66, resume=True)
    assert "Round 2 of 2" in caplog.text  # which now begins at step 49


def test_a_teacher_resumes_exactly_and_after_any_change(masks, segmenter, tmp_path, monkeypatch):
    def run(name, stop=None, **arguments):
        options = {"pseudo_labels.rounds": 1, "train_cfg.stop_at_iter": stop}
        segment(own, tmp_path / name, options, teacher=teacher, iters=6, **arguments)

    own = masks[0], shutil.copytree(masks[1], tmp_path / "pool")
    teacher = shutil.copytree(segmenter.work_dir, tmp_path / "teacher")
    run("whole")
    run("parts", stop=1)
    run("parts", resume=True)
    assert_same_state(tmp_path / "whole", tmp_path / "parts")

    run("changed", stop=3)
    save(own[1] / "200.png", "no longer a picture")
    teacher = teacher.rename(tmp_path / "moved")
    monkeypatch.setattr(labelling, "_CHUNK", 1)
    run("changed", resume=True)
    state = state_of(tmp_path / "changed")
    assert state["labelled"] == "teacher" and len(state["labels"]["rows"]) == 9


def test_detr_learns_from_a_pool_and_a_whole_detector(boxes, tmp_path):
    pytest.importorskip("transformers")
    library_detector("detr").save_pretrained(weights := tmp_path / "detr")
    given = dict(weights=weights, teacher=weights, image_size=64, batch_size=2, iters=2, workers=0)
    options = {"report": False, "pseudo_labels.start": 0.5}
    selfsup.train(
        "detr", data=boxes[0], pool=boxes[1], work_dir=tmp_path / "r", cfg_options=options, **given
    )
    assert len(state_of(tmp_path / "r")["labels"]["rows"]) == 2
    with pytest.raises(SelfsupError, match="cannot teach Mask R-CNN"):
        detect(boxes, tmp_path / "masks", "mask_rcnn", {"model.hidden": 16}, teacher=weights)


def test_a_run_that_ends_before_its_first_round_says_so(masks, tmp_path, caplog):
    segment(masks, tmp_path, {"train_cfg.end_at_iter": 2})
    assert "the pool was not used" in caplog.text


def test_the_log_gives_all_that_repeats_a_timed_run(masks, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("selfsup.engine.budget._time_steps", lambda *_: {0.5: 100.0})
    monkeypatch.setattr("selfsup.engine.hooks.pool.seconds_for", lambda _, pool: 12.0 * len(pool))
    with caplog.at_level(logging.INFO, "selfsup"):
        segment(masks, tmp_path / "timed", iters=None, minutes=10)
    steps = last_checkpoint(tmp_path / "timed")["meta"]["iter"]
    assert f"--iters {steps} --cfg-options pseudo_labels.images=3 repeats" in caplog.text
    segment(masks, tmp_path / "again", {"pseudo_labels.images": 3}, iters=steps)
    assert_same_state(tmp_path / "timed", tmp_path / "again")


def test_a_teacher_labels_once_and_only_while_it_is_better(masks, segmenter, tmp_path, monkeypatch):
    labellers = []

    def label(model, *arguments):
        labellers.append(model)
        return original(model, *arguments)

    original = labelling.label
    monkeypatch.setenv("SELFSUP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(labelling, "label", label)
    for name in ("first", "again"):
        segment(masks, tmp_path / name, teacher=segmenter.work_dir, iters=6)
        assert state_of(tmp_path / name)["labelled"] == "teacher" and len(labellers) == 1
    segment(masks, tmp_path / "better", teacher=tmp_path / "first", weights=segmenter.work_dir)
    assert state_of(tmp_path / "better")["labelled"] == "student"


@pytest.mark.parametrize("train", [segment, detect])
def test_a_backbone_teaches_through_a_head_fitted_to_the_labels(masks, boxes, tmp_path, train):
    data = masks if train is segment else boxes
    options = {"data.label_fraction": 0.5}
    train(data, tmp_path / "run", options=options, teacher=models.pretrained(tmp_path), iters=4)
    state = state_of(tmp_path / "run")
    assert state["labelled"] == "teacher"
    assert (
        state["teacher"] > 2 * state["start"]["scores"]["mIoU" if train is segment else "bbox_mAP"]
    )


def test_the_light_detector_learns_with_a_pool_and_exports(boxes, tmp_path):
    run = detect(boxes, tmp_path / "run", iters=120, options={"report": True})
    selfsup.export(tmp_path / "run", tmp_path / "d.onnx", format="onnx")
    ours, exported = (selfsup.evaluate(tmp_path / n, data=boxes[0]) for n in ("run", "d.onnx"))
    assert ours["bbox_mAP_50"] > 0.8
    assert exported["bbox_mAP"] == pytest.approx(ours["bbox_mAP"], abs=0.01)
    assert "Missed and false boxes" in (run.work_dir / "report.html").read_text()


def test_mask_rcnn_learns_its_own_masks(boxes, tmp_path):
    small = dict(hidden=16, proposals=(20, 10), sampled=8, score_threshold=0.0, mask_convs=1)
    options = {f"model.{key}": value for key, value in small.items()}
    detect(boxes, tmp_path, "mask_rcnn", options, iters=2)
    labels = labelling.from_arrays(state_of(tmp_path)["labels"])
    assert labels and all(json.loads(packed)[3][0]["size"] == [48, 64] for _, packed in labels)


def test_a_time_budget_fixes_how_many_images_are_labelled(monkeypatch):
    monkeypatch.setattr("selfsup.engine.hooks.pool.seconds_for", lambda _, pool: len(pool) / 1e3)
    monkeypatch.setattr(PoolHook, "_predictor", lambda *_: None)
    runner = SimpleNamespace(config={"pseudo_labels": {}}, inference_model=torch.nn.Identity)
    runner.device = torch.device("cpu")
    hook = PoolHook(Teaching(pool="pool"))
    hook._pool = np.zeros(1_000_000)
    assert hook.plan(runner, 10.001, 0.5) == pytest.approx(1.5 + 0.5)
    assert runner.config["pseudo_labels"] == {"images": 1500}


def _on_two(masks, folder, teacher):
    segment(masks, folder, batch_size=4, iters=6)
    PoolHook._beats = lambda *_: True  # the teacher labels, and the start is kept
    segment(masks, folder / "sharded", {"strategy": "fsdp"}, batch_size=4, iters=4, teacher=teacher)


def test_the_start_has_a_backbone_that_has_learned(masks, tmp_path):
    segment(masks, tmp_path, {"model.thaw": 0.6}, iters=16)
    start = dict(state_of(tmp_path)["start"]["weights"])
    name, initial = next(selfsup.load_backbone(tmp_path / "initial.pth").named_parameters())
    assert not torch.equal(start[f"backbone.{name}"], initial)


def test_two_processes_share_the_labelling(masks, segmenter, tmp_path):
    on_processes(2, _on_two, masks, tmp_path, segmenter.work_dir)
    kept, state = last_checkpoint(tmp_path / "sharded"), state_of(tmp_path / "sharded")
    torch.testing.assert_close(dict(kept["state_dict"]), dict(state["start"]["weights"]))
    assert state_of(tmp_path)["labels"]["rows"].tolist() == [*range(6), 8, 9]  # the second round


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"custom_hooks": []}, "need held-out annotations"),
        ({"pseudo_labels.rounds": 0}, "rounds is a count"),
        ({"pseudo_labels.round": 1}, "Unknown key 'round'"),
    ],
)
def test_mistakes_are_named(masks, tmp_path, options, message):
    with pytest.raises(SelfsupError, match=message):
        segment(masks, tmp_path, options)


def test_a_pool_needs_new_images_and_a_detector_or_segmenter(masks, tmp_path):
    with pytest.raises(SelfsupError, match="no image that is not annotated"):
        segment(masks, tmp_path / "a", pool=masks[0])
    with pytest.raises(SelfsupError, match="selfsup train selftrain"):
        options = {"model.backbone": TINY_BACKBONE}
        selfsup.train(
            "simclr", data=masks[1], pool=masks[1], work_dir=tmp_path / "b", cfg_options=options
        )
