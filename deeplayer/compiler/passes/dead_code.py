"""Dead-code elimination."""

from __future__ import annotations

from dataclasses import replace

from deeplayer.compiler.ir.graph import Graph


def eliminate_dead_code(graph: Graph) -> Graph:
    """Keep the ops that lead to an output, to an update or to an effect."""
    live, kept = {*graph.outputs, *graph.updates.values()}, []
    for op in reversed(graph.ops):
        if op.primitive.has_effect or not live.isdisjoint(op.outputs):
            if op.primitive.prune is not None and not live.issuperset(op.outputs):
                op = op.primitive.prune(op, live)
            live.update(op.inputs)
            kept.append(op)
    live.update(graph.updates)
    captured = {value: x for value, x in graph.captured.items() if value in live}
    return replace(graph, ops=kept[::-1], captured=captured, constants=graph.constants & live)
