"""Rules for formulas, and for the primitives that apply one in place."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from deeplayer.compiler.ir.expressions import results_of
from deeplayer.compiler.ir.formula import Register, ScalarFunction, bitcast, cast, trace_formula
from deeplayer.compiler.ir.graph import Op
from deeplayer.compiler.ir.primitives.elementwise import assign, evaluate, update
from deeplayer.compiler.ir.primitives.reductions import reduce
from deeplayer.derivatives.arrays import operations
from deeplayer.derivatives.arrays.errors import make_unsupported_error
from deeplayer.derivatives.arrays.operations import gather_rows, is_symbolic, lift, sum_to_shape
from deeplayer.derivatives.rules.calculus import PARTIALS, pull_back_argument
from deeplayer.derivatives.rules.table import Call, add_all, decomposes, define_rules
from deeplayer.kernels import nonlinearities
from deeplayer.kernels.nonlinearities import Activation


@functools.cache
def _trace_activations(arity: int, real: Any) -> dict[Any, Any]:
    activations = [x for x in vars(nonlinearities).values() if isinstance(x, Activation)]
    return {
        trace_formula(x.function, [real] * arity, real): trace_formula(
            x.derivative, [real] * (arity + 1), real
        )
        for x in activations
        if len(inspect.signature(x.derivative).parameters) == arity + 1
    }


def get_formula(op: Op) -> ScalarFunction:
    return trace_formula(op.settings["formula"], [x.dtype for x in op.inputs], op.settings["real"])


def _find_declared_derivative(op: Op) -> Any:
    """A built-in activation keeps its own derivative, which is right at kinks and in overflow."""
    formula = get_formula(op)
    return (
        None
        if formula.fusible
        else _trace_activations(len(op.inputs), op.settings["real"]).get(formula)
    )


def is_identity(function: ScalarFunction) -> bool:
    return not function.instructions and tuple(function.results) == (Register(0),)


def is_compound(op: Op) -> bool:
    """Whether it has a formula that must be split before the rule of its primitive applies."""
    if op.primitive not in (evaluate, reduce):
        return False
    scalar = get_formula(op)
    if op.primitive is evaluate:
        return not (_is_elementary(scalar) or _find_declared_derivative(op))
    types = [(x.shape, x.dtype) for x in op.inputs]
    return not is_identity(scalar) or types != [(op.settings["shape"], op.settings["real"])]


def is_selection(op: Op) -> bool:
    """Whether the op is `np.where`."""
    instructions = getattr(op.settings.get("formula"), "instructions", ())
    return any(instruction.function is np.where for instruction in instructions)


def _is_elementary(function: ScalarFunction) -> bool:
    """Whether it is at most one instruction."""
    is_single = tuple(function.results) == (Register(function.arity),)
    return is_identity(function) or (is_single and len(function.instructions) == 1)


def _multiply_by_derivative(call: Call, t: Any, index: int, is_reverse: bool) -> Any:
    scalar, inputs, y = get_formula(call.op), call.inputs, call.outputs[0]
    if not index and (derivative := _find_declared_derivative(call.op)):
        return t * evaluate(derivative, [inputs[0], y, *inputs[1:]], y.shape, y.dtype, [y.dtype])[0]
    if is_identity(scalar):
        return None if index else t
    if not _is_elementary(scalar):
        raise make_unsupported_error("the derivative of an activation in its settings")
    function, operands, _ = scalar.instructions[0]
    if function not in PARTIALS:
        return None  # Its result is an integer or a truth value.
    arguments = [inputs[x.index] if isinstance(x, Register) else x for x in operands]
    total = add_all(
        partial(t, y, *arguments)
        for partial, operand in zip(PARTIALS[function], operands, strict=True)
        if partial is not None and isinstance(operand, Register) and operand.index == index
    )
    if total is None or not is_reverse:
        return total
    return pull_back_argument(function, t, total, call.is_masked)


def _push_forward(call: Call, tangents: Sequence[Any]) -> Any:
    y = call.op.outputs[0]
    total = add_all(
        _multiply_by_derivative(call, t, index, False)
        for index, t in enumerate(tangents)
        if t is not None
    )
    return None if total is None else np.broadcast_to(operations.cast(total, y.dtype), y.shape)


def _transpose(call: Call, cotangent: Any, index: int) -> Any:
    x, total = call.op.inputs[index], _multiply_by_derivative(call, cotangent, index, True)
    return None if total is None else operations.cast(sum_to_shape(total, x.shape), x.dtype)


define_rules(evaluate, _push_forward, _transpose)


@functools.cache
def _make_bitcast(dtype: Any) -> Any:
    return lambda x: bitcast(x, dtype)


def _apply_instruction(instruction: Any, values: Sequence[Any]) -> Any:
    function, dtype = instruction.function, instruction.dtype
    if function is cast:
        return operations.cast(values[0], dtype)
    if function is np.full_like:
        return lift(values[1], values[0], dtype)
    if function is bitcast:
        return operations.map_elements(_make_bitcast(dtype), values[:1], [values[0].dtype], dtype)
    # A number keeps its Python type, which the formula's own promotion then treats as before.
    dtypes = [x.dtype if is_symbolic(x) else np.dtype(object) for x in values]
    return operations.map_elements(function, values, dtypes, dtype)


@decomposes(evaluate)
def _split_formula(
    formula: Any, operands: Sequence[Any], shape: Any, real: Any, dtypes: Any
) -> Any:
    """`evaluate`, as one op for each instruction."""
    formula = trace_formula(formula, [x.dtype for x in operands], real)
    arguments = [operations.cast(x, real) if x.dtype.kind == "f" else x for x in operands]
    results = results_of(lambda *xs: formula.run(xs, _apply_instruction), arguments)
    return [
        np.broadcast_to(lift(result, operands[0], dtype), shape)
        for result, dtype in zip(results, dtypes, strict=True)
    ]


@decomposes(assign)
def _decompose_assign(target: Any, source: Any) -> list[Any]:
    return [np.broadcast_to(operations.cast(source, target.dtype), target.shape)]


@decomposes(update)
def _decompose_update(
    formula: Any, targets: Sequence[Any], operands: Sequence[Any], real: Any, rows: Any, extra: int
) -> list[Any]:
    old = targets if rows is None else [gather_rows(x, rows) for x in targets]
    dtypes = [x.dtype for x in targets] + [real] * extra
    results = evaluate(formula, [*old, *operands], old[0].shape, real, dtypes)
    new = results[: len(targets)]
    if rows is not None:
        new = [replace_rows(x, rows, values) for x, values in zip(targets, new, strict=True)]
    return [*results[len(targets) :], *new]


def replace_rows(table: Any, rows: Any, values: Any) -> Any:
    """A copy of `table` with `values` at the distinct `rows`. A row out of range is skipped."""
    padded = np.concatenate([table, table[:1]])
    padded[np.where((rows >= 0) & (rows < len(table)), rows, len(table))] = values
    return padded[:-1]
