"""Layers that vary each image at random during training."""

from __future__ import annotations

from typing import Any

import numpy as np

from deeplayer import kernels
from deeplayer.backend.validation import axes_of, checked_rate
from deeplayer.compiler.ir.window import Padding, Pair, pair, sides
from deeplayer.layers.preserving import PreservingDerived, WidthPreservingDerived
from deeplayer_protocols import Array, Images, ShapeError, is_training
from deeplayer_protocols.widths import Layout


def _draw_uniform(x: Array, count: int) -> Array:
    """`count` numbers in [0, 1) for each example of `x`, whichever rank holds that example."""
    key, indices = kernels.next_key(count), kernels.positions((len(x), count))
    zeros = np.zeros_like(x, np.float32, shape=())  # It selects the device.
    numbers: Array = kernels.elementwise(_add_uniform, zeros, key, indices, dtype=np.float32)
    return numbers


def _add_uniform(zero: Any, key: Any, index: Any) -> Any:
    return zero + kernels.uniform_at(key, index)


class RandomFlip(PreservingDerived):
    """In training, reverses each example along `axis` with `probability`: by default, it mirrors
    half of the images. Otherwise it changes nothing.

    >>> import deeplayer as dl
    >>> with dl.training():
    ...     dl.RandomFlip(probability=1)([[1.0, 2.0, 3.0]])
    array([[3., 2., 1.]])
    """

    def __init__(self, probability: float = 0.5, axis: int = -1) -> None:
        self.probability, self.axis = checked_rate(probability, "probability"), axis

    def forward(self, x: Array, /) -> Array:
        if axes_of(self.axis, x.shape) == (0,):
            raise ShapeError(f"axis={self.axis} is the batch axis of shape {x.shape}")
        if not is_training():
            return x
        is_flipped = _draw_uniform(x, 1).reshape(len(x), *[1] * (x.ndim - 1)) < self.probability
        return np.where(is_flipped, np.flip(x, self.axis), x)


class RandomCrop(WidthPreservingDerived[Images]):
    """Pads images with zeros, and crops each to `size`: at its own random offset in training, and
    otherwise at the centre. `size` is a number or (h, w), and `padding` is as for `Conv2d`.

    >>> import deeplayer as dl, numpy as np
    >>> with dl.training():
    ...     dl.RandomCrop(32, padding=4)(np.ones((5, 3, 32, 32))).shape
    (5, 3, 32, 32)
    """

    _input_layout = Layout.CHANNELS_FIRST

    def __init__(self, size: Pair, padding: Padding = 0) -> None:
        pair(size, "size", 1), sides(padding)
        self.size, self.padding = size, padding

    def forward(self, x: Images, /) -> Images:
        if x.ndim != 4:
            raise ShapeError(
                f"images have 4 axes (batch, channels, height, width), got shape {x.shape}"
            )
        (height, width), (vertical, horizontal) = pair(self.size, "size", 1), sides(self.padding)
        last_top = x.shape[2] + sum(vertical) - height
        last_left = x.shape[3] + sum(horizontal) - width
        if min(last_top, last_left) < 0:
            raise ShapeError(
                f"size={self.size} does not fit images of size {x.shape[2:]} "
                f"with padding={self.padding}"
            )
        if not is_training():
            padded = np.pad(x, ((0, 0), (0, 0), vertical, horizontal))
            return padded[..., last_top // 2 :, last_left // 2 :][..., :height, :width]
        numbers, examples = _draw_uniform(x, 2), np.arange(len(x))[:, None, None]
        tops = (numbers[:, :1] * (last_top + 1)).astype(np.int64) - vertical[0]
        lefts = (numbers[:, 1:] * (last_left + 1)).astype(np.int64) - horizontal[0]
        rows, columns = (tops + np.arange(height))[:, :, None], (lefts + np.arange(width))[:, None]
        inner_rows, inner_columns = rows.clip(0, x.shape[2] - 1), columns.clip(0, x.shape[3] - 1)
        # Index arrays that a slice separates come first, which gives NHWC.
        pixels = x[examples, :, inner_rows, inner_columns].transpose(0, 3, 1, 2)
        is_inside = (rows == inner_rows) & (columns == inner_columns)
        return np.where(is_inside[:, None], pixels, np.zeros((), x.dtype))
