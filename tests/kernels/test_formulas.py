import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deeplayer import BMLSError, kernels
from deeplayer.compiler.ir.scalar import FUNCTIONS
from tests.kernels.support import (
    FLOATS,
    agree,
    arrays,
    assert_close,
    floats,
    normal,
    run_python,
    shapes,
    threads,
)

UFUNCS = sorted((f for f in FUNCTIONS if isinstance(f, np.ufunc)), key=lambda f: f.__name__)
ON_INTEGERS = [np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.left_shift, np.right_shift]
UNARY = [f for f in UFUNCS if f.nin == 1 and f is not np.invert]
BINARY = [f for f in UFUNCS if f.nin == 2 and f not in ON_INTEGERS]
EXPONENTS = [0, 1, 2, 3, -1, -2, 0.5, -0.5, 1.5, 0.3, 17]
SPECIAL = [0.0, np.inf, np.nan, 1.0, 0.5, 2.0, 2.5, 3.0, 0.1, 1e-3, 7.0, 1e10]


# All functions are compiled as one formula, which is much quicker than one each.
def each_unary(x):
    return tuple(function(x) for function in UNARY)


def each_binary(a, b):
    return tuple(function(a, b) for function in BINARY)


def each_power(x):
    return tuple(x**exponent for exponent in EXPONENTS)


def whole_range(dtype):
    info = np.finfo(dtype)
    magnitudes = [
        SPECIAL,
        [info.max, info.tiny, info.smallest_subnormal, 1 - info.epsneg, 1 + info.eps],
        np.exp2(np.linspace(info.minexp - info.nmant, info.maxexp - 0.01, 3001)),
        np.linspace(0, 25, 3001),
        np.linspace(0, 1.1 * info.maxexp, 3001),
        math.log(info.max) + np.linspace(-1, 1, 101),
        np.arange(1, 200) * np.pi / 2,
    ]
    x = np.concatenate(magnitudes).astype(dtype)
    return np.concatenate([x, -x])


def assert_accurate(actual, function, *operands, units=8):
    """Within a few units in the last place. Only results too small to be normal may be lost."""
    info = np.finfo(actual.dtype)
    with np.errstate(all="ignore"):
        expected = function(*(x.astype(np.float64) for x in operands)).astype(actual.dtype)
        allowed = units * info.eps * np.abs(expected) + 4 * info.tiny
        right = (np.abs(actual - expected) <= allowed) & np.isfinite(expected)
    right |= (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    wrong = np.stack([*operands, actual, expected], axis=1)[~right]
    assert not len(wrong), f"{len(wrong)} wrong (operands, ours, right): {wrong[:6].tolist()}"


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("function", UNARY, ids=lambda f: f.__name__)
def test_a_function_is_accurate_over_its_whole_range(function, dtype):
    x = whole_range(dtype)
    assert_accurate(kernels.elementwise(each_unary, x)[UNARY.index(function)], function, x)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("function", BINARY, ids=lambda f: f.__name__)
def test_a_function_of_two_is_accurate_on_every_pair_of_awkward_values(function, dtype):
    values = np.array([*SPECIAL, *np.negative(SPECIAL)], dtype)
    a, b = (grid.ravel() for grid in np.meshgrid(values, values))
    actual = kernels.elementwise(each_binary, a, b)[BINARY.index(function)]
    assert_accurate(actual, function, a, b, units=32 if function is np.logaddexp else 8)


@pytest.mark.parametrize("exponent", EXPONENTS)
def test_constant_powers(exponent):
    x = np.array([*SPECIAL, *np.negative(SPECIAL[2:])], np.float32)
    actual = kernels.elementwise(each_power, x)[EXPONENTS.index(exponent)]
    assert_accurate(actual, lambda x: x**exponent, x)


def test_odd_functions_keep_the_sign_of_zero():
    zeros = np.array([0.0, -0.0], np.float32)
    results = kernels.elementwise(each_unary, zeros)
    for function in (np.tanh, np.sqrt, np.negative, np.absolute, np.log1p, np.floor, np.rint):
        signs = np.signbit(results[UNARY.index(function)])
        assert signs.tolist() == np.signbit(function(zeros)).tolist(), function


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_normal_distribution_function(dtype):
    x = np.array([*np.linspace(-40, 40, 4001), np.inf, -np.inf, np.nan], dtype)
    expected = [0.5 * math.erfc(-value / math.sqrt(2)) for value in x.tolist()]
    actual = kernels.elementwise(kernels.normal_cdf, x)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=3 * np.finfo(dtype).eps)


