"""Composite primitives, replaced by the ops that compute them."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from deeplayer.compiler.ir.graph import Aliases, Graph, Op, Value
from deeplayer.compiler.ir.primitive import AnyPrimitive
from deeplayer.compiler.ir.primitives.elementwise import copy
from deeplayer.compiler.ir.recording import LABEL
from deeplayer.compiler.ir.structure import flatten_tree
from deeplayer.compiler.ir.tracing import Trace
from deeplayer.compiler.passes.dead_code import eliminate_dead_code


def expand_composites(graph: Graph, kept: Container[AnyPrimitive] = ()) -> Graph:
    """An expansion is pure: it writes only into arrays that it made."""

    def is_kept(op: Op) -> bool:
        return op.primitive.expansion is None or op.primitive in kept

    if all(map(is_kept, graph.ops)):
        return graph
    graph = eliminate_dead_code(graph)  # An expanded loop would hide its unused outputs.
    trace, written = Trace(), Aliases(graph).written
    replacements: dict[Value, Value] = {}
    for op in graph.ops:
        op = op.substitute(replacements)
        if is_kept(op):
            trace.graph.add(op)
        else:
            replacements.update(zip(op.outputs, _expand_op(trace, op, written), strict=True))
    expanded = replace(
        graph.rewrite(trace.graph.ops, replacements),
        captured=graph.captured | trace.graph.captured,
        constants=graph.constants | trace.graph.constants,
    )
    return expand_composites(expanded, kept)


def _expand_op(trace: Trace, op: Op, written: set[Value]) -> list[Value]:
    assert op.primitive.expansion is not None
    token = LABEL.set(op.label)
    try:
        with trace.activate():
            returned = op.primitive.expansion(*op.get_arguments([*map(trace.wrap, op.inputs)]))
            # A result may be a view of an operand, which a later write must not reach.
            results = [
                copy(x, None, x.dtype) if output in written else x
                for x, output in zip(flatten_tree(returned)[0], op.outputs, strict=True)
            ]
            return [trace.capture(result).value for result in results]
    finally:
        LABEL.reset(token)
