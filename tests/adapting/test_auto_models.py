"""`auto` with boxes or masks."""

import importlib
import shlex
from types import SimpleNamespace

import numpy as np
import pytest

import selfsup
from selfsup.cli.main import parse
from selfsup.engine.hooks.pool import PoolHook
from selfsup.evaluation.outcomes import Outcomes
from selfsup.search import choice, model_plan
from selfsup.storage.auto import Candidate, Search
from selfsup.weights.history import seen_by
from tests.detection_sets import coco_set
from tests.mask_sets import mask_set
from tests.tiny import write_classes

auto = importlib.import_module("selfsup.api.auto")


@pytest.mark.parametrize(("make", "key"), [(coco_set, "bbox_mAP"), (mask_set, "mIoU")])
def test_the_folder_is_the_finished_model(make, key, start, tmp_path, monkeypatch):
    def train(minutes, **options):
        if "pool" in options:
            options["cfg_options"]["pseudo_labels.images"] = 3  # as --minutes would set it
        return selfsup.train(**options, iters=2, batch_size=2)

    monkeypatch.setattr(PoolHook, "_beats", lambda *_: True)
    monkeypatch.setattr(auto, "train", train)
    data, pool = make(tmp_path / "set", 4, 3), write_classes(tmp_path / "pool", [4], size=40)
    given = dict(weights=start, teacher=start, image_size=64, workers=0, device="cpu")
    found = selfsup.auto(pool, data, minutes=100, work_dir=tmp_path / "auto", **given)
    runs = [each for each in found.candidates if each.options]
    assert [each.role for each in runs] == ["try", "fitted", "final"]
    assert all(len(each.outcomes["effects"]) == 3 and each.speed > 0 for each in runs)
    assert parse("train", shlex.split(runs[-1].command)[2:]).pool == str(pool)
    assert "pseudo_labels.images=3" in runs[-1].command and "The pool did harm" in found.notes[-1]
    score = found.named(found.winner).scores[key]
    exported = selfsup.export(found, tmp_path / "model.onnx")
    for model in (found, exported):
        assert selfsup.evaluate(model, data)[key] == pytest.approx(score, abs=0.01 * score + 1e-3)
        assert len(seen_by(model).learned) == 4 and len(seen_by(model).chose) == 3
    assert selfsup.predict(found, pool, tmp_path / "out").images == 4
    assert "Images/s" in (found.work_dir / "report.html").read_text()


class Scripted:
    """A searcher whose runs get the given scores at once, or fail without one."""

    seconds = 1200

    def __init__(self, folder, scores, backbone=None, images=30):
        request = {"task": "segmentation", "data": "pool", "teacher": None, "backbone": backbone}
        weights = [Candidate("r18", "start", "timm:r18"), Candidate("vit", "teacher", "hf:vit")]
        self.search, self.scores = Search(folder, request, weights), scores
        self.judge = SimpleNamespace(scored=[range(images)])
        self.note = self.require_a_run = lambda *_: None

    def scored(self, *roles):
        return [run for role in roles for run in choice.scored(self.search.candidates, role)]

    def attempt(self, role, name, options, *_):
        run = Candidate(name, role, name, options)
        if name in self.scores:
            noise = np.random.default_rng(len(name)).normal(0, 0.05, len(self.judge.scored[0]))
            run.outcomes = choice.stored(Outcomes(self.scores[name], noise))
        self.search.candidates.append(run)

    def conclude(self, role, *run):
        if not self.scored(role):
            self.attempt(role, *run)


@pytest.mark.parametrize(
    ("teacher", "backbone", "images", "winner", "weights", "views"),
    [
        (30, None, 30, "final_pool", "timm:r18", "inspection"),  # a weak teacher is not used
        (48, None, 30, "final_taught", "timm:r18", "inspection"),  # a close one teaches
        (56, None, 30, "final_pool", "hf:vit", None),  # a far better one is delivered
        (70, "r18", 30, "final_taught", "timm:r18", "inspection"),  # unless --backbone forbids it
        (70, None, 1, "final_taught", "timm:r18", None),  # or one image says so
    ],
)
def test_who_gets_the_final_run(teacher, backbone, images, winner, weights, views, tmp_path):
    scores = {"try_r18": 40, "try_r18_inspection": 44, "teacher_vit": teacher}
    searcher = Scripted(tmp_path, scores | {"final_pool": 60, "final_taught": 60}, backbone, images)
    run, _ = model_plan.find_model(searcher)
    assert (run.name, run.options["weights"], run.options.get("views")) == (winner, weights, views)
    assert run.options["pool"] == "pool"
    assert run.options.get("teacher") == (
        str(tmp_path / "teacher_vit") if "taught" in winner else None
    )


def test_a_teacher_is_not_far_ahead_of_a_student_that_has_learned_nothing(tmp_path):
    scores = {"try_r18": 0, "teacher_vit": 2.5, "final_taught": 60, "final_pool": 60}
    assert model_plan.find_model(Scripted(tmp_path, scores))[0].options["weights"] == "timm:r18"


def test_a_failed_final_run_gives_way_and_a_teacher_may_still_win(tmp_path):
    searcher = Scripted(tmp_path, {"try_r18": 40, "teacher_vit": 48, "final_labels": 43})
    run, reason = model_plan.find_model(searcher)
    finals = [each.name for each in searcher.search.candidates if each.role == "final"]
    assert finals == ["final_taught", "final_pool", "final_labels"]
    assert run.name == "teacher_vit" and "against 43 for final_labels" in reason
