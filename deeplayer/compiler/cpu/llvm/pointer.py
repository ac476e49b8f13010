"""`Pointer`: loads and stores, whole or masked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from deeplayer.backend.arrays import CACHE_LINE
from deeplayer.compiler.cpu.llvm.value import BOOL, INT64, Value, llvm_type

OUT_OF_BOUNDS = -1


@dataclass(frozen=True, eq=False)
class Pointer:
    """An address of elements of `dtype`. With `limits`, every access is checked against them."""

    anchor: Value
    name: str
    dtype: np.dtype[Any]
    limits: tuple[Value, Value] | None = None

    @staticmethod
    def at(address: Value, dtype: np.dtype[Any] = INT64) -> Pointer:
        return Pointer(address, address.code.emit(f"inttoptr {address} to ptr"), dtype)

    @property
    def address(self) -> Value:
        return self.anchor.derive(f"ptrtoint ptr {self.name} to i64")

    @property
    def _stored(self) -> np.dtype[Any]:
        return np.dtype(np.uint8) if self.dtype == BOOL else self.dtype

    def __add__(self, elements: Value | int) -> Pointer:
        code = self.anchor.code
        step = f"getelementptr {llvm_type(self._stored)}, ptr {self.name}, {code.value(elements)}"
        return replace(self, name=code.emit(step))

    def __getitem__(self, index: Value | int) -> Value:
        return (self + index).load()

    def __setitem__(self, index: Value | int, value: Value | float) -> None:
        (self + index).store(self.anchor.code.value(value, self.dtype))

    def load(self, lanes: int = 0, mask: Value | None = None, step: Value | None = None) -> Value:
        """A scalar, or `lanes` elements that lie `step` apart. Masked lanes are zero."""
        code, zero = self.anchor.code, self.anchor.code.value(0, self._stored, lanes)
        self._check(lanes, mask, step)
        if mask is None and step is None:
            instruction = f"load {zero.type}, ptr {self.name}, align 1"
        else:
            name = f"llvm.masked.{'load' if step is None else 'gather'}.{zero.suffix}"
            suffix, place, active = self._masked(lanes, mask, step)
            instruction = code.call(zero.type, name + suffix, place, *active, zero.typed)
        return zero.derive(instruction).astype(self.dtype)

    def load_every(self, step: int, lanes: int) -> Value:
        """`lanes` elements that lie `step` apart, from loads that stay between the ends."""
        if step < 0:
            ascending = (self + (lanes - 1) * step).load_every(-step, lanes)
            return ascending.shuffle(ascending, range(lanes)[::-1])
        half = lanes // 2
        low, high = ((self + start).load(half * step) for start in (0, (half - 1) * step + 1))
        picks = [lane * step + (lane >= half) * (step - 1) for lane in range(lanes)]
        return low.shuffle(high, picks)

    def store_interleaved(self, vectors: Sequence[Value]) -> None:
        """Store the first lane of each of two to four vectors, then the second, and so on."""
        lanes, count = vectors[0].lanes, len(vectors)
        a, b, c, d = [*vectors, *vectors][:4]
        low, high = a.shuffle(b, range(2 * lanes)), c.shuffle(d, range(2 * lanes))
        self.store(
            low.shuffle(high, [i % count * lanes + i // count for i in range(count * lanes)])
        )

    def store(self, value: Value, mask: Value | None = None, step: Value | None = None) -> None:
        code, value = value.code, value.astype(self.dtype).astype(self._stored)
        self._check(value.lanes, mask, step)
        if mask is None and step is None:
            code.do(f"store {value}, ptr {self.name}, align 1")
        else:
            name = f"llvm.masked.{'store' if step is None else 'scatter'}.{value.suffix}"
            suffix, place, active = self._masked(value.lanes, mask, step)
            code.do(code.call("void", name + suffix, value.typed, place, *active))

    def store_uncached(self, value: Value) -> None:
        """A non-temporal store at a multiple of the vector's size, or of the cache line's. Other
        threads see it after this one's next atomic exchange or addition."""
        value = value.astype(self.dtype).astype(self._stored)
        self._check(value.lanes, None, None)
        alignment = min(value.lanes * value.dtype.itemsize, CACHE_LINE)
        value.code.do(f"store {value}, ptr {self.name}, align {alignment}, !nontemporal !{{i32 1}}")

    def prefetch(self, level: int = 1, for_writing: bool = False) -> None:
        """Start fetching this line into the cache at `level`. Any address is allowed."""
        code, options = self.anchor.code, (int(for_writing), 4 - level, 1)
        operands = [("i32", str(option)) for option in options]
        code.do(code.call("void", "llvm.prefetch.p0", ("ptr", self.name), *operands))

    def atomic(self, operation: str, operand: Value | int) -> Value:
        """Apply `add`, `sub` or `xchg` indivisibly, and return the integer that was there."""
        value = self.anchor.code.value(operand)
        return value.derive(f"atomicrmw {operation} ptr {self.name}, {value} seq_cst")

    def compare_and_swap(self, expected: Value, new: Value) -> Value:
        """Store `new` if the integer is `expected`, indivisibly, and return whether it was."""
        pair = self.anchor.code.emit(f"cmpxchg ptr {self.name}, {expected}, {new} seq_cst seq_cst")
        return expected.derive(f"extractvalue {{ i64, i1 }} {pair}, 1", BOOL)

    def publish(self, value: Value | int) -> None:
        """Store an integer that other threads watch, after all earlier loads and stores."""
        code = self.anchor.code
        code.do(f"store atomic {code.value(value)}, ptr {self.name} release, align 8")

    def watch(self) -> Value:
        """An integer that another thread may be changing."""
        return self.anchor.derive(f"load atomic i64, ptr {self.name} seq_cst, align 8")

    def _masked(
        self, lanes: int, mask: Value | None, step: Value | None
    ) -> tuple[str, tuple[str, str], list[tuple[str, str]]]:
        code = self.anchor.code
        mask = code.value(True, BOOL, lanes) if mask is None else mask
        active = [("i32", str(self._stored.itemsize)), mask.typed]
        if step is None:
            return ".p0", ("ptr", self.name), active
        offsets = code.lane_numbers(lanes) * step
        places = code.emit(f"getelementptr {llvm_type(self._stored)}, ptr {self.name}, {offsets}")
        return f".v{lanes}p0", (f"<{lanes} x ptr>", places), active

    def _check(self, lanes: int, mask: Value | None, step: Value | None) -> None:
        if self.limits is None:
            return
        code, size = self.anchor.code, self.dtype.itemsize
        offsets = code.lane_numbers(lanes) * (1 if step is None else step) if lanes else 0
        first = self.address + offsets * size
        outside = (first < self.limits[0]) | (first + size > self.limits[1])
        outside = outside if mask is None else outside & mask
        if lanes & (lanes - 1):  # A run of another length is inside if its two ends are.
            outside = outside.shuffle(outside, [0, lanes - 1])
        with code.when(outside.fold(np.logical_or)):
            code.leave(OUT_OF_BOUNDS)