def integer_arithmetic(a, b):
    bits = a & b, a | b, a ^ b, ~a, a << 2, a >> 1
    return a + b, a - b, a * b, a // b, a % b, abs(a), -a, np.maximum(a, b), np.sign(a), *bits


def test_integers_follow_numpy_on_both_sides_of_zero():
    a, b = np.meshgrid([-7, -1, 0, 3, 2**40 + 1], [-3, -1, 2, 5])
    results = kernels.elementwise(integer_arithmetic, a, b, dtype=np.int64)
    np.testing.assert_array_equal(results, integer_arithmetic(a, b))


def test_an_integer_divided_by_zero_is_zero_as_in_numpy():
    program = "import numpy as np; from deeplayer import kernels; "
    program += "print(kernels.elementwise(np.floor_divide, [7, 7], [0, 2], dtype=int))"
    assert run_python(program) == "[0 3]"


def blend(a, b, c):
    return np.where(a > b, a * c, np.clip(b, -0.5, 0.5) - c), a + b


@given(st.data(), shapes(), floats)
def test_any_layouts_broadcast_together(data, shape, dtype):
    def operand():
        kept = [size if data.draw(st.booleans()) else 1 for size in shape]
        return data.draw(arrays(kept[data.draw(st.integers(0, len(shape))) :], dtype))

    operands = data.draw(arrays(shape, dtype)), operand(), operand()
    assert_close(agree(kernels.elementwise, blend, *operands), blend(*operands))


@settings(max_examples=25)
@given(st.data(), shapes(1, 4).filter(lambda shape: math.prod(shape) < 100_000), floats, floats)
def test_assign_copies_between_any_layouts_and_touches_nothing_else(data, shape, source, target):
    values = data.draw(arrays(shape, source))
    view = data.draw(arrays(shape, target, layouts=("C", "F", "strided", "permuted")))
    owner = view if view.base is None else view.base
    gaps = np.isnan(owner).sum()
    kernels.assign(view, values)
    np.testing.assert_array_equal(view, values.astype(target))
    assert np.isnan(owner).sum() == gaps


@pytest.mark.parametrize("count", [1, 2, 8, 64])
def test_large_crossed_operands_on_any_number_of_threads(rng, count):
    a, b, c = normal(rng, 301, 517), normal(rng, 517, 301).T, normal(rng, 301, 1)
    with threads(count):
        agree(kernels.elementwise, blend, a, b, c)


def decay(mean, gradient):
    return 0.5 * mean + gradient, mean - gradient


def test_update_of_rows_leaves_the_others_and_skips_those_out_of_range(rng):
    mean, gradient = normal(rng, 6, 19), normal(rng, 4, 19)
    expected = mean.copy()
    expected[[4, 1]], extra = decay(mean[[4, 1]], gradient[[0, 2]])
    [result] = kernels.update(decay, [mean], gradient, rows=np.array([4, -1, 1, 6]))
    assert_close((mean, result[[0, 2]]), (expected, extra))


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: x if x > 0 else -x,
        lambda x: np.cumsum(x),
        lambda x: np.add.reduce(x),
        lambda x: x * np.arange(3),
    ],
    ids=["branch", "unknown", "reduction", "array"],
)
def test_what_a_formula_cannot_do_is_refused(formula):
    with pytest.raises(BMLSError, match="formula"):
        kernels.elementwise(formula, np.ones(3))
