"""Graphs as functions, and the nestings of arrays that go in and out of them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from deeplayer.backend.devices import is_array, on_gpu
from deeplayer.compiler.ir.graph import ArrayType, Graph, Op, Value
from deeplayer.compiler.ir.primitives.elementwise import copy
from deeplayer.compiler.ir.structure import flatten_tree, unflatten_tree
from deeplayer.compiler.ir.tracer import Tracer
from deeplayer.compiler.ir.tracing import get_trace
from deeplayer.derivatives.arrays.operations import make_constant

_ARRAY = object()


@dataclass(frozen=True)
class Template:
    """A nesting without its arrays. Its other leaves are compared by identity."""

    structure: Hashable
    identities: tuple[int, ...]
    leaves: tuple[Any, ...] = field(compare=False)

    def fill(self, arrays: Iterable[Any]) -> Any:
        remaining = iter(arrays)
        leaves = [next(remaining) if leaf is _ARRAY else leaf for leaf in self.leaves]
        return unflatten_tree(self.structure, leaves)


def is_any_array(leaf: Any) -> bool:
    return isinstance(leaf, Tracer | ArrayType) or is_array(leaf)


def split_arrays(tree: Any) -> tuple[list[Any], Template]:
    leaves, structure = flatten_tree(tree)
    rest = tuple(_ARRAY if is_any_array(leaf) else leaf for leaf in leaves)
    return list(filter(is_any_array, leaves)), Template(structure, tuple(map(id, rest)), rest)


def as_tracer(array: Any) -> Tracer:
    """An array of the current trace. A host array is taken to be constant."""
    if isinstance(array, Tracer) or on_gpu(array):
        return get_trace().capture(array)
    return make_constant(array)


def borrow(array: Any) -> Tracer:
    """A tracer of the current value of `array`. A write to either does not reach the other."""
    return get_trace().wrap(as_tracer(array).value)


def inline_graph(
    graph: Graph, arguments: Sequence[Any], intercept: Callable[[Op], bool] | None = None
) -> list[Tracer]:
    """Append the ops of `graph` to the current trace, other than those that `intercept` takes."""
    trace = get_trace()
    tracers: dict[Value, Any] = dict(zip(graph.inputs, map(as_tracer, arguments), strict=True))
    values = {inner: tracer.value for inner, tracer in tracers.items()}
    values |= {x: as_tracer(copy(tracers[x], None, x.dtype)).value for x in graph.updates}
    values |= {x: make_constant(memory.array).value for x, memory in graph.captured.items()}
    for op in graph.ops:
        inputs = tuple([values[x] for x in op.inputs])
        outputs = tuple([Value(x.shape, x.dtype) for x in op.outputs])
        values.update(zip(op.outputs, outputs, strict=True))
        inlined = Op(op.primitive, inputs, op.settings, outputs, op.written, op.structure)
        if intercept is None or not intercept(inlined):
            trace.graph.add(inlined)
    for inner, last in graph.updates.items():
        tracers[inner][...] = trace.wrap(values[last])
    return [trace.wrap(values[x]) for x in graph.outputs]
