"""The upsampling layer."""

from __future__ import annotations

import math
from itertools import chain
from typing import Any, Literal

import numpy as np

from deeplayer.backend.validation import whole_number
from deeplayer.layers.preserving import WidthPreservingDerived
from deeplayer_protocols import Array, LayerError, ShapeError
from deeplayer_protocols.widths import Layout

_MODES = "nearest", "linear", "bilinear", "trilinear"


class Upsample(WidthPreservingDerived[Any]):
    """Makes each axis after (batch, channels) `scale` times as long; a tuple has one for each.

    "nearest" repeats each element. "linear", "bilinear" and "trilinear" all interpolate along
    every such axis between the elements' centres, as PyTorch does with `align_corners=False`.

    >>> import deeplayer as dl
    >>> dl.Upsample(2)([[[0.0, 4.0]]]), dl.Upsample(2, "linear")([[[0.0, 4.0]]])
    (array([[[0., 0., 4., 4.]]]), array([[[0., 1., 3., 4.]]]))
    """

    _input_layout = Layout.CHANNELS_FIRST

    def __init__(
        self,
        scale: int | tuple[int, ...],
        mode: Literal["nearest", "linear", "bilinear", "trilinear"] = "nearest",
    ) -> None:
        if mode not in _MODES:
            raise LayerError(f"mode must be one of {_MODES}, got {mode!r}")
        scales = tuple(whole_number(n, "scale", 1) for n in np.atleast_1d(scale).tolist())
        self.scale, self.mode = scales if np.ndim(scale) else scales[0], mode

    def forward(self, x: Array, /) -> Array:
        scales: Any = list_scales(self.scale, x.shape)
        if self.mode == "nearest":
            spread = x[:, :, *[slice(None), None] * len(scales)]
            pairs = list(zip(x.shape[2:], scales, strict=True))
            repeated = np.broadcast_to(spread, (*x.shape[:2], *chain(*pairs))).copy()
            return repeated.reshape(*x.shape[:2], *map(math.prod, pairs))
        x = x if x.dtype.kind == "f" else x * 1.0
        for axis, scale in reversed(list(enumerate(scales, 2))):
            x = _interpolate(x, scale, axis) if scale > 1 else x
        return x


def list_scales(scale: int | tuple[int, ...], shape: tuple[Any, ...]) -> tuple[int, ...]:
    """One scale for each axis of `shape` after the batch and the channels."""
    scales = scale if isinstance(scale, tuple) else (scale,) * max(len(shape) - 2, 1)
    if len(scales) != len(shape) - 2:
        raise ShapeError(
            f"scale={scale} needs the batch, the channels and {len(scales)} more axes, "
            f"got shape {shape}"
        )
    return scales


def _interpolate(x: Array, scale: int, axis: int) -> Array:
    """Each result mixes an element with one neighbour, so a NaN or an infinity stays local."""
    leading = (slice(None),) * axis
    first, last = x[*leading, :1], x[*leading, -1:]
    padded = np.concatenate([first, x, last], axis)
    size = x.shape[axis]
    previous, nearest, following = (padded[*leading, i : i + size, None] for i in range(3))
    offsets = ((np.arange(scale) + 0.5) / scale - 0.5).reshape(-1, *[1] * (x.ndim - axis - 1))
    neighbour = np.where(offsets < 0, previous, np.where(offsets > 0, following, 0))
    weights = abs(offsets).astype(x.dtype)
    mixed: Array = (1 - weights) * nearest + weights * neighbour
    return mixed.reshape(*x.shape[:axis], size * scale, *x.shape[axis + 1 :])
