"""A layer that standardises its input with fixed statistics."""

from __future__ import annotations

import math
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from deeplayer.backend.devices import to_host
from deeplayer.backend.parameter import Parameter
from deeplayer.backend.validation import axes_of
from deeplayer.kernels.sequences.ragged import Ragged
from deeplayer.layers.preserving import PreservingDerived
from deeplayer_protocols import Array, LayerError, ShapeError

_CHUNK_SIZE = 2**20  # Elements that `from_data` converts to float64 at a time.


class Standardize(PreservingDerived):
    """(x − mean) / std. Both broadcast against `x`, are saved with the model, and never train.

    >>> import deeplayer as dl
    >>> dl.Standardize.from_data([[10.0, 5.0], [30.0, 5.0]])([[40.0, 5.0]])
    array([[2., 0.]], dtype=float32)
    """

    def __init__(self, mean: ArrayLike, std: ArrayLike) -> None:
        arrays = [np.asarray(to_host(values), np.float64) for values in (mean, std)]
        if arrays[0].shape != arrays[1].shape and arrays[0].ndim and arrays[1].ndim:
            raise ShapeError(f"mean has shape {arrays[0].shape}, but std has {arrays[1].shape}")
        self.mean, self.std = (
            Parameter(np.array(array, ndmin=1), trainable=False)
            for array in np.broadcast_arrays(*arrays)
        )
        stored: Any = np.stack([self.mean.value, self.std.value])
        if not (np.isfinite(stored).all() and stored[1].min() > 0):
            raise LayerError(f"mean must be finite and std positive, got {mean!r} and {std!r}")

    @classmethod
    def from_data(cls, x: Any, axis: int | None = None) -> Self:
        """Measure each index of `axis`, over all the other axes of `x`.

        By default that is the channel axis of images, and otherwise the last axis. A constant
        feature gets a `std` of 1.
        """
        data = np.asarray(to_host(x.values if isinstance(x, Ragged) else x))
        if data.ndim < 2 or not data.size:
            raise ShapeError(f"x must have shape (examples, features, ...), got {data.shape}")
        [axis] = axes_of((1 if data.ndim > 3 else -1) if axis is None else axis, data.shape)
        if axis == 0:
            raise ShapeError(f"axis 0 of shape {data.shape} counts examples, not features")
        others = tuple(index for index in range(data.ndim) if index != axis)
        chunks = np.array_split(data, min(len(data), math.ceil(data.size / _CHUNK_SIZE)))
        count, shape = data.size // data.shape[axis], (-1, *[1] * (data.ndim - axis - 1))
        # Deviations from one example are exactly 0 for a constant feature.
        origin = np.moveaxis(data, axis, -1)[*[0] * len(others)].astype(float).reshape(shape)
        with np.errstate(invalid="ignore"):
            shift = sum((chunk.astype(float) - origin).sum(others) for chunk in chunks) / count
        mean = origin + np.reshape(shift, shape)
        if not np.isfinite(mean).all():
            index = np.isfinite(mean).argmin()
            raise LayerError(f"x must be finite, but index {index} of axis {axis} is not")
        squares = sum(np.square(chunk.astype(float) - mean).sum(others) for chunk in chunks)
        std = np.sqrt(np.reshape(squares, shape) / count)
        return cls(mean, np.where(std > 0, std, 1))

    def forward(self, x: Array, /) -> Array:
        shape = self.mean.shape
        sizes = zip(reversed(shape), reversed(x.shape), strict=False)
        if x.ndim < len(shape) or any(size not in (1, given) for size, given in sizes):
            raise ShapeError(f"mean has shape {shape}, which does not fit an input of {x.shape}")
        y: Array = (x - self.mean.value) / self.std.value
        return y
