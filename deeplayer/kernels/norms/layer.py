"""Layer normalisation: each sample is standardised over its last `axes` axes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deeplayer.backend.arrays import Array, Shape
from deeplayer.backend.errors import BMLSError
from deeplayer.backend.validation import whole_number
from deeplayer.compiler.dispatch import kernel
from deeplayer.compiler.ir.primitives.statistics import deviations, estimate_mean, from_sums
from deeplayer.kernels.formulas import deliver, elementwise, floats
from deeplayer.kernels.norms.standardising import (
    given_or_measured,
    inverse_deviation,
    like_weight,
    moments,
    operand,
)
from deeplayer.kernels.reductions import reduce, reduce_sum


@kernel
def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
    axes: int = 1,
    *,
    out: Array | None = None,
) -> Array:
    """(x − mean) / √(variance + ε) · weight + bias. The last two have the normalised axes' shape.

    >>> from deeplayer import kernels
    >>> kernels.layer_norm([[10.0, 30.0]]).round(3)
    array([[-1.,  1.]])
    """
    x = like_weight(x, weight)
    mean, variance = moments(x, _split(x.shape, axes)[1], True)
    inverse = inverse_deviation(variance, eps)
    weight, bias = _by_feature(weight, 1, x, axes, "weight"), _by_feature(bias, 0, x, axes, "bias")
    return deliver(elementwise(_apply_affine, x, mean, inverse, weight, bias), out)


@kernel
def layer_norm_gradients(
    gradient: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike | None = None,
    eps: float = 1e-5,
    axes: int = 1,
) -> tuple[Array, Array, Array]:
    """The gradients for x, the weight and the bias, which share the statistics."""
    x = like_weight(x, weight)
    samples, features = _split(x.shape, axes)
    gradient = operand(gradient, 0, x.shape, x, "the gradient")
    weight, guess = _by_feature(weight, 1, x, axes, "weight"), estimate_mean(x, features)
    # One pass gives each sample's moments, and its gradient's regression on x.
    sums = reduce(np.add, _sample_terms, x, gradient, weight, guess, axis=features, keepdims=True)
    count = float(math.prod(x.shape[len(samples) :]))
    mean, variance, *line = elementwise(_per_sample, *sums, guess, count, dtype=x.dtype)
    operands = x, gradient, mean, inverse_deviation(variance, eps)
    wrt_x = elementwise(_wrt_x, *operands, weight, *line)
    return wrt_x, *reduce(np.add, _feature_terms, *operands, axis=samples)


@kernel
def layer_norm_wrt_x(
    gradient: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike | None = None,
    eps: float = 1e-5,
    axes: int = 1,
    *,
    out: Array | None = None,
) -> Array:
    """(h − mean(h) − x̂ · mean(h · x̂)) / √(variance + ε).

    Here h = gradient · weight, and x̂ is x standardised.
    """
    return deliver(layer_norm_gradients(gradient, x, weight, eps, axes)[0], out)


@kernel
def layer_norm_wrt_weight(
    gradient: ArrayLike,
    x: ArrayLike,
    eps: float = 1e-5,
    axes: int = 1,
    *,
    mean: ArrayLike | None = None,
    variance: ArrayLike | None = None,
    out: Array | None = None,
) -> Array:
    """Σ gradient · x̂ over the samples, where x̂ is x standardised. Pass the samples' `mean` and
    `variance` if they are at hand."""
    [x] = floats(x)
    samples, features = _split(x.shape, axes)
    gradient, rows = operand(gradient, 0, x.shape, x, "the gradient"), x.shape[: len(samples)]
    mean, variance = (
        operand(part, 0, rows, x, "each statistic")[..., *(None,) * axes]
        for part in given_or_measured(mean, variance, x, features)
    )
    operands = x, gradient, mean, inverse_deviation(variance, eps)
    return deliver(reduce(np.add, _weight_term, *operands, axis=samples), out)


@kernel
def layer_norm_wrt_bias(gradient: ArrayLike, axes: int = 1, *, out: Array | None = None) -> Array:
    """Σ gradient over the samples."""
    return reduce_sum(gradient, _split(np.shape(gradient), axes)[0], out=out)


def _split(shape: Shape, axes: int) -> tuple[Shape, Shape]:
    """The axes that count samples, and those that are normalised."""
    first = len(shape) - whole_number(axes, "axes", 1)
    if first < 0:
        raise BMLSError(f"cannot normalise the last {axes} axes of shape {shape}")
    return tuple(range(first)), tuple(range(first, len(shape)))


def _by_feature(values: Any, default: float, x: Array, axes: int, name: str) -> Array:
    label = f"for an input of shape {x.shape}, the {name}"
    return operand(values, default, x.shape[x.ndim - axes :], x, label)


def _apply_affine(x: Any, mean: Any, inverse: Any, weight: Any, bias: Any) -> Any:
    return (x - mean) * inverse * weight + bias


def _weight_term(x: Any, gradient: Any, mean: Any, inverse: Any) -> Any:
    return gradient * ((x - mean) * inverse)


def _feature_terms(x: Any, gradient: Any, mean: Any, inverse: Any) -> tuple[Any, Any]:
    return _weight_term(x, gradient, mean, inverse), gradient


def _sample_terms(x: Any, gradient: Any, weight: Any, guess: Any) -> tuple[Any, ...]:
    return *deviations(x, guess), gradient * weight, gradient * weight * (x - guess)


def _per_sample(
    total: Any, squares: Any, pull: Any, moment: Any, guess: Any, count: Any
) -> tuple[Any, ...]:
    covariance = (moment - pull * (total / count)) / count
    return *from_sums(total, squares, guess, count), pull / count, covariance


def _wrt_x(
    x: Any, gradient: Any, mean: Any, inverse: Any, weight: Any, level: Any, covariance: Any
) -> Any:
    return (gradient * weight - level - (x - mean) * (covariance * inverse * inverse)) * inverse
