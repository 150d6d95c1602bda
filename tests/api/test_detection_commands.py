import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from sklearn.metrics import accuracy_score

from selfsup.api.evaluate import evaluate, score
from selfsup.api.export import export
from selfsup.api.predict import predict
from selfsup.api.train import train
from selfsup.api.transfer import transfer
from selfsup.backbones.base import Backbone
from selfsup.cli.main import main
from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError
from selfsup.evaluation.build import build_evaluators
from selfsup.models.model import Model
from selfsup.tasks.detection.box_features import BoxPass
from selfsup.tasks.detection.drawing import caption
from selfsup.tasks.detection.slicing import Slicing
from selfsup.tasks.detection.task import DetectionTask
from selfsup.tasks.validation import TaskPass
from selfsup.weights.whole_model import load_model
from tests.detection_sets import (
    TINY_BACKBONE,
    coco_set,
    scenes,
    tiny_options,
    write_coco,
    write_picture,
    write_voc,
    write_yolo,
)
from tests.opened_sets import open_detection, scored
from tests.processes import on_processes
from tests.tiny import assert_same_state, train_tiny, write_classes, write_splits

ONCE = [dict(type="ValidateHook", interval=0, initial=False)]
RCNN = {"model.hidden": 16, "model.proposals": (30, 10), "model.sampled": 8, "model.channels": 32}


def cli(*words):
    return main(list(map(str, words)))


def fit(recipe, data, folder, options=None, **arguments):
    options = tiny_options(custom_hooks=ONCE, **(options or {}))
    options["default_hooks.checkpoint.interval"] = 1000
    return train(recipe, data=data, work_dir=folder, cfg_options=options, **arguments)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return coco_set(tmp_path_factory.mktemp("boxes"), train=24)


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    options = {"optim_wrapper.optimizer.lr": 5e-3, "model.head_convs": 1}
    return fit("fcos", data, tmp_path_factory.mktemp("run"), options, iters=90)


def test_it_learns_and_every_way_of_scoring_agrees(run, data, tmp_path):
    assert run.scores["bbox_mAP_50"] > 0.9 and (run.work_dir / "best.pth").exists()
    saved = tmp_path / "saved.json"
    assert evaluate(run.work_dir, data, save_predictions=saved) == pytest.approx(run.scores)
    assert score(data, saved) == pytest.approx(run.scores)
    assert {row["category_id"] for row in json.loads(saved.read_text())} == {3, 7}

    assert cli("predict", run, data, "--split", "val", "--out", tmp_path, "--no-pictures") == 0
    truth = COCO(data / "annotations/instances_val2017.json")
    truth.dataset["info"] = {}
    for annotation in truth.dataset["annotations"]:
        width, height = annotation["bbox"][2:]
        annotation.update(id=annotation["id"] + 1, iscrowd=0, area=width * height)
    truth.createIndex()
    theirs = COCOeval(truth, truth.loadRes(str(tmp_path / "predictions.json")), "bbox")
    theirs.evaluate()
    theirs.accumulate()
    theirs.summarize()
    points = [value for key, value in run.scores.items() if not key.endswith(("_low", "_high"))]
    assert points == pytest.approx(theirs.stats.tolist())

    # A plain folder has other ids, so its predictions are matched by file name.
    assert score(data, predict(run, data / "val2017", tmp_path).path) == pytest.approx(run.scores)


def test_classes_are_matched_by_name_in_another_set(run, tmp_path):
    found = [*scenes(4, seed=1), []]  # the validation images

    def renumber(content):
        content["categories"] = [
            dict(id=1, name="red"),
            dict(id=0, name="x"),
            dict(id=2, name="blue"),
        ]
        for annotation in content["annotations"]:
            annotation["category_id"] = {3: 2, 7: 1}[annotation["category_id"]]

    write_coco(tmp_path / "coco/set.json", tmp_path / "coco", found, edit=renumber)
    write_voc(tmp_path / "voc", tmp_path / "voc", found)
    assert evaluate(run.work_dir, tmp_path / "coco") == pytest.approx(run.scores)
    assert cli("evaluate", run, "--data", tmp_path / "voc", "--json", tmp_path / "s.json") == 0
    scores = json.loads((tmp_path / "s.json").read_text())
    assert scores["bbox_mAP"] == pytest.approx(run.scores["bbox_mAP"]) and scores["voc_mAP"] > 0.9


