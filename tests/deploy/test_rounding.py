import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from selfsup.deploy.onnx.rounding import round_balanced

SHAPES = array_shapes(min_dims=2, max_dims=4, max_side=5)


@given(arrays(np.float32, SHAPES, elements=st.floats(-64, 64, width=32)))
def test_each_weight_goes_to_a_neighbour_and_the_errors_cancel(weights):
    rounded = round_balanced(weights)
    assert ((rounded == np.floor(weights)) | (rounded == np.ceil(weights))).all()
    errors = (rounded - weights).reshape(*weights.shape[:2], -1)
    assert (np.abs(errors.sum(axis=2)) < 1 + 1e-9).all()
    assert (np.abs(errors.sum(axis=(1, 2))) <= 0.5 + 1e-9).all()


def test_the_weight_nearest_to_a_tie_gives_way():
    assert round_balanced(np.array([[0.4, 0.3, 2.45, -1.0]])).tolist() == [[0, 0, 3, -1]]


def test_a_convolution_of_smooth_positive_maps_is_more_exact_than_with_nearest_rounding():
    rng = np.random.default_rng(0)
    weights = rng.normal(scale=16, size=(16, 32, 3, 3))
    coarse = torch.from_numpy(rng.normal(size=(2, 32, 6, 6)))
    maps = torch.nn.functional.interpolate(coarse, scale_factor=4, mode="bilinear").relu()

    def error(rounded):
        return torch.conv2d(maps, torch.from_numpy(rounded - weights)).norm()

    assert error(round_balanced(weights)) < 0.6 * error(np.rint(weights))
