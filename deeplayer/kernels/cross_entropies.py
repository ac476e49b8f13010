"""Softmax cross-entropy, with weights, smoothing, soft targets and ignored labels."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from deeplayer.backend.arrays import Array
from deeplayer.backend.errors import BMLSError
from deeplayer.backend.validation import axes_of, require_shape
from deeplayer.compiler.dispatch import kernel
from deeplayer.compiler.ir.expressions import Formula, unchanged
from deeplayer.kernels.formulas import arrays_of, convert, deliver, elementwise, floats
from deeplayer.kernels.indexing import require_indices, take_valid_rows
from deeplayer.kernels.losses import (
    per_sample,
    ratio,
    require_probabilities,
    require_weights,
    sum_weights,
)
from deeplayer.kernels.reductions import reduce, require
from deeplayer.kernels.softmaxes import top_and_total

# Probabilities that were rounded to two decimals, such as three times 0.33, still pass.
_ROW_SUM_TOLERANCE = 0.02


@kernel
def cross_entropy_with_gradient(
    logits: ArrayLike,
    labels: ArrayLike,
    class_weights: ArrayLike | None = None,
    sample_weights: ArrayLike | None = None,
    smoothing: float = 0.0,
    ignore: int | None = None,
    axis: int | None = None,
) -> tuple[Array, Array]:
    """The mean of −Σ t · log softmax(logits), and its gradient.

    `labels` are class numbers, or, in the logits' shape, probabilities. They become the target t,
    which `smoothing` mixes with the uniform one over the classes whose logit is not −∞. It is then
    multiplied by the weights. The mean divides by `cross_entropy_mass`.
    """
    [x], [target] = floats(logits), arrays_of([labels])
    axis = class_axis(x, target, axis)
    if not 0 <= smoothing <= 1:
        raise BMLSError(f"smoothing lies between 0 and 1, got {smoothing}")
    count, soft = x.shape[axis], target.shape == x.shape
    along = tuple(count if a == axis else 1 for a in range(x.ndim))
    rows = x.shape[:axis] + x.shape[axis + 1 :]
    across = (*(slice(None),) * axis, None, ...)
    by_class: Any = 1.0
    if class_weights is not None:
        by_class = convert(class_weights, x.dtype)
        require_shape(by_class, (count,), "the class weights")
        require_weights(by_class)
        by_class = by_class.reshape(along)
    by_sample: Any = (
        1.0 if sample_weights is None else per_sample(sample_weights, rows, x.dtype)[across]
    )
    options: dict[str, Any] = {"axis": axis, "keepdims": True, "dtype": x.dtype}
    kind: Formula
    if soft:
        require_probabilities(target, by_sample)
        row_sums = reduce(np.add, unchanged, target, **options)
        require(_is_normalized, row_sums, by_sample, error=_make_row_sum_error)
        kind, given = _from_probability, [convert(target, x.dtype)]
    else:
        require_indices(target, count, "label", ignore)
        ignored = np.array(np.nan if ignore is None else ignore, x.dtype)
        numbers = np.arange(count, dtype=x.dtype).reshape(along)
        kind, given = _from_number, [convert(target[across], x.dtype), numbers, ignored]

    floor: Any = 0.0
    if smoothing:
        unmasked_count = reduce(np.add, _is_unmasked, x, **options)
        floor = elementwise(ratio, smoothing, unmasked_count, dtype=x.dtype)
    formulas = _make_formulas(kind, smoothing > 0)
    operands = (by_class, by_sample, smoothing, floor, *given)
    mass: Any = 1.0
    divisor: Any = float(x.size // count)
    if soft or class_weights is not None or sample_weights is not None or ignore is not None:
        mass = reduce(np.add, formulas.target, x, *operands, **options)
        divisor = cross_entropy_mass(x, target, class_weights, sample_weights, ignore, axis)
    top, total = top_and_total(x, axis)
    log_total, share = elementwise(_per_row, total, mass, dtype=x.dtype)
    loss = reduce(np.add, formulas.loss, x, top, log_total, *operands, dtype=x.dtype)
    scale = elementwise(ratio, 1.0, divisor, dtype=x.dtype)
    gradient = elementwise(formulas.gradient, x, top, share, scale, *operands, dtype=x.dtype)
    return elementwise(np.multiply, loss, scale), gradient


@kernel
def cross_entropy(
    logits: ArrayLike, labels: ArrayLike, *, out: Array | None = None, **options: Any
) -> Array:
    """The mean of −log softmax(logits)[label], with `cross_entropy_with_gradient`'s options.

    >>> import numpy as np
    >>> from deeplayer import kernels
    >>> print(kernels.cross_entropy([[0, 0, -np.inf]], [0]).round(6))
    0.693147
    """
    return deliver(cross_entropy_with_gradient(logits, labels, **options)[0], out)


@kernel
def cross_entropy_wrt_logits(
    logits: ArrayLike, labels: ArrayLike, *, out: Array | None = None, **options: Any
) -> Array:
    """(softmax(logits) − one-hot labels) / batch, with `cross_entropy_with_gradient`'s options."""
    return deliver(cross_entropy_with_gradient(logits, labels, **options)[1], out)


