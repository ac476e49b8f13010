"""Memory on the GPU: results, and where a program finds each buffer on one run."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Array, Shape
from deeplayer.compiler.buffers.symbol import Buffer, Symbol


def raw(size: int) -> Any:
    return sys.modules["cupy"].empty((size,), np.uint8)


def allocator(buffer: Buffer, plain: Symbol | None) -> Callable[[], Array]:
    """Makes a result's memory: as its one `plain` view, if it has one. CuPy's pool recycles it."""
    if plain is None:
        return partial(raw, buffer.size)
    order = "C" if plain.is_laid_out(range(plain.ndim)) else "F"
    return partial(sys.modules["cupy"].empty, plain.shape, plain.dtype, order)


def view(
    shape: Shape, dtype: Any, memory: Any = None, start: int = 0, strides: Shape | None = None
) -> Any:
    """Like `np.ndarray`, on the memory of a CuPy array."""
    pointer = None if memory is None else memory.data + start
    return sys.modules["cupy"].ndarray(shape, dtype, pointer, strides)


def bytes_of(host: Array, size: int) -> bytes:
    return ctypes.string_at(host.ctypes.data, size)


@dataclass(frozen=True)
class Bases:
    """For each buffer, CuPy's pointer to its start, or its bytes if it is passed by value. The
    elements of a `narrow` buffer take two bytes."""

    pointers: Mapping[Buffer, Any]
    settings: Mapping[Buffer, bytes]
    narrow: Collection[Buffer]

    def array(self, symbol: Symbol, span: int, dtype: np.dtype[Any]) -> Any:
        pointer = self.pointers[symbol.buffer] + symbol.start * dtype.itemsize
        return sys.modules["cupy"].ndarray((span,), dtype, pointer)

    def address(self, symbol: Symbol) -> int:
        itemsize = 2 if symbol.buffer in self.narrow else symbol.dtype.itemsize
        return int(self.pointers[symbol.buffer].ptr + symbol.start * itemsize)

    def setting(self, symbol: Symbol, dtype: np.dtype[Any]) -> Any:
        """A NumPy scalar, which CuPy passes with exactly its own type."""
        with np.errstate(over="ignore"):
            return dtype.type(np.frombuffer(self.settings[symbol.buffer], symbol.dtype)[0])
