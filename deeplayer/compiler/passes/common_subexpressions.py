"""Common-subexpression elimination."""

from __future__ import annotations

from collections.abc import Hashable

from deeplayer.compiler.ir.graph import Aliases, Graph, Op, Value


def eliminate_common_subexpressions(graph: Graph) -> Graph:
    """Replace an op by an earlier one with the same primitive, inputs and settings.

    A result that is later written in place keeps its own memory, and so does each output.
    """
    aliases = Aliases(graph)
    returned = {aliases[output] for output in graph.outputs}
    earlier: dict[Hashable, Op] = {}
    replacements: dict[Value, Value] = {}
    ops = []
    for original in graph.ops:
        op = original.substitute(replacements)
        if op.written or op.primitive.has_effect or not aliases.written.isdisjoint(op.outputs):
            ops.append(op)
            continue
        settings = [tuple(x) if type(x) is list else x for x in op.settings.values()]
        first = earlier.setdefault((op.primitive, op.inputs, op.structure, *settings), op)
        pairs = list(zip(op.outputs, first.outputs, strict=True))
        if first is op or any(returned.issuperset(pair) for pair in pairs):
            ops.append(op)
            continue
        replacements.update(pairs)
        returned.update([new for old, new in pairs if old in returned])
    return graph.rewrite(ops, replacements)
