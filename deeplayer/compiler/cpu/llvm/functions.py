"""Exponentials, logarithms and their kin, on whole vectors.

Each reduces its argument and sums a Taylor series, as long as the float type needs. They are good
to a few units in the last place. Results under the smallest normal number become zero.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from deeplayer.compiler.cpu.llvm.instructions import where
from deeplayer.compiler.cpu.llvm.value import FLOAT32, FLOAT64, OPERATIONS, Value
from deeplayer.compiler.ir.decompositions import DECOMPOSITIONS, general_power, polynomial
from deeplayer.compiler.ir.scalar import C_FUNCTIONS, promote

# Each constant in parts. All but the last have few enough bits that their multiples are exact.
_LN2 = (0.693359375, -2.1219444005469058e-4)
_PI = (3.141592651605606, 1.9841871583270443e-09, 1.03403659577805e-18, 5.807711947958721e-28)
# tanh(x) / x as a quotient of polynomials in x², fitted to a relative error of 2e-8 up to 9.
# At the limit it exceeds 1 by more than its rounding errors.
_TANH_LIMIT = 10.0
_TANH_TERMS = (
    (1, 0.133839802, 0.00349899601, 2.06612614e-05, 1.34198202e-08),
    (1, 0.467173017, 0.0258902061, 0.000329103826, 7.80472869e-07),
)
_LARGEST_REDUCED_ANGLE = 1e5


def _terms(x: Value, single: int, double: int) -> range:
    return range(single if x.dtype == FLOAT32 else double)


def _bits(x: Value) -> Value:
    return x.view(f"i{x.dtype.itemsize}")


def _exponential(x: Value, shift: int = 0) -> tuple[Any, Any]:
    """`(2ⁿ⁺ˢʰⁱᶠᵗ, p)` with eˣ = 2ⁿ (1 + p), for an `x` whose result is a normal number."""
    info = np.finfo(x.dtype)
    rounder = 1.5 * 2.0**info.nmant  # Adding it leaves the nearest integer in the lowest bits.
    rounded = x * math.log2(math.e) + rounder
    n = rounded - rounder
    r = x - n * _LN2[0] - n * _LN2[1]
    series = polynomial(r, [1 / math.factorial(k + 2) for k in _terms(x, 6, 12)])
    power = (_bits(rounded) + (info.maxexp - 1 + shift)) << info.nmant
    return power.view(x.dtype), r + r * r * series


def _limit(x: Value) -> float:
    return (np.finfo(x.dtype).maxexp + 0.25) * math.log(2)


def _exp(x: Value) -> Any:
    # Half the power is built, so that the largest results overflow only if they should.
    half, p = _exponential(x.clip((np.finfo(x.dtype).minexp) * math.log(2), _limit(x)), -1)
    return (half * p + half) * 2


def _exp2(x: Value) -> Any:
    info = np.finfo(x.dtype)
    x, rounder = x.clip(float(info.minexp), info.maxexp + 0.25), 1.5 * 2.0**info.nmant
    rounded = x + rounder
    terms = [2 * math.log(2) ** k / math.factorial(k) for k in _terms(x, 8, 14)]
    half = (_bits(rounded) + (info.maxexp - 2)) << info.nmant
    return half.view(x.dtype) * polynomial(x - (rounded - rounder), terms)


def _expm1(x: Value) -> Any:
    half, p = _exponential(x.clip(-50.0, _limit(x)), -1)
    return (half * p + (half - 0.5)) * 2


def _tanh(x: Value) -> Any:
    if x.dtype == FLOAT32:
        x = x.clip(-_TANH_LIMIT, _TANH_LIMIT)
        numerator, denominator = (polynomial(x * x, terms) for terms in _TANH_TERMS)
        return (x * numerator / denominator).clip(-1, 1)
    power, p = _exponential(np.minimum(2 * abs(x), 40.0))
    grown = power * p + (power - 1)
    return (grown / (grown + 2)).intrinsic("copysign", x)


def _log(x: Value) -> Any:
    info = np.finfo(x.dtype)
    subnormal = x < float(info.tiny)
    normal = where(subnormal, x * 2.0**info.nmant, x)
    # normal = 2ⁿ m, with m between √½ and √2.
    n = (_bits(normal) - _bits(x.code.value(math.sqrt(0.5), x.dtype))) >> info.nmant
    m = (_bits(normal) - (n << info.nmant)).view(x.dtype)
    n = n.astype(x.dtype) - where(subnormal, float(info.nmant), 0.0)
    s = (m - 1) / (m + 1)
    series = s * polynomial(s * s, [2 / (2 * k + 1) for k in _terms(x, 5, 11)])
    special = where(x == 0, -np.inf, where(x < 0, np.nan, x))
    return where((x > 0) & (x < np.inf), n * _LN2[1] + series + n * _LN2[0], special)


def _log1p(x: Value) -> Any:
    y = 1 + x  # The quotient undoes this sum's rounding error.
    return where((y == 1) | (y == np.inf), x, _log(y) * (x / (y - 1)))


def _sine(phase: float, name: str, x: Value) -> Any:
    """sin(x + π · phase)."""
    wide = x.astype(FLOAT64)
    turns: Any = np.rint(wide * (1 / math.pi) + phase)
    for part in _PI[: 2 if x.dtype == FLOAT32 else None]:
        wide = wide - (turns - phase) * part
    r = wide.astype(x.dtype)
    terms = [(-1) ** k / math.factorial(2 * k + 1) for k in _terms(x, 7, 11)]
    series = r * polynomial(r * r, terms)
    result = x.code.variable(
        where(np.floor(turns / 2) * 2 == turns, series, -series), x.dtype, x.lanes
    )
    large = abs(x) > _LARGEST_REDUCED_ANGLE
    with x.code.when(large.fold(np.logical_or)):
        result.value = where(large, _call_c_library(name, x), result.value)
    return result.value


def _hyperbolic(sign: int, x: Value) -> Any:
    """cosh for a sign of 1, and sinh for -1."""
    root = _exp(abs(x) / 2)  # Its square is halved before it can overflow.
    grown = _expm1(abs(x))
    near = (grown - sign * grown / (grown + 1)) / 2 + (sign > 0)
    size = where(abs(x) < 20, near, root * (root / 2))
    return size if sign > 0 else size.intrinsic("copysign", x)


def _call_c_library(name: str, *operands: Any) -> Value:
    """A function that has no vector form here, called lane by lane."""
    values = promote(*operands, real=True)
    result: Value = values[0]
    if not result.lanes:
        name += "f" if result.dtype == FLOAT32 else ""
        return result.derive(result.code.call(result.type, name, *(v.typed for v in values)))
    for lane in range(result.lanes):
        result = result.with_lane(lane, _call_c_library(name, *(v.lane(lane) for v in values)))
    return result


_VECTORISED: dict[Callable[..., Any], Callable[..., Any]] = {
    np.exp: _exp,
    np.exp2: _exp2,
    np.expm1: _expm1,
    np.log: _log,
    np.log1p: _log1p,
    np.tanh: _tanh,
    np.sinh: partial(_hyperbolic, -1),
    np.cosh: partial(_hyperbolic, 1),
    np.sin: partial(_sine, 0.0, "sin"),
    np.cos: partial(_sine, 0.5, "cos"),
}
OPERATIONS.update(_VECTORISED)
OPERATIONS.update(
    {
        function: partial(_call_c_library, name)
        for function, name in {**C_FUNCTIONS, general_power: "pow"}.items()
        if function not in OPERATIONS and function not in DECOMPOSITIONS
    }
)
