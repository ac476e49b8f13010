import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import deeplayer as dl
from deeplayer import kernels
from tests.kernels.support import agree, arrays, assert_close, floats, sizes

units = st.sampled_from(["binary", "gaussian"])


def both_ways(function, *arguments):
    dl.seed(0)
    tuned = function(*arguments)
    dl.seed(0)
    with kernels.reference():
        assert_close(tuned, function(*arguments), slack=10)
    return tuned


@settings(max_examples=15)
@given(st.data(), sizes, sizes, sizes, floats, units)
def test_the_steps_draw_what_the_reference_draws(data, n, visible, hidden, dtype, kind):
    shapes = (n, visible), (n, hidden), (hidden, visible), (visible,), (hidden,)
    v, h, weight, a, b = (data.draw(arrays(shape, dtype)) for shape in shapes)
    probabilities, states = both_ways(kernels.hidden_states, v, weight, b)
    assert_close(probabilities, (1 + np.tanh((v @ weight.T + b) / 2)) / 2)
    assert np.isin(states, [0, 1]).all()
    means, _ = both_ways(kernels.visible_states, h, weight, a, kind)
    totals = h @ weight + a
    assert_close(means, totals if kind == "gaussian" else (1 + np.tanh(totals / 2)) / 2)
    agree(kernels.free_energy, v, weight, a, b, kind)
    agree(kernels.energy, v, h, weight, a, b, kind)


@settings(max_examples=15)
@given(st.data(), sizes, sizes, sizes, sizes, floats)
def test_the_correction_is_a_difference_of_means(data, n, m, visible, hidden, dtype):
    shapes = (n, visible), (n, hidden), (m, visible), (m, hidden)
    v0, h0, v1, h1 = (data.draw(arrays(shape, dtype)) for shape in shapes)
    expected = h1.T @ v1 / max(m, 1) - h0.T @ v0 / max(n, 1)
    assert_close(agree(kernels.weight_correction, v0, h0, v1, h1), expected)


def test_each_call_draws_anew():
    first, second = (
        kernels.hidden_states(np.ones((9, 1)), np.zeros((9, 1)), np.zeros(9))[1] for _ in range(2)
    )
    assert not np.array_equal(first, second)


def test_rows_that_do_not_pair_up_are_refused():
    with pytest.raises(kernels.BMLSError, match="pair up"):
        kernels.weight_correction(*(np.ones((n, 2)) for n in (1, 2, 2, 1)))
