"""The batch normalisation layer."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from deeplayer import kernels
from deeplayer.backend.parameter import Parameter
from deeplayer.backend.validation import checked, checked_rate, whole_number
from deeplayer.kernels.norms.batch import track_batch
from deeplayer.layers.weights import Weights, move_parameters, value_of
from deeplayer_protocols import Array, Preserving, ShapeError, is_recomputing, is_training
from deeplayer_protocols.widths import Layout


class Statistics(NamedTuple):
    """What a forward pass standardised with, and whether it measured them on its batch."""

    mean: Array
    variance: Array
    of_batch: bool


class BatchNorm(Preserving[Weights, Statistics], replayable=True):
    """(x − mean) / √(variance + ε) · weight + bias for each channel of (batch, channels, ...).

    In training, the mean and the variance are the batch's, and `running_mean` and `running_var`
    move `momentum` of the way to them, with the unbiased variance. Otherwise the running ones are
    used. So they are for a batch with one value a channel, which has no spread to measure.

    >>> import deeplayer as dl
    >>> layer = dl.BatchNorm(1)
    >>> with dl.training():
    ...     layer([[10.0], [30.0]]).ravel().round(3), layer.running_mean.value
    (array([-1.,  1.], dtype=float32), array([2.], dtype=float32))
    """

    _input_layout = Layout.ROWS | Layout.CHANNELS_FIRST

    def __init__(
        self, channels: int, eps: float = 1e-5, momentum: float = 0.1, affine: bool = True
    ) -> None:
        self.channels = self.input_width = self.output_width = whole_number(channels, "channels", 1)
        self.eps = checked("eps", eps, positive=True)
        self.momentum, self.affine = checked_rate(momentum, "momentum"), bool(affine)
        self.weight = Parameter(np.ones(channels)) if affine else None
        self.bias = Parameter(np.zeros(channels)) if affine else None
        self.running_mean = Parameter(np.zeros(channels), trainable=False)
        self.running_var = Parameter(np.ones(channels), trainable=False)

    def inspectable_apply(self, x: Array, /) -> tuple[Array, Statistics]:
        x = kernels.convert(x, self.running_mean.dtype)
        if x.shape[1:2] != (self.channels,):
            raise ShapeError(
                f"the input must have shape (batch, {self.channels}, ...), got {x.shape}"
            )
        affine = value_of(self.weight), value_of(self.bias)
        running = self.running_mean.value, self.running_var.value
        if not is_training() or x.size < 2 * self.channels:
            statistics = Statistics(kernels.copy(running[0]), kernels.copy(running[1]), False)
            return kernels.batch_norm(x, *affine, *running, self.eps), statistics
        y, mean, variance, *tracked = track_batch(x, *affine, *running, self.eps, self.momentum)
        if not is_recomputing():
            for old, new in zip(running, tracked, strict=True):
                kernels.assign(old, new)
        return y, Statistics(mean, variance, True)

    def adjustment(self, x: Array, aux: Statistics, gradient: Array, /) -> tuple[Weights, Array]:
        x, (mean, variance, of_batch) = kernels.convert(x, self.running_mean.dtype), aux
        backprop, weight, bias = kernels.batch_norm_gradients(
            gradient, x, value_of(self.weight), mean, variance, self.eps, of_batch
        )
        return {"weight": weight, "bias": bias} if self.affine else {}, backprop

    def move(self, adjustment: Weights, /) -> None:
        move_parameters(self, adjustment)
