"""Convolutions, pooling and patches of NCHW images."""

from __future__ import annotations

import math

import numpy as np

from deeplayer.backend.arrays import Array, Shape
from deeplayer.compiler.ir.graph import ArrayType
from deeplayer.compiler.ir.primitive import primitive
from deeplayer.compiler.ir.primitives.patches import add_patches, patches
from deeplayer.compiler.ir.window import Window


def _in_groups(x: Array, axis: int, groups: int) -> Array:
    return x.reshape(*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])


@primitive(
    lambda x, weight, bias, window, groups: ArrayType(
        (len(x), len(weight), *window.outputs(x.shape)), x.dtype
    ),
    ["x", "weight", "bias"],
)
def convolution(x: Array, weight: Array, bias: Array | None, window: Window, groups: int) -> Array:
    parts = _in_groups(patches(x, window), 1, groups)
    y: Array = np.einsum(
        "ngcijpq,gocij->ngopq", parts, _in_groups(weight, 0, groups), optimize=True
    )
    y = y.reshape(len(x), len(weight), *y.shape[3:])
    return y if bias is None else y + bias[:, None, None]


@primitive(
    lambda gradient, weight, shape, *_: ArrayType(tuple(shape), gradient.dtype),
    ["gradient", "weight"],
)
def convolution_wrt_x(
    gradient: Array, weight: Array, shape: Shape, window: Window, groups: int
) -> Array:
    operands = _in_groups(gradient, 1, groups), _in_groups(weight, 0, groups)
    parts = np.einsum("ngopq,gocij->ngcijpq", *operands, optimize=True)
    return add_patches(parts.reshape(*shape[:2], *parts.shape[3:]), shape, window)


@primitive(
    lambda x, gradient, window, groups: ArrayType(
        (gradient.shape[1], x.shape[1] // groups, *window.kernel), x.dtype
    ),
    ["x", "gradient"],
)
def convolution_wrt_weight(x: Array, gradient: Array, window: Window, groups: int) -> Array:
    operands = _in_groups(gradient, 1, groups), _in_groups(patches(x, window), 1, groups)
    result: Array = np.einsum("ngopq,ngcijpq->gocij", *operands, optimize=True)
    return result.reshape(gradient.shape[1], *result.shape[2:])


@primitive(
    lambda x, window, largest: ArrayType((*x.shape[:2], *window.outputs(x.shape)), x.dtype), ["x"]
)
def pool(x: Array, window: Window, largest: bool) -> Array:
    values = patches(x, window, -np.inf if largest else 0)
    pooled: Array = values.max(axis=(2, 3)) if largest else values.mean(axis=(2, 3))
    return pooled


@primitive(
    lambda x, gradient, shape, window: ArrayType(tuple(shape), gradient.dtype), ["x", "gradient"]
)
def pool_wrt_x(x: Array | None, gradient: Array, shape: Shape, window: Window) -> Array:
    taps, spread = math.prod(window.kernel), gradient[:, :, None, None]
    if x is None:
        parts = np.broadcast_to(spread / taps, (*shape[:2], *window.kernel, *gradient.shape[2:]))
        return add_patches(parts, shape, window)
    values, inside = patches(x, window), patches(np.ones_like(x), window) == 1
    best = inside & (
        (values == pool.reference(x, window, True)[:, :, None, None]) | np.isnan(values)
    )
    earlier = best.reshape(*shape[:2], taps, *gradient.shape[2:]).cumsum(axis=2).reshape(best.shape)
    return add_patches(np.where(best & (earlier == 1), spread, 0), shape, window)


@primitive(
    lambda x, window: ArrayType(
        (x.shape[1], *window.kernel, len(x), *window.outputs(x.shape)), x.dtype
    ),
    ["x"],
)
def gather(x: Array, window: Window) -> Array:
    return np.moveaxis(patches(x, window), 0, 3)


@primitive(lambda parts, shape, window: ArrayType(tuple(shape), parts.dtype), ["parts"])
def scatter(parts: Array, shape: Shape, window: Window) -> Array:
    return add_patches(np.moveaxis(parts, 3, 0), shape, window)
