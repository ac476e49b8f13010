"""`Value`: a scalar or a vector in a register. NumPy's operations on it print LLVM."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from deeplayer.compiler.ir.scalar import BOOL as BOOL
from deeplayer.compiler.ir.scalar import FLOAT32 as FLOAT32
from deeplayer.compiler.ir.scalar import FLOAT64 as FLOAT64
from deeplayer.compiler.ir.scalar import INT32 as INT32
from deeplayer.compiler.ir.scalar import INT64 as INT64
from deeplayer.compiler.ir.scalar import Expression, require_number

if TYPE_CHECKING:
    from deeplayer.compiler.cpu.llvm.code import Code

# How each scalar operation is printed. `instructions` and `functions` fill it.
OPERATIONS: dict[Callable[..., Any], Callable[..., Any]] = {}


def llvm_type(dtype: np.dtype[Any], lanes: int = 0) -> str:
    if dtype.kind == "f":
        element = "float" if dtype.itemsize == 4 else "double"
    else:
        element = "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"
    return f"<{lanes} x {element}>" if lanes else element


class Value(Expression):
    """An operand named `name`. A scalar has no lanes, and mixes with vectors by copying."""

    operations = OPERATIONS
    code: Code

    def __init__(self, code: Code, name: str, dtype: np.dtype[Any], lanes: int) -> None:
        self.code, self.name, self.dtype, self.lanes = code, name, dtype, lanes
        self.type = llvm_type(dtype, lanes)

    @staticmethod
    def constant(code: Code, number: Any, dtype: np.dtype[Any], lanes: int) -> Value:
        require_number(number)
        if dtype.kind == "f":
            with np.errstate(over="ignore"):
                name = "0x" + struct.pack(">d", dtype.type(number)).hex()
        else:
            name = str(int(number))
        return Value(code, f"splat ({llvm_type(dtype)} {name})" if lanes else name, dtype, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def typed(self) -> tuple[str, str]:
        return self.type, self.name

    @property
    def suffix(self) -> str:
        """How an intrinsic's name spells this type."""
        element = f"f{8 * self.dtype.itemsize}" if self.dtype.kind == "f" else llvm_type(self.dtype)
        return f"v{self.lanes}{element}" if self.lanes else element

    def derive(self, instruction: str, dtype: np.dtype[Any] | None = None) -> Value:
        """The result of an instruction, with as many lanes as this value."""
        dtype = self.dtype if dtype is None else dtype
        return Value(self.code, self.code.emit(instruction), dtype, self.lanes)

    def intrinsic(self, name: str, *others: Value) -> Value:
        operands = (value.typed for value in (self, *others))
        return self.derive(self.code.call(self.type, f"llvm.{name}.{self.suffix}", *operands))

    def astype(self, dtype: Any) -> Value:
        dtype = np.dtype(dtype)
        if dtype == self.dtype:
            return self
        if dtype.kind == "b":
            nonzero: Value = self != 0
            return nonzero
        result = Value(self.code, self.name, dtype, self.lanes)
        wider, signed = dtype.itemsize > self.dtype.itemsize, self.dtype.kind == "i"
        if self.dtype.kind == "f" and dtype.kind != "f":
            # The plain instruction is undefined for NaN and for numbers out of range.
            name = (
                f"llvm.fpto{'s' if dtype.kind == 'i' else 'u'}i.sat.{result.suffix}.{self.suffix}"
            )
            return self.derive(self.code.call(result.type, name, self.typed), dtype)
        if self.dtype.kind == "f":
            operation = "fpext" if wider else "fptrunc"
        elif dtype.kind == "f":
            operation = "sitofp" if signed else "uitofp"
        elif wider or self.dtype.kind == "b":
            operation = "sext" if signed else "zext"
        else:
            operation = "bitcast" if result.type == self.type else "trunc"
        return self.derive(f"{operation} {self} to {result.type}", dtype)

    def view(self, dtype: Any) -> Value:
        """The same bits as another type."""
        dtype = np.dtype(dtype)
        return self.derive(f"bitcast {self} to {llvm_type(dtype, self.lanes)}", dtype)

    def bits(self) -> Value:
        """A mask as an integer, with the first lane in the lowest bit."""
        narrow = self.code.emit(f"bitcast {self} to i{self.lanes}")
        cast = "zext" if self.lanes < 64 else "bitcast"
        return Value(self.code, self.code.emit(f"{cast} i{self.lanes} {narrow} to i64"), INT64, 0)

    def spread(self, lanes: int) -> Value:
        """A scalar copied into each lane."""
        if self.lanes or not lanes:
            return self
        empty = Value(self.code, "poison", self.dtype, lanes)
        return empty.with_lane(0, self).shuffle(empty, [0] * lanes)

    def lane(self, index: int) -> Value:
        name = self.code.emit(f"extractelement {self}, i32 {index}")
        return Value(self.code, name, self.dtype, 0)

    def with_lane(self, index: int, scalar: Value) -> Value:
        return self.derive(f"insertelement {self}, {scalar}, i32 {index}")

    def shuffle(self, other: Value, order: Sequence[int]) -> Value:
        """Lanes picked from this vector followed by `other`."""
        picks = f"<{len(order)} x i32> <{', '.join(f'i32 {lane}' for lane in order)}>"
        name = self.code.emit(f"shufflevector {self}, {other}, {picks}")
        return Value(self.code, name, self.dtype, len(order))

    def fold(self, combine: Callable[[Any, Any], Any]) -> Value:
        """All lanes combined into a scalar, pairwise."""
        rest, half = self, self.lanes
        while half := half // 2:
            # On fewer than four lanes, LLVM would compute a maximum with scalars and branches.
            low = range(max(half, min(self.lanes, 4)))
            high = [lane ^ half for lane in low]
            rest = combine(rest.shuffle(rest, low), rest.shuffle(rest, high))
        return rest.lane(0) if rest.lanes else rest
