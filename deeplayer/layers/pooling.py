"""Pooling layers."""

from __future__ import annotations

from typing import Any, Generic

import numpy as np

from deeplayer import kernels
from deeplayer.backend.arrays import Sequences, Shape
from deeplayer.backend.validation import whole_number
from deeplayer.compiler.ir.window import Axis, Padding, Pair, Window, sides
from deeplayer.kernels.formulas import floats
from deeplayer.layers.conv1d import view_as_images
from deeplayer.layers.padding import PaddingName, resolve_padding, resolve_padding_1d
from deeplayer_protocols import Function, Images, Matrix, ShapeError
from deeplayer_protocols.variables import I
from deeplayer_protocols.widths import Layout


class _Pool(Function[I, I, None], Generic[I]):
    keeps_width = True
    _input_layout, _output_layout = Layout.CHANNELS_FIRST, None
    ceil_mode = False

    def __init__(
        self,
        kernel: Pair,
        stride: Pair | None = None,
        padding: Padding | PaddingName = 0,
        *,
        ceil_mode: bool = False,
    ) -> None:
        self.kernel, self.stride, self.ceil_mode = kernel, stride, bool(ceil_mode)
        self.padding = resolve_padding(padding, kernel, kernel if stride is None else stride)
        _ = self._window  # It validates the settings.

    @property
    def _settings(self) -> tuple[Any, ...]:
        stride = self.kernel if self.stride is None else self.stride
        return self.kernel, stride, *sides(self.padding)

    @property
    def _window(self) -> Window:
        return Window.for_pooling(*self._settings)

    @property
    def _extended_window(self) -> Window:
        """With `ceil_mode`, more padding admits a partial last window that starts in the input."""
        if not self.ceil_mode:
            return self._window
        return Window(
            *(a._replace(after=min(a.after + a.stride, a.kernel) - 1) for a in self._window)
        )

    @property
    def _geometry(self) -> tuple[Any, ...]:
        if not self.ceil_mode:
            return self._settings
        height, width = window = self._extended_window
        return window.kernel, (height.stride, width.stride), *window.padding

    def _average(self, x: Images) -> Images:
        return self._rescale(kernels.avg_pool(x, *self._geometry), np.shape(x))

    def _backprop_average(self, gradient: Images, shape: Shape) -> Images:
        return kernels.avg_pool_wrt_x(self._rescale(gradient, shape), shape, *self._geometry)

    def _rescale(self, means: Images, shape: Shape) -> Images:
        return _rescale_partial_windows(means, self._window, shape) if self.ceil_mode else means


@kernels.kernel
def _rescale_partial_windows(means: Any, window: Window, shape: Shape) -> Images:
    """A window that passes the end of the padding averages only the elements before that end."""

    def compute_factors(axis: Axis, size: int, count: int) -> Any:
        remaining = size + axis.before + axis.after - axis.stride * np.arange(count)
        return axis.kernel / np.clip(remaining, 1, axis.kernel)

    [means] = floats(means)
    factors = np.outer(*map(compute_factors, window, shape[2:], means.shape[2:]))
    rescaled: Images = means * factors.astype(means.dtype)
    return rescaled


class MaxPool2d(_Pool[Images], replayable=True):
    """The largest value in each window. The stride is the kernel unless it is given.

    Padding must be smaller than the kernel, and never wins. Of equal values, the first in row-major
    order takes the gradient. `ceil_mode` keeps a partial last window.

    >>> import deeplayer as dl
    >>> dl.MaxPool2d(2)([[[[1.0, 4.0], [3.0, 2.0]]]])
    array([[[[4.]]]])
    """

    def inspectable_apply(self, x: Images, /) -> tuple[Images, None]:
        return kernels.max_pool(x, *self._geometry), None

    def backprop(self, x: Images, aux: None, gradient: Images, /) -> Images:
        return kernels.max_pool_wrt_x(gradient, x, *self._geometry)


class AvgPool2d(_Pool[Images], replayable=True):
    """The mean of each window, where padding counts as zeros.

    The stride is the kernel unless it is given. `ceil_mode` keeps a partial last window.

    >>> import deeplayer as dl
    >>> dl.AvgPool2d(2)([[[[1.0, 4.0], [3.0, 2.0]]]])
    array([[[[2.5]]]])
    """

    def inspectable_apply(self, x: Images, /) -> tuple[Images, None]:
        return self._average(x), None

    def backprop(self, x: Images, aux: None, gradient: Images, /) -> Images:
        return self._backprop_average(gradient, np.shape(x))


class _Pool1d(_Pool[Sequences]):
    def __init__(
        self,
        kernel: int,
        stride: int | None = None,
        padding: Pair | PaddingName = 0,
        *,
        ceil_mode: bool = False,
    ) -> None:
        kernel = whole_number(kernel, "kernel", 1)
        step = kernel if stride is None else whole_number(stride, "stride", 1)
        padding = resolve_padding_1d(padding, kernel, step)
        super().__init__(kernel, stride, padding, ceil_mode=ceil_mode)

    @property
    def _settings(self) -> tuple[Any, ...]:
        return (1, self.kernel), (1, self.stride or self.kernel), 0, self.padding


def _to_images(x: Sequences) -> Images:
    return view_as_images(floats(x)[0])


class MaxPool1d(_Pool1d, replayable=True):
    """`MaxPool2d` along the last axis of (batch, channels, length). Padding is as in `Conv1d`.

    >>> import deeplayer as dl
    >>> dl.MaxPool1d(2, ceil_mode=True)([[[1.0, 4.0, 3.0]]])
    array([[[4., 3.]]])
    """

    def inspectable_apply(self, x: Sequences, /) -> tuple[Sequences, None]:
        return kernels.max_pool(_to_images(x), *self._geometry)[:, :, 0], None

    def backprop(self, x: Sequences, aux: None, gradient: Sequences, /) -> Sequences:
        return kernels.max_pool_wrt_x(_to_images(gradient), _to_images(x), *self._geometry)[:, :, 0]


class AvgPool1d(_Pool1d, replayable=True):
    """`AvgPool2d` along the last axis of (batch, channels, length). Padding is as in `Conv1d`.

    >>> import deeplayer as dl
    >>> dl.AvgPool1d(2, ceil_mode=True)([[[1.0, 4.0, 3.0]]])
    array([[[2.5, 3. ]]])
    """

    def inspectable_apply(self, x: Sequences, /) -> tuple[Sequences, None]:
        return self._average(_to_images(x))[:, :, 0], None

    def backprop(self, x: Sequences, aux: None, gradient: Sequences, /) -> Sequences:
        return self._backprop_average(_to_images(gradient), _to_images(x).shape)[:, :, 0]


class GlobalAvgPool2d(Function[Images, Matrix, None], replayable=True):
    """Each channel's mean, from (batch, channels, height, width) to (batch, channels).

    >>> import deeplayer as dl
    >>> dl.GlobalAvgPool2d()([[[[1.0, 4.0], [3.0, 2.0]]]])
    array([[2.5]])
    """

    keeps_width = True
    _input_layout = Layout.CHANNELS_FIRST

    def inspectable_apply(self, x: Images, /) -> tuple[Matrix, None]:
        if np.ndim(x) != 4:
            raise ShapeError(
                f"images have 4 axes (batch, channels, height, width), got shape {np.shape(x)}"
            )
        return kernels.reduce_mean(x, (2, 3)), None

    def backprop(self, x: Images, aux: None, gradient: Matrix, /) -> Images:
        return kernels.reduce_mean_wrt_x(gradient, np.shape(x), (2, 3))
