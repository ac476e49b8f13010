"""Layers that tell each token its position."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Generic

from deeplayer.backend.arrays import Array
from deeplayer.backend.initializers import Initializer, Normal
from deeplayer.backend.parameter import Parameter
from deeplayer.backend.validation import checked, whole_number
from deeplayer.compiler.ir.inputs import float_type
from deeplayer.kernels.sequences.padding import pad, pad_gradient, unpad
from deeplayer.kernels.sequences.positions import (
    Rotation,
    add_positions,
    add_positions_wrt_table,
    advance_offsets,
    rotate,
)
from deeplayer.layers.chunks import CHUNK
from deeplayer.layers.outliers import SplitAux, adjust_split, apply_split, has_outliers
from deeplayer.layers.per_token import S
from deeplayer.layers.weights import Weights, move_parameters
from deeplayer_protocols import Function, Layer, LayerError, ShapeError
from deeplayer_protocols.widths import Layout


def _take_offsets(padded: Array, lengths: Array | None) -> Array | None:
    """Where each sequence resumes in a stream, which then advances. None at the start."""
    if (chunk := CHUNK.get()) is None:
        return None
    offsets: Array | None = chunk.read_state()
    chunk.write_state(advance_offsets(offsets, lengths, *padded.shape[:2]))
    return offsets


class PositionalEmbedding(Layer[S, S, Weights, Array | None], Generic[S], replayable=True):
    """y[t] = x[t] + weight[t], for (batch, steps, size) or a `Ragged`, of up to `length` steps.

    `weight` is (length, size), and starts normal with standard deviation 0.02.

    >>> import deeplayer as dl, numpy as np
    >>> (dl.Embedding(65, 8) >> dl.PositionalEmbedding(32, 8))(np.zeros((2, 5), int)).shape
    (2, 5, 8)
    """

    _input_layout, _output_layout = Layout.FEATURES_LAST, None

    def __init__(self, length: int, size: int, *, initializer: Initializer | None = None) -> None:
        self.length = whole_number(length, "length", 1)
        self.size = self.input_width = self.output_width = whole_number(size, "size", 1)
        self.weight = Parameter((length, size), initializer or Normal(0.0, 0.02))

    def inspectable_apply(self, x: S, /) -> tuple[S, Array | None]:
        if has_outliers(x):
            return apply_split(self.inspectable_apply, x)
        padded, lengths = pad(x, self.size)
        offsets = _take_offsets(padded, lengths)
        return unpad(add_positions(padded, self.weight.value, lengths, offsets), x), offsets

    def adjustment(self, x: S, offsets: Array | None, gradient: S, /) -> tuple[Weights, S]:
        if isinstance(offsets, SplitAux):
            return adjust_split(self.adjustment, x, offsets, gradient)
        padded = pad_gradient(gradient, x, self.size, self.weight.dtype)
        return {"weight": add_positions_wrt_table(padded, self.length, offsets)}, unpad(padded, x)

    def move(self, adjustment: Weights, /) -> None:
        move_parameters(self, adjustment)


class RotaryEmbedding(Function[S, S, Array | None], Generic[S], replayable=True):
    """Turns pairs of features by an angle that grows with the position (Su et al., 2021).

    It acts on each run of `size` features, a head, of (batch, steps, features) or a `Ragged`. Pair
    i turns by position · base^(−2i / size), or by position · `frequencies[i]`; features past those
    pairs stay. Pair i is features i and i + pairs, as in Llama, or 2i and 2i + 1 if `interleaved`.
    Pass it as `SelfAttention`'s `rotary` to turn queries and keys.

    >>> import deeplayer as dl
    >>> dl.RotaryEmbedding(2)([[[1.0, 0.0], [1.0, 0.0]]]).round(2)
    array([[[1.  , 0.  ],
            [0.54, 0.84]]])
    """

    keeps_width = True
    _input_layout, _output_layout = Layout.FEATURES_LAST, None

    def __init__(
        self,
        size: int,
        base: float = 10000.0,
        *,
        interleaved: bool = False,
        frequencies: Sequence[float] | None = None,
    ) -> None:
        self.size, self.base = whole_number(size, "size", 2), checked("base", base, positive=True)
        self.interleaved = bool(interleaved)
        self.frequencies = None if frequencies is None else tuple(map(float, frequencies))
        if size % 2:
            raise LayerError(f"size must be even, got {size}")
        pairs = self._rotation.frequencies
        if not 0 < len(pairs) <= size // 2 or not all(map(math.isfinite, pairs)):
            raise LayerError(f"frequencies must be 1 to {size // 2} finite numbers, got {pairs}")

    @property
    def _rotation(self) -> Rotation:
        default = (self.base ** (-i / self.size) for i in range(0, self.size, 2))
        return Rotation(
            tuple(default if self.frequencies is None else self.frequencies), self.interleaved
        )

    def inspectable_apply(self, x: S, /) -> tuple[S, Array | None]:
        if has_outliers(x):
            return apply_split(self.inspectable_apply, x)
        padded, lengths = pad(x)
        offsets = _take_offsets(padded, lengths)
        return unpad(self._rotate(padded, offsets, inverse=False), x), offsets

    def backprop(self, x: S, offsets: Array | None, gradient: S, /) -> Any:
        if isinstance(offsets, SplitAux):
            return adjust_split(self.adjustment, x, offsets, gradient)[1]
        like = pad(x)[0]
        padded = pad_gradient(gradient, x, like.shape[2], float_type(like))
        return unpad(self._rotate(padded, offsets, inverse=True), x)

    def _rotate(self, x: Array, offsets: Array | None, inverse: bool) -> Array:
        heads, rest = divmod(x.shape[2], self.size)
        if rest:
            raise ShapeError(f"{x.shape[2]} features do not divide into heads of size {self.size}")
        by_head = x.reshape(*x.shape[:2], heads, self.size)
        return rotate(by_head, self._rotation, offsets, inverse).reshape(x.shape)
