import importlib
import json
import shlex
import shutil
import time

import numpy as np
import pytest
import tifffile
import torch
from sklearn.metrics import average_precision_score
from sklearn.preprocessing import normalize

import selfsup
from selfsup.cli.main import main, parse
from selfsup.evaluation.leave_one_out import ClassRanking
from selfsup.evaluation.outcomes import Outcomes
from selfsup.search import backbone_plan, choice, starts
from selfsup.storage.atomic import CannotWrite
from selfsup.storage.auto import Candidate, Search
from selfsup.weights.history import seen_by
from selfsup.weights.starts import find_starts
from tests.processes import on_processes
from tests.tiny import assert_same_state, write_classes, write_splits

auto = importlib.import_module("selfsup.api.auto")
KEY = "ranking_mAP"
LABELS = torch.arange(100) % 10


def ranking(points, labels=LABELS, **groups):
    points = torch.as_tensor(points, dtype=torch.float32)
    return ClassRanking()(
        selfsup.Features(points[30:], labels[30:], points[:30], labels[:30], **groups)
    )


def test_ranking_is_scikit_learns_average_precision_without_the_own_group():
    points, groups = np.random.default_rng(0).normal(size=(100, 8)), np.arange(100) // 25
    cosines, labels = normalize(points) @ normalize(points).T, LABELS.numpy()
    wanted = [
        average_precision_score((labels == labels[i])[others], cosines[i, others])
        for i, others in enumerate(groups != groups[:, None])
    ]
    found = ranking(points, bank_groups=groups[:30], query_groups=groups[30:])
    assert found["ranking_mAP"] == pytest.approx(100 * np.mean(wanted))


def candidate(name, rng, noise):
    """A model whose features are its classes' corners, plus noise."""
    found = ranking(np.eye(10)[LABELS] + noise * rng.normal(size=(100, 10)))
    outcomes = choice.stored(found.outcomes[KEY])
    return Candidate(name, "try", name, scores=dict(found), outcomes=outcomes)


@pytest.mark.parametrize(("noise", "least", "most"), [(0.4, 0, 0.05), (0.3, 0.9, 1), (0.5, 0, 0)])
def test_the_start_wins_unless_a_run_is_really_better(noise, least, most):
    rng, wins = np.random.default_rng(0), []
    for _ in range(100):
        start = candidate("start", rng, 0.4)
        runs = [candidate(str(number), rng, noise) for number in range(4)]
        wins.append(choice.decide(start, runs)[0] is not start)
    assert least <= np.mean(wins) <= most


def search(splits, start, folder, made, trouble=None, **arguments):
    """`auto`, with each run cut to 2 steps. `trouble` says which runs raise what."""

    def train(minutes, work_dir, **options):
        made.append(work_dir.name)
        if work_dir.name in (trouble or {}):
            raise trouble[work_dir.name]
        return selfsup.train(**options, work_dir=work_dir, iters=2)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(auto, "train", train)
        given = dict(weights=start, teacher=start, minutes=100, workers=0, device="cpu")
        given["cfg_options"] = {"data.channels": (2, 1, 0)}
        return auto.auto(splits, splits, work_dir=folder, **given | arguments)


def test_a_search_survives_a_failure_and_a_stop(splits, start, tmp_path):
    folder, made = tmp_path / "auto", []
    trouble = {"try_simclr_overhead": MemoryError(), "try_simclr_photo": KeyboardInterrupt()}
    with pytest.raises(KeyboardInterrupt):
        search(splits, start, folder, made, trouble)
    for use in (selfsup.report, selfsup.load_backbone, lambda f: selfsup.export(f, f / "w.onnx")):
        with pytest.raises(selfsup.SelfsupError, match="is not finished") as caught:
            use(folder)
    asked = vars(parse("auto", shlex.split(str(caught.value).partition("run: ")[2])[2:]))
    assert asked["resume"] and asked["minutes"] == 100 and asked["weights"] == [start]
    assert asked["cfg_options"] == {"data.channels": [2, 1, 0]} and asked["work_dir"] == str(folder)
    for changes, message in (({}, "Add --resume"), ({"resume": True, "seed": 1}, "seed was 0")):
        with pytest.raises(selfsup.SelfsupError, match=message):
            search(splits, start, folder, made, **changes)
    found = search(splits, start, folder, made, resume=True)
    assert made[:4] == ["try_simclr", "try_simclr_overhead", "try_simclr_photo", "try_simclr_photo"]
    assert len(made) == 5 and made[4].startswith("final_simclr")
    assert found.winner == start and "stays as it is" in found.reason
    page = (folder / "report.html").read_text()
    assert "Failed: MemoryError" in page and made[4] in page
    assert Search.open(folder).winner == start
    assert selfsup.report(folder, tmp_path / "again.html").read_text() == page
    with pytest.raises(selfsup.SelfsupError, match="No run won"):
        selfsup.report([folder, start], tmp_path / "both.html")
    assert "never validated" not in (folder / "try_simclr" / "train.log").read_text()
    states = (selfsup.load_backbone(weights).state_dict() for weights in (found, start))
    torch.testing.assert_close(*states, rtol=0, atol=0)

    words = shlex.split(found.named(made[4]).command)[1:]
    assert main([*words, "--work-dir", str(tmp_path / "again"), "--device", "cpu"]) == 0
    assert_same_state(folder / made[4], tmp_path / "again")


