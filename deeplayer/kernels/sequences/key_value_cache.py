"""The keys and values of the tokens so far. The capacity is fixed, and the lengths are data, so a
new token needs no new trace."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from deeplayer.backend.arrays import Array
from deeplayer.backend.errors import BMLSError
from deeplayer.compiler.dispatch import kernel
from deeplayer.kernels.formulas import assign, elementwise, positions, update
from deeplayer.kernels.indexing import take_valid_rows
from deeplayer.kernels.reductions import require
from deeplayer.kernels.sequences.scanning import zeros


class KeyValueCache(NamedTuple):
    """`keys` and `values` are (batch, heads, capacity, size), and `lengths` is (batch,)."""

    keys: Array
    values: Array
    lengths: Array


def reserve_cache(cache: KeyValueCache | None, new: Array, capacity: int) -> KeyValueCache:
    """`cache`, or a larger copy, or an empty one. `new` is (batch, steps, heads, size)."""
    if cache is not None and cache.keys.shape[2] >= capacity:
        return cache
    batch, _, heads, size = new.shape
    keys, values = (zeros((batch, heads, capacity, size), new.dtype) for _ in range(2))
    if cache is None:
        return KeyValueCache(keys, values, zeros((batch,), np.dtype(np.int64)))
    for larger, old in zip((keys, values), cache[:2], strict=True):
        assign(larger[:, :, : old.shape[2]], old)
    return KeyValueCache(keys, values, cache.lengths)


def append_tokens(table: Array, offsets: Array, new: Array) -> None:
    """Write (batch, steps, heads, size) into `table`, from each sequence's offset on."""
    capacity, size = table.shape[2:]
    require(np.less_equal, offsets, capacity - new.shape[1], error=_make_capacity_error)
    rows = _locate_tokens(table, offsets, new.shape[1])
    update(_take_new, [table.reshape(-1, size)], new.reshape(len(rows), size), rows=rows)


def take_tokens(table: Array, offsets: Array, steps: int) -> Array:
    """Read what `append_tokens` writes."""
    batch, heads, _, size = table.shape
    rows = take_valid_rows(
        table.reshape(-1, size), _locate_tokens(table, offsets, steps), table.dtype
    )
    return rows.reshape(batch, steps, heads, size)


@kernel
def _locate_tokens(table: Array, offsets: Array, steps: int) -> Array:
    batch, heads, capacity, _ = table.shape
    indices = positions((batch, 1, heads)), positions((steps, 1)), offsets[:, None, None]
    rows: Array = elementwise(_compute_row, *indices, capacity, dtype=np.int64)
    return rows.reshape(batch * steps * heads)


def _compute_row(head: Any, step: Any, offset: Any, capacity: Any) -> Any:
    return head * capacity + offset + step


def _take_new(old: Any, new: Any) -> Any:
    return new


def _make_capacity_error(length: float) -> BMLSError:
    return BMLSError(
        f"the key-value cache is full after {length:.0f} tokens; give StreamingModel a capacity"
    )
