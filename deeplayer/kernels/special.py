"""Functions that NumPy lacks, for use in formulas."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from deeplayer.backend.devices import on_gpu
from deeplayer.compiler.ir.decompositions import erfc, polynomial

# log 2Φ(−t) ÷ t as a polynomial in t, fitted so that (1 + t) Φ is right to 2e-8.
_LOG_TAIL = (
    -0.797886162,
    -0.318290178,
    -0.0364174769,
    0.00494341873,
    -0.000133988625,
    -0.000111876455,
    2.34943511e-05,
    -1.6339226e-06,
)


def logistic(x: Any) -> Any:
    """1 / (1 + e⁻ˣ)."""
    return 1 / (1 + np.exp(-x))


def normal_cdf(x: Any) -> Any:
    """Φ(x), the standard normal distribution function."""
    z = x * math.sqrt(0.5)
    if isinstance(x, np.ndarray | np.generic) or on_gpu(x) or x.dtype == np.float64:
        return 0.5 * erfc(-z)
    tail = np.exp2(polynomial(abs(x), [-1, *(term / math.log(2) for term in _LOG_TAIL)]))
    return np.where(x < 0, tail, 1 - tail)
