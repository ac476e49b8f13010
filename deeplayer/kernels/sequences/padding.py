"""Batches of sequences as (batch, steps, features), each padded with zeros from its length on."""

from __future__ import annotations

from typing import Any

import numpy as np

from deeplayer.backend.arrays import Array
from deeplayer.backend.errors import BMLSError
from deeplayer.backend.validation import require_shape
from deeplayer.compiler.dispatch import kernel
from deeplayer.compiler.ir.inputs import as_array
from deeplayer.kernels.formulas import convert, elementwise, floats, positions
from deeplayer.kernels.reductions import reduce
from deeplayer.kernels.sequences.ragged import Ragged, require_same_lengths


def parse_sequences(x: Any, features: int | None = None) -> Any:
    """`x` as a `Ragged` or an array, of three axes."""
    x = x if isinstance(x, Ragged) else as_array(x)
    if len(x.shape) != 3 or features not in (None, x.shape[2]):
        raise BMLSError(
            f"the input must have shape (batch, steps, {features or 'features'}), got {x.shape}"
        )
    return x


def pad(x: Any, features: int | None = None) -> tuple[Array, Array | None]:
    """`x` as an array of three axes, and its lengths if it is `Ragged`."""
    x = parse_sequences(x, features)
    return (x.padded(), x.lengths) if isinstance(x, Ragged) else (x, None)


def unpad(array: Array, like: Any) -> Any:
    """Undo `pad(like)`, with any features."""
    return like.unpadded(array) if isinstance(like, Ragged) else array


@kernel
def parse_gradient(gradient: Ragged, x: Ragged) -> Ragged:
    """A gradient with the lengths of `x`, and its very steps when padded."""
    if not isinstance(gradient, Ragged):
        raise BMLSError(f"the gradient must be Ragged like the input, got {np.shape(gradient)}")
    require_same_lengths(x.with_buffer(gradient.buffer), gradient)
    return x.with_buffer(gradient.buffer)


def pad_gradient(gradient: Any, x: Any, features: int, dtype: np.dtype[Any]) -> Array:
    """The padded gradient of a result that has the steps of `x`."""
    ragged = isinstance(x, Ragged)
    gradient = parse_gradient(gradient, x) if ragged else as_array(gradient, "the gradient")
    require_shape(gradient, (*np.shape(x)[:2], features), "the gradient")
    return convert(pad(gradient)[0], dtype)


def make_token_mask(lengths: Array | None, batch: int, steps: int) -> Array:
    """For each step of each sequence, whether it lies before the padding."""
    if lengths is None:
        return np.broadcast_to(True, (batch, steps))
    live: Array = elementwise(np.less, np.arange(steps), lengths[:, None], dtype=bool)
    return live


@kernel
def get_tokens(x: Array) -> Array:
    """The first two axes as one."""
    return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])


@kernel
def fill_spare_rows(x: Ragged, with_zeros: bool) -> Array:
    """The buffer with its spare rows set to zero, or else to a real token if there is one."""
    count = reduce(np.add, np.positive, x.lengths, dtype=np.float64)
    row = positions((len(x.buffer),))[:, *(None,) * (x.buffer.ndim - 1)]
    count = elementwise(np.positive, count, dtype=np.int64)
    first = np.zeros((), x.dtype) if with_zeros else x.buffer[:1]
    buffer: Array = elementwise(_fill_spare_row, x.buffer, first, row, count, dtype=x.dtype)
    return buffer


def _fill_spare_row(x: Any, first: Any, row: Any, count: Any) -> Any:
    return np.where(row < count, x, np.where(count > 0, first, 0))


@kernel
def last_step(x: Array, lengths: Array | None, reverse: bool) -> Array:
    """Each sequence's last token, or with `reverse` its first. An empty one gives zeros."""
    [x] = floats(x)
    if lengths is None and x.shape[1]:
        return x[:, 0 if reverse else -1]
    result: Array = reduce(
        np.add, _if_equal, x, *_number_steps(x.shape[1], lengths, reverse), axis=1
    )
    return result


@kernel
def last_step_wrt_x(gradient: Array, x: Array, lengths: Array | None, reverse: bool) -> Array:
    """The gradient at the token that was taken, and zeros elsewhere."""
    gradient = convert(gradient, floats(x)[0].dtype)
    require_shape(gradient, x.shape[::2], "the gradient")
    result: Array = elementwise(
        _if_equal, gradient[:, None], *_number_steps(x.shape[1], lengths, reverse)
    )
    return result


def _number_steps(steps: int, lengths: Array | None, reverse: bool) -> tuple[Any, Any]:
    """Each step's number from 1, and the number of the one to take."""
    last = steps if lengths is None else lengths[:, None, None]
    return np.arange(1, steps + 1)[:, None], 1 if reverse else last


def _if_equal(x: Any, step: Any, end: Any) -> Any:
    return np.where(step == end, x, 0)
