"""Learned and rotary position embeddings. `offsets`, (batch,), are the first tokens' positions."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from deeplayer.backend.arrays import Array
from deeplayer.backend.errors import BMLSError
from deeplayer.compiler.dispatch import kernel
from deeplayer.kernels.formulas import assign, convert, elementwise, floats
from deeplayer.kernels.indexing import take_valid_rows
from deeplayer.kernels.reductions import reduce_sum, require
from deeplayer.kernels.sequences.scanning import empty, zeros
from deeplayer.kernels.sequences.words import lookup_wrt_table


@kernel
def advance_offsets(offsets: Array | None, lengths: Array | None, batch: int, steps: int) -> Array:
    start = np.zeros(batch, np.int64) if offsets is None else offsets
    ends: Array = elementwise(np.add, start, steps if lengths is None else lengths, dtype=np.int64)
    return ends


@kernel
def add_positions(x: Array, table: Array, lengths: Array | None, offsets: Array | None) -> Array:
    """x[b, t] + table[offsets[b] + t]. The padding is left undefined."""
    batch, steps, size = x.shape
    if lengths is not None or offsets is not None:
        ends = advance_offsets(offsets, lengths, batch, steps)
        require(np.less_equal, ends, len(table), error=partial(_make_length_error, len(table)))
    elif steps > len(table):
        raise _make_length_error(len(table), steps)
    rows = table[:steps]
    if offsets is not None or steps > len(table):
        indices = _list_positions(steps, offsets, len(table))
        rows = take_valid_rows(table, indices.reshape(-1), table.dtype).reshape(
            *indices.shape, size
        )
    result: Array = elementwise(np.add, convert(x, table.dtype), rows)
    return result


@kernel
def add_positions_wrt_table(gradient: Array, length: int, offsets: Array | None) -> Array:
    """The padding of `gradient` must be zero."""
    _, steps, size = gradient.shape
    total = zeros((length, size), gradient.dtype)
    if offsets is None:
        assign(total[:steps], reduce_sum(gradient[:, :length], 0))
    else:
        lookup_wrt_table(gradient, _list_positions(steps, offsets, length), length).add_to(total)
    return total


def _list_positions(steps: int, offsets: Array | None, length: int) -> Array:
    starts = 0 if offsets is None else offsets[:, None]
    indices: Array = elementwise(
        _clip_position, starts, np.arange(steps), length - 1, dtype=np.int64
    )
    return indices


def _clip_position(start: Any, step: Any, last: Any) -> Any:
    return np.minimum(start + step, last)


def _make_length_error(length: int, steps: float) -> BMLSError:
    return BMLSError(f"a sequence has {steps:.0f} tokens, but there are only {length} positions")


class Rotation(NamedTuple):
    """Pair i turns by position · frequencies[i]. It is the features 2i and 2i + 1 if
    `interleaved`, and otherwise i and i + len(frequencies)."""

    frequencies: tuple[float, ...]
    interleaved: bool


@kernel
def rotate(x: Array, rotation: Rotation, offsets: Array | None, inverse: bool = False) -> Array:
    """For (batch, steps, heads, size). Features after the pairs stay. `inverse` is the gradient."""
    [x], count = floats(x), len(rotation.frequencies)
    frequencies = np.array(rotation.frequencies, x.dtype) * (-1 if inverse else 1)
    starts = 0 if offsets is None else offsets[:, None, None, None]
    steps = np.arange(x.shape[1]).reshape(-1, 1, 1)
    cosines, sines = elementwise(_compute_angles, frequencies, steps, starts, dtype=x.dtype)
    halves = slice(0, count), slice(count, 2 * count)
    if rotation.interleaved:
        halves = slice(0, 2 * count, 2), slice(1, 2 * count, 2)
    result = empty(x.shape, x.dtype)
    rotated = elementwise(_rotate_pair, *(x[..., half] for half in halves), cosines, sines)
    for half, values in zip(halves, rotated, strict=True):
        assign(result[..., half], values)
    assign(result[..., 2 * count :], x[..., 2 * count :])
    return result


def _compute_angles(frequency: Any, step: Any, start: Any) -> tuple[Any, Any]:
    angle = frequency * (start + step).astype(frequency.dtype)
    return np.cos(angle), np.sin(angle)


def _rotate_pair(first: Any, second: Any, cosine: Any, sine: Any) -> tuple[Any, Any]:
    return first * cosine - second * sine, second * cosine + first * sine
