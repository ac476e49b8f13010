import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deeplayer import kernels
from deeplayer.kernels import BMLSError
from tests.kernels.support import (
    agree,
    arrays,
    assert_close,
    assert_gradient,
    floats,
    normal,
    shapes,
)

# NumPy's function, and what the gradients for a and for b take after the output's gradient.
OPERATIONS = {
    "add": (np.add, "", ""),
    "sub": (np.subtract, "", ""),
    "mul": (np.multiply, "b", "a"),
    "div": (np.divide, "b", "ab"),
}
each_operation = pytest.mark.parametrize("name", OPERATIONS)


@each_operation
@settings(max_examples=12)
@given(st.data(), shapes(), floats)
def test_two_arrays(name, data, shape, dtype):
    a, b = data.draw(arrays(shape, dtype)), data.draw(arrays(shape, dtype))
    assert_close(agree(getattr(kernels, name), a, b), OPERATIONS[name][0](a, b))


@each_operation
@settings(max_examples=12)
@given(st.data(), shapes(1), floats)
def test_an_array_and_a_vector(name, data, shape, dtype):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    a, b = data.draw(arrays(shape, dtype)), data.draw(arrays((shape[axis],), dtype))
    expected = np.moveaxis(OPERATIONS[name][0](np.moveaxis(a, axis, -1), b), -1, axis)
    assert_close(agree(getattr(kernels, f"axis_{name}"), a, b, axis), expected)


@each_operation
@pytest.mark.parametrize("axis", [None, 0, 1, -1])
def test_gradients(name, axis, rng):
    a = normal(rng, 3, 5, 17)
    b = rng.uniform(1, 2, a.shape if axis is None else a.shape[axis])
    prefix, along = ("", ()) if axis is None else ("axis_", (axis,))
    forward, wrt_a, wrt_b = (getattr(kernels, prefix + name + s) for s in ("", "_wrt_a", "_wrt_b"))
    for_a, for_b = ([{"a": a, "b": b}[n] for n in needs] for needs in OPERATIONS[name][1:])
    for_a += along if for_a else ()
    assert_gradient(lambda a: forward(a, b, *along), a, lambda w: agree(wrt_a, w, *for_a), rng)
    assert_gradient(
        lambda b: forward(a, b, *along), b, lambda w: agree(wrt_b, w, *for_b, *along), rng
    )


def test_a_divisor_whose_square_vanishes():
    one, tiny = np.ones(1, np.float32), np.full(1, 1e-30, np.float32)
    assert kernels.div_wrt_b(one, tiny, tiny) == pytest.approx(-1e30)
    assert kernels.axis_div_wrt_b(one, tiny, tiny, 0) == pytest.approx(-1e30)


def test_a_copied_gradient_is_a_new_array():
    gradient = np.ones(3)
    assert not np.shares_memory(kernels.add_wrt_a(gradient), gradient)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernels.add(np.ones((2, 1)), np.ones(2)), r"\(2, 1\) and \(2,\)"),
        (lambda: kernels.axis_mul(np.ones((2, 3)), np.ones(3), 0), r"\(2,\), got \(3,\)"),
        (lambda: kernels.axis_add(np.ones((2, 3)), np.ones(3), 2), "axes of shape"),
        (lambda: kernels.axis_add(np.ones(3), np.ones(3), None), "axes of shape"),
        (lambda: kernels.axis_mul_wrt_b(np.ones((2, 3)), np.ones((1, 3)), 1), "the gradient"),
        (lambda: kernels.axis_div_wrt_b(np.ones(3), np.ones(3), np.ones(1), 0), r"got \(1,\)"),
    ],
)
def test_nothing_broadcasts(call, message):
    with pytest.raises(BMLSError, match=message):
        call()
