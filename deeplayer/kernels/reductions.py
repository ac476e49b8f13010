"""Sums, means and maxima along axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deeplayer.backend.arrays import Array, Shape
from deeplayer.backend.errors import BMLSError
from deeplayer.backend.validation import Axes, axes_of, require_shape
from deeplayer.compiler.dispatch import kernel
from deeplayer.compiler.ir.expressions import IDENTITY, Formula, unchanged
from deeplayer.compiler.ir.inputs import float_type
from deeplayer.compiler.ir.primitives import reductions as primitives
from deeplayer.kernels.formulas import (
    arrays_of,
    broadcast_shape,
    deliver,
    elementwise,
    prepare_formula,
)


@kernel
def reduce(
    combine: np.ufunc,
    formula: Formula,
    *operands: ArrayLike,
    axis: Axes = None,
    keepdims: bool = False,
    dtype: Any = None,
) -> Any:
    """`combine.reduce(formula(*operands), axis)` in one pass, for `np.add`, `np.maximum` or
    `np.minimum`. A formula with a tuple of results gives a tuple.

    >>> import numpy as np
    >>> from deeplayer import kernels
    >>> kernels.reduce(np.add, np.square, [[1.0, 2.0], [3.0, 4.0]], axis=1)
    array([ 5., 25.])
    """
    if combine not in IDENTITY:
        raise BMLSError(f"combine is np.add, np.maximum or np.minimum, got {combine}")
    arrays = arrays_of(operands)
    shape, real = broadcast_shape(arrays), np.dtype(dtype or float_type(*arrays))
    axes = axes_of(axis, shape)
    formula, several, count = prepare_formula(formula, arrays, real)
    results = primitives.reduce(combine, formula, arrays, shape, axes, real, count)
    results = [result if keepdims else result.squeeze(axes) for result in results]
    return tuple(results) if several else results[0]


@kernel
def reduce_sum(
    x: ArrayLike, axis: Axes = None, keepdims: bool = False, *, out: Array | None = None
) -> Array:
    """The sum along `axis`, or of everything.

    >>> from deeplayer import kernels
    >>> kernels.reduce_sum([[1.0, 2.0], [3.0, 4.0]], 0)
    array([4., 6.])
    """
    return deliver(reduce(np.add, unchanged, x, axis=axis, keepdims=keepdims), out)


@kernel
def reduce_mean(
    x: ArrayLike, axis: Axes = None, keepdims: bool = False, *, out: Array | None = None
) -> Array:
    """The mean along `axis`, or of everything."""
    count = _count(np.shape(x), axis)
    total = reduce_sum(x, axis, keepdims)
    mean: Array = elementwise(np.divide, total, float(count), dtype=total.dtype, out=out)
    return mean


@kernel
def reduce_sum_wrt_x(
    gradient: ArrayLike, shape: Shape, axis: Axes = None, *, out: Array | None = None
) -> Array:
    """`gradient` repeated along `axis` to fill `shape`, the shape of x."""
    return deliver(_broadcast_gradient(gradient, tuple(shape), axis, 1), out)


@kernel
def reduce_mean_wrt_x(
    gradient: ArrayLike, shape: Shape, axis: Axes = None, *, out: Array | None = None
) -> Array:
    """`gradient` shared out along `axis` to fill `shape`, the shape of x."""
    return deliver(
        _broadcast_gradient(gradient, tuple(shape), axis, _count(tuple(shape), axis)), out
    )


def sum_to_shape(gradient: Array, shape: Shape, sum_axes: Callable[..., Any] = reduce_sum) -> Array:
    """The transpose of broadcasting from `shape`, computed with `sum_axes(gradient, axes)`."""
    sizes = (1,) * (gradient.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(sizes) if size != gradient.shape[axis])
    result: Array = (sum_axes(gradient, axes) if axes else gradient).reshape(shape)
    return result


def _broadcast_gradient(gradient: Any, shape: Shape, axis: Axes, count: int) -> Array:
    axes, real = axes_of(axis, shape), float_type(gradient)
    kept = tuple(1 if index in axes else size for index, size in enumerate(shape))
    if gradient.shape != kept:
        require_shape(
            gradient, tuple(n for i, n in enumerate(shape) if i not in axes), "the gradient"
        )
    counts = np.broadcast_to(real.type(count), shape)
    result: Array = elementwise(np.divide, gradient.reshape(kept), counts, dtype=real)
    return result


def _count(shape: Shape, axis: Axes) -> int:
    return math.prod(shape[index] for index in axes_of(axis, shape))


def require(
    condition: Formula, x: Array, *others: Any, error: Callable[[float], Exception]
) -> None:
    """Inside a kernel: raise `error(value)` if `condition(x, *others)` fails for a value of `x`.

    It is checked on every run, before anything that comes later is written.
    """
    dtype = x.dtype if x.dtype.kind == "f" else np.float64
    failed, value = reduce(np.maximum, _make_violation_formula(condition), x, *others, dtype=dtype)
    primitives.stop_if(failed, value, error)


def _make_violation_formula(condition: Formula) -> Formula:
    def offenders(x: Any, *others: Any) -> tuple[Any, Any]:
        holds = condition(x, *others)
        return np.where(holds, 0.0, 1.0), np.where(holds, -np.inf, x)

    return offenders
