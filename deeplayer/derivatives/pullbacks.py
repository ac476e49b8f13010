"""A backward pass as a graph of its own, which can run after its forward pass's trace has ended."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import Any

from deeplayer.compiler.ir.graph import ArrayType, Graph, Op, Value
from deeplayer.compiler.ir.tracer import Tracer
from deeplayer.compiler.ir.tracing import get_trace, trace_graph
from deeplayer.compiler.passes.dead_code import eliminate_dead_code
from deeplayer.compiler.passes.recomputation import find_recomputable_values
from deeplayer.derivatives.arrays.subgraphs import Template, as_tracer, inline_graph, split_arrays


class Pullback:
    """`function`, traced on cotangents of the given types.

    Of what it closes over, it keeps the arrays that outlive a trace, such as weights, and reads
    them live. The others are its residuals, which `trace_pullback` returns.
    """

    __slots__ = ("_arrays", "graph", "template")

    def __init__(self, graph: Graph, template: Template, arrays: Sequence[Any]) -> None:
        self.graph, self.template, self._arrays = graph, template, arrays

    def __call__(self, cotangents: Sequence[Any], residuals: Sequence[Any]) -> Any:
        captured = map(get_trace().capture, self._arrays)
        return self.template.fill(inline_graph(self.graph, [*cotangents, *residuals, *captured]))


def trace_pullback(
    function: Callable[[list[Tracer]], Any],
    types: Sequence[ArrayType],
    recomputed: Sequence[Op] = (),
) -> tuple[Pullback, list[Tracer]]:
    """The pullback saves the operands of the `recomputed` ops in place of their results."""
    templates = []

    def run_flat(*cotangents: Tracer) -> list[Tracer]:
        arrays, template = split_arrays(function(list(cotangents)))
        templates.append(template)
        return [as_tracer(x) for x in arrays]

    inner = trace_graph(run_flat, types)
    graph = eliminate_dead_code(inner.graph)
    used = {*graph.outputs, *(x for op in graph.ops for x in op.inputs)}
    free = [
        pair for pair in zip(graph.inputs[len(types) :], inner.free, strict=True) if pair[0] in used
    ]
    saved, captured = ([x for x in free if (x[1].array is None) is flag] for flag in (True, False))
    producers = {op.outputs[0]: op for op in recomputed}
    for value, tracer in list(saved):
        if (op := producers.get(tracer.value)) is not None:
            operands = [(Value(x.shape, x.dtype), get_trace().wrap(x)) for x in op.inputs]
            graph.ops.insert(0, replace(op, inputs=tuple(dict(operands)), outputs=(value,)))
            saved = [pair for pair in saved if pair[0] is not value] + operands
    graph.inputs = graph.inputs[: len(types)] + [value for value, _ in saved + captured]
    graph.captured = {x: memory for x, memory in graph.captured.items() if x in used}
    return Pullback(graph, templates[0], [x.array for _, x in captured]), [x for _, x in saved]


def find_cheap_ops(ops: list[Op], inputs: Container[Value]) -> list[Op]:
    """The `ops` whose result is quicker to compute again than to save, because their one large
    operand is among the layer's `inputs`, which its caller keeps anyway."""
    cheap = find_recomputable_values(Graph(ops=ops))

    def is_kept_or_small(x: Value, result: Value) -> bool:
        return x in inputs or math.prod(x.shape) < math.prod(result.shape)

    return [
        op
        for op in ops
        if len(op.outputs) == 1
        and op.outputs[0] in cheap
        and all(is_kept_or_small(x, op.outputs[0]) for x in op.inputs)
    ]
