"""`Sample`: a function's trace at one size, in a form that can be compared with another's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Shape
from deeplayer.compiler.ir import views
from deeplayer.compiler.ir.graph import Graph, Op, Value
from deeplayer.compiler.ir.primitives.loops import loop
from deeplayer.compiler.ir.primitives.reductions import reduce
from deeplayer.compiler.padding.indexing import get_index_key, get_starts
from deeplayer.compiler.padding.rules import RULES
from deeplayer.compiler.passes.dead_code import eliminate_dead_code
from deeplayer.compiler.passes.expansion import expand_composites
from deeplayer.compiler.plan import trace

# The shapes of an op's values imply these, or they do not affect its results.
_IGNORED_SETTINGS = {"shape", "error", "room", "most", "capacity", "setting", "key", "body"}


class Sample:
    """`signature` is all of the graph but `numbers`: the shape of each value, and the starts of
    each op that slices. `arrays` are the captured ones. All three are in the order of the ops."""

    guard: Callable[[], bool]
    reads_sizes: bool

    def __init__(self, function: Callable[..., Any], values: Sequence[Any]) -> None:
        self.trace, self.leaves, self.structure = trace(function, values)
        self.graph = _simplify(self.trace.graph)
        self.signature: list[Any] = [self.structure, len(self.trace.free)]
        self.numbers: dict[Value | Op, Shape] = {}
        self.arrays: dict[Value, Any] = {}
        self._indices: dict[Value, int] = {}
        self._describe_graph(self.graph)

    def _describe_graph(self, graph: Graph) -> None:
        def describe_value(value: Value) -> int:
            if value not in self._indices:
                self._indices[value], self.numbers[value] = len(self._indices), value.shape
                self.signature.append((value.dtype, value.ndim, value in graph.captured))
                if value in graph.captured:
                    self.arrays[value] = graph.captured[value].array
            return self._indices[value]

        def describe_values(*values: Value) -> None:
            self.signature.append(list(map(describe_value, values)))

        describe_values(*graph.inputs)
        for op in graph.ops:
            describe_values(*op.inputs, *op.outputs)
            self._describe_settings(op)
        describe_values(*graph.outputs, *graph.updates, *graph.updates.values())

    def _describe_settings(self, op: Op) -> None:
        settings = {name: x for name, x in op.settings.items() if name not in _IGNORED_SETTINGS}
        if (key := get_index_key(op)) is not None:
            self.numbers[op] = get_starts(key, op.inputs[0].shape)
            settings["key"] = [x.step if isinstance(x, slice) else x is None for x in key]
        elif op.primitive is views.strided:
            settings["layout"] = settings["layout"]._replace(shape=())
        elif op.primitive is reduce:
            self.numbers[op] = tuple(op.settings["shape"])
        elif op.primitive is loop:
            op.settings["body"].graph = _simplify(op.settings["body"].graph)
            self._describe_graph(op.settings["body"].graph)
        elif op.settings.get("view") not in (None, views.reshape):
            settings["setting"] = op.settings["setting"]
        has_array = any(isinstance(x, np.ndarray) for x in settings.values())
        self.signature.append(
            op if has_array else (op.primitive, op.structure, op.written, settings)
        )


def _simplify(graph: Graph) -> Graph:
    return eliminate_dead_code(expand_composites(eliminate_dead_code(graph), RULES))
