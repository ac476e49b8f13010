"""Rules for convolutions and pooling. The three convolutions are one another's transposes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from deeplayer.compiler.ir.primitives import images
from deeplayer.compiler.ir.window import Window
from deeplayer.derivatives.rules.table import Call, bilinear, define_rules, linear


def _get_geometry(call: Call) -> tuple[Window, int]:
    return call.get("window"), call.get("groups")


@bilinear(images.convolution, bias_shape=(-1, 1, 1))
def _transpose_convolution(call: Call, cotangent: Any, index: int) -> Any:
    if index == 0:
        shape = call.op.inputs[0].shape
        return images.convolution_wrt_x(cotangent, call.inputs[1], shape, *_get_geometry(call))
    if index == 1:
        return images.convolution_wrt_weight(call.inputs[0], cotangent, *_get_geometry(call))
    return cotangent.sum((0, 2, 3))


@bilinear(images.convolution_wrt_x)
def _transpose_convolution_wrt_x(call: Call, cotangent: Any, index: int) -> Any:
    if index == 0:
        return images.convolution(cotangent, call.inputs[1], None, *_get_geometry(call))
    return images.convolution_wrt_weight(cotangent, call.inputs[0], *_get_geometry(call))


@bilinear(images.convolution_wrt_weight)
def _transpose_convolution_wrt_weight(call: Call, cotangent: Any, index: int) -> Any:
    if index == 0:
        shape = call.op.inputs[0].shape
        return images.convolution_wrt_x(call.inputs[1], cotangent, shape, *_get_geometry(call))
    return images.convolution(call.inputs[0], cotangent, None, *_get_geometry(call))


linear(images.scatter)(lambda call, g, index: images.gather(g, call.get("window")))
linear(images.gather)(
    lambda call, g, index: images.scatter(g, call.op.inputs[0].shape, call.get("window"))
)


def _pool_like(x: Any, values: Any, window: Window) -> Any:
    """Each window's mean of `values`; or, given `x`, its value at the first maximum of `x`."""
    if x is None:
        return images.pool(values, window, False)
    tap_count = math.prod(window.kernel)

    def gather_taps(array: Any) -> Any:
        patches = images.gather(array, window)
        return patches.reshape(len(patches), tap_count, *patches.shape[3:])

    candidates = np.where(gather_taps(np.ones_like(x)) == 1, gather_taps(x), -np.inf)
    is_first = candidates.argmax(1, keepdims=True) == np.arange(tap_count).reshape(-1, 1, 1, 1)
    return np.where(is_first, gather_taps(values), 0).sum(1).swapaxes(0, 1)


def _push_forward_pool(call: Call, tangents: Sequence[Any]) -> Any:
    x = call.inputs[0] if call.get("largest") else None
    return _pool_like(x, tangents[0], call.get("window"))


def _transpose_pool(call: Call, cotangent: Any, index: int) -> Any:
    x = call.inputs[0] if call.get("largest") else None
    return images.pool_wrt_x(x, cotangent, call.op.inputs[0].shape, call.get("window"))


def _push_forward_pool_wrt_x(call: Call, tangents: Sequence[Any]) -> Any:
    return None if tangents[-1] is None else call.apply_to([*call.inputs[:-1], tangents[-1]])


def _transpose_pool_wrt_x(call: Call, cotangent: Any, index: int) -> Any:
    if index < len(call.inputs) - 1:
        return None
    return _pool_like(call.inputs[0] if index else None, cotangent, call.get("window"))


define_rules(images.pool, _push_forward_pool, _transpose_pool)
define_rules(images.pool_wrt_x, _push_forward_pool_wrt_x, _transpose_pool_wrt_x)
