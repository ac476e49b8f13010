"""Between sequences end to end, and the same padded to (batch, steps, ...)."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deeplayer.backend.arrays import Array
from deeplayer.backend.errors import BMLSError
from deeplayer.compiler.dispatch import kernel
from deeplayer.compiler.ir.expressions import unchanged
from deeplayer.compiler.ir.inputs import as_array
from deeplayer.kernels.formulas import elementwise, positions
from deeplayer.kernels.indexing import take_valid_rows
from deeplayer.kernels.reductions import require
from deeplayer.kernels.sequences.rows import Picked, each_row, lay_out


@kernel
def to_padded(buffer: Array, lengths: Array, steps: int) -> Array:
    _require_room(lengths, steps)
    starts, time = lay_out(lengths, len(buffer))[0][:-1, None], positions((1, steps))
    tokens = elementwise(_token_at, starts, time, len(buffer) - 1, dtype=np.int64)
    rows = take_valid_rows(buffer, tokens.reshape(-1), buffer.dtype)
    features = (None,) * (buffer.ndim - 1)
    result: Array = elementwise(
        _mask_padding,
        rows.reshape(len(lengths), steps, *buffer.shape[1:]),
        time[..., *features],
        lengths[:, None, *features],
        dtype=buffer.dtype,
    )
    return result


@kernel
def to_packed(array: ArrayLike, lengths: Array, capacity: int) -> Array:
    padded = as_array(array)
    if padded.ndim < 2 or len(padded) != len(lengths):
        raise BMLSError(f"expected shape ({len(lengths)}, steps, ...), got {padded.shape}")
    batch, steps, *features = padded.shape
    _require_room(lengths, steps)
    offsets, owners = lay_out(lengths, capacity)
    count, token = offsets[-1, ...], positions((capacity,))
    indices = each_row(
        _compute_padded_index, count, token, owners, Picked(offsets, owners), steps, dtype=np.int64
    )
    rows = Picked(padded.reshape(batch * steps, *features), indices)
    buffer: Array = each_row(unchanged, count, rows, dtype=padded.dtype)
    return buffer


def _require_room(lengths: Array, steps: int) -> None:
    require(np.less_equal, lengths, steps, error=partial(too_long, steps))


def too_long(steps: int, length: float) -> BMLSError:
    return BMLSError(f"a sequence of {length:.0f} tokens does not fit in {steps} steps")


def _token_at(start: Any, time: Any, last: Any) -> Any:
    return np.minimum(start + time, last)


def _mask_padding(x: Any, time: Any, length: Any) -> Any:
    return np.where(time < length, x, 0)


def _compute_padded_index(token: Any, owner: Any, start: Any, steps: Any) -> Any:
    return owner * steps + token - start
