import json

import numpy as np
import pytest

import selfsup
from selfsup import SelfsupError
from selfsup.api import transfer as comparing
from selfsup.cli.main import main
from selfsup.evaluation.outcomes import Measured, accuracy
from selfsup.evaluation.significance import against
from selfsup.storage import transfer_folder
from selfsup.weights.starts import find_starts
from tests.detection_sets import scenes, write_voc
from tests.tiny import train_tiny


@pytest.fixture(scope="module")
def runs(splits, tmp_path_factory):
    root = tmp_path_factory.mktemp("starts")
    first = train_tiny(splits, root / "first", iters=2)
    return str(first), str(train_tiny(splits, root / "second", iters=2, weights=first))


def test_a_runs_start_is_added_unless_it_is_named_or_random(runs):
    first, second = runs
    assert [start.origin for start in find_starts([first])] == [None, None]
    _, origin, own = find_starts([f"{second}/iter_2.pth"])
    assert own.origin == origin.key and origin.name.startswith(f"{first} (start of")
    _, own, named = find_starts([second, first])
    assert own.origin == named.key and named.key[-8:] == origin.key[-8:]


def test_few_labels_get_enough_steps_and_a_run_meets_its_start(runs, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(comparing, "LEAST_ITERS", 12)
    write_voc(tmp_path / "set", tmp_path / "set", scenes(12))
    words = [runs[1], "--data", tmp_path / "set", "--work-dir", tmp_path / "runs", "--seeds", 1]
    words += ["--fractions", 0.1, "--image-size", 64, "--batch-size", 1, "--workers", 0]
    assert main(["transfer", *map(str, words), "--cfg-options", "model.strides=(4,8)"]) == 0
    assert "against its start" in capsys.readouterr().out
    _, origin, own = json.loads((tmp_path / "runs/transfer.json").read_text())["rows"]
    assert own["start"] == origin["name"] and origin["start"] is None
    assert own["start_difference"] == pytest.approx(own["mean"] - origin["mean"])
    ends = [selfsup.Run.open(run).history[-1]["iter"] for run in tmp_path.glob("runs/*/*/seed_0")]
    assert ends == [12] * 3


def test_seeds_that_agree_prove_nothing_on_a_few_images():
    def seeds(right, images):
        return [Measured({"top1": accuracy(np.arange(images) < right * images)})] * 3

    assert against(seeds(0.8, 10), seeds(0.7, 10), "top1")[2] == "within noise"
    assert against(seeds(0.8, 200), seeds(0.7, 200), "top1")[2] == "better"


def test_a_folder_of_version_1_keeps_its_schedule(tmp_path):
    (tmp_path / "a/b/seed_0").mkdir(parents=True)
    (tmp_path / "a/b/seed_0/last_checkpoint").touch()
    old = {"format_version": 1, "iters": None, "recipe": {"model": {"channels": 64}}}
    (tmp_path / "settings.json").write_text(json.dumps(old))
    now = {"iters": None, "recipe": {"model": {"channels": 64}, "newer": 1}}
    assert transfer_folder.claim(tmp_path, now, 300) == 0
    with pytest.raises(SelfsupError, match="different recipe"):
        transfer_folder.claim(tmp_path, {**now, "recipe": {"model": {"channels": 32}}}, 300)
