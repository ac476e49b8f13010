import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import deeplayer as dl
from deeplayer import kernels
from tests.kernels.support import agree, arrays, floats, generators, shapes, threads


@settings(max_examples=15)
@given(st.data(), shapes(0, 2), floats, generators, st.sampled_from([np.int64, np.uint8, float]))
def test_take_rows_is_indexing(data, shape, dtype, rng, index_type):
    x = data.draw(arrays((5, *shape), dtype))
    rows = rng.integers(5, size=data.draw(st.sampled_from([(7,), (2, 3), (), (0,)])))
    np.testing.assert_array_equal(agree(kernels.take_rows, x, rows.astype(index_type)), x[rows])


def test_large_integers_are_moved_exactly():
    x = np.array([[2**62 + 1, -(2**53) - 1]] * 70)
    np.testing.assert_array_equal(kernels.take_rows(x, [3]), x[[3]])
    np.testing.assert_array_equal(kernels.concatenate([x, np.asfortranarray(x)]), np.vstack([x, x]))


@settings(max_examples=15)
@given(st.data(), shapes(0, 2), shapes(1, 3), floats)
def test_concatenate_and_its_gradient_undo_each_other(data, rest, widths, dtype):
    axis = data.draw(st.integers(0, len(rest)))
    parts = [data.draw(arrays((*rest[:axis], width, *rest[axis:]), dtype)) for width in widths]
    whole = agree(kernels.concatenate, parts, axis)
    np.testing.assert_array_equal(whole, np.concatenate(parts, axis))
    np.testing.assert_equal(kernels.concatenate_wrt_parts(whole, widths, axis), parts)


@settings(max_examples=15)
@given(st.data(), shapes(1, 3))
def test_reshape_keeps_row_major_order(data, shape):
    x = data.draw(arrays(shape, np.float32))
    np.testing.assert_array_equal(agree(kernels.reshape, x, shape[::-1]), x.reshape(shape[::-1]))


@kernels.kernel
def uniform(shape):
    return kernels.elementwise(kernels.uniform_at, kernels.next_key(), kernels.positions(shape))


def draws():
    dl.seed(3)
    return np.stack([uniform((301, 403)), uniform((301, 403))]).reshape(2, -1)


@pytest.mark.parametrize("context", [kernels.reference, lambda: threads(1), lambda: threads(8)])
def test_random_numbers_depend_on_the_seed_alone(context):
    expected = draws()
    with context():
        np.testing.assert_array_equal(draws(), expected)


def test_random_numbers_are_uniform_and_independent():
    first, second = draws()
    expected = first.size / 20
    counts = np.bincount((first * 20).astype(int))
    assert len(counts) == 20
    assert ((counts - expected) ** 2 / expected).sum() < 44  # χ² of 19 degrees, at 99.9%.
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.01
    assert abs(np.corrcoef(first[1:], first[:-1])[0, 1]) < 0.01
