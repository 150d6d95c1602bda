"""Over chains of commands, no score is made on an image that the weights learned from.

What is learned and scored is read from the pixels that reach training and scoring.
"""

import numpy as np
import pytest
from mmengine.hooks import Hook

import selfsup
from selfsup.tasks.base import Task
from selfsup.tasks.features.validation import FeaturePass
from tests.detection_sets import tiny_options
from tests.seen.numbered_sets import GROUPED, SIDE, numbers_of, write_set
from tests.tiny import train_tiny

RECIPES = dict(boxes="fcos", roboflow="fcos", masks="segment", patients="segment")
# The set that is trained on first, the container that it grows in, its splits, and the weights.
CHAINS = [
    ("folders", "parquet", "", "onnx"),
    ("parquet", "tars", "test", "native"),
    ("tars", "pack", "val test", "best"),
    ("pack", "folders", "val", "safetensors"),
    ("table", "table", "", "best"),
    ("table", "table", "test", "last"),
    ("boxes", "boxes", "test", "best"),
    ("roboflow", "roboflow", "", "last"),
    ("masks", "masks", "val test", "best"),
    ("patients", "patients", "", "onnx"),
]


class Watcher(Hook):
    def after_train(self, runner):
        self.learned = numbers_of(runner.dataset.images)
        self.validated = numbers_of(runner.validators[0]._passes[0].scored)


@pytest.fixture
def scored(monkeypatch):
    """The numbers of the images of each score, the latest last."""
    found, score, run = [], Task.score_kept, FeaturePass.run

    def score_kept(self, model, images, *arguments, **options):
        found.append(numbers_of(images))
        return score(self, model, images, *arguments, **options)

    def features(self, model):
        found.append(numbers_of(self.splits.queries))
        return run(self, model)

    monkeypatch.setattr(Task, "score_kept", score_kept)
    monkeypatch.setattr(FeaturePass, "run", features)
    return found


@pytest.mark.parametrize(("first", "second", "held", "form"), CHAINS)
def test_no_scored_image_was_learned_or_chose(tmp_path, scored, first, second, held, form):
    rng = np.random.default_rng(CHAINS.index((first, second, held, form)))
    recipe, size = RECIPES.get(first, "finetune"), 3 if first in GROUPED else 1
    keys = {"data.columns": {"group": "patient"}} if first == "table" else {}

    def train(source, name, weights=None):
        options = tiny_options(**{"data.image_size": SIDE}) if recipe == "fcos" else {}
        watcher, arguments = Watcher(), dict(iters=1, workers=0, weights=weights)
        train_tiny(
            str(source), tmp_path / name, recipe, options | keys, hooks=[watcher], **arguments
        )
        return watcher

    def apart(one, other):
        return not {number // size for number in one} & {number // size for number in other}

    # The held-out splits also have copies of training images.
    own = "train" if held else ""
    splits = {own: list(range(24))}
    for start, name in zip((60, 90), held.split()):
        splits[name] = [*range(start, start + 6), *rng.choice(24, 2, False).tolist()]
    reserved = {n for name in held.split() for n in splits[name]}
    one = train(write_set(tmp_path / "one", first, splits, rng), "first")
    assert apart(one.learned, one.validated | reserved)
    assert apart(one.validated, splits.get("test", ()))

    weights = tmp_path / "first" / ("best.pth" if form == "best" else "")
    if form not in ("best", "last"):
        weights = selfsup.export(weights, tmp_path / f"model.{form.replace('native', 'pth')}")

    # The set grows, and more training images find their way into its held-out splits.
    splits[own] = list(range(42))
    for name in held.split():
        splits[name] = [*splits[name], int(rng.choice(sorted(one.learned)))]
    grown = write_set(tmp_path / "two", second, splits, rng)
    if form not in ("native", "safetensors"):
        selfsup.evaluate(weights, grown, cfg_options=keys)
        assert scored[-1] and apart(scored[-1], one.learned)
        assert apart(scored[-1], one.validated) if "test" in held else scored[-1] == one.validated
    if recipe == "finetune":
        selfsup.probe(["random:convnet", weights], grown, evaluators=["KNN"], cfg_options=keys)
        assert scored[-2] == scored[-1] and apart(scored[-1], one.learned)

    two = train(grown, "second", tmp_path / "first" if form == "onnx" else weights)
    assert apart(two.validated, one.learned | two.learned)
    assert apart(two.learned, [n for name in held.split() for n in splits[name]])
    assert two.validated & one.validated if held else two.validated >= one.validated
    selfsup.evaluate(tmp_path / "second", grown)
    assert scored[-1] and apart(scored[-1], one.learned | two.learned)
