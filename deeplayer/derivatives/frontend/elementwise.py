"""Ufuncs, and the other element-wise functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from deeplayer.derivatives.arrays.dtypes import get_common_dtype, narrow_dtype
from deeplayer.derivatives.arrays.operations import (
    as_operand,
    cast,
    copy_array,
    lift_all,
    map_elements,
)
from deeplayer.derivatives.frontend.registry import implements

_BOOL = np.dtype(bool)

# Every device has an instruction sequence for each of these.
_NATIVE = (
    *(np.add, np.subtract, np.multiply, np.divide, np.negative, np.positive, np.absolute, np.fabs),
    *(np.power, np.square, np.sqrt, np.cbrt, np.reciprocal, np.hypot, np.sign, np.copysign),
    *(np.floor_divide, np.remainder, np.fmod, np.floor, np.ceil, np.trunc, np.rint, np.heaviside),
    *(np.exp, np.exp2, np.expm1, np.log, np.log2, np.log10, np.log1p, np.logaddexp),
    *(np.sin, np.cos, np.tan, np.arcsin, np.arccos, np.arctan, np.arctan2),
    *(np.sinh, np.cosh, np.tanh, np.arcsinh, np.arccosh, np.arctanh, np.maximum, np.minimum),
    *(np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal),
    *(np.logical_and, np.logical_or, np.logical_xor, np.logical_not),
    *(np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert, np.left_shift, np.right_shift),
    *(np.isnan, np.isinf, np.isfinite),
)


def _ignore_nan(function: Callable[..., Any], a: Any, b: Any) -> Any:
    result = np.where(b != b, a, function(a, b))
    return np.where(a != a, b, result)


def _ldexp(x: Any, n: Any) -> Any:
    first, second = cast(n // 2, x.dtype), cast(n - n // 2, x.dtype)  # 2ⁿ alone may overflow.
    return x * np.exp2(first) * np.exp2(second)


def _modf(x: Any) -> Any:
    whole, is_infinite = np.trunc(x), np.isinf(x)
    return np.where(is_infinite, 0, x - whole), whole


_COMPOSED: dict[Any, Any] = {
    np.conjugate: np.positive,
    np.float_power: np.power,
    np.deg2rad: lambda x: x * (math.pi / 180),
    np.radians: np.deg2rad,
    np.rad2deg: lambda x: x * (180 / math.pi),
    np.degrees: np.rad2deg,
    np.fmax: partial(_ignore_nan, np.maximum),
    np.fmin: partial(_ignore_nan, np.minimum),
    np.logaddexp2: lambda a, b: np.logaddexp(a * math.log(2), b * math.log(2)) / math.log(2),
    np.signbit: lambda x: np.copysign(1, x) < 0,
    np.ldexp: _ldexp,
    np.divmod: lambda a, b: (a // b, a % b),
    np.modf: _modf,
}


def _raise_integers(x: Any, exponent: Any) -> Any:
    """Exponentiation by squaring, with one step for each bit that can give a result in range."""
    result = np.ones_like(x)
    for bit in range(7):
        result, x = np.where((exponent >> bit) & 1, result * x, result), x * x
    return result


# The devices compute these in floating point.
_FOR_INTEGERS: dict[np.ufunc, Callable[..., Any]] = {
    **dict.fromkeys((np.floor, np.ceil, np.trunc), copy_array),
    np.power: _raise_integers,
    np.fmod: lambda a, b: np.sign(a) * (abs(a) % abs(b)),
    np.reciprocal: lambda x: np.where(abs(x) == 1, x, 0),
    np.isinf: lambda x: x != x,
    np.isfinite: lambda x: x == x,
}


def _apply_ufunc(ufunc: np.ufunc, *inputs: Any, dtype: Any = None) -> Any:
    operands = [as_operand(x) for x in inputs]
    given = [getattr(x, "dtype", _BOOL if type(x) is bool else type(x)) for x in operands]
    requested: dict[str, Any] = (
        {} if dtype is None else {"signature": (None,) * ufunc.nin + (np.dtype(dtype),)}
    )
    dtypes = ufunc.resolve_dtypes((*given, *[None] * ufunc.nout), **requested)
    if dtype is None:
        dtypes = tuple(narrow_dtype(resolved, operands) for resolved in dtypes)
    composed = _COMPOSED.get(ufunc) or (dtypes[0].kind != "f" and _FOR_INTEGERS.get(ufunc))
    if composed:
        return composed(*lift_all(operands, dtypes[: ufunc.nin]))
    return map_elements(ufunc, operands, dtypes[:-1], dtypes[-1])


def _apply_outer(ufunc: np.ufunc, a: Any, b: Any) -> Any:
    a = as_operand(a)
    return _apply_ufunc(ufunc, np.reshape(a, np.shape(a) + (1,) * np.ndim(b)), b)


for _ufunc in (*_NATIVE, *_COMPOSED):
    implements(_ufunc)(partial(_apply_ufunc, _ufunc))
    implements((_ufunc, "outer"))(partial(_apply_outer, _ufunc))


@implements(np.where)
def _where(condition: Any, x: Any, y: Any) -> Any:
    condition, x, y = map(as_operand, (condition, x, y))
    dtype = get_common_dtype([x, y])
    return map_elements(np.where, [condition, x, y], [_BOOL, dtype, dtype], dtype)


@implements(np.clip, method="clip")
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    a = copy_array(a) if low is None else np.maximum(a, low)
    return a if high is None else np.minimum(a, high)


@implements(np.astype, method="astype")
def _astype(x: Any, dtype: Any, *, copy: bool = True) -> Any:
    dtype = np.dtype(dtype)
    return copy_array(x) if copy and dtype == x.dtype else cast(x, dtype)


@implements(np.round, np.around, method="round")
def _round(a: Any, decimals: int = 0) -> Any:
    if a.dtype.kind != "f" and decimals >= 0:
        return copy_array(a)
    scale = 10.0 ** abs(decimals)
    rounded = np.rint(a * scale) / scale if decimals >= 0 else np.rint(a / scale) * scale
    return cast(rounded, a.dtype)


@implements(np.nan_to_num)
def _nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if x.dtype.kind != "f":
        return copy_array(x)
    largest = float(np.finfo(x.dtype).max)
    high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
    return np.where(np.isnan(x), nan, np.where(x == np.inf, high, np.where(x == -np.inf, low, x)))


@implements(np.isclose)
def _isclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Any:
    return ((abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b)) | (a == b)


@implements(np.sinc)
def _sinc(x: Any) -> Any:
    angle = math.pi * x
    is_small = abs(angle) < 1e-2  # The quotient's derivative cancels catastrophically near zero.
    square, safe = angle * angle, np.where(is_small, 1, angle)
    series = 1 - square / 6 * (1 - square / 20 * (1 - square / 42))
    return np.where(is_small, series, np.sin(safe) / safe)


@implements(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = np.where(condition, choice, default)
    return default


implements(np.real)(lambda val: val)
implements(np.isposinf)(lambda x: x == np.inf)
implements(np.isneginf)(lambda x: x == -np.inf)
