"""Constant folding."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from deeplayer.backend.arrays import Array
from deeplayer.compiler.ir.allocations import Allocation, locate_array
from deeplayer.compiler.ir.graph import Aliases, Graph, Value
from deeplayer.compiler.ir.structure import flatten_tree

# A larger result would cost each plan more memory than computing it costs a run.
_MOST_ELEMENTS = 1 << 16


def fold_constants(graph: Graph) -> Graph:
    """Run the reference of each op whose inputs are constant, and keep its results as constants."""
    if not graph.constants:
        return graph
    known: dict[Value, Array] = {value: graph.captured[value].array for value in graph.constants}
    folded: dict[Value, Allocation] = {}
    aliases, ops = Aliases(graph), []
    # A failed check reads the value for its message from the program's own memory.
    checked = {aliases[x] for op in graph.ops if op.primitive.has_effect for x in op.inputs}
    written = aliases.written | checked
    for op in graph.ops:
        is_constant = op.inputs and all(value in known for value in op.inputs)
        is_pure = not (op.written or op.primitive.has_effect) and written.isdisjoint(op.outputs)
        if (
            is_constant
            and is_pure
            and all(math.prod(x.shape) <= _MOST_ELEMENTS for x in op.outputs)
        ):
            with np.errstate(all="ignore"):
                results = op.primitive.reference(*op.get_arguments([known[x] for x in op.inputs]))
            for value, result in zip(op.outputs, flatten_tree(results)[0], strict=True):
                known[value] = np.array(result, value.dtype, order="C")
            if not op.primitive.is_view:  # A view costs nothing, and a broadcast takes no memory.
                folded |= {value: locate_array(known[value])[0] for value in op.outputs}
                continue
        ops.append(op)
    captured, constants = graph.captured | folded, graph.constants | set(folded)
    return replace(graph, ops=ops, captured=captured, constants=constants)
