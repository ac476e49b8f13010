import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import deeplayer as dl
from deeplayer import kernels
from deeplayer.compiler.traced import Traced
from tests.kernels.support import (
    agree,
    arrays,
    assert_close,
    assert_gradient,
    floats,
    normal,
    sizes,
    threads,
)

batches = st.sampled_from([((), ()), ((3,), (3,)), ((2,), ()), ((2, 1), (3,)), ((0,), (1,))])


@given(st.data(), sizes, sizes, sizes, batches, floats)
def test_matmul_equals_its_reference(data, m, k, n, batches, dtype):
    a = data.draw(arrays((*batches[0], m, k), dtype))
    b = data.draw(arrays((*batches[1], k, n), dtype))
    assert_close(agree(kernels.matmul, a, b), a @ b)


@given(st.data(), sizes, sizes, sizes, st.booleans())
def test_linear_equals_its_reference(data, batch, inputs, outputs, biased):
    x = data.draw(arrays((batch, inputs), np.float32))
    weight = data.draw(arrays((outputs, inputs), np.float32))
    bias = data.draw(arrays((outputs,), np.float32)) if biased else None
    assert_close(agree(kernels.linear, x, weight, bias), x @ weight.T + (bias if biased else 0))


@pytest.mark.parametrize(
    ("m", "k", "n"),
    [
        (400, 130, 201),  # Rows that start off a vector's boundary.
        (130, 512, 256),  # Rows that share the cache's sets.
        (7, 4099, 9),  # A long sum, side by side.
        (520, 1700, 530),  # A long sum, in turn.
        (1, 700, 1000),
        (3000, 3, 2),
    ],
)
@pytest.mark.parametrize("count", [1, 2, 8, 64])
def test_large_products_in_each_layout_on_any_number_of_threads(rng, m, k, n, count):
    a, b, bias = (normal(rng, *shape, dtype=np.float32) for shape in ((m, k), (k, n), (n,)))
    expected = a @ b
    with threads(count):
        assert_close(kernels.matmul(a, b), expected)
        assert_close(kernels.matmul(np.asfortranarray(a), b), expected)
        assert_close(kernels.linear(a, b.T.copy(), bias), expected + bias)


def test_a_long_batched_sum(rng):
    agree(kernels.matmul, normal(rng, 2, 3, 2100), normal(rng, 2100, 5))


def test_gradients_are_the_transposes(rng):
    a, b, bias = normal(rng, 5, 7), normal(rng, 7, 3), normal(rng, 3)
    for function, x, transposed in [
        (lambda a: kernels.matmul(a, b), a, lambda w: kernels.matmul_wrt_a(w, b)),
        (lambda b: kernels.matmul(a, b), b, lambda w: kernels.matmul_wrt_b(w, a)),
        (lambda a: kernels.linear(a, b.T, bias), a, lambda w: kernels.linear_wrt_x(w, b.T)),
        (lambda t: kernels.linear(a, t, bias), b.T, lambda w: kernels.linear_wrt_weight(w, a)),
        (lambda bias: kernels.linear(a, b.T, bias), bias, kernels.linear_wrt_bias),
    ]:
        assert_gradient(function, x, transposed, rng, step=1)


def test_nan_and_infinity_reach_only_their_own_row_even_through_zeros(rng):
    a, b = normal(rng, 9, 19, dtype=np.float32), normal(rng, 19, 21, dtype=np.float32)
    a[2, 18], a[8, 0], b[18, 3], b[0, 20] = np.nan, np.inf, 0, 0
    product = agree(kernels.matmul, a, b)
    assert np.isnan(product[2]).all()
    assert np.isnan(product[8, 20])
    assert np.isfinite(np.delete(product, [2, 8], axis=0)).all()


def linear_passes(x, weight, bias, gradient):
    return (
        kernels.linear(x, weight, bias),
        kernels.linear_wrt_x(gradient, weight),
        kernels.linear_wrt_weight(gradient, x),
    )


@pytest.mark.parametrize("sizes", [(128, 784, 256), (67, 203, 131), (50, 1700, 257)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_skipping_zeros_changes_no_result_however_many_there_are(rng, sizes, dtype):
    batch, inputs, outputs = sizes
    weight, bias = normal(rng, outputs, inputs, dtype=dtype), normal(rng, outputs, dtype=dtype)
    for count in (1, 8):
        with threads(count):
            for share in (0, 0.02, 0.2, 0.5, 1):
                x, gradient = (
                    normal(rng, batch, width, dtype=dtype) * (rng.random((batch, width)) < share)
                    for width in (inputs, outputs)
                )
                x[-1, -1], gradient[3], weight[0, 5] = np.nan, 1, np.nan
                agree(linear_passes, x, weight, bias, gradient)


@pytest.mark.parametrize("row_count", [3, 27])
def test_a_few_rows_meet_large_weights(row_count):
    layer = dl.Dense(301, 2003)
    x = np.random.default_rng(0).normal(size=(row_count, 301)).astype(np.float32)
    expected = x @ layer.weight.value.T + layer.bias.value
    np.testing.assert_allclose(dl.compile(layer)(x), expected, atol=1e-4)


@pytest.mark.parametrize(("row_count", "thread_count"), [(1, 1), (3, 2), (27, 64)])
def test_a_few_gradients_meet_large_weights(rng, row_count, thread_count):
    layer = dl.Dense(301, 1003)
    gradient = normal(rng, row_count, 1003, dtype=np.float32)
    backprop = Traced(lambda gradient: kernels.linear_wrt_x(gradient, layer.weight.value))
    with threads(thread_count):
        assert_close(backprop(gradient), gradient @ layer.weight.value)
