"""Picking rows, and joining and reshaping arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from deeplayer.backend.arrays import Array, Shape
from deeplayer.backend.errors import BMLSError
from deeplayer.backend.validation import axes_of
from deeplayer.compiler.dispatch import kernel
from deeplayer.compiler.ir.inputs import float_type
from deeplayer.compiler.ir.primitives import indexing as primitives
from deeplayer.kernels.formulas import arrays_of, deliver
from deeplayer.kernels.reductions import require

take_valid_rows = primitives.take_rows


def _is_index(x: Any, bound: Any, ignored: Any) -> Any:
    whole = x == np.floor(x) if x.dtype.kind == "f" else True
    return ((x >= 0) & (x < bound) & whole) | (x == ignored)


def require_indices(indices: Array, bound: int, name: str, ignored: int | None = None) -> None:
    """Inside a kernel: every element is a whole number in `range(bound)`, or is `ignored`."""

    def error(value: float) -> BMLSError:
        return BMLSError(f"{name} {value:.15g} is not a whole number from 0 to {bound - 1}")

    require(_is_index, indices, bound, np.nan if ignored is None else ignored, error=error)


@kernel
def take_rows(
    x: ArrayLike, rows: ArrayLike, dtype: DTypeLike | None = None, *, out: Array | None = None
) -> Array:
    """`x[rows]`, converted to `dtype` if that is given.

    >>> from deeplayer import kernels
    >>> kernels.take_rows([[1.0], [2.0]], [1, 1, 0]).ravel()
    array([2., 2., 1.])
    """
    source, indices = arrays_of([x, rows])
    if not source.ndim:
        raise BMLSError("x must have an axis to take rows from, got shape ()")
    require_indices(indices, len(source), "row")
    taken = take_valid_rows(source, indices.reshape(-1), np.dtype(dtype or source.dtype))
    return deliver(taken.reshape(indices.shape + source.shape[1:]), out)


def concatenate(parts: Sequence[ArrayLike], axis: int = 0, *, out: Array | None = None) -> Array:
    """The parts joined along `axis`.

    >>> from deeplayer import kernels
    >>> kernels.concatenate([[[1.0]], [[2.0, 3.0]]], axis=1)
    array([[1., 2., 3.]])
    """
    return _concatenate(axis, *parts) if out is None else _concatenate(axis, *parts, out=out)


@kernel
def _concatenate(axis: int, *parts: ArrayLike, out: Array | None = None) -> Array:
    arrays = arrays_of(parts)
    if not arrays:
        raise BMLSError("there is nothing to concatenate")
    [axis] = axes_of(axis, arrays[0].shape)
    if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in arrays}) > 1:
        raise BMLSError(f"shapes {[x.shape for x in arrays]} may differ only along axis {axis}")
    same = len({x.dtype for x in arrays}) == 1
    return deliver(
        primitives.join(arrays, axis, arrays[0].dtype if same else float_type(*arrays)), out
    )


@kernel
def concatenate_wrt_parts(gradient: ArrayLike, sizes: Sequence[int], axis: int = 0) -> list[Array]:
    """`gradient` cut along `axis` into parts of the given sizes."""
    [whole] = arrays_of([gradient])
    [axis] = axes_of(axis, whole.shape)
    if sum(sizes) != whole.shape[axis] or min(sizes, default=0) < 0:
        raise BMLSError(f"sizes {tuple(sizes)} do not add up to axis {axis} of shape {whole.shape}")
    stops = np.cumsum(sizes).tolist()
    return [
        whole[*(slice(None),) * axis, stop - size : stop]
        for stop, size in zip(stops, sizes, strict=True)
    ]


@kernel
def reshape(x: Array, shape: Shape) -> Array:
    """The same elements in row-major order, in another shape."""
    if math.prod(shape) != x.size or min(shape, default=0) < 0:
        raise BMLSError(f"cannot give shape {x.shape} the shape {tuple(shape)}")
    return x.reshape(shape)
