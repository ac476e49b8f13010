"""The transposed convolution layer."""

from __future__ import annotations

from typing import Any

import numpy as np

from deeplayer import kernels
from deeplayer.backend.arrays import Images, Shape
from deeplayer.backend.initializers import Initializer
from deeplayer.compiler.ir.window import Padding, Pair, Window, pair, sides
from deeplayer.layers.filters import Filters
from deeplayer.layers.weights import Weights
from deeplayer_protocols import ShapeError


class ConvTranspose2d(Filters[Images], replayable=True):
    """`Conv2d` run backwards, which makes images larger: each pixel adds a weighted patch.

    `weight` is (inputs, outputs / groups, *kernel). A side of n pixels becomes
    (n − 1) · stride + (kernel − 1) · dilation + 1 − before − after + output_padding.
    `output_padding`, less than the stride, picks among the sizes that `Conv2d` would map to n.

    >>> import deeplayer as dl, numpy as np
    >>> layer = dl.ConvTranspose2d(8, 3, 3, stride=2, padding=1, output_padding=1)
    >>> layer(np.ones((5, 8, 7, 7))).shape
    (5, 3, 14, 14)
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: Pair,
        stride: Pair = 1,
        padding: Padding = 0,
        output_padding: Pair = 0,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        initializer: Initializer | None = None,
    ) -> None:
        super().__init__(inputs, outputs, groups)
        self.kernel, self.stride, self.padding, self.dilation = kernel, stride, padding, dilation
        self.output_padding = pair(output_padding, "output_padding", 0)
        window = self._window
        if any(n >= axis.stride for n, axis in zip(self.output_padding, window, strict=True)):
            raise ShapeError(f"output_padding {output_padding} must be under the stride {stride}")
        self._draw((inputs, outputs // groups, *window.kernel), bias, initializer)

    @property
    def _geometry(self) -> tuple[Any, ...]:
        return self.stride, *sides(self.padding), self.dilation, self.groups

    @property
    def _window(self) -> Window:
        return Window.of(self.kernel, *self._geometry[:-1])

    def _output_shape(self, shape: Shape) -> Shape:
        if len(shape) != 4 or shape[1] != self.inputs:
            raise ShapeError(
                f"the input must have shape (batch, {self.inputs}, height, width), got {shape}"
            )
        sizes = [
            (n - 1) * axis.stride + axis.reach - axis.before - axis.after + extra
            for n, axis, extra in zip(shape[2:], self._window, self.output_padding, strict=True)
        ]
        if min(*sizes, *shape[2:]) < 1:
            raise ShapeError(f"padding {self.padding} leaves nothing of images of shape {shape}")
        return (shape[0], self.outputs, *sizes)

    def inspectable_apply(self, x: Images, /) -> tuple[Images, None]:
        shape = self._output_shape(np.shape(x))
        y = kernels.convolution_wrt_x(x, self.weight.value, shape, *self._geometry)
        return y if self.bias is None else kernels.axis_add(y, self.bias.value, 1), None

    def adjustment(self, x: Images, aux: None, gradient: Images, /) -> tuple[Weights, Images]:
        x, gradient = (kernels.convert(array, self.weight.dtype) for array in (x, gradient))
        weight = kernels.convolution_wrt_weight(x, gradient, self.kernel, *self._geometry)
        return self._with_bias(weight, gradient), self.backprop(x, aux, gradient)

    def backprop(self, x: Images, aux: None, gradient: Images, /) -> Images:
        return kernels.convolution(gradient, self.weight.value, None, *self._geometry)
