"""Arrays in a form that the loops cannot read, converted a few rows at a time."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Array
from deeplayer.compiler.ir.inputs import as_array, is_directly_readable
from deeplayer.training.data.examples import as_examples, is_one_part, take_examples
from deeplayer_protocols import flatten, map_leaves
from deeplayer_protocols.trees import containers

MAX_PART_BYTES = 4 << 20


class Deferred:
    """Stands for `as_array(source)`, which would be a copy: of a big-endian memory map, say."""

    def __init__(self, source: Array, dtype: np.dtype[Any]) -> None:
        self.source, self.shape, self.dtype = source, source.shape, dtype

    def __getitem__(self, rows: slice | Array) -> Array:
        selected: Any = self.source[rows]
        return np.array(selected, self.dtype, order="C")


def as_data(data: Any, name: str) -> Any:
    """`as_examples`, with no copy of an array: it may be large, or a callback may write to it."""

    def is_whole(part: Any) -> bool:
        container = containers[type(part)]
        return not container or is_one_part(part) or any(map(np.isscalar, container.parts(part)))

    def convert_part(part: Any) -> Any:
        if isinstance(part, np.ndarray) and part.ndim and not np.ma.isMA(part):
            dtype = as_array(part[(slice(2),) * part.ndim], name).dtype
            if not is_directly_readable(part):
                return Deferred(part, dtype)
        return as_examples(part, name)

    return map_leaves(convert_part, data, is_leaf=is_whole)


def count_rows_per_part(data: Any) -> int | None:
    """How many rows to convert at a time, or `None` if nothing is deferred."""
    leaves = flatten(data)[0]
    if not any(isinstance(leaf, Deferred) for leaf in leaves):
        return None
    arrays = [leaf for leaf in leaves if isinstance(leaf, Deferred | np.ndarray)]
    return max(1, MAX_PART_BYTES // sum(math.prod(a.shape[1:]) * a.dtype.itemsize for a in arrays))


def gather_rows(data: Any, rows: Array) -> Any:
    """`take_examples`, for data with deferred parts."""
    return map_leaves(
        lambda a: a[rows] if isinstance(a, Deferred) else take_examples(a, rows), data
    )
