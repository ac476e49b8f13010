"""Images as matrices and back: the parts of a convolution that is one matrix product."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

from deeplayer.backend.arrays import Array, Shape
from deeplayer.backend.errors import BMLSError
from deeplayer.backend.validation import require_shape, whole_number
from deeplayer.compiler.dispatch import kernel
from deeplayer.compiler.ir.primitives import images as primitives
from deeplayer.compiler.ir.window import Pair, Window
from deeplayer.kernels.formulas import deliver, floats


@kernel
def im2col(
    x: ArrayLike,
    kernel: Pair,
    stride: Pair = 1,
    hpad: Pair = 0,
    wpad: Pair = 0,
    dilation: Pair = 1,
    *,
    out: Array | None = None,
) -> Array:
    """A (C·kh·kw) × (N·oh·ow) matrix with one patch of the zero-padded images in each column.

    >>> from deeplayer import kernels
    >>> kernels.im2col([[[[1.0, 2.0, 3.0]]]], (1, 2)).tolist()
    [[1.0, 2.0], [2.0, 3.0]]
    """
    [x], window = floats(x), Window.of(kernel, stride, hpad, wpad, dilation)
    axes = _patch_axes(x.shape, window)
    return deliver(primitives.gather(x, window).reshape(_as_matrix(axes)), out)


@kernel
def im2col_wrt_x(
    gradient: ArrayLike,
    shape: Shape,
    kernel: Pair,
    stride: Pair = 1,
    hpad: Pair = 0,
    wpad: Pair = 0,
    dilation: Pair = 1,
    *,
    out: Array | None = None,
) -> Array:
    """Each element of the matrix added to the pixel that it came from, for an x of `shape`."""
    [gradient], window = floats(gradient), Window.of(kernel, stride, hpad, wpad, dilation)
    shape = _image_shape(shape)
    axes = _patch_axes(shape, window)
    require_shape(gradient, _as_matrix(axes), "the gradient")
    return deliver(primitives.scatter(gradient.reshape(axes), shape, window), out)


@kernel
def col2im(x: ArrayLike, shape: Shape, *, out: Array | None = None) -> Array:
    """A C × (N·H·W) matrix rearranged into images of `shape`. It is not `im2col`'s gradient.

    >>> from deeplayer import kernels
    >>> kernels.col2im([[1.0, 2.0], [3.0, 4.0]], (2, 2, 1, 1)).ravel()
    array([1., 3., 2., 4.])
    """
    [x], (batch, channels, height, width) = floats(x), _image_shape(shape)
    require_shape(x, (channels, batch * height * width), f"for images of shape {shape}, the matrix")
    return deliver(x.reshape(channels, batch, height, width).swapaxes(0, 1), out)


@kernel
def col2im_wrt_x(gradient: ArrayLike, *, out: Array | None = None) -> Array:
    """Images rearranged into a C × (N·H·W) matrix."""
    [gradient] = floats(gradient)
    batch, channels, height, width = _image_shape(gradient.shape)
    return deliver(gradient.swapaxes(0, 1).reshape(channels, batch * height * width), out)


def _image_shape(shape: Shape) -> Shape:
    if np.ndim(shape) != 1 or len(shape) != 4:
        raise BMLSError(f"images have 4 axes (batch, channels, height, width), got shape {shape}")
    return tuple(whole_number(size, "a size", 0) for size in shape)


def _patch_axes(shape: Shape, window: Window) -> Shape:
    sizes = window.outputs(shape)
    return (shape[1], *window.kernel, shape[0], *sizes)


def _as_matrix(axes: Shape) -> Shape:
    return math.prod(axes[:3]), math.prod(axes[3:])
