"""`Code`: the body of one native function, written by running Python.

Arithmetic on a `Value` emits an instruction. `for i in code.loop(n)` emits a loop, and its body
runs once; a plain Python loop unrolls.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from deeplayer.compiler.cpu.llvm import functions  # noqa: F401 (it fills the table of operations)
from deeplayer.compiler.cpu.llvm.value import BOOL, INT32, INT64, Value, llvm_type


class Variable:
    """A value that changes as a loop runs. It ends up in a register."""

    def __init__(self, code: Code, initial: Value) -> None:
        self._code, self._like = code, initial
        self._slot = code.allocate(initial.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._like.derive(f"load {self._like.type}, ptr {self._slot}")

    @value.setter
    def value(self, new: Value | float) -> None:
        new = self._code.value(new, self._like.dtype, self._like.lanes)
        self._code.do(f"store {new}, ptr {self._slot}")


class Code:
    """A function of `arity` 64-bit integers that returns one. `real` is its float type."""

    def __init__(self, arity: int, real: np.dtype[Any]) -> None:
        self.real = real
        self.arguments = [Value(self, f"%a{i}", INT64, 0) for i in range(arity)]
        self._names = itertools.count()
        self._stack: list[str] = []
        self._lines: list[str] = []
        self._declarations: dict[str, None] = {}

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def emit(self, instruction: str) -> str:
        name = f"%v{next(self._names)}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def allocate(self, type_: str) -> str:
        """Stack space, for the whole call."""
        name = f"%v{next(self._names)}"
        self._stack.append(f"{name} = alloca {type_}")
        return name

    def call(self, returns: str, function: str, *arguments: tuple[str, str]) -> str:
        """The instruction that calls an intrinsic or a C function with `(type, operand)` pairs."""
        types = ", ".join(type_ for type_, _ in arguments)
        self._declarations[f"declare {returns} @{function}({types})"] = None
        return f"call {returns} @{function}({', '.join(map(' '.join, arguments))})"

    def call_address(self, address: Value, *arguments: Value | int) -> Value:
        """Call the function at `address`, whose arguments and result are 64-bit integers."""
        function = self.emit(f"inttoptr {address} to ptr")
        listed = ", ".join(str(self.value(argument, INT64)) for argument in arguments)
        return Value(self, self.emit(f"call i64 {function}({listed})"), INT64, 0)

    def value(self, x: Any, dtype: np.dtype[Any] = INT64, lanes: int = 0) -> Value:
        """A number or a value as `dtype`, copied into `lanes` lanes if it is a scalar."""
        if not isinstance(x, Value):
            return Value.constant(self, x, dtype, lanes)
        return x.astype(dtype).spread(lanes)

    def variable(self, initial: Any, dtype: np.dtype[Any] = INT64, lanes: int = 0) -> Variable:
        return Variable(self, self.value(initial, dtype, lanes))

    def lane_numbers(self, lanes: int, dtype: np.dtype[Any] = INT64) -> Value:
        numbers = ", ".join(f"{llvm_type(dtype)} {lane}" for lane in range(lanes))
        return Value(self, f"<{numbers}>", dtype, lanes)

    def dot(self, indices: Sequence[Value], steps: Sequence[Value]) -> Value:
        """The offset of an element."""
        return sum((i * step for i, step in zip(indices, steps, strict=True)), self.value(0))

    def first(self, count: Value, lanes: int) -> Value:
        """The mask of the first `count` lanes."""
        clipped = count.clip(0, lanes)
        mask: Value = self.lane_numbers(lanes, INT32) < self.value(clipped, INT32)
        return mask

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        then, after = self._label(), self._label()
        self.do(f"br {self.value(condition, BOOL)}, label %{then}, label %{after}\n{then}:")
        yield
        self.do(f"br label %{after}\n{after}:")

    @contextmanager
    def while_(self, condition: Callable[[], Value]) -> Iterator[None]:
        head = self._label()
        self.do(f"br label %{head}\n{head}:")
        with self.when(condition()):
            yield
            self.do(f"br label %{head}\n{self._label()}:")

    def loop(self, stop: Value | int, start: Value | int = 0, step: int = 1) -> Iterator[Value]:
        counter = self.variable(start)
        with self.while_(lambda: counter.value < stop):
            index = counter.value
            yield index
            counter.value = index + step

    def nest(self, extents: Sequence[Value]) -> Iterator[list[Value]]:
        """One loop for each extent, the last innermost."""
        if not extents:
            yield []
            return
        for index in self.loop(extents[0]):
            for inner in self.nest(extents[1:]):
                yield [index, *inner]

    def vectors(self, count: Value, lanes: int) -> Iterator[tuple[Value, Value | None]]:
        """Cover `count` elements: `(start, None)` for whole vectors, then the rest with a mask."""
        whole = count & -lanes
        for start in self.loop(whole, step=lanes):
            yield start, None
        with self.when(whole < count):
            yield whole, self.first(count - whole, lanes)

    def leave(self, result: Value | int) -> None:
        self.do(f"ret {self.value(result, INT64)}\n{self._label()}:")

    def text(self, name: str) -> str:
        """The LLVM module that holds this function."""
        head = f"define i64 @{name}({', '.join(map(str, self.arguments))}) #0 {{"
        # Without these LLVM splits 512-bit vectors in two, and turns loops into calls of memset.
        wide = '"min-legal-vector-width"="512" "prefer-vector-width"="512" "no-builtins"'
        body = [head, *self._stack, *self._lines, "ret i64 0", "}", *self._declarations]
        return "\n".join([*body, f"attributes #0 = {{ nounwind {wide} }}"])

    def _label(self) -> str:
        return f"b{next(self._names)}"