def test_the_folder_stands_for_a_run_that_wins(splits, start, tmp_path, monkeypatch):
    monkeypatch.setattr(choice, "decide", lambda _, runs: (runs[0], "It is better."))
    found = search(splits, start, tmp_path / "auto", [], minutes=1)
    assert [each.role for each in found.candidates] == ["start", "teacher", "final"]
    exported = selfsup.export(found, tmp_path / "backbone.onnx")
    features = [
        selfsup.embed(weights, splits / "val", workers=0)[0]
        for weights in (found.work_dir / found.winner, found, exported)
    ]
    np.testing.assert_array_equal(features[0], features[1])
    np.testing.assert_allclose(features[0], features[2], atol=1e-4)
    page = (found.work_dir / "report.html").read_text()
    assert all(said in page for said in ("selfsup train simclr", "No teacher", "too short"))
    assert found.winner in selfsup.report([found, start], tmp_path / "a.html", images=0).read_text()
    _, origin, winner = find_starts([found.work_dir])
    assert origin.name.startswith(start) and winner.origin == origin.key


def test_the_default_takes_over_from_a_final_run_that_fails(splits, start, tmp_path, monkeypatch):
    monkeypatch.setattr(backbone_plan, "_explore", lambda *given: given[2] | {"views": "photo"})
    made, trouble = [], {"final_simclr_photo": MemoryError(), "final_simclr": KeyboardInterrupt()}
    with pytest.raises(KeyboardInterrupt):
        search(splits, start, tmp_path, made, trouble)
    found = search(splits, start, tmp_path, made, resume=True)
    assert made == ["final_simclr_photo", "final_simclr", "final_simclr"]
    assert found.named("final_simclr").scores


def test_no_run_begins_once_the_time_is_spent(splits, start, tmp_path):
    made = []
    found = search(splits, start, tmp_path, made, minutes=10, began=time.time() - 600)
    assert made == [] and found.winner == start and "No time is left" in found.notes[-1]


def on_each(splits, start, folder):
    found = search(splits, start, folder, [], minutes=1)
    return found.reason, [each.command for each in found.candidates]


def test_two_processes_agree(splits, start, tmp_path):
    first, second = on_processes(2, on_each, splits, start, tmp_path)
    assert first == second and first[1][-1].startswith("torchrun --nproc_per_node 2")


def test_starts_offline_and_for_a_fixed_backbone(start, monkeypatch):
    def offline(name):
        if name.startswith(("hf:", "timm:")):
            raise selfsup.SelfsupError("Cannot download it.")
        return selfsup.load_backbone(name)

    monkeypatch.setattr(starts, "load_backbone", offline)
    request = {"weights": [start], "teacher": None, "backbone": "resnet18", "task": "backbone"}
    candidates, notes = starts.starts_and_teachers(request, on_gpu=False)
    roles = [(each.role, each.weights) for each in candidates]
    assert roles == [("start", "random:resnet18"), ("teacher", start)]
    assert "trained from scratch" in notes[-1]
    with pytest.raises(selfsup.SelfsupError, match="Cannot download"):
        starts.starts_and_teachers(request | {"weights": ["timm:resnet18"]}, on_gpu=False)


def test_from_scratch_the_backbone_learns_at_the_full_rate(splits, start, tmp_path):
    found = search(splits, start, tmp_path / "auto", [], weights="random:convnet", minutes=1)
    final = found.candidates[-1]
    given = {key: final.options[key] for key in ("config", "teacher") if key in final.options}
    given |= dict(data=splits, val_data=splits, cfg_options={"data.channels": (2, 1, 0)})
    selfsup.train(**given, backbone="convnet", iters=2, work_dir=tmp_path / "plain", device="cpu")
    assert_same_state(found.work_dir / final.weights, tmp_path / "plain")


@pytest.mark.parametrize("stated", [{"channels": [3, 2, 1, 0]}, {"value_range": [0, 4096]}])
def test_rgb_weights_start_and_teach_on_four_bands(stated, start, tmp_path):
    for index, tile in enumerate(np.random.default_rng(0).integers(0, 4096, (24, 16, 16, 4))):
        (folder := tmp_path / "tiles" / f"class{index % 2}").mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(folder / f"{index}.tif", tile.astype(np.uint16))
    options = {f"data.{key}": value for key, value in stated.items()}
    found = search(folder.parent, start, tmp_path / "auto", [], minutes=1, cfg_options=options)
    assert [bool(each.scores) for each in found.candidates] == [True] * 3


def test_a_try_that_is_credibly_better_wins_where_the_final_run_is_not():
    def run(name, gain):
        effects = np.random.default_rng(0).normal(size=100) * 0.1 * (name != "start")
        effects = np.roll(effects, len(name))
        outcomes = choice.stored(Outcomes(50 + gain, effects))
        return Candidate(name, "try", name, outcomes=outcomes)

    winner, _ = choice.decide(run("start", 0), [run("final", 1.6), run("try", 2.2)])
    assert winner.name == "try"


