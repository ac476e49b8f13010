"""A traced formula gives what NumPy gives."""

import numpy as np
import pytest

import deeplayer as dl
from deeplayer.compiler.ir.scalar import FUNCTIONS
from deeplayer.interop.onnx import ExportError, check_export, open_session, to_onnx

POINTS = [-30, -2.5, -1, -0.7, -1e-6, -0.0, 0, 1e-6, 0.5, 1, 1.5, 3, 30]
A, B = (np.ascontiguousarray(x, np.float32) for x in np.meshgrid(POINTS, POINTS))
ON_INTEGERS = [np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.left_shift, np.right_shift]
SPELLED_OUT = {
    np.where: lambda a, b: np.where(a, b, 2),
    np.clip: lambda a, b: np.clip(a, -1, 2) + np.clip(a, None, b) + a.clip(min=0),
    np.full_like: lambda a, b: np.full_like(a, 2.5),
    np.invert: lambda a, b: ~(a > b) + ~a.astype(np.int64),
    # A quotient in the millions rounds to either side of a whole number.
    np.floor_divide: lambda a, b: a // np.where(abs(b) < 0.1, 0.25, b),
}


def formula_for(function):
    if function in ON_INTEGERS:
        return lambda a, b: function(a.astype(np.int64), abs(b).astype(np.int64) % 5)
    plain = lambda a, b: function(*(a, b)[: getattr(function, "nin", 1)])  # noqa: E731
    return SPELLED_OUT.get(function, plain)


def assert_traces(formula):
    with np.errstate(all="ignore"):
        exported = to_onnx(dl.Lambda(lambda pair: formula(*pair), None), (A, B))
        expected = formula(A, B)
    session = open_session(exported)
    [result] = session.run(None, {"input.0": A, "input.1": B})
    assert result.dtype.kind == expected.dtype.kind
    np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-12)


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_every_function_that_a_formula_may_use(function):
    assert_traces(formula_for(function))


@pytest.mark.parametrize(
    "formula",
    [
        lambda a, b: (a > 0) * b + (a > 0) * 2 - 0.5 * (b <= 0),
        lambda a, b: (a > 0) + (b > 0),
        lambda a, b: np.where(a > 0, b > 0, b < -1) == (a < b),
        lambda a, b: np.where(a > 0, 1, 0) / 2,
        lambda a, b: a.astype(np.int64) // -4 * 10 + a.astype(np.int64) % -4,
        lambda a, b: 2**a + a**2 + np.float32(3) * b,
    ],
)
def test_types_mix_as_in_numpy(formula):
    assert_traces(formula)


def bumped(x):
    y = x * 2
    y += 1
    return y


@pytest.mark.parametrize("function", [lambda x: 1.5, lambda x: x > 0, lambda x: x, bumped])
def test_an_elementwise_layer_gives_floats_of_its_inputs_shape(function):
    check_export(dl.Elementwise(function, None), A)


def test_a_constant_exports_with_its_present_value():
    layer = dl.LeakyReLU() >> dl.Elementwise(lambda x, a: a * x, None, a=2.0)
    layer[0].slope, layer[1].a = 0.4, -3.0
    check_export(layer, A)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (np.sort, "np.sort"),
        (lambda x: np.asarray(x), "no values"),
        (lambda x: x.sum(1), "'sum'"),
        (lambda x: np.round(x, 1), "np.round"),
        (lambda x: np.add.reduce(x), "plainly"),
    ],
)
def test_what_cannot_be_traced_is_named(function, cause):
    with pytest.raises(ExportError, match=f"Lambda.* at stage 1: .*{cause}"):
        to_onnx(dl.ReLU() >> dl.Lambda(function, None), A)
