"""`--weights` of our own detectors and segmenters bring their heads."""

import pytest
import torch

from selfsup.registry import MODELS
from selfsup.tasks.carrying import carry
from selfsup.weights.heads import TrainedHead
from tests.gpu.small import PYRAMID, train_small, write_data
from tests.tiny import last_checkpoint


@pytest.mark.parametrize("recipe", ["fcos", "segment"])
def test_a_second_run_starts_where_the_first_ended(recipe, tmp_path):
    data, quick = write_data(tmp_path), {"custom_hooks": []}
    first = train_small(recipe, data, tmp_path / "a", quick, iters=2)
    still = {**quick, "optim_wrapper.optimizer.lr": 0.0}
    second = train_small(recipe, data, tmp_path / "b", still, iters=1, weights=first, seed=1)
    before, after = (last_checkpoint(run)["state_dict"] for run in (first, second))
    assert all(torch.equal(before[key], after[key]) for key in before if key.endswith("weight"))


def test_class_layers_follow_the_names_and_not_the_places():
    keys = dict(type="FCOS", backbone=PYRAMID, channels=32, strides=(8, 16), head_convs=1)
    old, new = ({**keys, "classes": classes} for classes in (["a", "b"], ["c", "a"]))
    earlier, model = MODELS.build(old).state_dict(), MODELS.build(new)
    carry(TrainedHead("run", old, earlier), model, new)
    state, layer = model.state_dict(), "network.head.classification_head.cls_logits.weight"
    assert torch.equal(state[layer][1], earlier[layer][0])
    assert not any(torch.equal(state[layer][0], row) for row in earlier[layer])
    rest = [key for key in state if not key.startswith("backbone.") and "cls_logits" not in key]
    assert all(torch.equal(state[key], earlier[key]) for key in rest)
