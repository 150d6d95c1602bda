"""What a release stored opens today, and a program written against it still runs."""

import shutil
from pathlib import Path

import pytest
import torch

import selfsup
from tests.detection_sets import coco_set
from tests.release.installing import install, remove_outputs, run_program
from tests.tiny import last_checkpoint, write_splits

RELEASES = ["ab7225c"]

TODAY = Path(selfsup.__file__).parents[1]


@pytest.fixture(scope="module", params=RELEASES)
def stored(request, tmp_path_factory):
    """The release's folder after today's code has opened it, and what each of the two saw."""
    folder = tmp_path_factory.mktemp("stored")
    write_splits(folder / "images")
    coco_set(folder / "boxes")
    release = install(request.param, tmp_path_factory.mktemp("release"))
    run_program("program.py", release, folder, "store", "pause", "observe")
    then = torch.load(folder / "observed.pt", weights_only=False)
    remove_outputs(folder, "scores.json")
    run_program("program.py", TODAY, folder, "observe", "resume")
    return folder, then, torch.load(folder / "observed.pt", weights_only=False)


def test_stored_things_give_the_same_features_and_scores(stored):
    _, then, now = stored
    for name, expected in then.items():
        found = now[name]
        if isinstance(expected, dict):
            # The release counted classes without a vote among the top five.
            expected = {key: value for key, value in expected.items() if key != "knn_top5"}
            assert expected
            found = {key: found[key] for key in expected}
        torch.testing.assert_close({name: found}, {name: expected}, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["scratch", "from_weights", "from_teacher"])
def test_a_paused_run_ends_as_the_release_would_have_ended_it(stored, name):
    resumed, whole = (last_checkpoint(stored[0] / f"{name}_{end}") for end in ("paused", "whole"))
    assert resumed["meta"]["iter"] == 6
    torch.testing.assert_close(resumed["state_dict"], whole["state_dict"], rtol=1e-4, atol=1e-6)


def test_run_folders_reopen(stored):
    run = selfsup.Run.open(stored[0] / "convnet")
    assert run.scores["knn_top1"] == stored[1]["probe of images"]["knn_top1"]
    assert run.verdict


def test_the_program_runs_today_and_learns_the_same_without_weights(stored, tmp_path):
    for name in ("images", "boxes"):
        shutil.copytree(stored[0] / name, tmp_path / name)
    run_program("program.py", TODAY, tmp_path, "store")
    for name in ("convnet", "own", "momentum"):
        now, then = (last_checkpoint(at / name)["state_dict"] for at in (tmp_path, stored[0]))
        torch.testing.assert_close(now, then, rtol=1e-4, atol=1e-6)
