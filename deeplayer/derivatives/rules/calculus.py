"""The partial derivatives of element-wise functions.

Each is `partial(t, y, *arguments)`: `t` times the derivative of the result `y` in one argument. The
Jacobian is diagonal, and so its own transpose: one rule serves both modes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from deeplayer.compiler.ir.decompositions import erfc
from deeplayer.compiler.ir.expressions import Formula, unchanged
from deeplayer.compiler.ir.formula import Register, cast, trace_formula

type Partial = Callable[..., Any]

_LN2, _LN10 = math.log(2), math.log(10)


def _keep(t: Any, *_: Any) -> Any:
    return t


def _share_ties(t: Any, wins: Any, ties: Any) -> Any:
    return np.where(wins, t, np.where(ties, t * 0.5, 0))


def _differentiate_base(t: Any, y: Any, x: Any, n: Any) -> Any:
    if isinstance(n, int | float):
        return None if n == 0 else t if n == 1 else t * (n * (x if n == 2 else x ** (n - 1)))
    return t * (n * x ** np.where((n == 0) & (x == 0), 1, n - 1))


def _differentiate_exponent(t: Any, y: Any, x: Any, n: Any) -> Any:
    if isinstance(x, int | float):
        return t * y * (math.log(x) if x > 0 else math.nan if x else 0)
    return t * y * np.log(np.where(x == 0, 1, x))


def _weigh_logaddexp(t: Any, x: Any, y: Any) -> Any:
    return t * np.exp(np.where(np.isinf(y) & (x == y), 0, x - y))


PARTIALS: dict[Any, tuple[Partial | None, ...]] = {
    **dict.fromkeys((unchanged, np.positive), (_keep,)),
    cast: (_keep, None),
    np.add: (_keep, _keep),
    np.subtract: (_keep, lambda t, *_: -t),
    np.negative: (lambda t, *_: -t,),
    np.multiply: (lambda t, y, a, b: t * b, lambda t, y, a, b: t * a),
    np.divide: (lambda t, y, a, b: t / b, lambda t, y, a, b: -(t / b) * y),
    np.reciprocal: (lambda t, y, x: -t * y * y,),
    np.square: (lambda t, y, x: t * (2 * x),),
    np.sqrt: (lambda t, y, x: t * (0.5 / y),),
    np.cbrt: (lambda t, y, x: t / (3 * y * y),),
    np.power: (_differentiate_base, _differentiate_exponent),
    np.hypot: (
        lambda t, y, a, b: t * (a / np.where(y == 0, 1, y)),
        lambda t, y, a, b: t * (b / np.where(y == 0, 1, y)),
    ),
    **dict.fromkeys((np.absolute, np.fabs), (lambda t, y, x: t * np.sign(x),)),
    np.copysign: (lambda t, y, a, b: t * (np.sign(a) * np.sign(y)), None),
    np.remainder: (_keep, lambda t, y, a, b: -t * (a // b)),
    np.fmod: (_keep, lambda t, y, a, b: -t * np.rint((a - y) / b)),
    np.heaviside: (None, lambda t, y, x, half: np.where(x == 0, t, 0)),
    np.maximum: (
        lambda t, y, a, b: _share_ties(t, a > b, a == b),
        lambda t, y, a, b: _share_ties(t, a < b, a == b),
    ),
    np.minimum: (
        lambda t, y, a, b: _share_ties(t, a < b, a == b),
        lambda t, y, a, b: _share_ties(t, a > b, a == b),
    ),
    np.where: (
        None,
        lambda t, y, condition, a, b: np.where(condition, t, 0),
        lambda t, y, condition, a, b: np.where(condition, 0, t),
    ),
    np.exp: (lambda t, y, x: t * y,),
    np.exp2: (lambda t, y, x: t * (y * _LN2),),
    np.expm1: (lambda t, y, x: t * (y + 1),),
    np.log: (lambda t, y, x: t / x,),
    np.log2: (lambda t, y, x: t / (x * _LN2),),
    np.log10: (lambda t, y, x: t / (x * _LN10),),
    np.log1p: (lambda t, y, x: t / (1 + x),),
    np.logaddexp: (
        lambda t, y, a, b: _weigh_logaddexp(t, a, y),
        lambda t, y, a, b: _weigh_logaddexp(t, b, y),
    ),
    np.sin: (lambda t, y, x: t * np.cos(x),),
    np.cos: (lambda t, y, x: t * -np.sin(x),),
    np.tan: (lambda t, y, x: t * (1 + y * y),),
    np.arcsin: (lambda t, y, x: t / np.sqrt((1 - x) * (1 + x)),),
    np.arccos: (lambda t, y, x: -t / np.sqrt((1 - x) * (1 + x)),),
    np.arctan: (lambda t, y, x: t / (1 + x * x),),
    np.arctan2: (
        lambda t, y, a, b: t * (b / (a * a + b * b)),
        lambda t, y, a, b: t * (-a / (a * a + b * b)),
    ),
    np.sinh: (lambda t, y, x: t * np.cosh(x),),
    np.cosh: (lambda t, y, x: t * np.sinh(x),),
    np.tanh: (lambda t, y, x: t * (1 - y * y),),
    np.arcsinh: (lambda t, y, x: t / np.hypot(x, 1),),
    np.arccosh: (lambda t, y, x: t / (np.sqrt(x - 1) * np.sqrt(x + 1)),),
    np.arctanh: (lambda t, y, x: t / ((1 - x) * (1 + x)),),
    erfc: (lambda t, y, x: t * (-2 / math.sqrt(math.pi) * np.exp(-x * x)),),
    **dict.fromkeys((np.sign, np.floor, np.ceil, np.trunc, np.rint, np.round), (None,)),
    np.floor_divide: (None, None),
}

# Their derivatives are finite everywhere, even at an argument that is not.
_BOUNDED = {unchanged, cast, np.positive, np.add, np.subtract, np.negative, np.where}
_BOUNDED |= {np.maximum, np.minimum}
# These overflow on ordinary arguments, as in 1 / (1 + exp(-x)).
_OVERFLOWING = {np.exp, np.exp2, np.expm1, np.sinh, np.cosh}


def pull_back_argument(function: Any, cotangent: Any, contribution: Any, is_masked: bool) -> Any:
    """`contribution`, but zero where a zero cotangent met an infinite or undefined derivative, as
    at x = 0 in `np.where(x > 0, x * np.log(x), 0)`. Elsewhere its own derivative is unchanged."""
    if function in _OVERFLOWING or (is_masked and function not in _BOUNDED):
        return np.where((cotangent == 0) & np.isnan(contribution), 0, contribution)
    return contribution


@functools.lru_cache(256)
def derive_formula(formula: Formula) -> Formula:
    """From the formula `function(x, *constants)`, the formula `derivative(x, y, *constants)`."""

    def derivative(x: Any, y: Any, *constants: Any) -> Any:
        registers = [x, *constants]
        scalar = trace_formula(formula, [a.dtype for a in registers], x.dtype)

        def read(operand: Any) -> Any:
            return registers[operand.index] if type(operand) is Register else operand

        for index, (function, operands, _) in enumerate(scalar.instructions, scalar.arity):
            is_result = scalar.results[0] == Register(index)
            registers.append(y if is_result else function(*map(read, operands)))
        cotangents, is_masked = {scalar.results[0]: np.ones_like(x)}, False
        for index in reversed(range(scalar.arity, len(registers))):
            function, operands, dtype = scalar.instructions[index - scalar.arity]
            cotangent = cotangents.pop(Register(index), None)
            if cotangent is None or dtype.kind != "f":
                continue
            for partial, operand in zip(PARTIALS.get(function, ()), operands, strict=False):
                if partial is None or type(operand) is not Register:
                    continue
                term = partial(cotangent, registers[index], *map(read, operands))
                if term is not None:
                    term = pull_back_argument(function, cotangent, term, is_masked)
                    cotangents[operand] = (
                        cotangents[operand] + term if operand in cotangents else term
                    )
            is_masked = is_masked or function is np.where
        return cotangents.get(Register(0), np.zeros_like(x))

    return derivative
