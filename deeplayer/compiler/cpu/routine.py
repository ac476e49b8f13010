"""A routine is one thread's loop over one block. A `Call` gives it a table of blocks."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from deeplayer.compiler.buffers.nodes import Access, Column
from deeplayer.compiler.cpu.llvm.code import Code
from deeplayer.compiler.cpu.llvm.compiler import address_of
from deeplayer.compiler.cpu.llvm.pointer import Pointer
from deeplayer.compiler.cpu.llvm.target import CHECK_BOUNDS, lanes_of
from deeplayer.compiler.cpu.llvm.value import INT64, Value, llvm_type

# What a call's header says of each pointer: which base address it counts from, how far apart the
# threads' own copies lie, and its buffer's limits.
HEADER = SLOT, PRIVATE, LOW, HIGH = range(4)


class Routine(Code):
    """The code of a routine, with its task's pointers and integers by name."""

    def __init__(
        self, real: np.dtype[Any], pointers: Mapping[str, np.dtype[Any]], integers: tuple[str, ...]
    ) -> None:
        super().__init__(4, real)
        self.lanes = lanes_of(real)
        self._integer_count = len(integers)
        row = Pointer.at(self.arguments[2])
        self.integers = {name: row[index] for index, name in enumerate(integers)}
        self.pointers = {
            name: self.get_pointer(index, dtype)
            for index, (name, dtype) in enumerate(pointers.items())
        }

    def get_pointer(self, index: Value | int, dtype: np.dtype[Any] = INT64) -> Pointer:
        bases, header, row = map(Pointer.at, self.arguments[:3])
        entry = header + len(HEADER) * index
        base = bases[entry[SLOT]] + self.arguments[3] * entry[PRIVATE]
        limits = (base + entry[LOW], base + entry[HIGH]) if CHECK_BOUNDS else None
        return replace(Pointer.at(base + row[self._integer_count + index], dtype), limits=limits)

    def bind(self, pointers: Mapping[str, Pointer], integers: Mapping[str, Any]) -> Routine:
        """The same code with these arguments added or replaced, for inlining another routine."""
        inlined = copy.copy(self)
        inlined.pointers = self.pointers | dict(pointers)
        inlined.integers = self.integers | {name: self.value(x) for name, x in integers.items()}
        return inlined

    def scratch(self, size: int, dtype: np.dtype[Any] | None = None) -> Pointer:
        """Room on the stack for `size` elements, aligned to a cache line."""
        dtype = self.real if dtype is None else dtype
        room = Pointer(
            self.arguments[0], self.allocate(f"[{size} x {llvm_type(dtype)}], align 64"), dtype
        )
        return replace(room, limits=(room.address, (room + size).address)) if CHECK_BOUNDS else room

    def working(self, value: Value) -> Value:
        """`value` as a formula sees it."""
        return value.astype(self.real) if value.dtype.kind == "f" else value

    def series(self, name: str, count: int) -> list[Value]:
        """The integers that `numbered(name, ...)` passed."""
        return [self.integers[f"{name}{index}"] for index in range(count)]


def numbered(name: str, columns: Any) -> dict[str, Column]:
    return {f"{name}{index}": column for index, column in enumerate(columns)}


@dataclass(frozen=True, eq=False)
class Call:
    """`write(routine, *settings)` writes the code. It is compiled once for each `settings`, so
    sizes belong in `integers`. With `named_count`, the routine finds all later pointers by index,
    so its code does not depend on how many there are. A routine that can prefetch for later work
    gives each task's `step_counts`, the steps of its `Prefetcher`."""

    write: Callable[..., None]
    real: np.dtype[Any]
    settings: tuple[Hashable, ...]
    pointers: dict[str, Access]
    integers: dict[str, Column]
    named_count: int | None = None
    step_counts: Column | None = None

    @property
    def address(self) -> int:
        dtypes = tuple((name, access.symbol.dtype) for name, access in self.pointers.items())
        return _compiled(
            self.write, self.real, self.settings, dtypes[: self.named_count], tuple(self.integers)
        )


@functools.lru_cache(4096)
def _compiled(
    write: Callable[..., None],
    real: np.dtype[Any],
    settings: tuple[Hashable, ...],
    pointers: tuple[tuple[str, np.dtype[Any]], ...],
    integers: tuple[str, ...],
) -> int:
    routine = Routine(real, dict(pointers), integers)
    write(routine, *settings)
    return address_of(routine, write.__name__.strip("_"))
