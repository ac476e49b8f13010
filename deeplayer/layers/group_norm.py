"""The group normalisation layer."""

from __future__ import annotations

from typing import Any

import numpy as np

from deeplayer.backend.parameter import Parameter
from deeplayer.backend.validation import checked, whole_number
from deeplayer.derivatives.transforms import stop_gradient
from deeplayer.layers.preserving import PreservingDerived
from deeplayer_protocols import Array, ShapeError
from deeplayer_protocols.widths import Layout


class GroupNorm(PreservingDerived):
    """(x − mean) / √(variance + ε) · weight + bias on (batch, channels, ...) (Wu and He, 2018).

    The statistics are each example's own, over each of `groups` runs of consecutive channels.

    >>> import deeplayer as dl
    >>> dl.GroupNorm(2, 4)([[1.0, 3.0, 50.0, 10.0]]).round(3)
    array([[-1.,  1.,  1., -1.]], dtype=float32)
    """

    _input_layout = Layout.ROWS | Layout.CHANNELS_FIRST

    def __init__(self, groups: int, channels: int, eps: float = 1e-5, affine: bool = True) -> None:
        self.groups = whole_number(groups, "groups", 1)
        self.channels = self.input_width = self.output_width = whole_number(channels, "channels", 1)
        if channels % groups:
            raise ShapeError(f"{channels} channels do not divide into {groups} groups")
        self.eps, self.affine = checked("eps", eps, positive=True), bool(affine)
        self.weight = Parameter(np.ones(channels)) if affine else None
        self.bias = Parameter(np.zeros(channels)) if affine else None

    def forward(self, x: Array, /) -> Array:
        if x.shape[1:2] != (self.channels,):
            raise ShapeError(
                f"the input must have shape (batch, {self.channels}, ...), got {x.shape}"
            )
        pixel_axes, channel_shape = tuple(range(2, x.ndim)), (-1, *[1] * (x.ndim - 2))

        def average_groups(values: Array) -> Array:
            """The mean of each channel's group, shaped to broadcast against `x`."""
            size = self.channels // self.groups
            means = values.mean(pixel_axes).reshape(len(x), self.groups, size).mean(2)
            repeated: Array = np.repeat(means, size, 1).reshape(*x.shape[:2], *channel_shape[1:])
            return repeated

        # Any centre gives the same result. An eighth's mean is near enough to avoid cancellation.
        sample = x[:, :, : -(-x.shape[2] // 8)] if pixel_axes else x
        deviation = x - stop_gradient(average_groups(sample))
        mean = average_groups(deviation)
        variance = np.maximum(average_groups(deviation * deviation) - mean * mean, 0)
        padded_variance = variance + self.eps
        scale: Any = 1 / np.sqrt(padded_variance)
        bias: Any = 0
        if self.weight is not None and self.bias is not None:
            weight, bias = (p.value.reshape(channel_shape) for p in (self.weight, self.bias))
            scale = scale * weight
        y: Array = deviation * scale + (bias - mean * scale)
        return y