def test_saving_without_scoring_needs_no_labels(run, tmp_path):
    write_coco(tmp_path / "set.json", tmp_path, scenes(2), edit=lambda c: c.pop("annotations"))
    words = ["evaluate", run, "--data", tmp_path / "set.json"]
    assert cli(*words) == 1
    assert cli(*words, "--no-score", "--save-predictions", tmp_path / "out.json") == 0
    assert {row["image_id"] for row in json.loads((tmp_path / "out.json").read_text())} == {0, 10}


def test_an_unreadable_validation_image_is_an_error_unless_skipped(run, data, tmp_path):
    shutil.copytree(data, tmp_path, dirs_exist_ok=True)
    (tmp_path / "val2017/img1.png").write_bytes(b"")
    with pytest.raises(SelfsupError, match=r"img1\.png.*change the result"):
        evaluate(run.work_dir, tmp_path)
    assert evaluate(run.work_dir, tmp_path, skip_unreadable=True).about.startswith("4 images")


def test_pictures_with_equal_names_do_not_collide(run, tmp_path):
    found, photos = scenes(3, seed=5), tmp_path / "photos"
    for name, objects in zip(("a/x.png", "b/x.png", "b/x.bmp"), found):
        write_picture(photos / name, objects)
    (photos / "broken.jpg").write_bytes(b"not an image")
    for _ in range(2):  # the second time, its own pictures lie among the images
        result = predict(run, photos, photos / "out", threshold=0.4)
        assert (result.images, result.skipped) == (3, 1) and result.objects >= 6
    rows = json.loads(result.path.read_text())
    assert len({(row["image_id"], row["file_name"]) for row in rows}) == 3
    assert (photos / "out/b/x.bmp.jpg").exists()
    for name in ("a/x.png", "b/x.png"):
        drawn, original = (np.asarray(Image.open(f / name)) for f in (photos / "out", photos))
        assert 0 < (drawn != original).any(2).mean() < 0.7

    predict(run, photos / "a", tmp_path / "none", threshold=1)
    untouched, original = (
        np.asarray(Image.open(f / "x.png")) for f in (tmp_path / "none", photos / "a")
    )
    assert np.array_equal(untouched, original)
    with pytest.raises(SelfsupError, match="Will not overwrite"):
        predict(run, photos / "a", photos / "a")


def test_predicting_on_a_half_labelled_folder_takes_every_image(run, tmp_path):
    write_voc(tmp_path / "set", tmp_path / "set", scenes(2))
    write_picture(tmp_path / "set/new.png", scenes(1)[0])
    rows = json.loads(predict(run, tmp_path / "set", tmp_path / "out").path.read_text())
    assert {row["image_id"] for row in rows} == {"img0", "img1", "new"}


def test_predicting_on_a_coco_folder_takes_the_images_that_it_does_not_list(run, tmp_path):
    write_coco(tmp_path / "set/result.json", tmp_path / "set/images", scenes(2))
    write_picture(tmp_path / "set/images/new.png", scenes(1)[0])
    rows = json.loads(predict(run, tmp_path / "set", tmp_path / "out").path.read_text())
    assert {row["image_id"] for row in rows} == {0, 10, "new"}
    assert predict(run, tmp_path / "set/result.json", tmp_path / "out").images == 2
    write_picture(tmp_path / "set/images/new.tif", scenes(1)[0])
    rows = json.loads(predict(run, tmp_path / "set", tmp_path / "out").path.read_text())
    assert {row["image_id"] for row in rows} == {0, 10, "new", "images/new.tif"}


