"""Taking rows, and reversing and joining arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Array
from deeplayer.compiler.ir.graph import ArrayType
from deeplayer.compiler.ir.primitive import primitive
from deeplayer.compiler.ir.primitives.elementwise import evaluate, positions


@primitive(
    lambda source, rows, dtype: ArrayType((len(rows), *source.shape[1:]), dtype), ["source", "rows"]
)
def take_rows(source: Array, rows: Array, dtype: np.dtype[Any]) -> Array:
    """`source[rows]` for rows that the caller vouches for. Any other row is left undefined."""
    return source.take(rows.astype(np.int64).clip(0, len(source) - 1), axis=0).astype(dtype)


def _expand_reverse(x: Array, axis: int) -> Array:
    shape, last = (x.shape[axis],), np.array(x.shape[axis] - 1)
    operands = [last, positions(shape)]
    [rows] = evaluate(np.subtract, operands, shape, np.dtype(np.float32), [last.dtype])
    return take_rows(x.swapaxes(0, axis), rows, x.dtype).swapaxes(0, axis)


@primitive(lambda x, axis: ArrayType(x.shape, x.dtype), ["x"], expansion=_expand_reverse)
def reverse(x: Array, axis: int) -> Array:
    return np.flip(x, axis).copy()


def _infer_joined_type(parts: Sequence[ArrayType], axis: int, dtype: np.dtype[Any]) -> ArrayType:
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return ArrayType(tuple(shape), dtype)


@primitive(_infer_joined_type, ["parts"])
def join(parts: Sequence[Array], axis: int, dtype: np.dtype[Any]) -> Array:
    return np.concatenate(parts, axis).astype(dtype)
