"""Means and variances, and what batch and layer normalisation share."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deeplayer.backend.arrays import Array, Shape
from deeplayer.backend.errors import BMLSError
from deeplayer.backend.validation import Axes, axes_of, checked, require_shape
from deeplayer.compiler.dispatch import kernel
from deeplayer.compiler.ir.primitives.statistics import batch_moments, compute_moments
from deeplayer.kernels.formulas import convert, elementwise, floats


@kernel
def moments(x: ArrayLike, axis: Axes = None, keepdims: bool = False) -> tuple[Array, Array]:
    """The mean, and the mean of (x − mean)², along `axis`. A large mean costs no accuracy.

    >>> from deeplayer import kernels
    >>> kernels.moments([[1e9 + 1, 1e9 + 5]], 1)[1]
    array([4.])
    """
    [x] = floats(x)
    axes = axes_of(axis, x.shape)
    is_of_images = x.size and x.ndim > 2 and axes == (0, *range(2, x.ndim))
    mean, variance = (batch_moments if is_of_images else compute_moments)(x, axes)
    return (mean, variance) if keepdims else (mean.squeeze(axes), variance.squeeze(axes))


def given_or_measured(mean: Any, variance: Any, x: Array, axes: Shape) -> tuple[Array, Array]:
    if (mean is None) != (variance is None):
        raise BMLSError("give both the mean and the variance, or neither")
    return moments(x, axes) if mean is None else (mean, variance)


def operand(values: Any, default: float, shape: Shape, x: Array, name: str) -> Array:
    """A weight, a bias or a statistic in `x`'s dtype: `default` throughout, if there is none."""
    if values is None:
        return np.broadcast_to(x.dtype.type(default), shape)
    array = convert(values, x.dtype)
    require_shape(array, shape, name)
    return array


def inverse_deviation(variance: Array, eps: float) -> Array:
    """1 / √(variance + ε)."""
    eps = checked("eps", eps, positive=True)
    result: Array = elementwise(_inverse_root, variance, eps, dtype=variance.dtype)
    return result


def _inverse_root(variance: Any, eps: Any) -> Any:
    return 1 / np.sqrt(variance + eps)


def like_weight(x: Any, weight: Any) -> Array:
    """`x` in the weight's float type, or in its own if there is no weight."""
    return floats(x)[0] if weight is None else convert(x, floats(weight)[0].dtype)