def test_predicting_into_a_yolo_folder_without_class_names(run, tmp_path):
    write_yolo(tmp_path, tmp_path, scenes(2), stem="a")
    (tmp_path / "a0.txt").write_text("3 0.5 0.5 0.2 0.2")
    for _ in range(2):
        result = predict(run, tmp_path, tmp_path / "found")
        assert result.images == len(open_detection(tmp_path, "all")) == 2
    assert {row["category_id"] for row in json.loads(result.path.read_text())} == {3, 7}


def test_a_class_that_the_font_cannot_write_is_drawn_as_its_id():
    assert [caption(name, 4) for name in ("Käfer", "собака", "猫")] == ["Käfer", "собака", "id 4"]


def test_the_detection_limit_can_be_changed(run, data, tmp_path):
    assert (
        cli("predict", run, data / "val2017/img0.png", "--out", tmp_path, "--max-detections", 1)
        == 0
    )
    assert len(json.loads((tmp_path / "predictions.json").read_text())) == 1


def test_slices_find_what_is_too_small_in_the_whole_image(run, data, tmp_path):
    assert evaluate(run.work_dir, data, slicing=Slicing(64)) == pytest.approx(run.scores)
    objects = [
        (label, (x1 + 64 * (i % 4), y1 + 48 * (i // 4), x2 + 64 * (i % 4), y2 + 48 * (i // 4)))
        for i, scene in enumerate(scenes(12, seed=2))
        for label, (x1, y1, x2, y2) in scene
    ]
    size = dict(width=256, height=144)
    write_coco(tmp_path / "a.json", tmp_path, [objects], edit=lambda c: c["images"][0].update(size))
    write_picture(tmp_path / "img0.png", objects, (256, 144))
    words = ["--data", tmp_path / "a.json", "--json", tmp_path / "s.json", "--slice-size", 64]
    assert cli("evaluate", run, *words, "--slice-overlap", 0.45) == 0
    sliced = json.loads((tmp_path / "s.json").read_text())["bbox_mAP_50"]
    assert sliced > 0.7 > 0.3 > evaluate(run.work_dir, tmp_path / "a.json")["bbox_mAP_50"]


def test_mask_rcnn_resumes_exactly_and_gives_masks(data, tmp_path):
    options = {**RCNN, "model.mask_convs": 1, "model.score_threshold": 0}
    whole = fit("mask_rcnn", data, tmp_path / "whole", options, iters=3)
    fit("mask_rcnn", data, tmp_path / "parts", {**options, "train_cfg.stop_at_iter": 2}, iters=3)
    fit("mask_rcnn", data, tmp_path / "parts", options, iters=3, resume=True)
    assert_same_state(tmp_path / "whole", tmp_path / "parts")
    result = predict(whole, data, tmp_path / "out", split="val", threshold=0)
    assert json.loads(result.path.read_text())[0]["segmentation"]["size"] == [48, 64]
    assert "segm_mAP" in whole.scores and score(data, result.path) == pytest.approx(whole.scores)


def test_a_hold_out_is_scored_only_for_the_run_that_held_it_out(run, tmp_path):
    write_voc(tmp_path / "set", tmp_path / "set", scenes(10, seed=5))
    own = fit("retinanet", tmp_path / "set", tmp_path / "run", iters=1)
    assert evaluate(own.work_dir, tmp_path / "set").about.startswith("1 images")
    assert evaluate(run.work_dir, tmp_path / "set").about.startswith("10 images")


def test_the_hold_out_is_the_run_s_after_the_set_grows_or_is_copied(tmp_path, capsys):
    data, copy = tmp_path / "set", tmp_path / "copy"
    write_voc(data, data, scenes(20))
    own, held = fit("fcos", data, tmp_path / "run", iters=1), open_detection(data).image_ids
    write_voc(data, data, scenes(3, seed=1), stem="added")
    shutil.copytree(data, copy)
    for place in (data, copy):
        assert scored(place, None, own.work_dir, "boxes")[0].boxes.image_ids == held
        assert scored(place, "val", own.work_dir, "boxes")[0].boxes.image_ids == held
        assert len(scored(place, "all", own.work_dir, "boxes")[0].boxes) == 23
    for file in copy.glob(f"{held[0]}.*"):
        file.unlink()
    assert scored(copy, None, own.work_dir, "boxes")[0].boxes.image_ids == held[1:]
    assert "has 1 images that this model held out" in capsys.readouterr().out
    write_voc(copy, copy, scenes(20, seed=2))  # other pictures under the same names
    assert len(scored(copy, None, own.work_dir, "boxes")[0].boxes) == 23
    fit("fcos", data, tmp_path / "run", iters=2, resume=True)
    assert scored(data, None, own.work_dir, "boxes")[0].boxes.image_ids == held


def test_a_classifier_s_hold_out_survives_new_images(tmp_path):
    data = write_classes(tmp_path / "set", (10, 10))
    own = train_tiny(data, tmp_path / "run", "linear", weights="random:convnet", epochs=1)

    def chosen():
        images, split = scored(data, None, own.work_dir, "labels")
        return split, [images.path(index) for index in range(len(images))]

    before = chosen()
    write_classes(data / "class0/more", [6], seed=3)
    assert chosen() == before and (before[0], len(before[1])) == ("holdout", 2)


def test_changed_classes_stop_a_resume_and_foreign_ones_a_start(tmp_path):
    data, other = tmp_path / "set", tmp_path / "other"
    write_voc(data, data, scenes(10))
    fit("fcos", data, tmp_path / "run", iters=1)
    for file in data.glob("*.xml"):
        file.write_text(file.read_text().replace("blue", "teal"))
    with pytest.raises(SelfsupError, match=r"gone: \['blue'\], new: \['teal'\]"):
        fit("fcos", data, tmp_path / "run", iters=2, resume=True)
    write_yolo(other, other, scenes(2))
    with pytest.raises(SelfsupError, match="The detector knows"):
        fit("fcos", data, tmp_path / "new", val_data=other, iters=1)
    assert not list((tmp_path / "new").glob("[ei][pt]*.pth"))


def validate_and_train(weights, data, sparse, folder):
    settings, model = DataSettings(source=str(data)), load_model(weights)
    with torch.no_grad():
        scores = TaskPass(DetectionTask(), build_evaluators("CocoMAP"), settings, workers=0).run(
            model
        )
        evaluators = build_evaluators(dict(type="BoxKNN", image_size=64, k=3))
        scores |= BoxPass(evaluators, settings, workers=0).run(model)
    if folder is not None:
        options = {**RCNN, "model.mask_convs": 1, "sync_bn": True}
        hooks = [dict(type="EMAHook")]
        fit("mask_rcnn", sparse, folder, options, iters=2, batch_size=1, hooks=hooks)
    return scores


def test_processes_with_no_images_or_no_boxes_finish(run, data, tmp_path):
    # Of three processes, one gets no validation batch and one only the image without boxes.
    # In training, one image of three has boxes.
    for split, found in (("train", [*scenes(1), [], []]), ("val", scenes(1, seed=1))):
        write_coco(tmp_path / f"set/{split}.json", tmp_path / f"set/{split}", found)
    arguments = (run.work_dir, data, tmp_path / "set")
    shared = on_processes(3, validate_and_train, *arguments, tmp_path / "run")[0]
    assert shared == pytest.approx(validate_and_train(*arguments, None))
    assert (tmp_path / "run/best.pth").exists()


class Colours(Backbone):
    out_features, channels, strides = 3, (3,), (4,)

    def feature_maps(self, images):
        return [torch.nn.functional.avg_pool2d(images, 4)]


def test_box_knn_pools_inside_the_boxes(data):
    evaluators = build_evaluators(dict(type="BoxKNN", k=3))
    task, model = (
        BoxPass(evaluators, DataSettings(source=str(data)), workers=0),
        Model(backbone=Colours()),
    )
    features = task.features(model, 160, -1, 100)
    labels = np.concatenate([image.labels for image in open_detection(data).images])
    assert features.query_labels.tolist() == labels.tolist() and len(features.bank) == 46
    colours = torch.tensor([[0, 0, 255], [255, 0, 0]], dtype=torch.uint8)[labels, :, None, None]
    torch.testing.assert_close(
        features.queries, model.normalize(colours).flatten(1), atol=0.45, rtol=0
    )
    assert task.run(model) == dict(box_knn_top1=100, box_knn_top5=100, box_knn_balanced=100)


def test_box_knn_follows_pretraining_on_a_detection_set(data, tmp_path):
    hook = dict(type="ValidateHook", evaluators=[dict(type="BoxKNN", image_size=32), "RankMe"])
    pretrained = train_tiny(
        data, tmp_path, options={"custom_hooks": [hook]}, image_size=16, iters=1
    )
    assert pretrained.history[0]["val/box_knn_top1"] > 90 and "rankme" in pretrained.scores
    for command in (["evaluate", "--data", data], ["predict", data, "--out", tmp_path]):
        assert cli(command[0], pretrained, *command[1:]) == 1


def test_transfer_is_matched_and_resumes(run, data, tmp_path, capsys):
    options = tiny_options(**{"model.head_convs": 1})
    shared = dict(work_dir=tmp_path, iters=2, batch_size=2, cfg_options=options)
    first = transfer(run.work_dir, data, seeds=1, **shared)
    assert [row.verdict for row in first.rows] == [None, "one seed: noise unknown"]
    done = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/*/*/*.pth")}
    next(tmp_path.glob("random*/*/*/scores_val.json")).unlink()  # as if killed before scoring

    words = [f"{key}={value!r}" for key, value in options.items()]
    words = ["--iters", 2, "--batch-size", 2, "--seeds", 2, "--cfg-options", *words]
    assert (
        cli("transfer", run, "--data", data, "--work-dir", tmp_path, "--fractions", 0.25, 1, *words)
        == 0
    )
    assert done == {path: path.stat().st_mtime_ns for path in done}
    output = capsys.readouterr().out
    assert "Training on 6 COCO images" in output and "against random" in output
    rows = json.loads((tmp_path / "transfer.json").read_text())["rows"]
    assert [(row["fraction"], len(row["runs"])) for row in rows] == [(0.25, 2)] * 2 + [(1, 2)] * 2
    assert rows[3]["runs"][0] == first.rows[1].runs[0]
    assert rows[3]["difference"] == pytest.approx(rows[3]["mean"] - rows[2]["mean"])
    assert (tmp_path / "transfer.png").exists()

    starts = {
        path.parts[-4][:6]: torch.load(path, weights_only=True)
        for path in tmp_path.glob("*/labels_1/seed_1/initial.pth")
    }
    random, pretrained = starts.pop("random"), starts.popitem()[1]
    key = "backbone.layers.0.conv.weight"
    assert torch.equal(pretrained["state_dict"][key], load_model(run).state_dict()[key])
    assert not torch.equal(random["state_dict"][key], pretrained["state_dict"][key])
    assert random["model"] == pretrained["model"]
    assert list(random["model"]["backbone"]["widths"]) == list(TINY_BACKBONE["widths"])

    with pytest.raises(SelfsupError, match="different iters"):
        transfer(run.work_dir, data, **{**shared, "iters": 3})
    with pytest.raises(SelfsupError, match="has training images"):
        transfer(run.work_dir, data, split="train", **shared)


def test_transfer_notices_edited_labels(run, data, tmp_path):
    def swap_classes(split):
        file = tmp_path / f"set/annotations/instances_{split}2017.json"
        content = json.loads(file.read_text())
        for annotation in content["annotations"][::2]:
            annotation["category_id"] = 10 - annotation["category_id"]
        file.write_text(json.dumps(content))

    def compare():
        options = tiny_options(**{"model.head_convs": 1, "model.score_threshold": 0})
        shared = dict(work_dir=tmp_path / "runs", iters=20, seeds=1, cfg_options=options)
        return transfer(run.work_dir, tmp_path / "set", **shared).rows[1].mean

    shutil.copytree(data, tmp_path / "set")
    before = compare()
    swap_classes("val")
    (folder,) = (tmp_path / "runs").glob("run*/*/seed_0")
    assert compare() == evaluate(folder, tmp_path / "set")["bbox_mAP"] != before
    swap_classes("train")
    with pytest.raises(SelfsupError, match="different training split"):
        compare()


def test_classifier_accuracy_from_a_checkpoint_and_from_onnx(tmp_path):
    data = write_splits(tmp_path / "images", train=[6] * 7, val=[3] * 7)
    options = {"report": False, "custom_hooks": [], "train_dataloader.num_workers": 0}
    shared = dict(data=data, batch_size=8, epochs=3, cfg_options=options)
    probe = train(
        "linear", weights="random:convnet", image_size=16, work_dir=tmp_path / "run", **shared
    )
    files = sorted(data.glob("val/*/*.png"))
    pixels = torch.from_numpy(np.stack([Image.open(f) for f in files])).permute(0, 3, 1, 2)
    best = load_model(probe)(pixels, mode="test")["head0"].topk(5).indices.numpy()
    labels = np.repeat(np.arange(7), 3)
    expected = {
        "top1": 100 * accuracy_score(labels, best[:, 0]),
        "top5": 100 * (best == labels[:, None]).any(1).mean(),
    }
    for weights in (probe.work_dir, export(probe.work_dir, tmp_path / "m.onnx", "onnx")):
        scores = evaluate(weights, data)
        assert {key: scores[key] for key in expected} == pytest.approx(expected)

    shutil.rmtree(data / "val/class0")  # the folders' numbering shifts, their names do not
    rest = evaluate(probe.work_dir, data / "val")["top1"]
    assert rest == pytest.approx(100 * accuracy_score(labels[3:], best[3:, 0]))
    write_classes(tmp_path / "other", [2], seed=9).joinpath("class0").rename(tmp_path / "other/cat")
    (tmp_path / "other/dog").mkdir()
    shutil.copy(files[-1], tmp_path / "other/dog")
    with pytest.raises(SelfsupError, match="does not know cat, dog"):
        evaluate(probe.work_dir, tmp_path / "other")


def test_split_train_is_whole_and_a_limit_keeps_the_metrics(run, tmp_path, capsys):
    write_voc(tmp_path / "set", tmp_path / "set", scenes(10))
    made = predict(run.work_dir, tmp_path / "set", tmp_path / "out", split="train", pictures=False)
    assert made.images == 10
    words = ["score", tmp_path / "set", made.path, "--split", "train", "--max-detections", 200]
    assert cli(*words) == 0
    output = capsys.readouterr().out
    assert all(text in output for text in ("on 10 images", "AR200", "voc_mAP"))
    assert cli(*words, "--metric", "voc") == 0 and "AR200" not in capsys.readouterr().out


def test_val_data_in_transfer_and_evaluate(data, tmp_path):
    write_voc(tmp_path / "other", tmp_path / "other", scenes(3, seed=9))
    shared = dict(seeds=1, iters=1, batch_size=2, cfg_options=tiny_options())
    shared |= dict(val_data=tmp_path / "other", work_dir=tmp_path / "runs")
    for split, source, name in ((None, tmp_path / "other", "val-data"), ("val", data, "val")):
        result = transfer("random:convnet", data, split=split, **shared)
        (folder,) = tmp_path.glob("runs/*/*/seed_0")
        assert result.split == name
        assert result.rows[0].runs[0] == evaluate(folder, source, metrics=["coco", "voc"])
    own = fit("fcos", tmp_path / "other", tmp_path / "run", iters=1, val_data=data, batch_size=2)
    with pytest.raises(SelfsupError, match="trained on all 3 images"):
        evaluate(own.work_dir, tmp_path / "other")
