"""Softmax and its logarithm."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deeplayer.backend.arrays import Array
from deeplayer.backend.validation import require_shape
from deeplayer.compiler.dispatch import kernel
from deeplayer.compiler.ir.expressions import unchanged
from deeplayer.kernels.formulas import convert, deliver, elementwise, floats
from deeplayer.kernels.reductions import reduce


@kernel
def softmax(x: ArrayLike, axis: int = -1, *, out: Array | None = None) -> Array:
    """yᵢ = exp(xᵢ) / Σⱼ exp(xⱼ) along `axis`. Nothing overflows, and −∞ gives 0.

    >>> from deeplayer import kernels
    >>> kernels.softmax([1e4, 1e4, -float("inf")])
    array([0.5, 0.5, 0. ])
    """
    [x] = floats(x)
    top = reduce(np.maximum, unchanged, x, axis=axis, keepdims=True)
    powers = elementwise(_exponential, x, top)
    total = reduce(np.add, unchanged, powers, axis=axis, keepdims=True)
    return deliver(elementwise(np.multiply, powers, elementwise(np.divide, 1.0, total)), out)


@kernel
def softmax_wrt_x(
    gradient: ArrayLike,
    x: ArrayLike,
    axis: int = -1,
    *,
    y: Array | None = None,
    out: Array | None = None,
) -> Array:
    """y · (gradient − Σ y · gradient). Pass `y`, the softmax of x, if it is at hand."""
    y = softmax(x, axis) if y is None else y
    gradient = convert(gradient, y.dtype)
    require_shape(gradient, y.shape, "the gradient")
    expected = reduce(np.add, np.multiply, y, gradient, axis=axis, keepdims=True)
    return deliver(elementwise(_softmax_gradient, y, gradient, expected), out)


@kernel
def log_softmax(x: ArrayLike, axis: int = -1, *, out: Array | None = None) -> Array:
    """yᵢ = xᵢ − log Σⱼ exp(xⱼ) along `axis`.

    >>> from deeplayer import kernels
    >>> kernels.log_softmax([1e4, -1e4])
    array([     0., -20000.])
    """
    [x] = floats(x)
    top, total = top_and_total(x, axis)
    return deliver(elementwise(_log_probability, x, top, elementwise(np.log, total)), out)


@kernel
def log_softmax_wrt_x(
    gradient: ArrayLike,
    x: ArrayLike,
    axis: int = -1,
    *,
    y: Array | None = None,
    out: Array | None = None,
) -> Array:
    """gradient − exp(y) · Σ gradient. Pass `y`, the log-softmax of x, if it is at hand."""
    y = log_softmax(x, axis) if y is None else y
    gradient = convert(gradient, y.dtype)
    require_shape(gradient, y.shape, "the gradient")
    total = reduce(np.add, unchanged, gradient, axis=axis, keepdims=True)
    return deliver(elementwise(_log_softmax_gradient, y, gradient, total), out)


def top_and_total(x: Array, axis: int) -> tuple[Array, Array]:
    top = reduce(np.maximum, unchanged, x, axis=axis, keepdims=True)
    return top, reduce(np.add, _exponential, x, top, axis=axis, keepdims=True)


def _exponential(x: Any, top: Any) -> Any:
    return np.exp(x - top)


def _log_probability(x: Any, top: Any, log_total: Any) -> Any:
    return (x - top) - log_total


def _softmax_gradient(y: Any, gradient: Any, expected: Any) -> Any:
    return y * (gradient - expected)


def _log_softmax_gradient(y: Any, gradient: Any, total: Any) -> Any:
    return gradient - np.exp(y) * total
