"""A float32 sum of millions of equal terms, whose rounding errors all have one sign."""

import contextlib

import numpy as np
import pytest

import deeplayer as dl


@pytest.mark.parametrize(
    ("path", "count"), [(contextlib.nullcontext, 3_000_000), (dl.kernels.reference, 300_000)]
)
def test_a_long_sum_is_accurate(path, count):
    terms = np.full((count, 2), 0.3, np.float32)
    with path():
        sums = [
            dl.SequencePool("sum")(dl.Ragged(terms, [count])),
            dl.SequencePool("sum")(dl.Ragged(terms[:, 0], [count])),
            dl.Embedding(2, 2).adjustment(np.zeros(count, int), None, terms)[0]["weight"].values,
            dl.kernels.reduce_sum(terms, 0),
            *dl.Dense(1, 1).adjustment(np.ones((count, 1)), None, terms[:, :1])[0].values(),
        ]
    for total in sums:
        np.testing.assert_allclose(total, 0.3 * count, rtol=1e-5)


def test_a_long_segment_keeps_an_infinity():
    tokens = np.ones((1, 1000, 2), np.float32)
    tokens[0, 500, 0] = np.inf
    assert dl.SequencePool("sum")(tokens).tolist() == [[np.inf, 1000]]


def test_a_large_pooling_window_is_accurate():
    pooled = dl.kernels.avg_pool(np.full((1, 1, 500, 700), 0.3, np.float32), 500, 250, 0, (0, 50))
    np.testing.assert_allclose(pooled.ravel(), [0.3, 0.27], rtol=1e-5)
