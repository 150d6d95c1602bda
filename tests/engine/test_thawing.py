"""When a backbone that waits for its head begins to learn, and how many steps then fit a budget."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import selfsup
from selfsup.engine import thawing
from tests.mask_sets import mask_set, train_segmenter


@given(st.floats(0.1, 0.9), st.floats(10, 5000), st.floats(1.1, 4))
def test_the_planned_steps_take_the_time_that_there_is(thaw, seconds, dearer):
    costs = {(n + 0.5) / 100: 0.1 * (1 if (n + 0.5) / 100 < thaw else dearer) for n in range(100)}
    steps = int(thawing.steps_within(seconds, 0.1 * (thaw + (1 - thaw) * dearer), costs, thaw))
    share = thawing.thaw_share(thaw, steps, steps, bounded=True)
    taken = sum(0.1 * (1 if step / steps < share else dearer) for step in range(steps))
    assert taken == pytest.approx(seconds, abs=1)


def test_a_long_run_does_not_wait_for_its_whole_share(tmp_path, monkeypatch):
    monkeypatch.setattr(thawing, "LONGEST_WAIT", 3)
    data, first_filters = mask_set(tmp_path / "set", 4, 2), {}
    for steps in (1, 3, 4):
        options = {"model.thaw": 0.9, "train_cfg.stop_at_iter": steps, "custom_hooks": []}
        train_segmenter(data, folder := tmp_path / str(steps), options, iters=20)
        first_filters[steps] = next(selfsup.load_backbone(folder).parameters())
    assert torch.equal(first_filters[1], first_filters[3])
    assert not torch.equal(first_filters[1], first_filters[4])
