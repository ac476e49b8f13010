"""Arithmetic on an array a and a vector b, which has an element for each index along `axis`."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deeplayer.backend.arrays import Array
from deeplayer.backend.validation import axes_of, require_shape
from deeplayer.compiler.dispatch import kernel
from deeplayer.compiler.ir.expressions import Formula, unchanged
from deeplayer.kernels.arithmetic import divisor_gradient
from deeplayer.kernels.formulas import deliver, elementwise, floats
from deeplayer.kernels.reductions import reduce


@kernel
def axis_add(a: ArrayLike, b: ArrayLike, axis: int, *, out: Array | None = None) -> Array:
    """a + b along `axis`.

    >>> from deeplayer import kernels
    >>> kernels.axis_add([[1.0, 2.0], [3.0, 4.0]], [10.0, 20.0], 0).tolist()
    [[11.0, 12.0], [23.0, 24.0]]
    """
    return _map_along_axis(np.add, a, b, axis, out)


@kernel
def axis_add_wrt_a(gradient: ArrayLike, *, out: Array | None = None) -> Array:
    """A copy of the gradient."""
    return deliver(elementwise(unchanged, gradient), out)


@kernel
def axis_add_wrt_b(gradient: ArrayLike, axis: int, *, out: Array | None = None) -> Array:
    """Σ gradient over the other axes."""
    return deliver(_sum_other_axes(unchanged, axis, gradient), out)


@kernel
def axis_sub(a: ArrayLike, b: ArrayLike, axis: int, *, out: Array | None = None) -> Array:
    """a − b along `axis`."""
    return _map_along_axis(np.subtract, a, b, axis, out)


@kernel
def axis_sub_wrt_a(gradient: ArrayLike, *, out: Array | None = None) -> Array:
    """A copy of the gradient."""
    return axis_add_wrt_a(gradient, out=out)


@kernel
def axis_sub_wrt_b(gradient: ArrayLike, axis: int, *, out: Array | None = None) -> Array:
    """−Σ gradient over the other axes."""
    return deliver(_sum_other_axes(np.negative, axis, gradient), out)


@kernel
def axis_mul(a: ArrayLike, b: ArrayLike, axis: int, *, out: Array | None = None) -> Array:
    """a · b along `axis`."""
    return _map_along_axis(np.multiply, a, b, axis, out)


@kernel
def axis_mul_wrt_a(
    gradient: ArrayLike, b: ArrayLike, axis: int, *, out: Array | None = None
) -> Array:
    """gradient · b along `axis`."""
    return axis_mul(gradient, b, axis, out=out)


@kernel
def axis_mul_wrt_b(
    gradient: ArrayLike, a: ArrayLike, axis: int, *, out: Array | None = None
) -> Array:
    """Σ gradient · a over the other axes."""
    return deliver(_sum_other_axes(np.multiply, axis, gradient, a), out)


@kernel
def axis_div(a: ArrayLike, b: ArrayLike, axis: int, *, out: Array | None = None) -> Array:
    """a / b along `axis`."""
    return _map_along_axis(np.divide, a, b, axis, out)


@kernel
def axis_div_wrt_a(
    gradient: ArrayLike, b: ArrayLike, axis: int, *, out: Array | None = None
) -> Array:
    """gradient / b along `axis`."""
    return axis_div(gradient, b, axis, out=out)


@kernel
def axis_div_wrt_b(
    gradient: ArrayLike, a: ArrayLike, b: ArrayLike, axis: int, *, out: Array | None = None
) -> Array:
    """−Σ gradient · a / b² over the other axes."""
    gradient, a, b = floats(gradient, a, b)
    total = axis_mul_wrt_b(gradient, a, axis)
    require_shape(b, total.shape, f"for axis {axis} of shape {a.shape}, b")
    return deliver(elementwise(divisor_gradient, 1.0, total, b), out)


def _map_along_axis(formula: Formula, a: Any, b: Any, axis: int, out: Array | None) -> Array:
    a, b = floats(a, b)
    [axis] = axes_of((axis,), a.shape)
    require_shape(b, (a.shape[axis],), f"for axis {axis} of shape {a.shape}, b")
    return deliver(elementwise(formula, a, b[:, *(None,) * (a.ndim - 1 - axis)]), out)


def _sum_other_axes(formula: Formula, axis: int, *operands: Any) -> Array:
    gradient, *others = floats(*operands)
    [axis] = axes_of((axis,), gradient.shape)
    for other in others:
        require_shape(gradient, other.shape, "the gradient")
    axes = tuple(other for other in range(gradient.ndim) if other != axis)
    total: Array = reduce(np.add, formula, gradient, *others, axis=axes)
    return total
