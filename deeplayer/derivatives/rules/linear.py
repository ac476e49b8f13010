"""Rules for views, indexing, reductions and products."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from deeplayer.compiler.ir import views
from deeplayer.compiler.ir.primitives.elementwise import copy, evaluate
from deeplayer.compiler.ir.primitives.indexing import join, reverse, take_rows
from deeplayer.compiler.ir.primitives.products import product
from deeplayer.compiler.ir.primitives.reductions import reduce
from deeplayer.compiler.ir.tracer import Tracer
from deeplayer.derivatives.arrays import primitives
from deeplayer.derivatives.arrays.operations import (
    cast,
    gather_rows,
    multiply_matrices,
    reduce_axes,
    reverse_axes,
    scatter_rows,
    sum_to_shape,
)
from deeplayer.derivatives.rules.table import (
    FORWARD_RULES,
    REVERSE_RULES,
    Call,
    Slice,
    apply_linear,
    bilinear,
    decomposes,
    define_rules,
    linear,
)

define_rules(primitives.identity, lambda call, tangents: tangents[0], lambda call, g, index: g)
linear(copy)(lambda call, g, index: cast(g, call.op.inputs[0].dtype))
linear(views.reshape)(lambda call, g, index: g.reshape(call.op.inputs[0].shape))
linear(views.broadcast)(lambda call, g, index: sum_to_shape(g, call.op.inputs[0].shape))
linear(views.transpose)(lambda call, g, index: g.transpose(np.argsort(call.get("axes")).tolist()))
linear(reverse)(lambda call, g, index: reverse_axes(g, [call.get("axis")]))
linear(views.index)(lambda call, g, index: Slice(call.get("key"), g))


@linear(views.write_back)
def _transpose_write_back(call: Call, cotangent: Any, index: int) -> Any:
    view, setting = call.get("view"), call.get("setting")
    if index:
        return view(cotangent, setting)
    if call.inputs[1].size == cotangent.size:
        return None
    remainder = cotangent.copy()
    view(remainder, setting)[...] = 0
    return remainder


def _split_joined(call: Call, cotangents: Sequence[Any], indices: Sequence[int]) -> list[Any]:
    axis, parts = call.get("axis"), call.op.inputs
    edges = [0, *accumulate(part.shape[axis] for part in parts)]
    slices = (cotangents[0][*[slice(None)] * axis, edges[i] : edges[i + 1]] for i in indices)
    return [cast(x, parts[i].dtype) for x, i in zip(slices, indices, strict=True)]


FORWARD_RULES[join] = lambda call, tangents: [apply_linear(call, tangents)]
REVERSE_RULES[join] = _split_joined


def _push_forward_rows(call: Call, tangents: Sequence[Any]) -> Any:
    # The row numbers may be stored as floats, and still have no derivative.
    return None if tangents[0] is None else call.apply_to([tangents[0], call.inputs[1]])


def _transpose_rows(call: Call, cotangent: Any, index: int) -> Any:
    table, rows = call.inputs
    return None if index else scatter_rows(np.add, cast(cotangent, table.dtype), rows, len(table))


define_rules(take_rows, _push_forward_rows, _transpose_rows)


@linear(primitives.cumulative_sum)
def _transpose_cumulative_sum(call: Call, cotangent: Any, index: int) -> Any:
    axis = call.get("axis")
    return np.flip(np.flip(cotangent, axis).cumsum(axis), axis)


# A maximum or a minimum is locally the mean of the elements that attain it.


def _gather_from_output(call: Call, y: Any) -> Any:
    """For each element of the operand, the element of `y` to which it contributes."""
    if call.op.primitive is reduce:
        return np.broadcast_to(y, call.op.inputs[0].shape)
    return gather_rows(y, call.inputs[1])


def _collect(call: Call, x: Any) -> Any:
    if call.op.primitive is reduce:
        return reduce_axes(np.add, x, call.get("axes"))
    return scatter_rows(np.add, x, call.inputs[1], call.get("row_count"))


def _find_extremes(call: Call) -> tuple[Any, Any]:
    is_extreme = call.inputs[0] == _gather_from_output(call, call.outputs[0])
    return is_extreme, np.maximum(_collect(call, cast(is_extreme, call.op.inputs[0].dtype)), 1)


def _push_forward_combination(call: Call, tangents: Sequence[Any]) -> Any:
    if call.get("combine") is np.add:
        return apply_linear(call, tangents)
    is_extreme, count = _find_extremes(call)
    return _collect(call, np.where(is_extreme, tangents[0], 0)) / count


def _transpose_combination(call: Call, cotangent: Any, index: int) -> Any:
    if call.get("combine") is np.add:
        return _gather_from_output(call, cotangent)
    is_extreme, count = _find_extremes(call)
    return np.where(is_extreme, _gather_from_output(call, cotangent / count), 0)


define_rules(reduce, _push_forward_combination, _transpose_combination)
define_rules(primitives.scatter, _push_forward_combination, _transpose_combination)


@decomposes(reduce)
def _separate_formula(
    combine: np.ufunc, formula: Any, operands: Any, shape: Any, axes: Any, real: Any, count: int
) -> list[Any]:
    terms = evaluate(formula, operands, shape, real, [real] * count)
    return [reduce_axes(combine, x, axes) for x in terms]


def _multiply_like(operand: Any, left: Any, right: Any, row_major: bool | None) -> Any:
    """`left @ right`, summed to the shape of `operand`. A matrix gets its layout too, so that a
    weight's update reads its gradient in order."""
    steps = operand.steps if isinstance(operand, Tracer) else ()
    if len(steps) == left.ndim == 2 and 0 < steps[0] < steps[1]:
        return sum_to_shape(multiply_matrices(right.mT, left.mT).mT, operand.shape)
    return sum_to_shape(multiply_matrices(left, right, row_major), operand.shape)


@bilinear(product)
def _transpose_product(call: Call, cotangent: Any, index: int) -> Any:
    if index == 2:
        return sum_to_shape(cotangent, call.op.inputs[2].shape)
    a, b = call.inputs[:2]
    if index:
        return _multiply_like(b, a.mT, cotangent, True)
    return _multiply_like(a, cotangent, b.mT, None)
