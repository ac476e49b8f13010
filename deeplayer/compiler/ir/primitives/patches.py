"""The plain references' view of a window: every patch of an image, and the way back."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from deeplayer.backend.arrays import Array, Shape
from deeplayer.compiler.ir.window import Window


def patches(x: Array, window: Window, fill: float = 0) -> Array:
    """Shape (batch, channels, kernel height, kernel width, output height, output width)."""
    padded_image = np.pad(x, ((0, 0), (0, 0), *window.padding), constant_values=fill)
    taps = np.stack([padded_image[index] for _, index in _iterate_taps(window, x.shape)], axis=2)
    return taps.reshape(*x.shape[:2], *window.kernel, *taps.shape[3:])


def add_patches(parts: Array, shape: Shape, window: Window) -> Array:
    """The transpose of `patches`: each element goes back to its pixel, and they add up."""
    padded_image = np.pad(np.zeros_like(parts, shape=shape), ((0, 0), (0, 0), *window.padding))
    for tap, index in _iterate_taps(window, shape):
        padded_image[index] += parts[:, :, tap[0], tap[1]]
    top, left = window.height.before, window.width.before
    return padded_image[:, :, top : top + shape[2], left : left + shape[3]].copy()


def _iterate_taps(window: Window, shape: Shape) -> Iterator[tuple[Shape, tuple[slice, ...]]]:
    """Each tap, and the pixels of the padded image that it reads."""
    for tap in np.ndindex(window.kernel):
        spans = [
            slice(t * axis.dilation, t * axis.dilation + (count - 1) * axis.stride + 1, axis.stride)
            for t, axis, count in zip(tap, window, window.outputs(shape), strict=True)
        ]
        yield tap, (slice(None), slice(None), *spans)
