"""Max and average pooling. `hpad` and `wpad` are the padding before and after."""

from __future__ import annotations

from numpy.typing import ArrayLike

from deeplayer.backend.arrays import Array, Shape
from deeplayer.backend.validation import require_shape, whole_number
from deeplayer.compiler.dispatch import kernel
from deeplayer.compiler.ir.primitives import images as primitives
from deeplayer.compiler.ir.window import Pair, Window
from deeplayer.kernels.formulas import convert, deliver, floats

_MOST_SUMMED_PIXELS = 1024


@kernel
def max_pool(
    x: ArrayLike,
    kernel: Pair,
    stride: Pair,
    hpad: Pair = 0,
    wpad: Pair = 0,
    *,
    out: Array | None = None,
) -> Array:
    """The largest value in each window. Padding never wins, and NaN always does.

    >>> from deeplayer import kernels
    >>> kernels.max_pool([[[[-3.0, -5.0, -4.0]]]], (1, 2), 1, 0, (1, 1)).ravel()
    array([-3., -3., -4., -4.])
    """
    [x], window = floats(x), Window.for_pooling(kernel, stride, hpad, wpad)
    window.outputs(x.shape)
    return deliver(primitives.pool(x, window, True), out)


@kernel
def max_pool_wrt_x(
    gradient: ArrayLike,
    x: ArrayLike,
    kernel: Pair,
    stride: Pair,
    hpad: Pair = 0,
    wpad: Pair = 0,
    *,
    out: Array | None = None,
) -> Array:
    """Each window's gradient, added to its largest element: the first in row-major order."""
    [x], window = floats(x), Window.for_pooling(kernel, stride, hpad, wpad)
    gradient = convert(gradient, x.dtype)
    require_shape(gradient, (*x.shape[:2], *window.outputs(x.shape)), "the gradient")
    return deliver(primitives.pool_wrt_x(x, gradient, x.shape, window), out)


@kernel
def avg_pool(
    x: ArrayLike,
    kernel: Pair,
    stride: Pair,
    hpad: Pair = 0,
    wpad: Pair = 0,
    *,
    out: Array | None = None,
) -> Array:
    """The mean of each window. Padding counts as zeros.

    >>> from deeplayer import kernels
    >>> kernels.avg_pool([[[[2.0, 4.0]]]], (1, 2), 1, 0, (0, 1)).ravel()
    array([3., 2.])
    """
    [x], window = floats(x), Window.for_pooling(kernel, stride, hpad, wpad)
    window.outputs(x.shape)
    if window.height.kernel * window.width.kernel > _MOST_SUMMED_PIXELS:
        # Rows and then columns, since the error of one running float32 total grows with its length.
        unit = Window.for_pooling(1, 1, 0, 0).height
        x = primitives.pool(x, Window(unit, window.width), False)
        window = Window(window.height, unit)
    return deliver(primitives.pool(x, window, False), out)


@kernel
def avg_pool_wrt_x(
    gradient: ArrayLike,
    shape: Shape,
    kernel: Pair,
    stride: Pair,
    hpad: Pair = 0,
    wpad: Pair = 0,
    *,
    out: Array | None = None,
) -> Array:
    """Each window's gradient, shared equally among its elements, for an x of `shape`."""
    [gradient], window = floats(gradient), Window.for_pooling(kernel, stride, hpad, wpad)
    shape = tuple(whole_number(size, "a size", 0) for size in shape)
    require_shape(gradient, (*shape[:2], *window.outputs(shape)), "the gradient")
    return deliver(primitives.pool_wrt_x(None, gradient, shape, window), out)
