"""Removing needless copies, and adding those that let each write be done in place."""

from __future__ import annotations

from collections import Counter, defaultdict

from deeplayer.compiler.ir.formula import Register, ScalarFunction
from deeplayer.compiler.ir.graph import Aliases, Graph, Op, Value
from deeplayer.compiler.ir.primitives.elementwise import copy, evaluate
from deeplayer.compiler.ir.primitives.indexing import join, take_rows
from deeplayer.compiler.ir.views import reshape, transpose, write_back


def elide_copies(graph: Graph) -> Graph:
    """Drop each copy of a new array, or of a whole view of one, that nothing else reads."""
    reader_counts = Counter([*graph.outputs, *(x for op in graph.ops for x in op.inputs)])
    unshared: set[Value] = set()
    sources: dict[Value, Value] = {}
    ops = []
    for op in graph.ops:
        reads_unshared = len(op.inputs) == 1 and op.inputs[0] in unshared
        if reads_unshared and _is_plain_copy(op):
            sources[op.outputs[0]] = sources.get(op.inputs[0], op.inputs[0])
        else:
            ops.append(op.substitute(sources))
        is_whole_view = reads_unshared and op.primitive in (reshape, transpose)
        if is_whole_view or op.primitive in (evaluate, join, take_rows):
            unshared.update(x for x in op.outputs if reader_counts[x] == 1)
    return graph.rewrite(ops, sources) if sources else graph


def _is_plain_copy(op: Op) -> bool:
    formula = op.settings.get("formula")
    return (
        op.primitive is evaluate
        and isinstance(formula, ScalarFunction)
        and not formula.instructions
        and [type(result) for result in formula.results] == [Register]
        and len({(x.shape, x.dtype) for x in (*op.inputs, *op.outputs)}) == 1
    )


def insert_copies(graph: Graph) -> Graph:
    """Copy each value that is still read after its memory is overwritten, before that write."""
    aliases = Aliases(graph)
    last_reads: dict[Value, int] = {}
    for position, op in enumerate(graph.ops):
        # Writing back a part that was computed in place reads nothing.
        if not (op.primitive is write_back and aliases[op.inputs[0]] is aliases[op.inputs[1]]):
            last_reads.update(dict.fromkeys(op.inputs, position))
    last_reads.update(dict.fromkeys(graph.outputs, len(graph.ops)))

    current: dict[Value, list[Value]] = defaultdict(list)
    for value in (*graph.inputs, *graph.captured):
        current[value].append(value)
    copies: dict[Value, Value] = {}
    ops = []
    for position, op in enumerate(graph.ops):
        in_place = op.primitive is write_back and aliases[op.inputs[0]] is aliases[op.inputs[1]]
        rewritten = op if in_place else op.substitute(copies)
        for index in op.written:
            for value in current.pop(aliases[op.inputs[index]], ()):
                if last_reads.get(value, -1) > position:
                    copies[value] = Value(value.shape, value.dtype)
                    settings = {"order": None, "dtype": value.dtype}
                    ops.append(Op(copy, (value,), settings, (copies[value],), label=op.label))
        ops.append(rewritten)
        for output in op.outputs:
            current[aliases[output]].append(output)
    return graph.rewrite(ops, copies)
