"""Array types, and memory for them."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from deeplayer_protocols import Array as Array
from deeplayer_protocols import Images as Images
from deeplayer_protocols import Matrix as Matrix

Sequences: TypeAlias = np.ndarray[tuple[int, int, int], np.dtype[Any]]  # noqa: UP040
type Shape = tuple[int, ...]

CACHE_LINE = 64
_PAGE_SIZE = 4096
MOST_IDLE_BYTES = 256 << 20
_MOST_OF_A_SIZE = 64


class Bundle:
    """A value with arithmetic of its own that is made of arrays, such as sparse rows.

    It is one leaf to the protocols. Tracing looks inside, at its instance attributes, and rebuilds
    it without calling `__init__`.
    """


def aligned_zeros(shape: Shape, dtype: DTypeLike, alignment: int = CACHE_LINE) -> Array:
    """Zeros that start on a cache line, so that no vector load spans two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + alignment, np.uint8)
    start = -memory.ctypes.data % alignment
    return memory[start : start + size].view(dtype).reshape(shape)


def aligned_copy(array: Array, dtype: DTypeLike) -> Array:
    """A row-major copy that starts on a cache line."""
    copy = aligned_zeros(array.shape, dtype)
    copy[...] = array
    return copy


def is_byte_buffer_view(array: Array) -> bool:
    """Whether `array` has axes and was cut from raw bytes, as weights and their state are."""
    base = array.base
    return (
        bool(array.ndim) and isinstance(base, np.ndarray) and base.dtype == np.uint8 != array.dtype
    )


class Recycler:
    """Hands out aligned bytes, and takes them back once no array refers to them.

    The system's allocator returns large blocks to the kernel, and touching fresh pages on every
    step costs more than most kernels do.
    """

    def __init__(self) -> None:
        self._blocks: dict[int, list[Array]] = {}

    def take(self, size: int) -> Array:
        memory: Array | None = _find_unused_block(self._blocks.get(size, ()))
        if memory is None:
            if self._idle_bytes() > MOST_IDLE_BYTES:
                self._blocks.clear()
            # Large arrays start early in a page. Storing just past that offset would stall loads.
            # Every view of this array refers to it, because its own base is not an array.
            memory = np.frombuffer(aligned_zeros((size,), np.uint8, _PAGE_SIZE).data, np.uint8)
            blocks = self._blocks.setdefault(size, [])
            if size <= MOST_IDLE_BYTES:
                blocks[:] = [*blocks[-_MOST_OF_A_SIZE:], memory]
        return memory

    def _idle_bytes(self) -> int:
        groups = list(self._blocks.items())
        return sum(
            size * len(blocks) for size, blocks in groups if _find_unused_block(blocks) is not None
        )


def _find_unused_block(blocks: Sequence[Any], references: int | None = None) -> Any:
    """The first block that nothing but the list refers to. Another thread that is looking at a
    block, or has just taken it, holds a reference too."""
    for block in blocks:
        if sys.getrefcount(block) == (references or _ALONE):
            return block
    return None


# The interpreter's own references differ between its versions, so they are counted once.
_ALONE = next(n for n in range(1, 9) if _find_unused_block([object()], n) is not None)
