import numpy as np
import pytest
from hypothesis import given, settings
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
    threads,
)

# A large ε keeps a variance of zero from magnifying rounding errors.
EPS = 0.1
few = settings(max_examples=20)


def shapes(least):
    return st.lists(st.sampled_from([3, 1, 2, 17, 9]), min_size=least, max_size=4).map(tuple)


def standardised(x, axes):
    x = x.astype(np.float64)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + EPS)


@few
@given(st.data(), shapes(0), floats)
def test_moments(data, shape, dtype):
    x = data.draw(arrays(shape, dtype))
    axes = tuple(axis for axis in range(x.ndim) if data.draw(st.booleans()))
    assert_close(agree(kernels.moments, x, axes), (x.mean(axes), x.var(axes)))


@pytest.mark.parametrize("outlier", [0, 1e4])
def test_moments_are_accurate_far_from_zero(outlier, rng):
    x = (1e4 + normal(rng, 100_003, 3)).astype(np.float32)
    x[0] += outlier
    mean, variance = kernels.moments(x, 0)
    np.testing.assert_allclose(mean, x.mean(0, np.float64), rtol=1e-7)
    np.testing.assert_allclose(variance, x.var(0, np.float64), rtol=2e-5)


@few
@given(st.data(), shapes(2), floats)
def test_batch_norm(data, shape, dtype):
    x, gradient = (data.draw(arrays(shape, dtype)) for _ in range(2))
    weight, bias = (data.draw(arrays(shape[1:2], dtype)) for _ in range(2))
    expected = standardised(x.swapaxes(1, -1), tuple(range(x.ndim - 1))) * weight + bias
    assert_close(agree(kernels.batch_norm, x, weight, bias, eps=EPS), expected.swapaxes(1, -1))
    agree(kernels.batch_norm_gradients, gradient, x, weight, eps=EPS)


@pytest.mark.parametrize("shape", [(5, 3), (2, 3, 17), (3, 3, 2, 5)])
@pytest.mark.parametrize("fixed", [False, True])
def test_batch_norm_gradients(shape, fixed, rng):
    x, w, b = normal(rng, *shape), normal(rng, 3), normal(rng, 3)
    given = (normal(rng, 3), rng.uniform(1, 2, 3)) if fixed else ()
    for function, point, transposed in (
        (lambda x: (x, w, b), x, lambda g: kernels.batch_norm_wrt_x(g, x, w, *given)),
        (lambda w: (x, w, b), w, lambda g: kernels.batch_norm_wrt_weight(g, x, *given)),
        (lambda b: (x, w, b), b, kernels.batch_norm_wrt_bias),
    ):
        assert_gradient(
            lambda p, f=function: kernels.batch_norm(*f(p), *given), point, transposed, rng
        )


@few
@given(st.data(), shapes(1), floats)
def test_layer_norm(data, shape, dtype):
    axes = data.draw(st.integers(1, len(shape)))
    x, gradient = (data.draw(arrays(shape, dtype)) for _ in range(2))
    weight, bias = (data.draw(arrays(shape[-axes:], dtype)) for _ in range(2))
    expected = standardised(x, tuple(range(-axes, 0))) * weight + bias
    assert_close(agree(kernels.layer_norm, x, weight, bias, EPS, axes), expected)
    agree(kernels.layer_norm_gradients, gradient, x, weight, EPS, axes)


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_layer_norm_gradients(axes, rng):
    x, rest = normal(rng, 2, 3, 19), (1e-5, axes)
    w, b = normal(rng, 2, *x.shape[-axes:])
    for function, point, transposed in (
        (lambda x: (x, w, b), x, lambda g: kernels.layer_norm_wrt_x(g, x, w, *rest)),
        (lambda w: (x, w, b), w, lambda g: kernels.layer_norm_wrt_weight(g, x, *rest)),
        (lambda b: (x, w, b), b, lambda g: kernels.layer_norm_wrt_bias(g, axes)),
    ):
        assert_gradient(
            lambda p, f=function: kernels.layer_norm(*f(p), *rest), point, transposed, rng
        )


def test_known_moments_give_the_same_gradient(rng):
    gradient, x = normal(rng, 2, 3, 5, 7)
    given = agree(kernels.layer_norm_wrt_weight, gradient, x, mean=x.mean(2), variance=x.var(2))
    assert_close(given, kernels.layer_norm_gradients(gradient, x)[1])


