"""Scalar operations in terms of simpler ones. A printer uses these for what its target lacks."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from deeplayer.backend.devices import on_gpu

type Function = Callable[..., Any]

_LARGEST_UNROLLED_EXPONENT = 16


def _declare_function(on_arrays: Function) -> Function:
    """A function that NumPy lacks, which other types override as they do NumPy's own."""

    @functools.wraps(on_arrays)
    def dispatch(*operands: Any) -> Any:
        for x in operands:
            if hasattr(x, "__array_function__") and not (isinstance(x, np.ndarray) or on_gpu(x)):
                return x.__array_function__(dispatch, (type(x),), operands, {})
        return on_arrays(*operands)

    return dispatch


@_declare_function
def erfc(x: Any) -> Any:
    if on_gpu(x):
        return importlib.import_module("cupyx.scipy.special").erfc(x)
    return np.vectorize(math.erfc, otypes=[np.result_type(x, 1.0)])(x)


@_declare_function
def general_power(x: Any, exponent: Any) -> Any:
    """C's `pow`."""
    return np.power(x, exponent)


@_declare_function
def truncated_quotient(a: Any, b: Any) -> Any:
    """C's `a / b` on integers, for a `b` with which that is defined."""
    return (a - np.fmod(a, b)) // b


@_declare_function
def truncated_remainder(a: Any, b: Any) -> Any:
    """C's `a % b` on integers, for a `b` with which that is defined."""
    return np.fmod(a, b)


def polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    """Σ coefficients[k] · xᵏ."""
    total: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def is_unrolled_exponent(exponent: Any) -> bool:
    """Whether it is a small constant multiple of ½, so that products and a root give the power."""
    if not isinstance(exponent, int | float | np.number | np.ndarray) or np.ndim(exponent):
        return False
    return abs(float(exponent)) <= _LARGEST_UNROLLED_EXPONENT and not 2 * float(exponent) % 1


def _power(x: Any, exponent: Any) -> Any:
    if not is_unrolled_exponent(exponent):
        return general_power(x, exponent)
    if exponent < 0:
        return 1 / _power(x, -exponent)
    result = np.sqrt(x) if exponent % 1 else np.ones_like(x)
    for _ in range(int(exponent)):
        result = result * x
    return result


def _clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    for limit, bound in ((np.maximum, a_min), (np.maximum, min), (np.minimum, a_max)):
        x = x if bound is None else limit(x, bound)
    return x if max is None else np.minimum(x, max)


def _divide_floored(a: Any, b: Any, *, remainder: bool) -> Any:
    """NumPy's quotient, rounded down, or its remainder. An integer over zero gives zero."""
    if a.dtype.kind == "f":
        rest = np.fmod(a, b)
        quotient = np.where(b == 0, a / b, np.rint((a - rest) / b))
    else:
        # A processor traps on a zero divisor, and on the most negative number over -1.
        negates = (b == -1) & (a.dtype.kind == "i")
        safe = np.where((b == 0) | negates, 1, b)
        rest = truncated_remainder(a, safe)
        quotient = np.where(b == 0, 0, np.where(negates, -a, truncated_quotient(a, safe)))
    rounded_up = (rest != 0) & (b != 0) & ((rest < 0) != (b < 0))
    if remainder:
        return np.where(rounded_up, rest + b, rest)
    return np.where(rounded_up, quotient - 1, quotient)


def _logaddexp(a: Any, b: Any) -> Any:
    gap = np.where(a == b, 0, -abs(a - b))
    ratio = np.exp(gap)
    return np.maximum(a, b) + np.log1p(ratio)


DECOMPOSITIONS: dict[Any, Any] = {
    np.clip: _clip,
    np.power: _power,
    np.floor_divide: partial(_divide_floored, remainder=False),
    np.remainder: partial(_divide_floored, remainder=True),
    np.logaddexp: _logaddexp,
    np.log2: lambda x: np.log(x) / math.log(2),
    np.log10: lambda x: np.log(x) / math.log(10),
    np.tan: lambda x: np.sin(x) / np.cos(x),
    np.round: lambda x: np.rint(x),
    np.positive: lambda x: x,
    np.absolute: lambda x: np.fabs(x) if x.dtype.kind == "f" else np.maximum(x, -x),
    np.sign: lambda x: np.where(x > 0, 1, np.where(x < 0, -1, x)),
    np.heaviside: lambda x, half: np.where(x == 0, half, np.where(x < 0, 0, np.sign(x))),
    np.square: lambda x: x * x,
    np.reciprocal: lambda x: 1 / x,
    np.invert: lambda x: x ^ np.full_like(x, -1),
    np.logical_not: lambda x: x == 0,
    np.logical_and: lambda a, b: (a != 0) & (b != 0),
    np.logical_or: lambda a, b: (a != 0) | (b != 0),
    np.logical_xor: lambda a, b: (a != 0) ^ (b != 0),
    np.isnan: lambda x: x != x,
    np.isinf: lambda x: np.fabs(x) == np.inf,
    np.isfinite: lambda x: np.fabs(x) < np.inf,
    np.zeros_like: lambda like: np.full_like(like, 0),
    np.ones_like: lambda like: np.full_like(like, 1),
}
