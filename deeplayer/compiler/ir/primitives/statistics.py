"""Means and variances, taken about a rough mean so that a large mean costs no accuracy."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Array, Shape
from deeplayer.compiler.ir.expressions import unchanged
from deeplayer.compiler.ir.graph import ArrayType
from deeplayer.compiler.ir.primitive import primitive
from deeplayer.compiler.ir.primitives.elementwise import evaluate
from deeplayer.compiler.ir.primitives.reductions import reduce

# The mean of one part in 8 lies within √8 standard deviations of the whole's. So sums taken about
# it lose at most three bits to cancellation, whatever the data, and one full pass is enough.
_PARTS = 8


def estimate_mean(x: Array, axes: Shape) -> Array:
    key: list[Any] = [slice(None)] * x.ndim
    for first in [axis for axis in sorted(axes) if x.shape[axis] > 1][:1]:
        key[first] = slice(math.ceil(x.shape[first] / _PARTS))
    sample = x[*key, ...]
    [total] = reduce(np.add, unchanged, [sample], sample.shape, axes, x.dtype, 1)
    return evaluate(np.divide, [total, _count(sample, axes)], total.shape, x.dtype, [x.dtype])[0]


def compute_moments(x: Array, axes: Shape) -> list[Array]:
    guess = estimate_mean(x, axes)
    sums = reduce(np.add, deviations, [x, guess], x.shape, axes, x.dtype, 2)
    return evaluate(from_sums, [*sums, guess, _count(x, axes)], guess.shape, x.dtype, [x.dtype] * 2)


def _infer_types(x: Any, axes: Shape) -> list[ArrayType]:
    return [ArrayType(tuple(1 if i in axes else n for i, n in enumerate(x.shape)), x.dtype)] * 2


@primitive(_infer_types, ["x"], expansion=compute_moments)
def batch_moments(x: Array, axes: Shape) -> list[Array]:
    """The mean and the variance along `axes`, which are kept. `x` is not empty."""
    return compute_moments(x, axes)


def deviations(x: Any, guess: Any) -> tuple[Any, Any]:
    return x - guess, (x - guess) * (x - guess)


def from_sums(total: Any, squares: Any, guess: Any, count: Any) -> tuple[Any, Any]:
    error = total / count
    return guess + error, np.maximum(squares / count - error * error, 0)


def _count(x: Array, axes: Shape) -> Array:
    return np.array(math.prod(x.shape[axis] for axis in axes), x.dtype)
