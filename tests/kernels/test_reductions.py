import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deeplayer import kernels
from tests.kernels.support import (
    agree,
    arrays,
    assert_close,
    assert_gradient,
    floats,
    generators,
    normal,
    shapes,
    threads,
)

IDENTITIES = {np.add: 0, np.maximum: -np.inf, np.minimum: np.inf}


@given(st.data(), shapes(), floats, st.sampled_from(list(IDENTITIES)), st.booleans())
def test_reduce_equals_numpy(data, shape, dtype, combine, keepdims):
    a, b = data.draw(arrays(shape, dtype)), data.draw(arrays(shape[1:], dtype))
    axes = tuple(axis for axis in range(len(shape)) if data.draw(st.booleans()))
    result = agree(kernels.reduce, combine, np.multiply, a, b, axis=axes, keepdims=keepdims)
    assert_close(
        result, combine.reduce(a * b, axes, keepdims=keepdims, initial=IDENTITIES[combine])
    )


@pytest.mark.parametrize("axis", [None, 0, 1, 2, (0, 2), (0, 1), (-1, -2)])
@pytest.mark.parametrize("shape", [(2100, 3, 21), (3, 5, 20001)])
def test_chunked_sums_on_any_number_of_threads(rng, shape, axis):
    x = normal(rng, *shape, dtype=np.float32)
    for count in (1, 2, 8, 64):
        with threads(count):
            assert_close(kernels.reduce_sum(x, axis), x.sum(axis, np.float64), slack=3)


@pytest.mark.parametrize(("shape", "axis"), [((1 << 22,), 0), ((1 << 20, 2), 0)])
def test_a_long_float32_mean_stays_accurate(shape, axis):
    mean = kernels.reduce_mean(np.full(shape, 0.1, np.float32), axis)
    np.testing.assert_allclose(mean, 0.1, rtol=1e-5)


@pytest.mark.parametrize("combine", [np.maximum, np.minimum])
@pytest.mark.parametrize("axis", [0, 1])
def test_nan_wins_an_extreme_from_any_place(combine, axis):
    x = np.where(np.eye(70), np.nan, 1).astype(np.float32)
    assert np.isnan(kernels.reduce(combine, np.positive, x, axis=axis)).all()


@pytest.mark.parametrize("axis", [None, 1, (0, -1)])
@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("name", ["sum", "mean"])
def test_sums_and_means_and_their_gradients(rng, name, axis, keepdims):
    x = normal(rng, 3, 5, 7)
    forward, backward = getattr(kernels, f"reduce_{name}"), getattr(kernels, f"reduce_{name}_wrt_x")
    assert_close(agree(forward, x, axis, keepdims), getattr(x, name)(axis, keepdims=keepdims))
    assert_gradient(
        lambda x: forward(x, axis, keepdims), x, lambda w: backward(w, x.shape, axis), rng, step=1
    )


@settings(max_examples=12)
@given(st.integers(2, 4), floats, generators, st.sampled_from([1, 3, 64]), st.booleans())
def test_a_short_last_axis_is_unrolled_correctly(size, dtype, rng, thread_count, is_maximum):
    """Interleaved stores, loads with a short step, and reductions of a few adjacent terms."""
    x, weights = normal(rng, 61, 37, size, dtype=dtype), normal(rng, size, dtype=dtype)
    combine = np.maximum if is_maximum else np.add
    with threads(thread_count):
        agree(kernels.elementwise, np.multiply, x, weights)
        agree(kernels.elementwise, np.subtract, x[..., -1:], weights)
        agree(kernels.reduce, combine, np.multiply, x, weights, axis=-1)
