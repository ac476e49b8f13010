"""The ufuncs of `scipy.special` that models use. They are keyed by name, as SciPy is optional."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from deeplayer.compiler.ir.decompositions import erfc
from deeplayer.derivatives.arrays.dtypes import get_float_dtype
from deeplayer.derivatives.arrays.operations import as_operand, lift_all, map_elements
from deeplayer.derivatives.frontend.registry import implements

_ERF_TERM_COUNT = 7  # Enough for float64 below 0.1.


def _erfc(x: Any) -> Any:
    return map_elements(erfc, [x], [x.dtype], x.dtype)


def _erf(x: Any) -> Any:
    is_small = abs(x) < 0.1  # There 1 − erfc(x) cancels, so the Taylor series serves.
    small, series = np.where(is_small, x, 0), 0.0
    for n in reversed(range(_ERF_TERM_COUNT)):
        series = 1 / (math.factorial(n) * (2 * n + 1)) - small * small * series
    return np.where(is_small, 2 / math.sqrt(math.pi) * small * series, 1 - _erfc(x))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "erf": _erf,
    "erfc": _erfc,
    "ndtr": lambda x: _erfc(x * -math.sqrt(0.5)) / 2,
    "expit": lambda x: 1 / (1 + np.exp(-x)),
    "log_expit": lambda x: -np.logaddexp(0, -x),
    "logit": lambda x: np.log(x / (1 - x)),
    "xlogy": lambda x, y: x * np.log(np.where((x == 0) & ((y <= 0) | (y == np.inf)), 1, y)),
}


def _apply_to_floats(function: Callable[..., Any], *inputs: Any) -> Any:
    operands = [as_operand(x) for x in inputs]
    return function(*lift_all(operands, [get_float_dtype(*operands)] * len(operands)))


for _name, _function in _FUNCTIONS.items():
    implements(f"scipy.special.{_name}")(partial(_apply_to_floats, _function))
