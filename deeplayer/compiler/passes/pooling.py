"""ReLU commutes with max pooling, so it and its gradient can be computed on the pooled images."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from deeplayer.compiler.ir.expressions import unchanged
from deeplayer.compiler.ir.formula import Register, ScalarFunction, trace_formula
from deeplayer.compiler.ir.graph import Aliases, Graph, Op, Value
from deeplayer.compiler.ir.primitives.elementwise import evaluate
from deeplayer.compiler.ir.primitives.images import pool, pool_wrt_x
from deeplayer.compiler.ir.primitives.reductions import reduce


def pool_before_relu(graph: Graph) -> Graph:
    """A window with no positive element may get another winner, but its gradient is zero."""
    if not any(op.primitive is pool for op in graph.ops):
        return graph
    readers: dict[Value, list[Op]] = defaultdict(list)
    for op in graph.ops:
        for value in op.inputs:
            readers[value].append(op)
    kept, aliases = {*graph.outputs, *graph.updates.values()}, Aliases(graph)
    rewritten: dict[Op, list[Op]] = {}
    for relu in filter(_is_relu, graph.ops):
        ops = readers[relu.outputs[0]]
        if not ops or ops[0].primitive is not pool or not ops[0].settings["largest"]:
            continue
        values = [x for op in (relu, *ops) for x in (*op.inputs, *op.outputs)]
        if relu.outputs[0] in kept or any(aliases[x] in aliases.written for x in values):
            continue
        pooling, *backward = ops
        if backward and not (
            _is_backward_pass(relu, *ops)
            and backward[0].outputs[0] not in kept
            and readers[backward[0].outputs[0]] == backward[1:]
        ):
            continue
        if rewritten.keys().isdisjoint([relu, *ops]):
            rewritten |= _commute(relu, pooling, backward, readers)
    return graph.rewrite([new for op in graph.ops for new in rewritten.get(op, [op])], {})


def _is_relu(op: Op) -> bool:
    if op.primitive is not evaluate or len(op.inputs) != 1 or len(op.outputs) != 1:
        return False
    [x], [y] = op.inputs, op.outputs
    is_plain = x.shape == y.shape and x.dtype == y.dtype == op.settings["real"]
    return is_plain and _trace(op) == trace_formula(_rectify, [x.dtype], x.dtype)


def _rectify(x: Any) -> Any:
    return np.maximum(x, 0)


def _trace(op: Op) -> ScalarFunction:
    return trace_formula(op.settings["formula"], [x.dtype for x in op.inputs], op.settings["real"])


def _is_backward_pass(relu: Op, pooling: Op, *ops: Op) -> bool:
    """Whether `ops` are the pool's gradient, and then its product with a function of the ReLU's
    result alone that is zero at zero."""
    if [op.primitive for op in ops] != [pool_wrt_x, evaluate]:
        return False
    spread, scaling = ops
    [x], [y], [gradient], formula = relu.inputs, relu.outputs, spread.outputs, _trace(scaling)
    if spread.inputs[0] is not y or spread.settings["window"] != pooling.settings["window"]:
        return False
    if scaling.inputs != (y, x, gradient) or formula.used != [True, False, True]:
        return False
    *derivative, product = formula.instructions
    last = Register(formula.arity + len(derivative))
    return (
        (product.function, formula.results) == (np.multiply, (last,))
        and product.operands.count(Register(2)) == 1
        and all(Register(2) not in instruction.operands for instruction in derivative)
        and formula(*np.array([0, 0, 1], y.dtype)) == 0
    )


def _commute(
    relu: Op, pooling: Op, backward: list[Op], readers: dict[Value, list[Op]]
) -> dict[Op, list[Op]]:
    [x], [y] = relu.inputs, pooling.outputs
    largest, scaled, shape = Value(y.shape, y.dtype), Value(y.shape, y.dtype), {"shape": y.shape}
    new = {
        relu: [],
        pooling: [
            replace(pooling, inputs=(x,), outputs=(largest,)),
            replace(relu, inputs=(largest,), outputs=(y,), settings=relu.settings | shape),
        ],
    }
    if backward:
        spread, scaling = backward
        inputs, settings = (y, largest, spread.inputs[1]), scaling.settings | shape
        new[spread] = []
        new[scaling] = [
            replace(scaling, inputs=inputs, outputs=(scaled,), settings=settings),
            replace(spread, inputs=(x, scaled), outputs=scaling.outputs),
        ]
        for op in filter(_is_channel_sum, readers[scaling.outputs[0]]):  # A bias's gradient.
            new[op] = [replace(op, inputs=(scaled,), settings=op.settings | shape)]
    return new


def _is_channel_sum(op: Op) -> bool:
    expected = {"combine": np.add, "formula": unchanged, "axes": (0, 2, 3)}
    return op.primitive is reduce and all(op.settings[name] == x for name, x in expected.items())