@kernel
def cross_entropy_mass(
    logits: ArrayLike,
    labels: ArrayLike,
    class_weights: ArrayLike | None,
    sample_weights: ArrayLike | None,
    ignore: int | None,
    axis: int | None,
) -> Array:
    """The sum of the samples' weights, times their classes' if labels are numbers, which must be
    valid. An ignored label has weight 0."""
    [x], [target] = floats(logits), arrays_of([labels])
    axis = class_axis(x, target, axis)
    rows = x.shape[:axis] + x.shape[axis + 1 :]
    by_sample: Any = 1.0 if sample_weights is None else per_sample(sample_weights, rows, x.dtype)
    if target.shape == x.shape:
        return convert(sum_weights(by_sample, math.prod(rows)), x.dtype)
    by_class: Any = 1.0
    if class_weights is not None:
        indices = convert(target, np.dtype(np.int64)).reshape(-1)
        by_class = take_valid_rows(convert(class_weights, x.dtype), indices, x.dtype).reshape(rows)
    operands = by_class, by_sample, target, np.nan if ignore is None else ignore
    mass: Array = reduce(np.add, _weigh_label, *operands, dtype=x.dtype)
    return mass


def class_axis(logits: Array, labels: Array, axis: int | None) -> int:
    """The classes' axis: the one given, or whichever of 1 and the last the labels lack."""
    shape = logits.shape
    axes = (
        sorted({min(1, len(shape) - 1), len(shape) - 1} - {-1})
        if axis is None
        else axes_of(axis, shape)
    )
    fitting = [a for a in axes if shape[a] and labels.shape in (shape, shape[:a] + shape[a + 1 :])]
    if len(fitting) > 1:
        raise BMLSError(
            f"with logits of shape {shape} and labels of shape {labels.shape}, the classes could "
            "lie along axis 1 or the last; say which with axis="
        )
    if not fitting:
        raise BMLSError(
            f"logits of shape {shape} do not match labels of shape {labels.shape}: give one class "
            "number for each row of logits, or probabilities in the logits' shape"
        )
    return fitting[0]


def _is_normalized(row_sum: Any, weight: Any) -> Any:
    return (abs(row_sum - 1) <= _ROW_SUM_TOLERANCE) | (weight == 0)


def _make_row_sum_error(row_sum: float) -> BMLSError:
    return BMLSError(
        f"labels in the logits' shape are probabilities, but a row sums to {row_sum:g}, not 1; for "
        "independent yes-or-no labels use BinaryCrossEntropy, and to skip a row give it weight 0"
    )


def _is_unmasked(x: Any) -> Any:
    return np.where(x == -np.inf, 0.0, 1.0)


def _weigh_label(by_class: Any, by_sample: Any, label: Any, ignored: Any) -> Any:
    return np.where(label == ignored, 0, by_class * by_sample)


def _from_number(
    by_class: Any, by_sample: Any, label: Any, number: Any, ignored: Any
) -> tuple[Any, Any]:
    weight = _weigh_label(by_class, by_sample, label, ignored)
    return weight, (label == number).astype(number.dtype)


def _from_probability(by_class: Any, by_sample: Any, probability: Any) -> tuple[Any, Any]:
    return by_class * by_sample, np.where(by_sample == 0, 0, probability)


class _Formulas(NamedTuple):
    target: Formula
    loss: Formula
    gradient: Formula


@functools.cache
def _make_formulas(kind: Formula, is_smoothed: bool) -> _Formulas:
    """`kind` gives an element's weight, and its probability before smoothing."""

    def target(x: Any, by_class: Any, by_sample: Any, smoothing: Any, floor: Any, *y: Any) -> Any:
        weight, probability = kind(by_class, by_sample, *y)
        if is_smoothed:
            return weight * ((1 - smoothing) * probability + floor * _is_unmasked(x))
        return weight * probability

    def loss(x: Any, top: Any, log_total: Any, *operands: Any) -> Any:
        weight = target(x, *operands)
        return np.where(weight == 0, 0, weight * (log_total - (x - top)))  # A masked logit is −∞.

    def gradient(x: Any, top: Any, share: Any, scale: Any, *operands: Any) -> Any:
        return np.where(share == 0, 0, (np.exp(x - top) * share - target(x, *operands)) * scale)

    return _Formulas(target, loss, gradient)


def _per_row(total: Any, mass: Any) -> tuple[Any, Any]:
    return np.log(total), np.where(mass == 0, 0, mass / total)
