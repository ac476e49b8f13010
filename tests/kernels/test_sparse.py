import contextlib
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import deeplayer as dl
from deeplayer import kernels
from tests.kernels.support import assert_close, generators, normal

paths = st.sampled_from([contextlib.nullcontext, kernels.reference])
counts = st.sampled_from([5, 0, 1, 64, 200])


def sparse(rng, count, height, width):
    """Random sparse rows, and the matrix that they stand for."""
    rows, values = rng.integers(height, size=count), normal(rng, count, width)
    matrix = np.zeros((height, width))
    np.add.at(matrix, rows, values)
    made = dl.SparseRows(rows, values, height)
    assert sorted(made.rows) == sorted(set(rows))
    return made, matrix


@given(paths, counts, counts, st.sampled_from([(3, 1), (150, 7), (40, 70)]), generators)
def test_it_acts_as_its_matrix(path, first, second, shape, rng):
    with path():
        (a, dense_a), (b, dense_b) = sparse(rng, first, *shape), sparse(rng, second, *shape)
        total = a - np.float64(2) * b
        assert sorted(total.rows) == sorted({*a.rows, *b.rows})
        assert_close(total.dense(), dense_a - 2 * dense_b)
        assert_close(total.values, total.dense()[total.rows])
        assert_close([dense_b + a, a + dense_b], [dense_a + dense_b] * 2)
        assert_close(pickle.loads(pickle.dumps(a)).dense(), dense_a)
        target = np.asfortranarray(dense_b.copy())
        a.add_to(target)
        assert_close(target, dense_a + dense_b)


def test_rows_past_32_bits_and_evenly_spaced_rows_stay_apart():
    rows = np.arange(1000) << 32
    made = dl.SparseRows(np.tile(rows, 2), np.ones((2000, 1)), height=2**50)
    assert sorted(made.rows) == list(rows)
    assert (made.values == 2).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dl.SparseRows([3], [[1.0]], 3), "row 3 .* 0 to 2"),
        (lambda: dl.SparseRows([0, 1], [[1.0]], 3), r"\(2,\) and \(1, 1\)"),
        (lambda: dl.SparseRows([0], [[1.0]], 3) + np.ones((4, 1)), r"\(3, 1\).*\(4, 1\)"),
        (lambda: dl.SparseRows([2], [[1.0]], 3).add_to(np.ones((2, 1))), r"\(3, 1\).*\(2, 1\)"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
