"""Layers between images and matrices. With `MatMul` between them they make a convolution."""

from __future__ import annotations

from typing import Any

import numpy as np

from deeplayer import kernels
from deeplayer.backend.validation import whole_number
from deeplayer.compiler.ir.window import Padding, Pair, Window, sides
from deeplayer_protocols import Function, Images, Matrix, ShapeError


class Im2Col(Function[Images, Matrix, None], replayable=True):
    """From (N, C, H, W) to (C·kh·kw, N·oh·ow), with one patch in each column.

    >>> import deeplayer as dl, numpy as np
    >>> dl.Im2Col(3, padding=1)(np.ones((5, 2, 4, 4))).shape
    (18, 80)
    """

    def __init__(
        self, kernel: Pair, stride: Pair = 1, padding: Padding = 0, dilation: Pair = 1
    ) -> None:
        self.kernel, self.stride, self.padding, self.dilation = kernel, stride, padding, dilation
        Window.of(*self._geometry)

    @property
    def _geometry(self) -> tuple[Any, ...]:
        return self.kernel, self.stride, *sides(self.padding), self.dilation

    def inspectable_apply(self, x: Images, /) -> tuple[Matrix, None]:
        return kernels.im2col(x, *self._geometry), None

    def backprop(self, x: Images, aux: None, gradient: Matrix, /) -> Images:
        return kernels.im2col_wrt_x(gradient, np.shape(x), *self._geometry)


class Col2Im(Function[Matrix, Images, None], replayable=True):
    """From (C, N·height·width) to (N, C, height, width). It is not the inverse of `Im2Col`.

    >>> import deeplayer as dl, numpy as np
    >>> dl.Col2Im(4, 4)(np.ones((8, 80))).shape
    (5, 8, 4, 4)
    """

    def __init__(self, height: int, width: int) -> None:
        self.height, self.width = whole_number(height, "height", 1), whole_number(width, "width", 1)

    def inspectable_apply(self, x: Matrix, /) -> tuple[Images, None]:
        shape, area = np.shape(x), self.height * self.width
        if len(shape) != 2 or shape[1] % area:
            raise ShapeError(f"the input must have shape (channels, batch · {area}), got {shape}")
        return kernels.col2im(x, (shape[1] // area, shape[0], self.height, self.width)), None

    def backprop(self, x: Matrix, aux: None, gradient: Images, /) -> Matrix:
        return kernels.col2im_wrt_x(gradient)
