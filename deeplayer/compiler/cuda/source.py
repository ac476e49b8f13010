"""`Source`: the text of one CUDA kernel, written by running Python.

As on the CPU, arithmetic on a `Scalar` emits a statement, `for i in code.loop(n)` emits a loop,
and a plain Python loop unrolls.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from deeplayer.backend.errors import BMLSError
from deeplayer.compiler.buffers.symbol import POSITIONS, Buffer, Symbol
from deeplayer.compiler.cuda.scalar import Scalar, c_type, literal
from deeplayer.compiler.ir.scalar import FLOAT32, INT64

THREADS = 256  # In every block.
WARP = 32

# Every module starts with this. Ampere is the first to round to bfloat16 in one instruction.
PREAMBLE = r"""template <class T> struct alignas(16) Quad { T at[4]; };
__device__ inline unsigned short to_bfloat16(float x) {
#if __CUDA_ARCH__ >= 800
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
#else
  unsigned bits = __float_as_int(x);
  return x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
#endif
}
"""
BFLOAT16_BITS = np.dtype(np.uint16)


@dataclass(frozen=True)
class Storage:
    """The buffers that are not plain arrays in global memory.

    `settings` are passed by value. `narrow` ones hold float32 values as bfloat16. `inlined` ones
    are never stored: each has a function that recomputes the element at an offset.
    """

    settings: Collection[Buffer] = ()
    narrow: Collection[Buffer] = ()
    inlined: Mapping[Buffer, Callable[[Source, Any], Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class SharedCopy:
    """The part of a buffer from element `origin` on, in the shared array `name`.

    If `row_size` is given, 4 unused elements follow each row, so that a column spans many banks.
    """

    name: str
    origin: Any
    writes_through: bool
    row_size: int = 0


@dataclass
class Slot:
    """A kernel's parameter: a pointer to `span` elements of `dtype` from a symbol's first, or else,
    if `by_value`, that element."""

    symbol: Symbol
    name: str
    dtype: np.dtype[Any]
    by_value: bool
    span: int = 0
    written: bool = False


class Variable:
    """A number that changes as a loop runs."""

    def __init__(self, initial: Scalar) -> None:
        self._slot = initial.derive(initial.name)

    @property
    def value(self) -> Any:
        return self._slot.derive(self._slot.name)

    @value.setter
    def value(self, new: Any) -> None:
        code = self._slot.code
        code.do(f"{self._slot.name} = {code.value(new, self._slot.dtype).name};")


class Source:
    """`index` is the type of offsets. `real` is the float type of the work that is being written.

    Shared memory is one array, of `shared_size` bytes in the end.
    """

    def __init__(self, index: np.dtype[Any], storage: Storage) -> None:
        self.index, self.real, self.storage = index, np.dtype(FLOAT32), storage
        self.thread: Any = Scalar(self, f"(({c_type(index)})threadIdx.x)", index)
        self.block: Any = Scalar(self, f"(({c_type(index)})blockIdx.x)", index)
        self.slots: dict[tuple[Any, ...], Slot] = {}
        self.shared_copies: dict[Buffer, SharedCopy] = {}
        self.shared_size = self._shared_top = 0
        self.lines: list[str] = []
        self._names = itertools.count()
        self._depth = 1

    def do(self, statement: str) -> None:
        self.lines.append("  " * self._depth + statement)

    def emit(self, statement: str) -> str:
        """A statement that declares `$`. Returns the name that stands for it."""
        name = f"v{next(self._names)}"
        self.do(statement.replace("$", name))
        return name

    def call(self, returns: str, function: str, *arguments: tuple[str, str]) -> str:
        return f"{function}({', '.join(name for _, name in arguments)})"

    def value(self, x: Any, dtype: np.dtype[Any] | None = None, lanes: int = 0) -> Any:
        """A number or a scalar as `dtype`, which is that of offsets by default."""
        dtype = self.index if dtype is None else dtype
        if isinstance(x, Scalar):
            return x.astype(dtype)
        if np.ndim(x):
            raise BMLSError("a formula cannot hold an array; pass it as an operand")
        return Scalar(self, literal(x, dtype), dtype)

    def variable(self, initial: Any, dtype: np.dtype[Any] | None = None) -> Variable:
        return Variable(self.value(initial, dtype))

    def working(self, x: Scalar) -> Any:
        """`x` as a formula sees it."""
        return x.astype(self.real) if x.dtype.kind == "f" else x

    @contextmanager
    def when(self, *conditions: Any) -> Iterator[None]:
        """A block that runs if all of `conditions` hold. Those that are None are left out."""
        names = [condition.name for condition in conditions if condition is not None]
        self.do(f"if ({' && '.join(names)}) {{" if names else "{")
        yield from self._block()

    @contextmanager
    def mark_wide(self, is_wide: bool) -> Iterator[None]:
        """Most cards are slow at float64. A test compiles without the code that is marked to use
        it, and checks that no such instruction is left."""
        self.lines += ["#ifndef FLOAT32_ONLY"] * is_wide
        yield
        self.lines += ["#endif"] * is_wide

    def loop(self, stop: Any, start: Any = 0, step: Any = 1, unroll: int = 0) -> Iterator[Any]:
        """NVRTC unrolls it `unroll` times, or as it sees fit. A loop of one iteration is elided."""
        if type(stop) is int and type(start) is int and start < stop <= start + step:
            yield self.value(start)
            return
        first, last, stride = (self.value(x).name for x in (start, stop, step))
        if unroll:
            self.do(f"#pragma unroll {unroll}")
        name = self.emit(f"for ({c_type(self.index)} $ = {first}; $ < {last}; $ += {stride}) {{")
        for _ in self._block():
            yield Scalar(self, name, self.index)

    def repeat(self, statement: str, **counts: int) -> None:
        """Unrolled loops, so that arrays indexed by their variables stay in registers."""
        for variable, count in counts.items():
            self.do("#pragma unroll")
            self.do(f"for (int {variable} = 0; {variable} < {count}; {variable}++)")
        self.do(f"  {statement}")

    def _block(self) -> Iterator[None]:
        self._depth += 1
        yield
        self._depth -= 1
        self.do("}")

    def barrier(self) -> None:
        """Every thread of the block must come here."""
        self.do("__syncthreads();")

    @contextmanager
    def reserve_shared(self, size: int) -> Iterator[int]:
        """The offset of `size` bytes of shared memory, which are free again after the block."""
        start = self._shared_top
        self._shared_top += -(-size // 16) * 16
        self.shared_size = max(self.shared_size, self._shared_top)
        yield start
        self._shared_top = start

    def declare_shared(self, dtype: np.dtype[Any], offset: int) -> str:
        """The name of a pointer to shared memory, at `offset` bytes."""
        return self.emit(f"{c_type(dtype)}* $ = ({c_type(dtype)}*)(shared + {offset});")

    def offset(self, symbol: Symbol, indices: Sequence[Any]) -> Any:
        terms = [i if n == 1 else i * n for i, n in zip(indices, symbol.steps, strict=True) if n]
        return self.value(sum(terms[1:], terms[0]) if terms else 0)

    def load(self, symbol: Symbol, offset: Any, valid: Any = None) -> Any:
        """Zero where `valid` is false. That takes no branch, so that loads can overlap."""
        offset, buffer = self.value(offset), symbol.buffer
        is_stored = not (buffer in self.storage.inlined or buffer in self.shared_copies)
        if valid is not None and (buffer is POSITIONS or not is_stored):
            return np.where(valid, self.load(symbol, np.where(valid, offset, 0)), 0)
        if buffer is POSITIONS:
            return offset.astype(INT64) + symbol.start
        if buffer in self.storage.inlined:
            return self.storage.inlined[buffer](self, offset + symbol.start)
        if buffer in self.shared_copies:
            return offset.derive(self._locate_shared(symbol, offset), symbol.dtype)
        slot = self._get_slot(symbol)
        element = slot.name if slot.by_value else f"{slot.name}[{offset.name}]"
        if valid is not None:
            element = f"({valid.name} ? {element} : {literal(0, slot.dtype)})"
        if slot.by_value:
            return Scalar(self, element, slot.dtype)
        if buffer in self.storage.narrow:
            element = f"__int_as_float((unsigned){element} << 16)"
        return offset.derive(element, symbol.dtype)

    def store(self, symbol: Symbol, offset: Any, value: Any) -> None:
        offset, text = self.value(offset), self.value(value, symbol.dtype).name
        if copy := self.shared_copies.get(symbol.buffer):
            self.do(f"{self._locate_shared(symbol, offset)} = {text};")
        if copy is None or copy.writes_through:
            slot = self._get_slot(symbol)
            slot.written = True
            text = f"to_bfloat16({text})" if symbol.buffer in self.storage.narrow else text
            self.do(f"{slot.name}[{offset.name}] = {text};")

    def _locate_shared(self, symbol: Symbol, offset: Any) -> str:
        copy = self.shared_copies[symbol.buffer]
        index = offset + (symbol.start - copy.origin)
        if copy.row_size:
            index = index + index.split(copy.row_size)[0] * 4
        return f"{copy.name}[{index.name}]"

    def __getitem__(self, place: tuple[Any, ...]) -> Any:
        """`code[symbol, i, j]` reads an element."""
        return self.load(place[0], self.offset(place[0], place[1:]))

    def __setitem__(self, place: tuple[Any, ...], value: Any) -> None:
        self.store(place[0], self.offset(place[0], place[1:]), value)

    def _get_slot(self, symbol: Symbol) -> Slot:
        by_value = symbol.buffer in self.storage.settings
        dtype = BFLOAT16_BITS if symbol.buffer in self.storage.narrow else symbol.dtype
        dtype = self.real if by_value and dtype.kind == "f" else dtype
        key = symbol.buffer, symbol.start, symbol.dtype, dtype
        slot = self.slots.setdefault(key, Slot(symbol, f"p{len(self.slots)}", dtype, by_value))
        slot.span = max(slot.span, symbol.span)
        return slot

    def finish(self, resident_blocks: int = 0) -> tuple[str, str]:
        """The kernel's name, which is a digest of the rest, and its text.

        Registers are limited so that `resident_blocks` fit on a multiprocessor, if that is given.
        """
        written = {slot.symbol.buffer for slot in self.slots.values() if slot.written}

        def declare_parameter(slot: Slot) -> str:
            if slot.by_value:
                return f"{c_type(slot.dtype)} {slot.name}"
            if slot.symbol.buffer in written:
                return f"{c_type(slot.dtype)}* {slot.name}"
            return f"const {c_type(slot.dtype)}* __restrict__ {slot.name}"

        lines = [f"({', '.join(map(declare_parameter, self.slots.values()))}) {{"]
        if self.shared_size:
            lines.append(f"  alignas(16) __shared__ char shared[{self.shared_size}];")
        bounds = f"{THREADS},{resident_blocks}" if resident_blocks else THREADS
        body = "\n".join([*lines, *self.lines, "}\n"])
        name = f"kernel_{hashlib.sha256(f'{bounds}{body}'.encode()).hexdigest()[:24]}"
        return name, f'extern "C" __global__ void __launch_bounds__({bounds}) {name}{body}'
