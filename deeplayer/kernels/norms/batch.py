"""Batch normalisation: each channel, axis 1, is standardised over all the other axes."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deeplayer.backend.arrays import Array, Shape
from deeplayer.backend.errors import BMLSError
from deeplayer.compiler.dispatch import kernel
from deeplayer.kernels.formulas import deliver, elementwise
from deeplayer.kernels.norms.standardising import (
    given_or_measured,
    inverse_deviation,
    like_weight,
    moments,
    operand,
)
from deeplayer.kernels.reductions import reduce, reduce_sum


@kernel
def batch_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    mean: ArrayLike | None = None,
    variance: ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    out: Array | None = None,
) -> Array:
    """(x − mean) / √(variance + ε) · weight + bias, where all but x have a value for each channel.

    The mean and the variance are the batch's own unless both are given.

    >>> from deeplayer import kernels
    >>> kernels.batch_norm([[10.0], [30.0]]).ravel().round(3)
    array([-1.,  1.])
    """
    x = like_weight(x, weight)
    mean, inverse = _prepare_statistics(x, mean, variance, eps)
    scale = elementwise(np.multiply, inverse, _by_channel(weight, 1, x, "the weight"))
    return deliver(
        elementwise(_apply_affine, x, mean, scale, _by_channel(bias, 0, x, "the bias")), out
    )


@kernel
def track_batch(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array,
    running_var: Array,
    eps: float,
    momentum: float,
) -> tuple[Array, ...]:
    """`batch_norm` of a batch with a spread, its mean and variance, and the next running ones."""
    mean, variance = moments(x, batch_axes(x.shape))
    unbias = elementwise(_compute_unbiasing, float(x.size // x.shape[1]), dtype=np.float64)
    operands = running_mean, running_var, mean, variance, unbias, momentum
    y = batch_norm(x, weight, bias, mean, variance, eps)
    return y, mean, variance, *elementwise(track_statistics, *operands)


@kernel
def batch_norm_gradients(
    gradient: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike | None = None,
    mean: ArrayLike | None = None,
    variance: ArrayLike | None = None,
    eps: float = 1e-5,
    of_batch: bool = False,
) -> tuple[Array, Array, Array]:
    """The gradients for x, the weight and the bias, which share their sums.

    A given mean and variance are constants, unless `of_batch` says that they are x's own.
    """
    x, of_batch = like_weight(x, weight), of_batch or mean is None
    mean, inverse = _prepare_statistics(x, mean, variance, eps)
    gradient = operand(gradient, 0, x.shape, x, "the gradient")
    scale = elementwise(np.multiply, inverse, _by_channel(weight, 1, x, "the weight"))
    axes = batch_axes(x.shape)
    total, moment = reduce(np.add, _compute_sum_terms, x, gradient, mean, axis=axes, keepdims=True)
    wrt_weight = elementwise(_wrt_weight, moment, inverse)
    if of_batch:
        count = float(x.size // max(x.shape[1], 1))
        line = elementwise(_regress_gradient, total, wrt_weight, inverse, count)
        wrt_x = elementwise(_off_line, x, gradient, mean, scale, *line)
    else:
        wrt_x = elementwise(np.multiply, gradient, scale)
    return wrt_x, wrt_weight.squeeze(axes), total.squeeze(axes)


@kernel
def batch_norm_wrt_x(
    gradient: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike | None = None,
    mean: ArrayLike | None = None,
    variance: ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    out: Array | None = None,
) -> Array:
    """(g − mean(g) − x̂ · mean(g · x̂)) · weight / √(variance + ε), where x̂ is x standardised.

    With a given mean and variance, only the first term remains.
    """
    return deliver(batch_norm_gradients(gradient, x, weight, mean, variance, eps)[0], out)


@kernel
def batch_norm_wrt_weight(
    gradient: ArrayLike,
    x: ArrayLike,
    mean: ArrayLike | None = None,
    variance: ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    out: Array | None = None,
) -> Array:
    """Σ gradient · x̂ for each channel, where x̂ is x standardised."""
    return deliver(batch_norm_gradients(gradient, x, None, mean, variance, eps)[1], out)


@kernel
def batch_norm_wrt_bias(gradient: ArrayLike, *, out: Array | None = None) -> Array:
    """Σ gradient for each channel."""
    return reduce_sum(gradient, batch_axes(np.shape(gradient)), out=out)


def batch_axes(shape: Shape) -> tuple[int, ...]:
    """All but the channels."""
    if len(shape) < 2:
        raise BMLSError(f"the input must have shape (batch, channels, ...), got {shape}")
    return (0, *range(2, len(shape)))


def _by_channel(values: Any, default: float, x: Array, name: str) -> Array:
    label = f"for an input of shape {x.shape}, {name}"
    return operand(values, default, x.shape[1:2], x, label)[None, :, *(None,) * (x.ndim - 2)]


def _prepare_statistics(x: Array, mean: Any, variance: Any, eps: float) -> tuple[Array, Array]:
    mean, variance = given_or_measured(mean, variance, x, batch_axes(x.shape))
    variance = _by_channel(variance, 1, x, "the variance")
    return _by_channel(mean, 0, x, "the mean"), inverse_deviation(variance, eps)


def _apply_affine(x: Any, mean: Any, scale: Any, bias: Any) -> Any:
    return (x - mean) * scale + bias


def _compute_unbiasing(count: Any) -> Any:
    return count / (count - 1)


def track_statistics(
    old_mean: Any, old: Any, mean: Any, variance: Any, unbias: Any, rate: Any
) -> Any:
    sound = np.isfinite(
        unbias * variance
    )  # One NaN in a batch must not corrupt the running statistics.
    return (
        np.where(sound, (1 - rate) * old_mean + rate * mean, old_mean),
        np.where(sound, (1 - rate) * old + rate * unbias * variance, old),
    )


def _compute_sum_terms(x: Any, gradient: Any, mean: Any) -> tuple[Any, Any]:
    return gradient, gradient * (x - mean)


def _wrt_weight(moment: Any, inverse: Any) -> Any:
    return np.where(moment == 0, 0, moment * inverse)  # An empty batch has no variance.


def _regress_gradient(total: Any, wrt_weight: Any, inverse: Any, count: Any) -> tuple[Any, Any]:
    """The gradient's regression on x. Standardising undoes a change along that line."""
    return total / count, wrt_weight * inverse / count


def _off_line(x: Any, gradient: Any, mean: Any, scale: Any, level: Any, slope: Any) -> Any:
    return (gradient - level - (x - mean) * slope) * scale
