"""`kernels.attention`, against the whole table of scores in NumPy."""

import tracemalloc

import numpy as np
import pytest

import deeplayer as dl
from deeplayer import kernels
from tests.kernels.support import threads


def attend_plainly(q, k, v, causal=False, lengths=None, mask=True, bias=0.0, scale=None):
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (scale or q.shape[3] ** -0.5) + bias
    queries, keys = np.arange(q.shape[2])[:, None], np.arange(k.shape[2])
    if causal:
        mask = mask & (keys - len(keys) <= queries - len(queries))
    if lengths is not None:
        mask = mask & (keys < lengths[:, None, None, None])
    weights = np.where(mask, np.exp(scores), 0)
    return weights / np.maximum(weights.sum(3, keepdims=True), 1e-300) @ v


def draw_case(seed, batch, heads, key_heads, queries, keys, options):
    rng = np.random.default_rng(seed)
    shapes = (heads, queries, 10), (key_heads, keys, 10), (key_heads, keys, 7), (heads, queries, 7)
    known = {
        "causal": True,
        "scale": 0.2,
        "lengths": np.append(0, rng.integers(keys + 1, size=batch - 1)),
        "mask": rng.random((batch, 1, 1, keys)) < 0.6,
        "bias": rng.normal(size=(heads, queries, keys)),
    }
    arrays = [rng.normal(size=(batch, *shape)) for shape in shapes]
    return arrays, {name: known[name] for name in options.split()}


def differentiate_along(function, inputs, directions):
    shifted = ([x + h * d for x, d in zip(inputs, directions, strict=True)] for h in (1e-6, -1e-6))
    return np.subtract(*(function(*each) for each in shifted)) / 2e-6


@pytest.mark.parametrize(
    "case",
    [
        (3, 4, 2, 19, 37, "causal lengths mask bias scale"),
        (2, 2, 2, 37, 19, "causal"),
        (1, 2, 1, 140, 150, "causal"),
        (2, 3, 3, 1, 9, "lengths"),
    ],
)
@pytest.mark.parametrize("thread_count", [0, 5])
def test_attention_and_its_gradients_match_numpy(case, thread_count):
    (*inputs, gradient), options = draw_case(0, *case)
    previous = dl.get_num_threads()
    dl.set_num_threads(thread_count or previous)
    try:
        with kernels.reference() if not thread_count else dl.training(False):
            result = kernels.attention(*inputs, **options)
            gradients = kernels.attention_gradients(gradient, *inputs, **options)
    finally:
        dl.set_num_threads(previous)
    np.testing.assert_allclose(result, attend_plainly(*inputs, **options), atol=1e-12)
    inputs += [options.pop("bias")] if "bias" in options else []
    directions = [np.random.default_rng(1).normal(size=x.shape) for x in inputs]
    expected = differentiate_along(
        lambda q, k, v, bias=0.0: (attend_plainly(q, k, v, bias=bias, **options) * gradient).sum(),
        inputs,
        directions,
    )
    assert sum((g * d).sum() for g, d in zip(gradients, directions, strict=True)) == pytest.approx(
        expected
    )


def test_dropout_repeats_under_a_key_and_drops_at_its_rate():
    (q, k, _, _), _ = draw_case(2, 2, 2, 2, 33, 32, "")
    v = np.broadcast_to(np.eye(32), (2, 2, 32, 32))  # The result is then the probabilities.
    q, k, v = (x.astype(np.float32) for x in (q, k, v))
    options = {"dropout": 0.25, "key": np.array(5)}
    dropped = kernels.attention(q, k, v, **options)
    assert (dropped == 0).mean() == pytest.approx(0.25, abs=0.03)
    expected = attend_plainly(q, k, v) / 0.75 * (dropped != 0)
    np.testing.assert_allclose(dropped, expected, atol=1e-5)
    gradients = kernels.attention_gradients(expected, q, k, v, **options)
    with kernels.reference():
        references = kernels.attention_gradients(expected, q, k, v, **options)
    for actual, reference in zip(gradients, references, strict=True):
        np.testing.assert_allclose(actual, reference, atol=1e-5)
    assert not np.array_equal(*(kernels.attention(q, k, v, dropout=0.25) for _ in range(2)))


@pytest.mark.slow
def test_derivatives_pass_through_attention():
    (q, k, v, gradient), options = draw_case(3, 2, 2, 1, 5, 6, "causal lengths bias")
    bias = options.pop("bias")

    def compute_loss(pair, attend=kernels.attention):
        return (attend(pair[0], k, v, bias=pair[1], **options) ** 2 * gradient).sum()

    directions = (np.cos(q), np.sin(bias))
    expected = differentiate_along(
        lambda *x: compute_loss(x, attend_plainly), (q, bias), directions
    )
    gradients = dl.grad(compute_loss)((q, bias))
    assert sum((g * d).sum() for g, d in zip(gradients, directions, strict=True)) == pytest.approx(
        expected
    )
    assert dl.jvp(compute_loss, (q, bias), directions)[1] == pytest.approx(expected)
    with kernels.reference():
        second = differentiate_along(lambda *x: dl.grad(compute_loss)(x)[0], (q, bias), directions)
        actual = dl.jvp(dl.grad(compute_loss), (q, bias), directions)[1][0]
    np.testing.assert_allclose(actual, second, atol=1e-6)


@threads(2)  # Each thread has its own scratch memory.
def test_memory_is_linear_in_the_length():
    x = np.ones((1, 1, 4096, 32), np.float32)
    kernels.attention_gradients(*[x[:, :, :40]] * 4, causal=True)
    tracemalloc.start()
    kernels.attention_gradients(x, x, x, x, causal=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4096 * 4096 * 4 / 4


def test_no_keys_give_zeros():
    result = kernels.attention(np.ones((2, 3, 4)), np.ones((2, 0, 4)), np.ones((2, 0, 5)))
    assert np.array_equal(result, np.zeros((2, 3, 5)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": np.ones((3, 3))}, "mask must be boolean"),
        ({"bias": np.ones((3, 4))}, r"must broadcast to \(2, 3, 3\)"),
        ({"lengths": [1, 4]}, "from 0 to the 3 keys, got 4"),
        ({"dropout": 2.0}, "dropout"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        kernels.attention(*[np.ones((2, 3, 4))] * 3, **options)
