"""Two-dimensional convolution, as the field uses the word: the kernel is not flipped."""

from __future__ import annotations

from typing import Any

from numpy.typing import ArrayLike

from deeplayer.backend.arrays import Array, Shape
from deeplayer.backend.errors import BMLSError
from deeplayer.backend.validation import require_shape, whole_number
from deeplayer.compiler.dispatch import kernel
from deeplayer.compiler.ir.primitives import images as primitives
from deeplayer.compiler.ir.window import Pair, Window
from deeplayer.kernels.formulas import convert, deliver, floats
from deeplayer.kernels.reductions import reduce_sum


@kernel
def convolution(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Pair = 1,
    hpad: Pair = 0,
    wpad: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
    *,
    out: Array | None = None,
) -> Array:
    """y[n, o, p, q] = bias[o] + Σ weight[o, c, i, j] · x[n, c, p·s + i·d − top, q·s + j·d − left].

    `weight` is (outputs, channels / groups, height, width), and sets the dtype. `hpad` and `wpad`
    are the zeros before and after.

    >>> from deeplayer import kernels
    >>> kernels.convolution([[[[1.0, 2.0, 3.0]]]], [[[[1.0, 10.0]]]]).ravel()
    array([21., 32.])
    """
    weight, window = _weight_and_window(weight, stride, hpad, wpad, dilation)
    x = convert(x, weight.dtype)
    _output_shape(x.shape, weight.shape, window, groups)
    if bias is not None:
        bias = convert(bias, weight.dtype)
        require_shape(bias, weight.shape[:1], "the bias")
    return deliver(primitives.convolution(x, weight, bias, window, int(groups)), out)


@kernel
def convolution_wrt_x(
    gradient: ArrayLike,
    weight: ArrayLike,
    shape: Shape,
    stride: Pair = 1,
    hpad: Pair = 0,
    wpad: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
    *,
    out: Array | None = None,
) -> Array:
    """The gradient for an x of `shape`. This is also the transposed convolution."""
    weight, window = _weight_and_window(weight, stride, hpad, wpad, dilation)
    gradient = convert(gradient, weight.dtype)
    shape = tuple(whole_number(n, "a size", 0) for n in shape)
    require_shape(gradient, _output_shape(shape, weight.shape, window, groups), "the gradient")
    return deliver(primitives.convolution_wrt_x(gradient, weight, shape, window, int(groups)), out)


@kernel
def convolution_wrt_weight(
    gradient: ArrayLike,
    x: ArrayLike,
    kernel: Pair,
    stride: Pair = 1,
    hpad: Pair = 0,
    wpad: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
    *,
    out: Array | None = None,
) -> Array:
    """The gradient for a weight whose height and width are `kernel`, in the gradient's dtype."""
    [gradient], window = floats(gradient), Window.of(kernel, stride, hpad, wpad, dilation)
    x, groups = convert(x, gradient.dtype), whole_number(groups, "groups", 1)
    if x.ndim != 4 or gradient.ndim != 4:
        raise BMLSError(f"x and the gradient must have 4 axes, got {x.shape} and {gradient.shape}")
    shape = (gradient.shape[1], x.shape[1] // groups, *window.kernel)
    require_shape(gradient, _output_shape(x.shape, shape, window, groups), "the gradient")
    return deliver(primitives.convolution_wrt_weight(x, gradient, window, groups), out)


@kernel
def convolution_wrt_bias(gradient: ArrayLike, *, out: Array | None = None) -> Array:
    """The gradient summed over everything but the channels."""
    return reduce_sum(gradient, (0, 2, 3), out=out)


def _weight_and_window(weight: Any, *geometry: Pair) -> tuple[Array, Window]:
    [array] = floats(weight)
    if array.ndim != 4:
        raise BMLSError(
            f"the weight must have shape (outputs, channels, height, width), got {array.shape}"
        )
    return array, Window.of(array.shape[2:], *geometry)


def _output_shape(images: Shape, weight: Shape, window: Window, groups: int) -> Shape:
    sizes, groups = window.outputs(images), whole_number(groups, "groups", 1)
    if weight[0] % groups:
        raise BMLSError(f"{weight[0]} output channels do not divide into {groups} groups")
    if images[1] != weight[1] * groups:
        raise BMLSError(
            f"the images must have {weight[1] * groups} channels, got {images[1]} in shape {images}"
        )
    return (images[0], weight[0], *sizes)
