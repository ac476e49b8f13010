import weakref

import numpy as np
import pytest

import deeplayer as dl
from deeplayer.testing import check_layer
from tests.protocols.scalars import Scale, backward

RULES = {
    "sum": (dl.Sum, lambda outputs: np.sum(outputs, axis=0)),
    "product": (dl.Product, lambda outputs: np.prod(outputs, axis=0)),
    "features": (dl.Concatenate, lambda outputs: np.concatenate(outputs, axis=1)),
    "rows": (lambda *branches: dl.Concatenate(*branches, axis=-2), np.vstack),
}


@pytest.mark.parametrize("rule", RULES)
def test_branches_combine_as_numpy_does(rule, rng):
    make, combine = RULES[rule]
    branches = dl.Dense(3, 5), dl.Dense(3, 5) >> dl.ReLU(), dl.Dense(3, 5) >> dl.Tanh()
    x = rng.normal(size=(7, 3))
    expected = combine([branch(x) for branch in branches])
    np.testing.assert_allclose(make(*branches)(x), expected, atol=1e-6)
    assert dl.is_replayable(make(*branches))
    check_layer(make(*branches) >> dl.Tanh(), x)


@pytest.mark.parametrize("given", [np.asarray, np.ndarray.tolist, lambda x: x.astype(">i2")])
def test_residual_adds_its_input_in_the_precision_of_the_model(given):
    inner, x = dl.Dense(3, 3), np.arange(6.0).reshape(2, 3)
    result = dl.Residual(inner)(given(x))
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, x + inner(x), rtol=1e-6)
    check_layer(dl.Residual(inner), given(x))


def test_any_value_can_be_combined():
    assert backward(dl.Residual(Scale(2.0)), 5.0) == (5.0, 3.0)
    assert backward(dl.Sum(Scale(2.0), Scale(3.0)), 5.0) == ((5.0, 5.0), 5.0)
    assert backward(dl.Product(Scale(2.0), Scale(3.0)), 5.0) == ((75.0, 50.0), 60.0)


def test_widths_are_derived_and_checked():
    assert dl.Concatenate(dl.Dense(3, 2), dl.Dense(3, 4)).output_width == 6
    with pytest.raises(dl.ShapeError, match="one output width"):
        dl.Sum(dl.Dense(3, 2), dl.Dense(3, 4))
    with pytest.raises(dl.ShapeError, match=r"Residual.*width 2 to the input's width 3"):
        dl.Residual(dl.Dense(3, 2))
    with pytest.raises(dl.LayerError, match="at least one branch"):
        dl.Sum()


@pytest.mark.parametrize(
    "make", [dl.Residual, lambda x: dl.Sum(x, dl.ReLU()), lambda x: dl.Product(x, dl.ReLU())]
)
def test_nothing_is_broadcast(make):
    model = dl.ReLU() >> make(dl.MaxPool2d(2))
    with pytest.raises(dl.ShapeError, match=r"at stage 1: .*\[1, 1, 1, 1\].*\[1, 1, 2, 2\]"):
        model(np.ones((1, 1, 2, 2), np.float32))


def test_a_lone_fork_is_one_native_call_and_follows_changes(rng, monkeypatch):
    layer, x = dl.Sum(dl.Dense(3, 3, bias=False), dl.LeakyReLU()), rng.normal(size=(2, 3))
    layer(x)
    with monkeypatch.context() as patch:
        patch.setattr(dl.kernels, "activate", None)
        layer(x)
    layer.branches[0].weight.value[...], layer.branches[1].slope = 0, 1.0
    np.testing.assert_allclose(layer(x), x, 1e-6)
    layer.branches[1].apply = lambda x: 2 * x
    np.testing.assert_allclose(layer(x), 2 * x, 1e-6)
    reference = weakref.ref(layer)
    del layer
    assert reference() is None
