import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deeplayer import kernels
from deeplayer.compiler.traced import Traced
from deeplayer.kernels import BMLSError
from tests.kernels.support import (
    agree,
    arrays,
    assert_close,
    assert_gradient,
    floats,
    normal,
    shapes,
    threads,
    torch_gradients,
)

both = pytest.mark.parametrize("name", ["softmax", "log_softmax"])


@given(st.data(), shapes(1), floats)
def test_the_definitions(data, shape, dtype):
    x, gradient = data.draw(arrays(shape, dtype)), data.draw(arrays(shape, dtype))
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    expected = np.exp(x) / np.exp(x).sum(axis, keepdims=True)
    assert_close(agree(kernels.softmax, x, axis), expected)
    assert_close(agree(kernels.log_softmax, x, axis), np.log(expected))
    agree(kernels.softmax_wrt_x, gradient, x, axis)
    agree(kernels.log_softmax_wrt_x, gradient, x, axis)


@both
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_gradients(name, axis, rng):
    forward, backward = getattr(kernels, name), getattr(kernels, f"{name}_wrt_x")
    x = normal(rng, 3, 5, 19)
    for y in (None, forward(x, axis)):
        assert_gradient(
            lambda x: forward(x, axis), x, lambda w, y=y: backward(w, x, axis, y=y), rng
        )


def test_masked_huge_and_undefined_scores():
    x = np.array([[0, 0, -np.inf], [1e4, -1e4, 0], [np.nan, 0, 0]], np.float32)
    assert_close(agree(kernels.softmax, x), np.array([[0.5, 0.5, 0], [1, 0, 0], [np.nan] * 3]))
    assert agree(kernels.log_softmax, x)[1].tolist() == [0, -2e4, -1e4]
    assert agree(kernels.softmax_wrt_x, [1.0, 0.0, 9.0], x[0]).tolist() == [0.25, -0.25, 0]


@both
def test_errors(name):
    with pytest.raises(BMLSError, match=r"2 does not name .* \(2, 3\)"):
        getattr(kernels, name)(np.ones((2, 3)), 2)
    with pytest.raises(BMLSError, match=r"\(2, 3\), got \(1, 3\)"):
        getattr(kernels, f"{name}_wrt_x")(np.ones((1, 3)), np.ones((2, 3)))


@pytest.mark.peer
@both
def test_equal_to_pytorch(name, rng):
    x, gradient = 10 * normal(rng, 3, 17, 5), normal(rng, 3, 17, 5)
    ours = getattr(kernels, name)(x, 1), [getattr(kernels, f"{name}_wrt_x")(gradient, x, 1)]
    assert_close(ours, torch_gradients(lambda x: getattr(x, name)(1), [x], gradient))


def test_the_passes_over_a_row_are_one_stage(rng):
    x = rng.normal(size=(300, 301))
    with threads(1):
        plan, values = Traced(kernels.softmax).plan(x)
    assert len(plan._program.stages) == 1
    assert_close(plan.run(values), np.exp(x) / np.exp(x).sum(1, keepdims=True))
