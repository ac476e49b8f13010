"""Arithmetic on two arrays of one shape.

Nothing broadcasts here, so a wrong shape is an error. For broadcasting, use `elementwise`.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deeplayer.backend.arrays import Array
from deeplayer.backend.errors import BMLSError
from deeplayer.compiler.dispatch import kernel
from deeplayer.compiler.ir.expressions import Formula, unchanged
from deeplayer.kernels.formulas import deliver, elementwise, floats


@kernel
def add(a: ArrayLike, b: ArrayLike, *, out: Array | None = None) -> Array:
    """a + b.

    >>> from deeplayer import kernels
    >>> kernels.add([1.0, 2.0], [10.0, 20.0])
    array([11., 22.])
    """
    return _map_same_shape(np.add, a, b, out=out)


@kernel
def add_wrt_a(gradient: ArrayLike, *, out: Array | None = None) -> Array:
    """A copy of the gradient."""
    return _map_same_shape(unchanged, gradient, out=out)


@kernel
def add_wrt_b(gradient: ArrayLike, *, out: Array | None = None) -> Array:
    """A copy of the gradient."""
    return _map_same_shape(unchanged, gradient, out=out)


@kernel
def sub(a: ArrayLike, b: ArrayLike, *, out: Array | None = None) -> Array:
    """a − b."""
    return _map_same_shape(np.subtract, a, b, out=out)


@kernel
def sub_wrt_a(gradient: ArrayLike, *, out: Array | None = None) -> Array:
    """A copy of the gradient."""
    return _map_same_shape(unchanged, gradient, out=out)


@kernel
def sub_wrt_b(gradient: ArrayLike, *, out: Array | None = None) -> Array:
    """−gradient."""
    return _map_same_shape(np.negative, gradient, out=out)


@kernel
def mul(a: ArrayLike, b: ArrayLike, *, out: Array | None = None) -> Array:
    """a · b."""
    return _map_same_shape(np.multiply, a, b, out=out)


@kernel
def mul_wrt_a(gradient: ArrayLike, b: ArrayLike, *, out: Array | None = None) -> Array:
    """gradient · b."""
    return _map_same_shape(np.multiply, gradient, b, out=out)


@kernel
def mul_wrt_b(gradient: ArrayLike, a: ArrayLike, *, out: Array | None = None) -> Array:
    """gradient · a."""
    return _map_same_shape(np.multiply, gradient, a, out=out)


@kernel
def div(a: ArrayLike, b: ArrayLike, *, out: Array | None = None) -> Array:
    """a / b. Division by zero gives an infinity or NaN."""
    return _map_same_shape(np.divide, a, b, out=out)


@kernel
def div_wrt_a(gradient: ArrayLike, b: ArrayLike, *, out: Array | None = None) -> Array:
    """gradient / b."""
    return _map_same_shape(np.divide, gradient, b, out=out)


@kernel
def div_wrt_b(
    gradient: ArrayLike, a: ArrayLike, b: ArrayLike, *, out: Array | None = None
) -> Array:
    """−gradient · a / b²."""
    return _map_same_shape(divisor_gradient, gradient, a, b, out=out)


def divisor_gradient(gradient: Any, a: Any, b: Any) -> Any:
    return -gradient * (a / b / b)  # b² could overflow or vanish.


def _map_same_shape(formula: Formula, *operands: Any, out: Array | None) -> Array:
    arrays = floats(*operands)
    if len({x.shape for x in arrays}) > 1:
        shapes = " and ".join(str(x.shape) for x in arrays)
        raise BMLSError(f"the operands must have one shape, got {shapes}")
    return deliver(elementwise(formula, *arrays), out)