@pytest.mark.parametrize("name", ["batch_norm", "layer_norm"])
def test_a_large_mean_changes_neither_pass(name, rng):
    forward, backward = getattr(kernels, name), getattr(kernels, f"{name}_wrt_x")
    x, gradient = np.round(normal(rng, 2, 70, 70, dtype=np.float32) * 64) / 64
    assert_close(
        (forward(x + 4096), backward(gradient, x + 4096)), (forward(x), backward(gradient, x)), 20
    )


@pytest.mark.parametrize("name", ["batch_norm", "layer_norm"])
def test_an_empty_batch_has_zero_gradients(name):
    x = np.ones((0, 3))
    assert agree(getattr(kernels, name), x).shape == (0, 3)
    assert_close(agree(getattr(kernels, f"{name}_gradients"), x, x), (x, np.zeros(3), np.zeros(3)))


@few
@given(st.data(), shapes(2), floats, st.integers(1, 6))
def test_local_response_norm(data, shape, dtype, size):
    x, gradient = (data.draw(arrays(shape, dtype)) for _ in range(2))
    expected = np.empty(shape)
    for c in range(shape[1]):
        near = x[:, max(c - size // 2, 0) : c - size // 2 + size]
        expected[:, c] = x[:, c] / (2 + 0.7 / size * (near**2).sum(1)) ** 0.6
    assert_close(agree(kernels.local_response_norm, x, size, 0.7, 0.6, 2), expected)
    agree(kernels.local_response_norm_wrt_x, gradient, x, size, 0.7, 0.6, 2)


@pytest.mark.parametrize("size", [1, 2, 3, 4, 9])
def test_local_response_norm_gradient(size, rng):
    x = normal(rng, 2, 5, 3, 7)
    assert_gradient(
        lambda x: kernels.local_response_norm(x, size, 0.7),
        x,
        lambda w: kernels.local_response_norm_wrt_x(w, x, size, 0.7),
        rng,
    )


X = np.ones((2, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernels.batch_norm(np.ones(3)), r"channels, \.\.\.\), got \(3,\)"),
        (lambda: kernels.batch_norm(X, np.ones(2)), r"weight must have shape \(3,\), got \(2,\)"),
        (lambda: kernels.batch_norm(X, mean=np.ones(3)), "both the mean and the variance"),
        (lambda: kernels.batch_norm(X, eps=0), "eps must be above 0"),
        (lambda: kernels.batch_norm_wrt_x(X[:1], X), "the gradient must have shape"),
        (lambda: kernels.layer_norm(X, None, np.ones(1)), r"bias must have shape \(3,\)"),
        (lambda: kernels.layer_norm(X, axes=3), r"last 3 axes of shape \(2, 3\)"),
        (lambda: kernels.layer_norm_wrt_x(X[:1], X), "the gradient must have shape"),
        (lambda: kernels.local_response_norm(X, 0), "size must be at least 1, got 0"),
        (lambda: kernels.local_response_norm(X, 3, k=0), "k must be above 0"),
        (lambda: kernels.local_response_norm(np.ones(3), 3), "channels"),
        (lambda: kernels.local_response_norm_wrt_x(X[:1], X, 3), "the gradient must have shape"),
    ],
)
def test_errors(call, message):
    with pytest.raises(BMLSError, match=message):
        call()


@pytest.mark.parametrize(("mean", "thread_count"), [(0, 1), (3e3, 7)])
def test_statistics_are_gathered_in_the_convolution_s_stage(rng, mean, thread_count):
    x, weight = (normal(rng, *s, dtype=np.float32) for s in [(33, 16, 15, 14), (48, 16, 1, 1)])
    bias = np.full(48, mean, np.float32)

    def convolve_and_measure(x):
        y = kernels.convolution(x, weight, bias)
        return y, *kernels.moments(y, (0, 2, 3))

    with threads(thread_count):
        plan, values = Traced(convolve_and_measure).plan(x)
        y, means, variances = plan.run(values)
    np.testing.assert_allclose(means, y.mean((0, 2, 3), np.float64), 1e-6, 1e-6)
    np.testing.assert_allclose(variances, y.var((0, 2, 3), np.float64), 1e-4)
    names = [[call.write.__name__ for call in stage.calls] for stage in plan._program.stages]
    assert ["_specialized_outer", *["reduce_within_lanes"] * 2] in [each[-3:] for each in names]
