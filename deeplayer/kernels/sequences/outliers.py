"""A batch's few long sequences, taken apart so that the others are not padded to their length."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from deeplayer.backend.arrays import Array
from deeplayer.compiler.dispatch import kernel
from deeplayer.compiler.ir.expressions import unchanged
from deeplayer.compiler.ir.inputs import as_array
from deeplayer.kernels.formulas import elementwise, positions
from deeplayer.kernels.sequences.corpus import gather_tokens
from deeplayer.kernels.sequences.ragged import Ragged
from deeplayer.kernels.sequences.rows import Picked, each_row, lay_out


class _Slots(NamedTuple):
    """Each outlier has a slot. The first `used_count` slots hold the sequences at `rows`.
    `ranks` counts the outliers before each sequence."""

    short_lengths: Array
    is_long: Array
    ranks: Array
    rows: Array
    used_count: Array

    def take_rows(self, values: Array) -> Array:
        """The outliers' rows of `values`, then zeros."""
        taken = each_row(unchanged, self.used_count, Picked(values, self.rows), dtype=values.dtype)
        slots = _align_rows(positions(self.rows.shape), taken)
        result: Array = elementwise(_keep_used, taken, slots, self.used_count, dtype=values.dtype)
        return result


def _assign_slots(x: Ragged) -> _Slots:
    assert x.outliers is not None
    slot_count, threshold = x.outliers
    short_lengths, is_long = elementwise(_classify, x.lengths, threshold, dtype=np.int64)
    ranks, rows = lay_out(is_long, slot_count)
    return _Slots(short_lengths, is_long, ranks, rows, ranks[-1, ...])


def _align_rows(column: Array, like: Array) -> Array:
    return column[:, *(None,) * (like.ndim - 1)]


@kernel
def take_outliers(like: Ragged, x: Any) -> Any:
    """The sequences or rows of `x` at the indices of the outliers of `like`, then empty ones."""
    slots = _assign_slots(like)
    if not isinstance(x, Ragged):
        return slots.take_rows(as_array(x))
    starts, lengths = map(slots.take_rows, (lay_out(x.lengths, len(x.buffer))[0], x.lengths))
    return Ragged.of(gather_tokens(x.buffer, starts, lengths, len(x.buffer)), lengths, x.longest)


@kernel
def split_outliers(x: Ragged) -> tuple[Ragged, Ragged]:
    """The batch with its outliers emptied, and the outliers followed by empty sequences."""
    assert x.outliers is not None
    lengths, capacity = _assign_slots(x).short_lengths, len(x.buffer)
    tokens = gather_tokens(x.buffer, lay_out(x.lengths, capacity)[0], lengths, capacity)
    return Ragged.of(tokens, lengths, x.outliers[1]), take_outliers(x, x)


@kernel
def split_rows(like: Ragged, x: Array) -> tuple[Array, Array]:
    """A row for each sequence of `like`, split as those are. An emptied one's row is zeros."""
    slots = _assign_slots(like)
    short = elementwise(_choose, _align_rows(slots.is_long, x), 0, x, dtype=x.dtype)
    return short, slots.take_rows(x)


@kernel
def merge_rows(like: Ragged, parts: Sequence[Array]) -> Array:
    """Undo `split_rows`."""
    slots, (short, long) = _assign_slots(like), parts
    indices = elementwise(np.minimum, slots.ranks[:-1], len(long) - 1, dtype=np.int64)
    operands = slots.is_long, Picked(long, indices), short
    result: Array = each_row(_choose, np.array(len(short)), *operands, dtype=short.dtype)
    return result


@kernel
def merge_outliers(like: Ragged, parts: Sequence[Ragged]) -> Ragged:
    """Undo `split_outliers(like)`, with any features."""
    (short, long), capacity = parts, len(like.buffer)
    (starts, owners), token = lay_out(like.lengths, capacity), positions((capacity,))
    short_starts, count = lay_out(short.lengths, capacity)[0], starts[-1, ...]
    picked = [Picked(table, owners) for table in (starts, short_starts, short.lengths)]
    is_short, short_row, long_row = each_row(_locate, count, token, *picked, dtype=np.int64)
    rows = Picked(short.buffer, short_row), Picked(long.buffer, long_row)
    return like.with_buffer(each_row(_choose, count, is_short, *rows, dtype=short.dtype))


def _classify(length: Any, threshold: Any) -> tuple[Any, Any]:
    return np.where(length > threshold, 0, length), length > threshold


def _keep_used(x: Any, slot: Any, count: Any) -> Any:
    return np.where(slot < count, x, 0)


def _locate(token: Any, start: Any, short_start: Any, short_length: Any) -> tuple[Any, ...]:
    is_short = short_length > 0
    short_row, long_row = token - start + short_start, token - short_start
    return is_short, np.where(is_short, short_row, 0), np.where(is_short, 0, long_row)


def _choose(condition: Any, x: Any, other: Any) -> Any:
    return np.where(condition > 0, x, other)
