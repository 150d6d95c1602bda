import numpy as np
import pytest
import torch

from selfsup.engine.hooks.online_probe import OnlineProbeHook
from selfsup.evaluation.online import OnlineLinear
from tests.tiny import assert_same_state, train_tiny

KEY = "train/online_top1"
VIT = dict(type="vit_tiny", patch_size=4, dim=32, depth=1, heads=2)


def curve(run):
    return [row.get(KEY) for row in run.history if "train/loss" in row]


def probing(on=True, **more):
    hook = dict(type=OnlineProbeHook.__name__) if on else None
    return {"default_hooks.online_probe": hook, "custom_hooks": [], **more}


@pytest.mark.parametrize("recipe", ["simclr", "densecl", "mae"])
def test_it_logs_at_every_logged_step_and_changes_no_weight(splits, tmp_path, recipe):
    more = {"model.backbone": VIT} if recipe == "mae" else {}
    on = train_tiny(splits, tmp_path / "on", recipe, probing(**more))
    off = train_tiny(splits, tmp_path / "off", recipe, probing(False, **more))
    assert all(0 <= value <= 100 for value in curve(on)) and curve(off) == [None, None]
    assert_same_state(on, off)


def test_it_pairs_features_with_their_labels_and_resumes_exactly(splits, tmp_path):
    plain = {
        "train_dataloader.dataset.views": [dict(type="View", count=2, jitter_prob=0, gray_prob=0)]
    }
    whole = train_tiny(splits, tmp_path / "a", options=probing(**plain), epochs=6)
    assert np.mean(curve(whole)[-3:]) > 48
    stopped = probing(**plain, **{"train_cfg.stop_at_iter": 9})
    train_tiny(splits, tmp_path / "b", options=stopped, epochs=6)
    rest = train_tiny(splits, tmp_path / "b", options=probing(**plain), epochs=6, resume=True)
    assert curve(rest) == curve(whole)


def test_it_cannot_learn_a_small_set_by_heart():
    features = torch.randn(64, 256, generator=torch.Generator().manual_seed(0))
    labels, halves = torch.arange(64) // 16, torch.arange(64) % 2

    def after_many_epochs(features):
        probe = OnlineLinear(4)
        return [probe.step(features, labels, halves) for _ in range(50)][-1]

    assert after_many_epochs(features) < 40
    assert after_many_epochs(1e4 + 100 * (features + features[labels])) > 95