def test_resuming_scores_every_candidate_on_the_labels_of_today(start, tmp_path):
    data, folder, made = write_splits(tmp_path / "set", (8, 8), (3, 3)), tmp_path / "auto", []
    options = {"minutes": 1, "resume": True}
    before = search(data, start, folder, made, **options).named(start).scores[KEY]
    assert search(data, start, folder, made, **options).notes[-1].startswith("The time is too")
    (data / "train/class0/0.png").rename(data / "train/class1/corrected.png")
    for more in (0, 1):
        if more:
            write_classes(tmp_path / "more", [1], seed=9)
            (tmp_path / "more/class0/0.png").rename(data / "train/class0/added.png")
        found = search(data, start, folder, made, **options)
        for each in (found.named(start), found.named("final_simclr")):
            keys = {"data.channels": (2, 1, 0)}
            fresh = selfsup.probe(
                found.path(each), data, evaluators=[ClassRanking()], cfg_options=keys
            )
            assert each.scores[KEY] == pytest.approx(fresh[KEY]) != before
            assert len(each.outcomes["effects"]) == 22 + more
    assert made == ["final_simclr"] and "scored again" in (folder / "report.html").read_text()


def test_a_start_that_wins_is_used_as_it_was_scored(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(16):
        tile = rng.integers(0, 2000, (24, 24, 6)) + 1500 * (np.arange(6) == 3 + index % 2)
        (folder := tmp_path / "tiles" / f"class{index % 2}").mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(folder / f"{index}.tif", tile.astype(np.uint16), photometric="minisblack")
    public = selfsup.export("random:resnet18", tmp_path / "public.pth", "torchvision")
    (tmp_path / "public.pth.json").unlink()
    arguments = dict(image_size=16, cfg_options={"data.channels": [3, 4, 5]}, minutes=1e-3)
    found = search(folder.parent, str(public), tmp_path / "auto", [], **arguments)
    expects = selfsup.load_backbone(found).preprocessing
    assert found.winner == str(public) and expects.image_size == 16
    again = selfsup.probe(found, folder.parent, evaluators=[ClassRanking()], workers=0)
    assert again[KEY] == pytest.approx(found.named(found.winner).scores[KEY]) and again[KEY] > 80


def test_a_test_split_never_chooses(splits, start, tmp_path):
    data = shutil.copytree(splits, tmp_path / "set")
    (data / "val").rename(data / "test")
    found = search(data, start, tmp_path / "auto", [], minutes=1)
    assert {len(each.outcomes["effects"]) for each in found.candidates} == {48}
    assert len(seen_by(found).chose) == 48
    with pytest.raises(selfsup.SelfsupError, match="must not choose"):
        selfsup.auto(
            data, data / "test", minutes=1, work_dir=tmp_path / "b", weights=start, teacher=start
        )


@pytest.mark.parametrize("error", [CannotWrite("No space left"), RuntimeError("No space left")])
def test_a_search_without_a_sound_run_fails_and_can_be_resumed(error, splits, start, tmp_path):
    made = []
    with pytest.raises(selfsup.SelfsupError, match=r"(?s)No space left.*selfsup auto --resume"):
        search(splits, start, tmp_path, made, {"final_simclr": error}, minutes=1)
    found = search(splits, start, tmp_path, made, minutes=1, resume=True)
    assert made == ["final_simclr"] * 2 and found.named("final_simclr").scores


def test_a_search_of_format_1_is_scored_again_when_it_resumes(splits, start, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        search(splits, start, tmp_path, [], {"final_simclr": KeyboardInterrupt()}, minutes=1)
    old = json.loads((tmp_path / "auto.json").read_text()) | {"format_version": 1}
    score = old["candidates"][0]["scores"][KEY]
    del old["minutes"], old["metric"], old["request"]["task"]
    for each in old["candidates"]:
        del each["labels"], each["speed"]
        each["scores"] = dict.fromkeys(each["scores"], 0)
        each["options"].pop("cfg_options", None)
    (tmp_path / "auto.json").write_text(json.dumps(old))
    found = search(splits, start, tmp_path, [], minutes=1, resume=True)
    assert found.winner and found.candidates[0].scores[KEY] == score


def test_a_classifier_comes_from_the_leading_backbone(splits, start, tmp_path):
    made = []
    found = search(splits, start, tmp_path / "auto", made, minutes=1, task="classification")
    assert (
        made == ["final_simclr", "classifier"] and "selftrain" in found.named("classifier").command
    )
    own, run = (selfsup.evaluate(each, splits) for each in (found, found.winning_run))
    assert own["top1"] == run["top1"] == found.named("classifier").scores["head0_top1"]
    assert len(seen_by(found).learned) == 48 and len(seen_by(found).chose) == 60
    assert selfsup.predict(found, splits / "val", tmp_path / "out").images == 12
