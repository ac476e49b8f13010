"""`Scalar`: one thread's number. NumPy's operations on it print CUDA C."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from deeplayer.compiler.cuda.angles import sine
from deeplayer.compiler.ir.decompositions import (
    general_power,
    truncated_quotient,
    truncated_remainder,
)
from deeplayer.compiler.ir.scalar import BOOL, C_FUNCTIONS, FLOAT32, Expression, promote

_OPERATIONS: dict[Callable[..., Any], Callable[..., Any]] = {}
_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long long"}


def c_type(dtype: np.dtype[Any]) -> str:
    if dtype.kind in "iu":
        sign = "unsigned " if dtype.kind == "u" else "signed " if dtype.itemsize == 1 else ""
        return sign + _INTEGERS[dtype.itemsize]
    return "bool" if dtype.kind == "b" else "float" if dtype.itemsize == 4 else "double"


def literal(number: Any, dtype: np.dtype[Any]) -> str:
    """A constant of exactly this type, so that a float32 expression never widens."""
    if dtype.kind == "b":
        return "true" if number else "false"
    if dtype.kind != "f":
        if dtype == np.int32 and 0 <= number < 2**31:
            return str(int(number))
        return f"(({c_type(dtype)}){int(number) % 2**64}ULL)"
    with np.errstate(over="ignore"):
        value = dtype.type(number)
    if math.isfinite(value):
        return f"({float(value)!r}{'f' if dtype == FLOAT32 else ''})"
    bits = literal(value.view(f"i{dtype.itemsize}"), np.dtype(f"i{dtype.itemsize}"))
    return f"__int_as_float({bits})" if dtype == FLOAT32 else f"__longlong_as_double({bits})"


class Scalar(Expression):
    """The C expression `name`. `code` is the `Source` that it belongs to."""

    operations = _OPERATIONS

    def __init__(self, code: Any, name: str, dtype: np.dtype[Any]) -> None:
        self.code, self.name, self.dtype = code, name, dtype
        self.type = c_type(dtype)

    def derive(self, instruction: str, dtype: np.dtype[Any] | None = None) -> Scalar:
        result = Scalar(self.code, self.name, self.dtype if dtype is None else dtype)
        result.name = self.code.emit(f"{result.type} $ = {instruction};")
        return result

    def call(self, function: str, *others: Scalar) -> Scalar:
        """A function of CUDA's math library, in this float type."""
        arguments = ", ".join(x.name for x in (self, *others))
        return self.derive(f"{function}{'f' if self.dtype == FLOAT32 else ''}({arguments})")

    def astype(self, dtype: Any) -> Scalar:
        dtype = np.dtype(dtype)
        return self if dtype == self.dtype else self.derive(f"({c_type(dtype)}){self.name}", dtype)

    def view(self, dtype: Any) -> Scalar:
        dtype = np.dtype(dtype)
        if "f" not in (dtype.kind, self.dtype.kind) or dtype == self.dtype:
            return self.astype(dtype)
        whole = np.dtype(f"i{dtype.itemsize}")
        source, target = (self.astype(whole), dtype) if dtype.kind == "f" else (self, whole)
        function = f"__{source.type}_as_{c_type(target)}".replace(" ", "")
        return self.derive(f"{function}({source.name})", target).astype(dtype)

    def split(self, size: int) -> tuple[Any, Any]:
        """`divmod` for an index, which is never negative."""
        if size == 1:
            return self, self.code.value(0, self.dtype)
        divisor = literal(size, self.dtype)
        dividend = f"(unsigned {self.type}){self.name}"
        return self.derive(f"{dividend} / {divisor}"), self.derive(f"{dividend} % {divisor}")


def _print_arithmetic(operator: str, a: Scalar, b: Scalar) -> Scalar:
    if a.dtype.kind == "f" and operator not in "+-*/":
        raise TypeError(f"{operator} is not defined for {a.dtype}")
    return a.derive(f"{a.name} {operator} {b.name}")


def _print_comparison(operator: str, a: Scalar, b: Scalar) -> Scalar:
    return a.derive(f"{a.name} {operator} {b.name}", BOOL)


def _print_call(name: str, first: Scalar, *others: Scalar) -> Scalar:
    return first.call(name, *others)


def where(condition: Any, a: Any, b: Any) -> Any:
    if not isinstance(condition, Scalar):
        return a if condition else b
    a, b = promote(a, b, among=condition)
    return a.derive(f"{condition.name} ? {a.name} : {b.name}")


def _extreme(beats: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    """Unlike C's fmax and fmin, this lets NaN win."""
    a, b = promote(a, b)
    return where(beats(b, a) | (b != b), b, a)


_ARITHMETIC: dict[Callable[..., Any], str] = {
    np.add: "+",
    np.subtract: "-",
    np.multiply: "*",
    np.divide: "/",
    truncated_quotient: "/",
    truncated_remainder: "%",
    np.bitwise_and: "&",
    np.bitwise_or: "|",
    np.bitwise_xor: "^",
    np.left_shift: "<<",
    np.right_shift: ">>",
}
_RELATIONS: dict[np.ufunc, str] = {
    np.equal: "==",
    np.not_equal: "!=",
    np.less: "<",
    np.greater: ">",
    np.less_equal: "<=",
    np.greater_equal: ">=",
}
_OPERATIONS.update({f: partial(_print_arithmetic, sign) for f, sign in _ARITHMETIC.items()})
_OPERATIONS.update({f: partial(_print_comparison, sign) for f, sign in _RELATIONS.items()})
_OPERATIONS.update({f: partial(_print_call, name) for f, name in C_FUNCTIONS.items()})
_OPERATIONS.update(
    {
        np.sin: partial(sine, "sin"),
        np.cos: partial(sine, "cos"),
        general_power: lambda x, exponent: _print_call("pow", *promote(x, exponent, real=True)),
        np.where: where,
        np.maximum: partial(_extreme, np.greater),
        np.minimum: partial(_extreme, np.less),
        np.negative: lambda x: x.derive(f"-{x.name}"),
        np.full_like: lambda like, fill_value: like.code.value(fill_value, like.dtype),
    }
)
