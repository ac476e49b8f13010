"""The two-dimensional convolution layer."""

from __future__ import annotations

from typing import Any

import numpy as np

from deeplayer import kernels
from deeplayer.backend.initializers import Initializer
from deeplayer.compiler.ir.window import Padding, Pair, Window, sides
from deeplayer.layers.filters import Filters
from deeplayer.layers.padding import PaddingName, resolve_padding
from deeplayer.layers.weights import Weights, value_of
from deeplayer_protocols import Images


class Conv2d(Filters[Images], replayable=True):
    """A convolution from (batch, inputs, height, width) to (batch, outputs, height′, width′).

    `weight` is (outputs, inputs / groups, *kernel), and starts as `Dense`'s does. Kernel, stride
    and dilation are a number or (h, w). Padding is "same", p, (h, w) or
    ((top, bottom), (left, right)).

    >>> import deeplayer as dl, numpy as np
    >>> dl.Conv2d(3, 8, 3, stride=2, padding=1)(np.ones((5, 3, 32, 32))).shape
    (5, 8, 16, 16)
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: Pair,
        stride: Pair = 1,
        padding: Padding | PaddingName = 0,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        initializer: Initializer | None = None,
    ) -> None:
        super().__init__(inputs, outputs, groups)
        self.kernel, self.stride, self.dilation = kernel, stride, dilation
        self.padding: Padding = resolve_padding(padding, kernel, stride, dilation)
        window = Window.of(kernel, stride, *sides(self.padding), dilation)
        self._draw((outputs, inputs // groups, *window.kernel), bias, initializer)

    @property
    def _geometry(self) -> tuple[Any, ...]:
        return self.stride, *sides(self.padding), self.dilation, self.groups

    def inspectable_apply(self, x: Images, /) -> tuple[Images, None]:
        return kernels.convolution(x, self.weight.value, value_of(self.bias), *self._geometry), None

    def adjustment(self, x: Images, aux: None, gradient: Images, /) -> tuple[Weights, Images]:
        gradient = kernels.convert(gradient, self.weight.dtype)
        backprop = self.backprop(x, aux, gradient)
        weight = kernels.convolution_wrt_weight(gradient, x, self.kernel, *self._geometry)
        return self._with_bias(weight, gradient), backprop

    def backprop(self, x: Images, aux: None, gradient: Images, /) -> Images:
        return kernels.convolution_wrt_x(gradient, self.weight.value, np.shape(x), *self._geometry)
