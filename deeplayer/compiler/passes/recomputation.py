"""Which results are quicker to compute again than to store and load."""

from __future__ import annotations

import math
from collections.abc import Container

import numpy as np

from deeplayer.compiler.ir import scalar
from deeplayer.compiler.ir.formula import ScalarFunction, cast
from deeplayer.compiler.ir.graph import Aliases, Graph, Value
from deeplayer.compiler.ir.primitives.elementwise import evaluate

_CHEAP_FUNCTIONS = scalar.PREDICATES | {
    np.add, np.subtract, np.multiply, np.divide, np.negative, np.square, np.absolute, np.maximum,
    np.minimum, np.where, cast,
}  # fmt: skip


def find_recomputable_values(graph: Graph, invariants: Container[Value] = ()) -> set[Value]:
    """The results of one cheap instruction that reads at most one array of their size, apart from
    the `invariants` of a loop.

    An operand of a maximum or a minimum is never among them. It is later compared with the extreme
    or subtracted from it, and a second computation might round differently as a fused multiply-add.
    """
    aliases = Aliases(graph)
    exact = {
        aliases[x]
        for op in graph.ops
        if op.settings.get("combine", np.add) is not np.add
        for x in op.inputs
    }
    found: set[Value] = set()
    for op in graph.ops:
        formula = op.settings["formula"] if op.primitive is evaluate else None
        if not isinstance(formula, ScalarFunction) or len(formula.instructions) != 1:
            continue
        sizes = [math.prod(x.shape) for x in set(op.inputs) if x not in invariants]
        large_count = sum(size >= math.prod(op.settings["shape"]) for size in sizes)
        if formula.instructions[0].function in _CHEAP_FUNCTIONS and large_count <= 1:
            found.update(op.outputs)
    return found - exact
