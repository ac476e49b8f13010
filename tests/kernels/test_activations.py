import math

import numpy as np
import pytest

from deeplayer import kernels
from tests.kernels.support import (
    FLOATS,
    agree,
    assert_close,
    assert_gradient,
    normal,
    torch_gradients,
)

# Each activation's value and slope far to the left, and far to the right of x.
FAR = {
    "relu": lambda x: ((0, x), (0, 1)),
    "leaky_relu": lambda x: ((-0.01 * x, x), (0.01, 1)),
    "selu": lambda x: ((-1.7580993408473766, 1.0507009873554805 * x), (0, 1.0507009873554805)),
    "sigmoid": lambda x: ((0, 1), (0, 0)),
    "tanh": lambda x: ((-1, 1), (0, 0)),
    "gelu": lambda x: ((0, x), (0, 1)),
    "silu": lambda x: ((0, x), (0, 1)),
    "softplus": lambda x: ((0, x), (0, 1)),
}
pytestmark = pytest.mark.parametrize("name", FAR)


def passes(name):
    return getattr(kernels, name), getattr(kernels, f"{name}_wrt_x")


@pytest.mark.parametrize("dtype", FLOATS)
def test_equals_its_reference(rng, name, dtype):
    forward, backward = passes(name)
    x = np.append(4 * normal(rng, 201), [0, -0.0, np.nan, 90, -90]).astype(dtype)
    agree(forward, x)
    agree(backward, normal(rng, len(x), dtype=dtype), x)


def test_gradient_matches_differences(rng, name):
    forward, backward = passes(name)
    x = 3 * normal(rng, 37)
    assert_gradient(forward, x, lambda w: backward(w, x), rng)


@pytest.mark.parametrize("far", [1e3, 1e30])
def test_huge_inputs_do_not_overflow(name, far):
    forward, backward = passes(name)
    x = np.array([-far, far], np.float32)
    values, slopes = FAR[name](far)
    np.testing.assert_allclose(forward(x), values, rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(backward(np.ones_like(x), x), slopes, rtol=1e-6, atol=1e-6)


def test_nan_stays_visible(name):
    assert np.isnan(passes(name)[0](np.full(19, math.nan, np.float32))).all()


@pytest.mark.peer
@pytest.mark.parametrize("dtype", FLOATS)
def test_equals_pytorch(rng, name, dtype):
    from torch.nn import functional

    forward, backward = passes(name)
    x = np.append(3 * normal(rng, 200), 0).astype(dtype)
    gradient = normal(rng, 201, dtype=dtype)
    expected = torch_gradients(getattr(functional, name), [x], gradient)
    assert_close((forward(x), backward(gradient, x)), expected)
