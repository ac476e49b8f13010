"""Dropout. A key stands for the mask, which is drawn again whenever it is needed."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deeplayer.backend.arrays import Array
from deeplayer.backend.errors import BMLSError
from deeplayer.backend.validation import checked_rate
from deeplayer.compiler.dispatch import kernel
from deeplayer.compiler.ir.inputs import as_array
from deeplayer.kernels.formulas import deliver, elementwise, floats, positions
from deeplayer.kernels.random import bits_at, next_key
from deeplayer.kernels.sequences.ragged import Ragged


def dropout(
    x: ArrayLike, rate: float, key: ArrayLike | None = None, *, out: Array | None = None
) -> Array:
    """Each element times 0 with probability `rate`, and otherwise times 1 / (1 − rate).

    The mask follows from the shape and `key`, a whole number, which is `next_key()` by default.

    >>> from deeplayer import kernels
    >>> sorted(set(kernels.dropout([1.0] * 100, 0.75, key=7).tolist()))
    [0.0, 4.0]
    """
    return _dropout(x, rate, None if key is None else _as_key_array(key), out=out)


def dropout_wrt_x(
    gradient: ArrayLike, rate: float, key: ArrayLike, *, out: Array | None = None
) -> Array:
    """The gradient under the mask that `key` gave the forward pass."""
    return _dropout(gradient, rate, _as_key_array(key), out=out)


def _as_key_array(key: ArrayLike) -> Array:
    """In an array, the key can change from call to call without a new trace."""
    return key if type(key) is np.ndarray else as_array(key, "the key")


@kernel
def _dropout(x: ArrayLike, rate: float, key: Array | None, *, out: Array | None) -> Array:
    [x], rate = floats(x), checked_rate(rate)
    if key is not None and (key.shape or key.dtype.kind not in "iu"):
        raise BMLSError(f"the key is one whole number, got {key.dtype} of shape {key.shape}")
    numbers = (next_key() if key is None else key), *_limit_and_scale(rate)
    return deliver(elementwise(_masked, x, positions(x.shape), *numbers, dtype=x.dtype), out)


@kernel
def ragged_dropout(x: Ragged, rate: float, key: Array) -> Ragged:
    """`dropout` of the values. With the same key, it is also its own gradient."""
    return x.map(_masked, positions(x.buffer.shape), key, *_limit_and_scale(checked_rate(rate)))


def _limit_and_scale(rate: float) -> tuple[int, float]:
    return math.ceil(rate * 2**24), 1 / (1 - rate) if rate < 1 else 0.0


def _masked(x: Any, position: Any, key: Any, limit: Any, scale: Any) -> Any:
    # A product, so that a NaN stays visible even where it is dropped.
    return x * np.where(
        bits_at(key.astype(np.uint64), position) < limit.astype(np.uint64), 0, scale
    )
