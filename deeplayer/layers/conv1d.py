"""The one-dimensional convolution layer."""

from __future__ import annotations

from typing import Any

import numpy as np

from deeplayer import kernels
from deeplayer.backend.arrays import Array, Images, Sequences
from deeplayer.backend.initializers import Initializer
from deeplayer.backend.validation import whole_number
from deeplayer.compiler.ir.window import Pair, pair
from deeplayer.layers.chunks import CHUNK
from deeplayer.layers.filters import Filters
from deeplayer.layers.padding import PaddingName, resolve_padding_1d
from deeplayer.layers.weights import Weights, value_of
from deeplayer_protocols import ShapeError


def view_as_images(x: Array) -> Images:
    """(batch, channels, length) as images that are one pixel high."""
    if x.ndim != 3:
        raise ShapeError(f"sequences have 3 axes (batch, channels, length), got shape {x.shape}")
    return x[:, :, None]


class Conv1d(Filters[Sequences], replayable=True):
    """A convolution from (batch, inputs, length) to (batch, outputs, length′).

    `weight` is (outputs, inputs / groups, kernel). Padding is "same", p or (before, after), so
    (kernel − 1, 0) makes it causal.

    >>> import deeplayer as dl, numpy as np
    >>> dl.Conv1d(3, 8, 5, padding=(4, 0))(np.ones((2, 3, 20))).shape
    (2, 8, 20)
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int,
        stride: int = 1,
        padding: Pair | PaddingName = 0,
        dilation: int = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        initializer: Initializer | None = None,
    ) -> None:
        super().__init__(inputs, outputs, groups)
        self.kernel = whole_number(kernel, "kernel", 1)
        self.stride = whole_number(stride, "stride", 1)
        self.padding = pair(resolve_padding_1d(padding, kernel, stride, dilation), "padding", 0)
        self.dilation = whole_number(dilation, "dilation", 1)
        self._draw((outputs, inputs // groups, kernel), bias, initializer)

    def _rows(self, x: Array) -> Images:
        return view_as_images(kernels.convert(x, self.weight.dtype))

    def _prepare(self, x: Sequences, extended: Array | None) -> tuple[Images, tuple[Any, ...]]:
        """The input and the geometry. In a stream, earlier steps replace the padding."""
        x, padding = (x, self.padding) if extended is None else (extended, 0)
        return self._rows(x), ((1, self.stride), 0, padding, (1, self.dilation), self.groups)

    def _prepend_history(self, x: Sequences) -> Array | None:
        if (chunk := CHUNK.get()) is None or self.kernel == 1:
            return None
        x, history, count = self._rows(x)[:, :, 0], chunk.read_state(), self.padding[0]
        history = np.zeros((*x.shape[:2], count), x.dtype) if history is None else history
        extended = kernels.concatenate([history, x], 2)
        chunk.write_state(kernels.copy(extended[:, :, -count:]))
        return extended

    def inspectable_apply(self, x: Sequences, /) -> tuple[Sequences, Any]:
        extended = self._prepend_history(x)
        (rows, geometry), weight = self._prepare(x, extended), self._rows(self.weight.value)
        return kernels.convolution(rows, weight, value_of(self.bias), *geometry)[:, :, 0], extended

    def adjustment(
        self, x: Sequences, aux: Any, gradient: Sequences, /
    ) -> tuple[Weights, Sequences]:
        (inputs, geometry), rows = self._prepare(x, aux), self._rows(gradient)
        backprop = self.backprop(x, aux, gradient)
        weight = kernels.convolution_wrt_weight(rows, inputs, (1, self.kernel), *geometry)
        return self._with_bias(weight[:, :, 0], rows), backprop

    def backprop(self, x: Sequences, aux: Any, gradient: Sequences, /) -> Sequences:
        inputs, geometry = self._prepare(x, aux)
        operands = self._rows(gradient), self._rows(self.weight.value), inputs.shape
        start = 0 if aux is None else self.padding[0]
        return kernels.convolution_wrt_x(*operands, *geometry)[:, :, 0, start:]
