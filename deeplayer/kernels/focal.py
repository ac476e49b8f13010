"""Focal losses, each with its gradient: cross-entropies that discount easy examples."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deeplayer.backend.arrays import Array
from deeplayer.backend.validation import require_shape
from deeplayer.compiler.dispatch import kernel
from deeplayer.kernels.cross_entropies import class_axis, cross_entropy_mass
from deeplayer.kernels.formulas import arrays_of, convert, elementwise, floats
from deeplayer.kernels.indexing import require_indices
from deeplayer.kernels.losses import (
    binary_error,
    mean_loss,
    per_sample,
    ratio,
    require_probabilities,
    require_weights,
)
from deeplayer.kernels.reductions import reduce
from deeplayer.kernels.softmaxes import top_and_total
from deeplayer.kernels.special import logistic


def _raise_to(miss: Any, gamma: Any) -> Any:
    return np.where(gamma == 0, 1, np.exp(gamma * np.log(miss)))


def _binary_focal_error(x: Any, target: Any, gamma: Any, positive: Any, negative: Any) -> Any:
    entropy, slope = binary_error(x, target, 1, 0)
    yes, no = logistic(x), logistic(-x)
    miss = no * target + yes * (1 - target)
    factor = (positive * target + negative * (1 - target)) * _raise_to(miss, gamma)
    relative_slope = ratio(yes * no * (1 - 2 * target), miss)
    return factor * entropy, factor * (slope + gamma * relative_slope * entropy)


@kernel
def binary_focal_loss(
    logits: ArrayLike,
    target: ArrayLike,
    gamma: float,
    alpha: float | None,
    sample_weights: ArrayLike | None,
) -> tuple[Array, Array]:
    x, target = floats(logits)[0], arrays_of([target])[0]
    weights = 1.0 if sample_weights is None else per_sample(sample_weights, x.shape, x.dtype)
    require_probabilities(target, weights)
    balance = (1.0, 1.0) if alpha is None else (alpha, 1 - alpha)
    return mean_loss(_binary_focal_error, x, target, sample_weights, gamma, *balance)


@kernel
def softmax_focal_loss(
    logits: ArrayLike,
    labels: ArrayLike,
    gamma: float,
    class_weights: ArrayLike | None,
    sample_weights: ArrayLike | None,
    ignore: int | None,
    axis: int | None,
) -> tuple[Array, Array]:
    [x], [target] = floats(logits), arrays_of([labels])
    axis = class_axis(x, target, axis)
    count, across = x.shape[axis], (*(slice(None),) * axis, None, ...)
    require_indices(target, count, "label", ignore)
    classes = np.arange(count, dtype=x.dtype).reshape(-1, *[1] * (x.ndim - axis - 1))
    by_class: Any = 1.0
    if class_weights is not None:
        by_class = convert(class_weights, x.dtype)
        require_shape(by_class, (count,), "the class weights")
        require_weights(by_class)
        by_class = by_class.reshape(classes.shape)
    by_sample: Any = 1.0
    if sample_weights is not None:
        by_sample = per_sample(sample_weights, target.shape, x.dtype)[across]
    label, (top, total) = convert(target[across], x.dtype), top_and_total(x, axis)
    operands = x, top, by_class, label, classes, np.nan if ignore is None else ignore
    chosen, weight = reduce(
        np.add, _select_label, *operands, axis=axis, keepdims=True, dtype=x.dtype
    )
    divisor = cross_entropy_mass(x, target, class_weights, sample_weights, ignore, axis)
    operands = chosen, total, weight, by_sample, divisor, gamma
    losses, scale = elementwise(_per_row, *operands, dtype=x.dtype)
    gradient = elementwise(_wrt_logits, x, top, total, scale, label, classes, dtype=x.dtype)
    return reduce(np.add, np.positive, losses, dtype=x.dtype), gradient


def _select_label(x: Any, top: Any, by_class: Any, label: Any, number: Any, ignored: Any) -> Any:
    is_label = (label == number) & (label != ignored)
    return np.where(is_label, x - top, 0), np.where(is_label, by_class, 0)


def _per_row(chosen: Any, total: Any, weight: Any, by_sample: Any, divisor: Any, gamma: Any) -> Any:
    entropy, weight = np.log(total) - chosen, ratio(weight * by_sample, divisor)
    miss = np.maximum(-np.expm1(-entropy), 0)
    factor = weight * _raise_to(miss, gamma)
    scale = factor * (1 + gamma * np.exp(-entropy) * ratio(entropy, miss))
    return np.where(weight == 0, 0, factor * entropy), np.where(weight == 0, 0, scale)


def _wrt_logits(x: Any, top: Any, total: Any, scale: Any, label: Any, number: Any) -> Any:
    return np.where(scale == 0, 0, scale * (np.exp(x - top) / total - (label == number)))
