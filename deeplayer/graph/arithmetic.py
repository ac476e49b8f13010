"""The layers behind minnn's functions. Their derivatives are the kernels'.

A kernel is traced once for each shape, and each sentence has a shape of its own. So sums and
element-wise work see their arrays padded to a power of two.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from deeplayer import kernels
from deeplayer.backend.arrays import Array
from deeplayer.backend.devices import move_to_same_device
from deeplayer.backend.validation import axes_of
from deeplayer.compiler.ir.inputs import as_array
from deeplayer.kernels.sequences.ragged import Ragged
from deeplayer.kernels.sequences.rows import with_capacity
from deeplayer.kernels.sequences.words import Pooling
from deeplayer.losses.cross_entropy import CrossEntropy
from deeplayer_protocols import Function, ShapeError


def _pad_to_capacity(rows: Array) -> Array:
    capacity = 1 << max(len(rows) - 1, 0).bit_length()
    return rows if len(rows) == capacity else with_capacity(rows, capacity)


class Flat(Function[Array, Array, Any]):
    """An element-wise layer, on the elements in one padded row."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner

    def inspectable_apply(self, x: Array, /) -> tuple[Array, Any]:
        row = _pad_to_capacity(x.reshape(-1))
        y, aux = self.inner.inspectable_apply(row)
        return y[: x.size].reshape(x.shape), (row, aux)

    def backprop(self, x: Array, aux: Any, gradient: Array, /) -> Array:
        slope: Array = self.inner.backprop(*aux, _pad_to_capacity(gradient.reshape(-1)))
        return slope[: x.size].reshape(x.shape)


class Reduce(Function[Array, Array, Ragged]):
    """`SequencePool` of the one sequence that lies along `axis`, or of all the elements."""

    def __init__(self, mode: Pooling, axis: int | None) -> None:
        self.mode, self.axis = mode, axis

    def _along(self, x: Array) -> Array:
        if self.axis is None:
            return x.reshape(-1)
        return x if self.axis == 0 and x.ndim else np.moveaxis(x, axes_of(self.axis, x.shape), 0)

    def inspectable_apply(self, x: Array, /) -> tuple[Array, Ragged]:
        tokens = self._along(x)
        sequence = Ragged.of(_pad_to_capacity(tokens), _make_lengths(len(tokens)), len(tokens))
        return kernels.sequence_pool(sequence, self.mode)[0, ...], sequence

    def backprop(self, x: Array, sequence: Ragged, gradient: Array, /) -> Array:
        tokens: Any = kernels.sequence_pool_wrt_x(gradient[None], sequence, self.mode)
        slope: Array = tokens.buffer[: sequence.longest]
        return np.moveaxis(slope, 0, self.axis) if self.axis else slope.reshape(x.shape)


@functools.lru_cache(1024)
def _make_lengths(length: int) -> Array:
    return as_array([length])


class LogLoss(Function[Array, Array, Array]):
    """`CrossEntropy` of each row on its own."""

    def __init__(self, tags: Any) -> None:
        self.mean = CrossEntropy(tags, axis=-1)

    def inspectable_apply(self, scores: Array, /) -> tuple[Array, Array]:
        tags = self.mean.labels
        if tags.shape != scores.shape[:-1]:
            raise ShapeError(
                f"scores of shape {scores.shape} need one tag for each row, got shape {tags.shape}"
            )
        loss, derivative = self.mean.inspectable_apply(scores)
        if not tags.ndim:
            value = np.array(loss, derivative.dtype)
            return value if type(scores) is np.ndarray else move_to_same_device(
                value, scores
            ), derivative
        logs = np.take_along_axis(kernels.log_softmax(scores), tags.astype(int)[..., None], -1)
        return -logs[..., 0], derivative * tags.size

    def backprop(self, scores: Array, derivative: Array, gradient: Array, /) -> Array:
        slope: Array = derivative * (gradient[..., None] if gradient.ndim else gradient)
        return slope
