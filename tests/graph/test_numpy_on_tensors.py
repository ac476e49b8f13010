"""Tensors take the NumPy that `Derived` does, with the same gradients."""

import numpy as np
import pytest

import deeplayer as dl
import deeplayer.graph as mn
from tests.derivatives.differences import (
    assert_close,
    compute_difference,
    compute_inner_product,
    draw_like,
)
from tests.derivatives.test_numpy import ARRAYS, DIFFERENTIABLE, make_function

# A view of a tensor is a copy.
THROUGH_VIEWS = ("y.T[1] =", "y.reshape(-1)[::5] =", "row = y[", "y[::-1][1:] =")


class Wrapped(mn.GraphLayer):
    def __init__(self, function):
        self.forward = function


@pytest.mark.parametrize(
    "body", [b for b in DIFFERENTIABLE if not any(v in b for v in THROUGH_VIEWS)]
)
def test_values_and_gradients(body):
    function = make_function(body)
    y, aux = Wrapped(function).inspectable_apply(ARRAYS)
    assert_close(y, function(ARRAYS))
    direction, cotangent = draw_like(ARRAYS), draw_like(y, 1)
    expected = compute_inner_product(cotangent, compute_difference(function, ARRAYS, direction))
    slope = compute_inner_product(aux(cotangent)[1], direction)
    assert slope == pytest.approx(expected, rel=1e-5, abs=1e-6)


def test_values_may_decide_shapes_and_branches():
    x = mn.astensor([0.0, 2.0, 3.0])
    with np.errstate(all="ignore"):
        entropy = np.where(x > 0, x * np.log(x), 0).sum() if x.max() > 1 else None
    mn.backward(entropy + x[x > 2].sum() + x[x.argmin()])
    assert_close(x.grad, np.array([1, 1 + np.log(2), 2 + np.log(3)]))


def test_a_write_through_a_view_is_refused():
    with pytest.raises(mn.GraphError, match=r"y\[i, j\] = v"):
        np.zeros_like(mn.astensor([[1.0]]))[0][0] = 1


def test_parameters_can_be_found_in_a_list():
    first, second = mn.Parameter([1.0, 2.0]), mn.Parameter([1.0, 2.0, 3.0])
    assert [first, second].index(second) == 1
    assert (first == 2).tolist() == [False, True]


def test_rows_accumulate_into_one_gradient():
    x = mn.astensor(np.ones((50, 2)))
    rows = list(x)
    rows[0].accumulate_grad(1.0)
    rows[0].op.backward()
    memory = x.grad
    mn.backward(mn.stack(rows[1:]))
    assert x.grad is memory
    assert_close(x.grad[1:], np.ones((49, 2)))


def test_backward_inside_forward_is_refused_and_a_derived_layer_serves():
    with pytest.raises(mn.GraphError, match=r"dl\.grad"):
        Wrapped(lambda x: mn.backward(x.sum()))(np.ones(2))
    x = mn.astensor([1.0, 2.0])
    mn.backward(dl.Lambda(dl.grad(lambda x: (x**3).sum()))(x))
    assert x.grad.tolist() == [6, 12]
