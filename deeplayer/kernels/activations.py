"""Activations and their gradients."""

from __future__ import annotations

import functools
from typing import Any

from numpy.typing import ArrayLike

from deeplayer.backend.arrays import Array
from deeplayer.backend.validation import require_shape
from deeplayer.compiler.dispatch import kernel
from deeplayer.compiler.ir.expressions import Formula
from deeplayer.kernels.formulas import convert, elementwise, floats
from deeplayer.kernels.nonlinearities import (
    GELU,
    LEAKY_RELU,
    RELU,
    SELU,
    SIGMOID,
    SILU,
    SOFTPLUS,
    TANH,
    Activation,
)


@kernel
def activate(
    function: Formula, x: ArrayLike, *constants: ArrayLike, out: Array | None = None
) -> Array:
    """`function(x, *constants)`, on floats."""
    [x] = floats(x)
    result: Array = elementwise(function, x, *(convert(c, x.dtype) for c in constants), out=out)
    return result


@kernel
def activate_wrt_x(
    derivative: Formula,
    gradient: ArrayLike,
    x: ArrayLike,
    y: Array,
    *constants: ArrayLike,
    out: Array | None = None,
) -> Array:
    """`gradient * derivative(x, y, *constants)`."""
    x, gradient, *constants = (convert(value, y.dtype) for value in (x, gradient, *constants))  # type: ignore[assignment]
    require_shape(gradient, y.shape, "the gradient")
    result: Array = elementwise(chain_rule(derivative), y, x, gradient, *constants, out=out)
    return result


@functools.lru_cache(256)
def chain_rule(derivative: Formula) -> Formula:
    return lambda y, x, gradient, *constants: gradient * derivative(x, y, *constants)


def _wrt_x(
    rule: Activation,
    gradient: Any,
    x: Any,
    *constants: Any,
    y: Array | None = None,
    out: Array | None,
) -> Array:
    y = activate(rule.function, x, *constants) if y is None else floats(y)[0]
    require_shape(y, x.shape, "y")
    return activate_wrt_x(rule.derivative, gradient, x, y, *constants, out=out)


@kernel
def relu(x: ArrayLike, *, out: Array | None = None) -> Array:
    """max(x, 0)."""
    return activate(RELU.function, x, out=out)


@kernel
def relu_wrt_x(gradient: ArrayLike, x: ArrayLike, *, out: Array | None = None) -> Array:
    """gradient where x > 0, and 0 elsewhere."""
    return _wrt_x(RELU, gradient, x, out=out)


@kernel
def leaky_relu(x: ArrayLike, slope: ArrayLike = 0.01, *, out: Array | None = None) -> Array:
    """x where x > 0, and slope · x elsewhere."""
    return activate(LEAKY_RELU.function, x, slope, out=out)


@kernel
def leaky_relu_wrt_x(
    gradient: ArrayLike, x: ArrayLike, slope: ArrayLike = 0.01, *, out: Array | None = None
) -> Array:
    """gradient where x > 0, and slope · gradient elsewhere."""
    return _wrt_x(LEAKY_RELU, gradient, x, slope, out=out)


@kernel
def selu(x: ArrayLike, *, out: Array | None = None) -> Array:
    """λ x where x > 0, and λ α (eˣ − 1) elsewhere, with λ ≈ 1.0507 and α ≈ 1.6733."""
    return activate(SELU.function, x, out=out)


@kernel
def selu_wrt_x(
    gradient: ArrayLike, x: ArrayLike, *, y: Array | None = None, out: Array | None = None
) -> Array:
    """λ · gradient where x > 0, and λ α eˣ · gradient elsewhere. Pass `y` if it is at hand."""
    return _wrt_x(SELU, gradient, x, y=y, out=out)


@kernel
def sigmoid(x: ArrayLike, *, out: Array | None = None) -> Array:
    """σ(x) = 1 / (1 + e⁻ˣ)."""
    return activate(SIGMOID.function, x, out=out)


@kernel
def sigmoid_wrt_x(
    gradient: ArrayLike, x: ArrayLike, *, y: Array | None = None, out: Array | None = None
) -> Array:
    """σ(x) (1 − σ(x)) · gradient. Pass `y`, the result, if it is at hand."""
    return _wrt_x(SIGMOID, gradient, x, y=y, out=out)


@kernel
def tanh(x: ArrayLike, *, out: Array | None = None) -> Array:
    """The hyperbolic tangent."""
    return activate(TANH.function, x, out=out)


@kernel
def tanh_wrt_x(
    gradient: ArrayLike, x: ArrayLike, *, y: Array | None = None, out: Array | None = None
) -> Array:
    """(1 − tanh² x) · gradient. Pass `y`, the result, if it is at hand."""
    return _wrt_x(TANH, gradient, x, y=y, out=out)


@kernel
def gelu(x: ArrayLike, *, out: Array | None = None) -> Array:
    """x Φ(x), where Φ is the standard normal distribution function."""
    return activate(GELU.function, x, out=out)


@kernel
def gelu_wrt_x(gradient: ArrayLike, x: ArrayLike, *, out: Array | None = None) -> Array:
    """(Φ(x) + x φ(x)) · gradient."""
    return _wrt_x(GELU, gradient, x, out=out)


@kernel
def silu(x: ArrayLike, *, out: Array | None = None) -> Array:
    """x σ(x)."""
    return activate(SILU.function, x, out=out)


@kernel
def silu_wrt_x(gradient: ArrayLike, x: ArrayLike, *, out: Array | None = None) -> Array:
    """σ(x) (1 + x (1 − σ(x))) · gradient."""
    return _wrt_x(SILU, gradient, x, out=out)


@kernel
def softplus(x: ArrayLike, *, out: Array | None = None) -> Array:
    """log(1 + eˣ)."""
    return activate(SOFTPLUS.function, x, out=out)


@kernel
def softplus_wrt_x(gradient: ArrayLike, x: ArrayLike, *, out: Array | None = None) -> Array:
    """σ(x) · gradient."""
    return _wrt_x(SOFTPLUS, gradient, x, out=out)
