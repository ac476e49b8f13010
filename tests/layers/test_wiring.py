from typing import NamedTuple

import numpy as np
import pytest

import deeplayer as dl
from deeplayer.testing import check_layer

RNG = np.random.default_rng(0)
ROWS, STEPS, IMAGES = (RNG.normal(size=shape) for shape in [(3, 4), (3, 5, 4), (3, 4, 2, 5)])


class Pair(NamedTuple):
    rows: np.ndarray
    words: np.ndarray


def excite():
    return dl.GlobalAvgPool2d() >> dl.Dense(4, 4) >> dl.Sigmoid()


@pytest.mark.parametrize(
    ("layer", "x"),
    [
        (dl.Identity(), {"a": ROWS, "b": (STEPS,)}),
        (dl.Transpose(0, 2, 3, 1) >> dl.Dense(4, 2), IMAGES),
        (dl.Dense(4, 3) >> dl.Transpose(1, -1) >> dl.Dense(5, 2), STEPS),
        (dl.Dense(4, 3), ROWS[0]),
        (dl.Parallel(dl.Dense(4, 2), dl.Embedding(3, 2)), Pair(ROWS, np.arange(3))),
        (dl.Select("rows"), Pair(ROWS, np.arange(3))),
        (dl.Select("a"), {"b": dl.Ragged(ROWS, [1, 2]), "a": STEPS}),
        (dl.Branches(dl.Dense(4, 2), dl.Dense(4, 3)) >> dl.Select(-1), ROWS),
        (dl.Product(dl.Identity(), excite(), broadcast=True), IMAGES),
        (dl.Sum(dl.Select(0), dl.Select(1) >> dl.Reshape(1, 4), broadcast=True), (STEPS, ROWS)),
    ],
    ids=lambda value: repr(value) if isinstance(value, dl.Layer) else "",
)
@pytest.mark.parametrize("path", ["reference", pytest.param("fused", marks=pytest.mark.slow)])
def test_the_laws_hold(layer, x, path):
    if path == "fused":
        check_layer(dl.Chain([layer]), x, directions=1)
    else:
        with dl.kernels.reference():
            check_layer(layer, x, directions=1)


def test_the_values_are_numpy_s():
    dense, gate = dl.Dense(4, 3), excite()
    for x in (ROWS[0], STEPS, STEPS[None, :0]):
        expected = x @ dense.weight.value.T + dense.bias.value
        np.testing.assert_allclose(dense(x.tolist() if x.size else x), expected, atol=1e-5)
    np.testing.assert_array_equal(dl.Transpose(0, 3, 1, 2)(IMAGES), IMAGES.transpose(0, 3, 1, 2))
    np.testing.assert_array_equal(dl.Transpose(1, 2)(IMAGES), IMAGES.swapaxes(1, 2))
    gated = dl.Product(dl.Identity(), gate, broadcast=True)(IMAGES)
    np.testing.assert_allclose(gated, IMAGES * gate(IMAGES)[..., None, None], atol=1e-6)


def test_an_unselected_nan_has_a_zero_gradient():
    x = ROWS, np.full(2, np.nan)
    assert dl.Select(0).backprop(x, None, ROWS)[1].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (dl.Conv1d(1, 8, 3), dl.SequencePool("max")),
        (dl.Conv1d(1, 8, 3) >> dl.BatchNorm(8) >> dl.ReLU(), dl.Dropout() >> dl.LSTM(8, 8)),
        (dl.Residual(dl.Conv1d(8, 8, 1)).frozen(), dl.LastStep()),
        (dl.Concatenate(dl.Conv1d(1, 4, 1), dl.Conv1d(1, 4, 1)), dl.SelfAttention(8, 2)),
        (dl.Conv1d(1, 8, 3), dl.PerToken(dl.Dense(8, 2))),
        (dl.Conv1d(1, 8, 3) >> dl.BatchNorm(8), dl.Dense(8, 2)),
        (dl.Embedding(9, 8) >> dl.Dropout(), dl.Conv1d(8, 2, 3)),
        (dl.GRU(3, 8), dl.BatchNorm(8)),
    ],
)
def test_axes_in_the_wrong_order_are_refused(first, second):
    with pytest.raises(dl.ShapeError, match="Transpose"):
        first >> second
    first >> dl.Transpose(0, 2, 1) >> second


def test_a_width_is_followed_through_a_transposition():
    tokens = dl.Conv1d(1, 8, 3) >> dl.Transpose(0, 2, 1) >> dl.ReLU()
    with pytest.raises(dl.ShapeError, match=r"takes width 7, but Conv1d.* gives width 8"):
        tokens >> dl.LSTM(7, 2)
    mixer = dl.GRU(4, 8) >> dl.Transpose(0, 2, 1) >> dl.Dense(5, 6) >> dl.Transpose(0, 2, 1)
    assert (mixer >> dl.Dense(8, 2))(STEPS).shape == (3, 6, 2)


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (lambda: dl.Transpose(0, 2, 2), "distinct"),
        (lambda: dl.Transpose(0, 3, 1), "no permutation"),
        (lambda: dl.Transpose(0, 2, 1)(ROWS), r"\(0, 2, 1\).* 2 axes"),
        (lambda: dl.Parallel(dl.Tanh(), dl.Tanh())(ROWS[:2]), "tuple of 2"),
        (lambda: dl.Select(2)((ROWS, ROWS)), "no key 2"),
        (lambda: dl.Select(0)(ROWS), "must be a tuple"),
        (lambda: dl.Dense(3, 2)(STEPS), r"\(\.\.\., 3\), got \(3, 5, 4\)"),
        (lambda: dl.Sum(dl.Identity(), dl.LastStep(), broadcast=True)(STEPS), "Reshape"),
        (
            lambda: dl.Sum(dl.Identity(), dl.Dense(4, 2), broadcast=True)(ROWS),
            r"\(3, 4\) and \(3, 2\)",
        ),
        (lambda: dl.Product(dl.Identity(), excite())(IMAGES), "shapes differ"),
    ],
)
def test_mistakes_are_named(slip, message):
    with pytest.raises(ValueError, match=message):
        slip()
