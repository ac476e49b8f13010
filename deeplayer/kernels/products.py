"""Matrix products."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deeplayer.backend.arrays import Array, Shape
from deeplayer.backend.errors import BMLSError
from deeplayer.backend.validation import require_shape
from deeplayer.compiler.dispatch import kernel
from deeplayer.compiler.ir.primitives.products import product as product
from deeplayer.kernels.formulas import convert, deliver, floats
from deeplayer.kernels.reductions import reduce_sum


@kernel
def matmul(a: ArrayLike, b: ArrayLike, *, out: Array | None = None) -> Array:
    """c[i, j] = Σₖ a[i, k] · b[k, j]. Axes before the last two are a batch, and broadcast.

    >>> from deeplayer import kernels
    >>> kernels.matmul([[1.0, 2.0]], [[3.0], [4.0]])
    array([[11.]])
    """
    a, b = floats(a, b)
    _product_shape(a, b)
    return deliver(product(a, b, None, True), out)


@kernel
def matmul_wrt_a(gradient: ArrayLike, b: ArrayLike, *, out: Array | None = None) -> Array:
    """gradient · bᵀ."""
    gradient, b = floats(gradient, b)
    return matmul(gradient, b.mT if b.ndim > 1 else b, out=out)


@kernel
def matmul_wrt_b(gradient: ArrayLike, a: ArrayLike, *, out: Array | None = None) -> Array:
    """aᵀ · gradient."""
    gradient, a = floats(gradient, a)
    return matmul(a.mT if a.ndim > 1 else a, gradient, out=out)


@kernel
def linear(
    x: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None, *, out: Array | None = None
) -> Array:
    """x · weightᵀ + bias, in the weight's dtype.

    Shapes (batch, in), (out, in) and (out,) give (batch, out).
    """
    x, weight = _check_rows(x, weight, 1, "the input")
    if bias is not None:
        bias = convert(bias, weight.dtype)
        require_shape(bias, weight.shape[:1], "the bias")
    return deliver(product(x, weight.T, bias, None, "a"), out)


@kernel
def linear_wrt_x(gradient: ArrayLike, weight: ArrayLike, *, out: Array | None = None) -> Array:
    """gradient · weight."""
    gradient, weight = _check_rows(gradient, weight, 0, "the gradient")
    return deliver(product(gradient, weight, None, None, "a"), out)


@kernel
def linear_wrt_weight(gradient: ArrayLike, x: ArrayLike, *, out: Array | None = None) -> Array:
    """gradientᵀ · x, in the gradient's dtype."""
    [gradient] = floats(gradient)
    x = convert(x, gradient.dtype)
    if x.ndim != 2 or gradient.ndim != 2 or len(x) != len(gradient):
        raise BMLSError(
            f"the gradient and x must have the same rows, got shapes {gradient.shape} and {x.shape}"
        )
    return deliver(product(gradient.T, x, None, True, "b"), out)


@kernel
def linear_wrt_bias(gradient: ArrayLike, *, out: Array | None = None) -> Array:
    """The gradient summed over the batch."""
    return reduce_sum(gradient, 0, out=out)


def _check_rows(rows: Any, weight: Any, axis: int, name: str) -> tuple[Array, Array]:
    [weight] = floats(weight)
    if weight.ndim != 2:
        raise BMLSError(f"the weight must have shape (outputs, inputs), got {weight.shape}")
    if rows.ndim != 2 or rows.shape[1] != weight.shape[axis]:
        raise BMLSError(f"{name} must have shape (batch, {weight.shape[axis]}), got {rows.shape}")
    return convert(rows, weight.dtype), weight


def _product_shape(a: Array, b: Array) -> Shape:
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-2]:
        raise BMLSError(
            f"cannot multiply shapes {a.shape} and {b.shape}; they must be (m, k) and (k, n)"
        )
    try:
        return (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    except ValueError:
        raise BMLSError(f"the batches of shapes {a.shape} and {b.shape} do not broadcast") from None
