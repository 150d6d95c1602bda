"""What each command scores, leaves out and says."""

import json
import shutil

import numpy as np
import pytest
import torch

import selfsup
from selfsup.data.splits import NothingUnseen
from selfsup.errors import SelfsupError
from selfsup.weights.history import seen_by
from tests.data.pictures import write_images
from tests.tiny import train_tiny, write_classes, write_splits


@pytest.fixture(scope="module")
def run(splits, tmp_path_factory):
    return train_tiny(splits, tmp_path_factory.mktemp("run"), "finetune", iters=1).work_dir


def test_training_images_are_scored_only_on_request_and_named_so(run, splits):
    for command in (selfsup.evaluate, selfsup.probe):
        with pytest.raises(NothingUnseen, match="--split train"):
            command(run, splits / "train")
    assert "a training score" in selfsup.evaluate(run, splits, split="train").about
    assert selfsup.evaluate(run, splits).about.endswith("(val)")
    assert "also chose the model" in selfsup.evaluate(run / "best.pth", splits).about


def test_learned_copies_are_left_out_and_counted(run, splits, tmp_path):
    copy = shutil.copytree(splits / "val", tmp_path / "copy")
    for number in range(3):
        shutil.copy(splits / f"train/class0/{number}.png", copy / f"class0/again{number}.png")
    scores = selfsup.evaluate(run, copy)
    assert scores["top1"] == selfsup.evaluate(run, splits)["top1"]
    assert scores.about.startswith("12 images") and "3 seen images are left out" in scores.about


def test_re_encoded_training_images_are_not_taken_for_new_ones(tmp_path):
    data = write_classes(tmp_path / "set", (6, 6))
    train_tiny(data, tmp_path / "run", "finetune", iters=1)
    shutil.rmtree(data)
    with pytest.raises(NothingUnseen, match="--split all"):
        selfsup.evaluate(tmp_path / "run", write_classes(data, (6, 6), size=12))


def test_leave_one_out_skips_what_the_weights_learned(run, splits):
    found = selfsup.probe(run, splits, evaluators=["LeaveOneOut"])
    assert len(found.outcomes["knn_loo_top1"]) == 12


def test_a_run_s_initial_weights_are_no_whole_model(run, splits):
    with pytest.raises(SelfsupError, match=r"holds only a backbone.*selfsup probe"):
        selfsup.evaluate(run / "initial.pth", data=splits)


def test_a_student_and_the_files_made_from_it_have_the_teacher_s_record(run, splits, tmp_path):
    options = {"custom_hooks": [], "model.teacher": str(run)}
    student = train_tiny(splits / "val", tmp_path / "student", "distill", options, iters=1)
    learned = seen_by(run).learned.tolist()
    assert len(learned) == 48 and seen_by(student).learned.tolist() == learned
    assert not seen_by(run / "initial.pth")
    selfsup.embed(student, splits, tmp_path / "features.npz")
    with np.load(tmp_path / "features.npz") as stored:
        assert json.loads(stored["seen"].item())["learned"] == seen_by(run).to_dict()["learned"]
        assert stored["held_out"].tolist() == ["/val/" in path for path in stored["paths"]]


def test_a_resumed_run_keeps_its_hold_out_when_the_set_has_grown(tmp_path):
    data, folder = write_classes(tmp_path / "set", (10, 10)), tmp_path / "run"
    train_tiny(data, folder, "finetune", iters=1)
    held = seen_by(folder).held.tolist()
    write_images(data, [f"class{n % 2}/new{n}.png" for n in range(20)], 16, 16)
    train_tiny(data, folder, "finetune", iters=2, resume=True)
    assert (seen_by(folder).held.tolist(), len(seen_by(folder).learned)) == (held, 38)


def test_a_watched_test_split_chooses_nothing(tmp_path):
    data = write_splits(tmp_path / "set")
    (data / "val").rename(data / "test")
    watch = {"data.watch_test": True, "optim_wrapper.optimizer.lr": 1.0}
    run = train_tiny(data, tmp_path / "run", "finetune", watch, epochs=3)
    best = torch.load(run.work_dir / "best.pth", weights_only=True)
    assert best["meta"]["epoch"] == 3 and best["model"]["temperature"] is None
    seen = seen_by(run.work_dir / "best.pth")
    assert (len(seen.learned), len(seen.chose)) == (48, 0)
    stopping = {"custom_hooks": [dict(type="ValidateHook", patience=1)], **watch}
    with pytest.raises(SelfsupError, match="Early stopping would follow a test split"):
        train_tiny(data, tmp_path / "other", "finetune", stopping)
    given = train_tiny(
        data / "train", tmp_path / "given", "finetune", val_data=data / "test", iters=1
    )
    assert len(seen_by(given).held) == 6


def test_a_classifier_of_tiles_is_scored_on_tiles(splits, tmp_path):
    run = train_tiny(splits, tmp_path / "run", "finetune", {"data.tile": 8}, iters=1)
    copy = shutil.copytree(splits / "val", tmp_path / "copy")
    onnx = selfsup.export(run, tmp_path / "model.onnx")
    (tmp_path / "model.onnx.json").unlink()
    for weights in (run, onnx):
        assert selfsup.evaluate(weights, copy).about.startswith("48 images")
        assert selfsup.predict(weights, copy, tmp_path / "out").images == 48
    assert len(seen_by(onnx).learned) == 48 * 5


def test_two_held_out_images_do_not_measure_collapse(tmp_path):
    write_images(tmp_path / "set", [f"train/{n}.png" for n in range(40)])
    write_images(tmp_path / "set", ["val/0.png", "val/1.png"])
    assert selfsup.probe("random:convnet", tmp_path / "set")["rankme"] > 2
    assert "rankme" not in selfsup.probe("random:convnet", tmp_path / "set/val")


def test_transfer_scores_all_starts_on_what_none_has_learned(run, splits, tmp_path):
    mixed = shutil.copytree(splits / "val", tmp_path / "mixed")
    shutil.copytree(splits / "train/class0", mixed / "class0/learned")
    data = write_classes(tmp_path / "new", (4, 4, 4), seed=2)
    options = dict(config="finetune", seeds=1, iters=1, batch_size=4, workers=0, device="cpu")
    found = selfsup.transfer(run, data, val_data=mixed, work_dir=tmp_path / "out", **options)
    unseen = [selfsup.evaluate(each, splits) for each in tmp_path.glob("out/*/*/seed_0")]
    assert {row.runs[0]["top1_low"] for row in found.rows} == {each["top1_low"] for each in unseen}
