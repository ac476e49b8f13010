"""Losses that compare a prediction with a target element by element."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deeplayer.backend.arrays import Array, Shape
from deeplayer.backend.errors import BMLSError
from deeplayer.backend.validation import require_shape
from deeplayer.compiler.dispatch import kernel
from deeplayer.compiler.ir.expressions import Formula, unchanged
from deeplayer.kernels.formulas import convert, deliver, elementwise, floats
from deeplayer.kernels.reductions import reduce, require
from deeplayer.kernels.special import logistic


def squared_error(x: Any, target: Any) -> tuple[Any, Any]:
    return (x - target) ** 2, 2 * (x - target)


def absolute_error(x: Any, target: Any) -> tuple[Any, Any]:
    return abs(x - target), np.sign(x - target)


def huber_error(x: Any, target: Any, delta: Any) -> tuple[Any, Any]:
    clipped = np.clip(x - target, -delta, delta)
    return clipped * (x - target - 0.5 * clipped), clipped


def binary_error(x: Any, target: Any, positive_weight: Any, smoothing: Any) -> tuple[Any, Any]:
    target = target * (1 - smoothing) + 0.5 * smoothing
    yes, no, rest = positive_weight * target, 1 - target, np.log1p(np.exp(-abs(x)))
    # Selecting, not multiplying, lets an infinite logit on the right side cost nothing.
    wrong = np.where(x > 0, no, yes)
    loss = np.where(wrong == 0, 0, wrong * abs(x)) + (yes + no) * rest
    return loss, (yes + no) * logistic(x) - yes


@kernel
def mean_loss(
    error: Formula,
    prediction: ArrayLike,
    target: ArrayLike,
    sample_weights: ArrayLike | None = None,
    *constants: ArrayLike,
) -> tuple[Array, Array]:
    """The mean over all elements and its gradient, where `error(x, target, *constants)` gives an
    element's loss and derivative. Sample weights follow the prediction's first axes."""
    [x] = floats(prediction)
    target = convert(target, x.dtype)
    if target.shape != x.shape:
        raise BMLSError(
            f"the prediction has shape {x.shape} but the target has shape {target.shape}"
        )
    weights: Any = 1.0
    divisor: Any = float(x.size)
    if sample_weights is not None:
        weights = per_sample(sample_weights, x.shape, x.dtype)
        divisor = convert(sum_weights(weights, x.size), x.dtype)
    if error is binary_error:
        require_probabilities(target, weights)
        positive = convert(constants[0], x.dtype)
        require_shape(positive, x.shape[x.ndim - positive.ndim :], "the positive weight")
        require_weights(positive)
    scale, (loss, gradient) = elementwise(ratio, 1.0, divisor, dtype=x.dtype), _add_weights(error)
    operands = (x, target, weights, scale, *(convert(c, x.dtype) for c in constants))
    mean = reduce(np.add, loss, *operands, dtype=x.dtype)
    return mean, elementwise(gradient, *operands, dtype=x.dtype)


@functools.lru_cache(256)
def _add_weights(error: Formula) -> list[Formula]:
    def part(index: int) -> Formula:
        return lambda x, target, weight, scale, *constants: np.where(
            weight == 0, 0, error(x, target, *constants)[index] * (weight * scale)
        )

    return [part(0), part(1)]


def ratio(a: Any, b: Any) -> Any:
    """a / b, where the mean of nothing is zero."""
    return np.where(b == 0, 0, a / b)


def per_sample(sample_weights: Any, shape: Shape, dtype: np.dtype[Any]) -> Array:
    """Weights for the first axes of `shape`, ready to broadcast over the others."""
    weights = convert(sample_weights, dtype)
    if weights.shape != shape[: weights.ndim]:
        raise BMLSError(
            f"sample weights of shape {weights.shape} do not match samples of shape {shape}"
        )
    require_weights(weights)
    return weights[..., *(None,) * (len(shape) - weights.ndim)]


@kernel
def sum_weights(weights: ArrayLike, element_count: int) -> Array:
    """The sum of `weights` after they are broadcast to `element_count` elements."""
    total = reduce(np.add, unchanged, weights)
    repeat_count = element_count / max(math.prod(np.shape(weights)), 1)
    mass: Array = elementwise(np.multiply, total, repeat_count, dtype=total.dtype)
    return mass


def _is_weight(x: Any) -> Any:
    return (x >= 0) & (x < np.inf)


def _is_probability(x: Any, weight: Any) -> Any:
    return ((x >= 0) & (x <= 1 + 1e-6)) | (weight == 0)


def require_weights(weights: Array) -> None:
    require(
        _is_weight, weights, error=lambda v: BMLSError(f"weight {v:g} is negative or not finite")
    )


def require_probabilities(target: Array, sample_weights: Any) -> None:
    require(
        _is_probability,
        target,
        sample_weights,
        error=lambda v: BMLSError(f"target {v:g} is not a probability from 0 to 1"),
    )


@kernel
def mse(prediction: ArrayLike, target: ArrayLike, *, out: Array | None = None) -> Array:
    """The mean of (prediction − target)² over all elements.

    >>> from deeplayer import kernels
    >>> float(kernels.mse([1.0, 5.0], [1.0, 3.0]))
    2.0
    """
    return deliver(mean_loss(squared_error, prediction, target)[0], out)


@kernel
def mse_wrt_prediction(
    prediction: ArrayLike, target: ArrayLike, *, out: Array | None = None
) -> Array:
    """2 (prediction − target) / size."""
    return deliver(mean_loss(squared_error, prediction, target)[1], out)


@kernel
def binary_cross_entropy(
    logits: ArrayLike, target: ArrayLike, *, out: Array | None = None
) -> Array:
    """The mean of −t log σ(x) − (1 − t) log(1 − σ(x)) over all elements."""
    return deliver(mean_loss(binary_error, logits, target, None, 1.0, 0.0)[0], out)


@kernel
def binary_cross_entropy_wrt_logits(
    logits: ArrayLike, target: ArrayLike, *, out: Array | None = None
) -> Array:
    """(σ(x) − t) / size."""
    return deliver(mean_loss(binary_error, logits, target, None, 1.0, 0.0)[1], out)
