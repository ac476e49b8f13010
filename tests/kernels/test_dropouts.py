import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import deeplayer as dl
from deeplayer import kernels
from deeplayer.kernels import BMLSError
from tests.kernels.support import agree, arrays, assert_close, floats, shapes


@given(st.data(), shapes(), floats, st.sampled_from([0.3, 0.0, 0.9]), st.integers(0, 2**64 - 1))
def test_the_mask_follows_from_the_key_and_the_shape_alone(data, shape, dtype, rate, key):
    x, gradient = data.draw(arrays(shape, dtype)), data.draw(arrays(shape, dtype))
    kept = kernels.dropout(np.ones(shape), rate, key) != 0
    assert_close(agree(kernels.dropout, x, rate, key), x * kept / (1 - rate))
    assert_close(agree(kernels.dropout_wrt_x, gradient, rate, key), gradient * kept / (1 - rate))


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.95])
def test_elements_are_dropped_independently_at_the_rate(rate):
    first, second = (kernels.dropout(np.ones(200_000), rate, key) == 0 for key in (1, 2))
    assert first.mean() == pytest.approx(rate, abs=0.005)
    assert (first & second).mean() == pytest.approx(rate**2, abs=0.005)
    assert (first[1:] & first[:-1]).mean() == pytest.approx(rate**2, abs=0.005)


def test_without_a_key_each_call_draws_from_the_seeded_stream():
    def masks():
        dl.seed(3)
        return [kernels.dropout(np.ones(99), 0.5).tolist() for _ in range(2)]

    first, second = masks()
    assert first != second
    assert masks() == [first, second]


def test_a_rate_of_one_drops_all_but_nan():
    np.testing.assert_array_equal(kernels.dropout([1.0, np.nan], 1, 0), [0, np.nan])


@pytest.mark.parametrize("rate", [-0.1, 1.5, float("nan"), "0.5", None])
def test_a_bad_rate(rate):
    with pytest.raises(BMLSError, match=f"between 0 and 1, got {rate!r}"):
        kernels.dropout(np.ones(3), rate)


@pytest.mark.parametrize("key", [0.5, [1, 2]])
def test_a_bad_key(key):
    with pytest.raises(BMLSError, match="the key is one whole number"):
        kernels.dropout(np.ones(2), 0.5, key)
