"""The printer of scalar operations for ONNX. What it lacks, their decompositions supply."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from deeplayer.compiler.ir.decompositions import (
    DECOMPOSITIONS,
    Function,
    erfc,
    truncated_quotient,
    truncated_remainder,
)
from deeplayer.compiler.ir.scalar import ON_FLOATS
from deeplayer.interop.onnx.errors import ExportError

if TYPE_CHECKING:
    from deeplayer.interop.onnx.builder import Builder

# An operator's name, or a formula in terms of others. Operands come as tensors of one type.
_ON_BOOLEANS: dict[Function, str | Function] = {
    np.logical_and: "And", np.logical_or: "Or", np.logical_xor: "Xor", np.logical_not: "Not",
}  # fmt: skip
_FOR_BOOLEANS: dict[Function, Function] = {
    np.bitwise_and: np.logical_and, np.multiply: np.logical_and, np.minimum: np.logical_and,
    np.bitwise_or: np.logical_or, np.add: np.logical_or, np.maximum: np.logical_or,
    np.bitwise_xor: np.logical_xor, np.invert: np.logical_not,
}  # fmt: skip
_ON_NUMBERS: dict[Function, str | Function] = {
    np.add: "Add", np.subtract: "Sub", np.multiply: "Mul", np.negative: "Neg", np.absolute: "Abs",
    np.maximum: "Max", np.minimum: "Min", np.sign: "Sign", np.matmul: "MatMul",
    np.equal: "Equal", np.less: "Less", np.less_equal: "LessOrEqual",
    np.greater: "Greater", np.greater_equal: "GreaterOrEqual",
    np.bitwise_and: "BitwiseAnd", np.bitwise_or: "BitwiseOr", np.bitwise_xor: "BitwiseXor",
    np.invert: "BitwiseNot",
    np.not_equal: lambda a, b: ~np.equal(a, b),
    np.fmod: lambda a, b: a.graph.node("Mod", a, b, fmod=1),
    truncated_quotient: "Div", truncated_remainder: np.fmod,
    np.left_shift: lambda a, b: a * (2.0**b).astype(a.dtype),
    np.right_shift: lambda a, b: a // (2.0**b).astype(a.dtype),
}  # fmt: skip
_ON_FLOATS: dict[Function, str | Function] = {
    np.divide: "Div", np.power: "Pow", np.sqrt: "Sqrt", np.reciprocal: "Reciprocal",
    np.exp: "Exp", np.log: "Log", np.fabs: "Abs", np.isnan: "IsNaN", np.isinf: "IsInf",
    np.floor: "Floor", np.ceil: "Ceil", np.rint: "Round",
    np.sin: "Sin", np.cos: "Cos", np.tan: "Tan", np.sinh: "Sinh", np.cosh: "Cosh", np.tanh: "Tanh",
    np.arcsin: "Asin", np.arccos: "Acos", np.arctan: "Atan",
    np.arcsinh: "Asinh", np.arccosh: "Acosh", np.arctanh: "Atanh",
    erfc: lambda x: 1 - x.graph.node("Erf", x),
    np.exp2: lambda x: 2.0**x,
    np.cbrt: lambda x: np.sign(x) * abs(x) ** (1 / 3),
    np.trunc: lambda x: np.where(x < 0, np.ceil(x), np.floor(x)),
    np.copysign: lambda a, b: abs(a) * np.where(_is_negative(b), -1.0, 1.0),
    np.expm1: lambda x: np.tanh(x / 2) * (np.exp(x) + 1),  # keeps its digits near zero
    np.log1p: lambda x: _log1p(x),
    np.hypot: lambda a, b: _hypot(np.maximum(abs(a), abs(b)), np.minimum(abs(a), abs(b))),
    np.arctan2: lambda y, x: _arctan2(y, x),
}  # fmt: skip
_ON_ANYTHING: dict[Function, Function] = {
    np.where: lambda graph, condition, a, b: _where(graph, condition, a, b),
    np.full_like: lambda graph, like, fill_value: graph.node(
        "Expand",
        graph.tensor(fill_value).astype(like.dtype),
        graph.node("Shape", like),
        shape=like.shape,
    ),
}


def translate(graph: Builder, function: Function, /, *operands: Any, **options: Any) -> Any:
    """Add what `function(*operands)` computes to the graph."""
    if function in _ON_ANYTHING:
        return _ON_ANYTHING[function](graph, *operands, **options)
    rule = _ON_BOOLEANS.get(function) or _ON_FLOATS.get(function) or _ON_NUMBERS.get(function)
    rule = rule or DECOMPOSITIONS.get(function)
    if function in (np.clip, np.zeros_like, np.ones_like):
        return DECOMPOSITIONS[function](*operands, **options)
    if rule is None or options or (function is np.round and len(operands) > 1):
        raise ExportError(
            f"this call of np.{function.__name__} cannot be traced; add its nodes with graph.node"
        )
    kinds = _kinds(operands)
    if kinds == {"b"} and function in _FOR_BOOLEANS:
        return _FOR_BOOLEANS[function](*operands)
    real = function in _ON_FLOATS or function in ON_FLOATS - {np.fmod} or "f" in kinds
    dtype = bool if function in _ON_BOOLEANS else graph.real if real else np.int64
    tensors = [graph.tensor(operand, dtype) for operand in operands]
    return graph.node(rule, *tensors) if isinstance(rule, str) else rule(*tensors)


def _kinds(operands: tuple[Any, ...]) -> set[str]:
    return {(x if hasattr(x, "dtype") else np.asarray(x)).dtype.kind for x in operands}


def _where(graph: Builder, condition: Any, a: Any, b: Any) -> Any:
    kinds = _kinds((a, b))
    dtype = graph.real if "f" in kinds else np.int64  # onnxruntime cannot choose among booleans
    choices = graph.tensor(a, dtype), graph.tensor(b, dtype)
    chosen = graph.node("Where", graph.tensor(condition, bool), *choices)
    return chosen.astype(bool) if kinds == {"b"} else chosen


def _is_negative(x: Any) -> Any:
    return (x < 0) | (1 / x < 0)  # −0 is too


def _log1p(x: Any) -> Any:
    total = 1 + x  # The second term gives back what this rounds away.
    return np.log(total) + np.where(abs(x) < 0.5, (x - (total - 1)) / total, 0)


def _hypot(large: Any, small: Any) -> Any:
    return large * np.sqrt(1 + np.square(np.where(large == small, 1, small / large)))


def _arctan2(y: Any, x: Any) -> Any:
    angle = np.where(y == 0, 0, np.arctan(abs(y) / abs(x)))
    return np.copysign(np.where(_is_negative(x), math.pi - angle, angle), y)
