"""Memory for a program's results."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Array, Recycler
from deeplayer.compiler.buffers.symbol import Buffer, Symbol

# Below this, NumPy's own allocation is quicker than recycling, and alignment matters little.
_RECYCLED_BYTES = 16 << 10
_recycler = Recycler()


def allocator(buffer: Buffer, plain: Symbol | None) -> Callable[[], Array]:
    """Makes a result's memory: as its one `plain` view, if it has one."""
    size, take = buffer.size, _recycler.take
    if plain is None:
        small = partial(np.empty, math.ceil(size / 8), np.int64)
        return small if size < _RECYCLED_BYTES else partial(take, size)
    shape, dtype = plain.shape, plain.dtype
    order: Any = "C" if plain.is_laid_out(range(plain.ndim)) else "F"
    if size < _RECYCLED_BYTES:
        return partial(np.empty, shape, dtype, order)
    if order == "C":  # This is quicker than the constructor.
        return lambda: take(size).view(dtype).reshape(shape)
    return lambda: np.ndarray(shape, dtype, take(size), 0, None, order)
