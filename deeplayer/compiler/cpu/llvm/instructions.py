"""NumPy's arithmetic, comparisons and selections as instructions on values."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from deeplayer.compiler.cpu.llvm.value import BOOL, OPERATIONS, Value
from deeplayer.compiler.ir.decompositions import (
    DECOMPOSITIONS,
    truncated_quotient,
    truncated_remainder,
)
from deeplayer.compiler.ir.scalar import promote


def _binary(names: dict[str, str], a: Value, b: Value) -> Value:
    if a.dtype.kind not in names:
        raise TypeError(f"{next(iter(names.values()))} is not defined for {a.dtype}")
    return a.derive(f"{names[a.dtype.kind]} {a}, {b.name}")


def _compare(relation: str, left: Value, right: Value) -> Value:
    if left.dtype.kind == "f":
        test = f"fcmp {'u' if relation == 'ne' else 'o'}{relation}"
    else:
        sign = "" if relation in ("eq", "ne") else "s" if left.dtype.kind == "i" else "u"
        test = f"icmp {sign}{relation}"
    return left.derive(f"{test} {left}, {right.name}", BOOL)


def where(condition: Any, a: Any, b: Any) -> Any:
    if not isinstance(condition, Value):
        return a if condition else b
    a, b = promote(a, b, among=condition)
    return a.derive(f"select {condition.astype(BOOL).spread(a.lanes)}, {a}, {b}")


def _extreme(beats: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    """The maximum or minimum. NaN wins, as in NumPy."""
    if not isinstance(a, Value):
        a, b = b, a
    best = where(beats(b, a), b, a)  # One instruction, which keeps a NaN in `a`.
    return best if isinstance(b, Value) and b.dtype.kind != "f" else where(b != b, b, best)


def _call_intrinsic(name: str, first: Value, *others: Value) -> Value:
    return first.intrinsic(name, *others)


def _divide(function: Callable[..., Any], instruction: str, a: Value, b: Value) -> Any:
    if a.lanes or a.dtype.kind == "f":
        return DECOMPOSITIONS[function](a, b)
    return a.derive(f"{instruction} {a}, {b.name}")  # A loop's index, which is never negative.


def _kinds(real: str, integer: str, boolean: str = "") -> dict[str, str]:
    names = {"f": real, "i": integer, "u": integer, "b": boolean}
    return {kind: name for kind, name in names.items() if name}


# `contract` lets a product and a sum become one instruction. No other shortcut is allowed, so NaN
# and infinity stay visible.
_BINARY: dict[Callable[..., Any], dict[str, str]] = {
    np.add: _kinds("fadd contract", "add", "or"),
    np.subtract: _kinds("fsub contract", "sub"),
    np.multiply: _kinds("fmul contract", "mul", "and"),
    np.divide: {"f": "fdiv"},
    np.bitwise_and: _kinds("", "and", "and"),
    np.bitwise_or: _kinds("", "or", "or"),
    np.bitwise_xor: _kinds("", "xor", "xor"),
    np.left_shift: _kinds("", "shl"),
    np.right_shift: {"i": "ashr", "u": "lshr"},
    truncated_quotient: {"i": "sdiv", "u": "udiv"},
}
_RELATIONS: dict[Callable[..., Any], str] = {
    np.equal: "eq",
    np.not_equal: "ne",
    np.less: "lt",
    np.less_equal: "le",
    np.greater: "gt",
    np.greater_equal: "ge",
}
_INTRINSICS: dict[Callable[..., Any], str] = {
    np.sqrt: "sqrt",
    np.floor: "floor",
    np.ceil: "ceil",
    np.trunc: "trunc",
    np.rint: "rint",
    np.fabs: "fabs",
    np.copysign: "copysign",
}
OPERATIONS.update({function: partial(_binary, names) for function, names in _BINARY.items()})
OPERATIONS.update({function: partial(_compare, name) for function, name in _RELATIONS.items()})
OPERATIONS.update(
    {function: partial(_call_intrinsic, name) for function, name in _INTRINSICS.items()}
)
OPERATIONS.update(
    {
        np.where: where,
        np.maximum: partial(_extreme, np.greater),
        np.minimum: partial(_extreme, np.less),
        np.negative: lambda x: x.derive(f"fneg {x}") if x.dtype.kind == "f" else 0 - x,
        np.floor_divide: partial(_divide, np.floor_divide, "udiv"),
        np.remainder: partial(_divide, np.remainder, "urem"),
        truncated_remainder: lambda a, b: a - truncated_quotient(a, b) * b,
        np.full_like: lambda like, fill_value: like.code.value(fill_value, like.dtype, like.lanes),
    }
)
