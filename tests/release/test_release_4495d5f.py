"""What release 4495d5f added opens today, and the programs of its manual still run."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch

import selfsup
from tests.release import layouts
from tests.release.installing import install, remove_outputs, run_program
from tests.release.program_4495d5f import PAUSED, STAGES, TRANSFERS
from tests.tiny import last_checkpoint

PROGRAM = "program_4495d5f.py"
TODAY = Path(selfsup.__file__).parents[1]
LONG_AGO = 10**9


class Upgrade:
    """A folder that the release filled, and that today's code then worked in."""

    def __init__(self, folder, release):
        self.folder = folder
        run_program(PROGRAM, release, folder, "store", "observe")
        self._then = self._outcomes("store", "observe")
        for step in STAGES["store"]:
            self.then("store", step)
        self.teacher_entries = self.inodes("cache/data/teacher-*")
        for entry in self.teacher_entries:
            os.utime(entry, (LONG_AGO, LONG_AGO))
        self.transfer_files = self.inodes("transfers/**/*.pth", "transfers/**/scores_*.json")
        self.search_files = self.inodes("searches/*/try_*/*.pth")
        remove_outputs(folder, "segmented", "classified", "detections.json")
        run_program(PROGRAM, TODAY, folder, "observe", "resume", "manual")
        self._now = self._outcomes("observe", "resume", "manual")

    def _outcomes(self, *stages):
        return {each: torch.load(self.folder / f"{each}.pt", weights_only=False) for each in stages}

    def inodes(self, *patterns):
        """Files are written and then renamed into place, so one that is made again gets another."""
        return {path: path.stat().st_ino for each in patterns for path in self.folder.glob(each)}

    def then(self, stage, step):
        return result(self._then[stage][step])

    def now(self, stage, step):
        return result(self._now[stage][step])


def result(outcome):
    if "failure" in outcome:
        pytest.fail(outcome["failure"], pytrace=False)
    return outcome["result"]


def assert_kept(now, then, where="result"):
    """`now` has all that `then` has. Its dicts may have more keys."""
    if isinstance(then, dict):
        assert then.keys() <= now.keys(), where
        for key in then:
            assert_kept(now[key], then[key], f"{where}[{key!r}]")
    elif isinstance(then, list):
        assert len(now) == len(then), where
        for index, pair in enumerate(zip(now, then)):
            assert_kept(*pair, f"{where}[{index}]")
    elif isinstance(then, float | np.ndarray):
        np.testing.assert_allclose(now, then, rtol=1e-4, atol=1e-4, err_msg=where)
    else:
        assert now == then, where


def still_comparable(step, scores):
    """The bands set holds out three images, too few for the release's RankMe and Spread.

    The linear probe is fitted anew, and in another way since that release. The interval of a
    balanced accuracy was too narrow for rare classes.
    """
    if step == "scores selftrain.onnx":
        return {key: scores[key] for key in scores if not key.startswith("balanced_accuracy_")}
    if step not in ("bands", "probe of bands.pack"):
        return scores
    return {
        key: scores[key] for key in scores if not key.startswith(("rankme", "spread", "linear_"))
    }


def assert_not_made_again(inodes):
    assert inodes and {path: path.stat().st_ino for path in inodes} == inodes


def assert_same_end(resumed, whole, steps):
    resumed, whole = last_checkpoint(resumed), last_checkpoint(whole)
    assert resumed["meta"]["iter"] == steps
    torch.testing.assert_close(resumed["state_dict"], whole["state_dict"], rtol=1e-4, atol=1e-6)


@pytest.fixture(scope="module")
def upgrade(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        layouts.write_all()
    release = install("4495d5f", tmp_path_factory.mktemp("release"))
    (folder / "docs").symlink_to(release.parent / "docs")
    return Upgrade(folder, release)


@pytest.mark.parametrize("step", STAGES["observe"])
def test_stored_things_give_what_they_gave(upgrade, step):
    then = upgrade.then("observe", step)
    assert len(then)
    assert_kept(upgrade.now("observe", step), still_comparable(step, then))


@pytest.mark.parametrize("name", PAUSED)
def test_a_paused_run_keeps_its_hold_out_and_ends_as_it_would_have(upgrade, name):
    runs = upgrade.folder / "runs"
    assert_kept(
        upgrade.now("resume", f"resume_run {name}"),
        still_comparable(name, upgrade.then("store", "store_runs")[name]),
    )
    assert_same_end(runs / f"{name}_paused", runs / name, steps=4)


def test_a_hook_of_ones_own_gets_its_state_back(upgrade):
    assert (upgrade.folder / "runs/pretraining_paused/steps.txt").read_text() == "4"


@pytest.mark.parametrize("name", TRANSFERS)
def test_a_transfer_folder_keeps_its_finished_runs(upgrade, name):
    step, folder = f"transfer {name}", upgrade.folder / "transfers" / name
    assert_kept(upgrade.now("resume", step), upgrade.then("store", step))
    files = upgrade.transfer_files
    assert_not_made_again({path: files[path] for path in files if folder in path.parents})


def test_a_transfer_folder_takes_another_seed(upgrade):
    rows = upgrade.now("resume", "transfer with another seed")
    assert [len(row["runs"]) for row in rows] == [2, 2]


def test_a_paused_search_keeps_its_tries_and_finishes_its_run(upgrade):
    resumed, whole = upgrade.now("resume", "search"), upgrade.then("observe", "reopen_search")
    assert resumed["winner"] in resumed["candidates"]
    assert_kept(resumed["candidates"], whole["candidates"])
    assert_not_made_again(upgrade.search_files)
    finals = (
        upgrade.folder / "searches" / name / "final_simclr" for name in ("paused", "finished")
    )
    assert_same_end(*finals, steps=2)


def test_the_teachers_cached_features_are_reused(upgrade):
    upgrade.now("resume", "distill")
    entries = upgrade.inodes("cache/data/teacher-*")
    assert entries and entries == upgrade.teacher_entries
    assert all(entry.stat().st_mtime > LONG_AGO for entry in entries), "They were not read."
    runs = upgrade.folder / "runs"
    assert_same_end(runs / "distilled_again", runs / "distilled", steps=5)


@pytest.mark.parametrize("step", STAGES["manual"])
def test_an_example_of_its_manual_runs(upgrade, step):
    upgrade.now("manual", step)
