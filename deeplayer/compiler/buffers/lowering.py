"""From the pure graph to work on buffers. A new version takes its predecessor's memory."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from deeplayer.backend.arrays import Shape
from deeplayer.compiler.buffers import copies, maps
from deeplayer.compiler.buffers.graph import Lowerings, graph
from deeplayer.compiler.buffers.symbol import Symbol
from deeplayer.compiler.ir import views
from deeplayer.compiler.ir.graph import ArrayType, Graph, Value
from deeplayer.compiler.ir.primitive import AnyPrimitive
from deeplayer.compiler.ir.primitives import elementwise, indexing
from deeplayer.compiler.ir.primitives.loops import Body
from deeplayer.compiler.ir.tracing import trace_graph
from deeplayer.compiler.passes.pipeline import run_passes


def lower_graph(source: Graph, inputs: Sequence[Symbol]) -> list[Symbol]:
    """Append the work of `source` to the current buffer graph, and return its outputs."""
    target, outer_label = graph(), graph().label
    symbols: dict[Value, Symbol] = dict(zip(source.inputs, inputs, strict=True))
    for value, allocation in source.captured.items():
        symbols[value] = Symbol(target.get_buffer(allocation), *allocation.layout)
    pending = deque(source.ops)
    while pending:
        op = pending.popleft()
        target.label, target.pending_ops = op.label or outer_label, pending
        operands = [symbols[value] for value in op.inputs]
        if op.primitive is elementwise.assign or op.primitive is elementwise.update:
            operands = _copy_overlapping(operands, op.written)
        returned = target.lowerings[op.primitive](*op.get_arguments(operands))
        results = [returned] if type(returned) is Symbol else list(returned or ())
        results += [operands[index] for index in op.written]
        for value, symbol in zip(op.outputs, results, strict=True):
            assert (value.shape, value.dtype) == (symbol.shape, symbol.dtype), op.primitive
            symbols[value] = symbol
    target.label = outer_label
    for value, last in source.updates.items():
        if symbols[last] != symbols[value]:
            copies.assign(symbols[value], symbols[last])
    return [symbols[value] for value in source.outputs]


def lower_loop(
    scan: Callable[..., None],
    body: Body,
    sequences: Sequence[Symbol],
    state: Sequence[Symbol],
    constants: Sequence[Symbol],
    free: Sequence[Symbol],
    room: int,
    reverse: bool,
) -> None:
    """Call a device's `scan` with a step that lowers `body`, for a block of any batch size."""
    graphs: dict[tuple[Shape, ...], tuple[Graph, list[int]]] = {}
    count = len(body.graph.inputs) - len(free)

    def specialize_body(shapes: tuple[Shape, ...]) -> tuple[Graph, list[int]]:
        if shapes == tuple(value.shape for value in body.graph.inputs[:count]):
            return run_passes(body.graph, graph().lowerings), list(range(len(free)))
        types = [ArrayType(s, x.dtype) for s, x in zip(shapes, body.graph.inputs, strict=False)]
        trace = trace_graph(body.step, types, graph().device)
        positions = {id(tracer): position for position, tracer in enumerate(body.free)}
        return run_passes(trace.graph, graph().lowerings), [
            positions[id(tracer)] for tracer in trace.free
        ]

    def lower_step(*symbols: Symbol) -> None:
        shapes = tuple(symbol.shape for symbol in symbols[:count])
        if shapes not in graphs:
            graphs[shapes] = specialize_body(shapes)
        step, used = graphs[shapes]
        lower_graph(step, [*symbols[:count], *(symbols[count + position] for position in used)])

    scan(lower_step, sequences, state, [*constants, *free], room, reverse)


def _copy_overlapping(operands: list[Symbol], written: Sequence[int]) -> list[Symbol]:
    """An element-wise write in place must not reach an element that another one has yet to read."""
    targets = [operands[index] for index in written]
    return [
        copies.copied(x) if x not in targets and any(map(x.overlaps, targets)) else x
        for x in operands
    ]


def _lower_reshape(x: Symbol, shape: Shape) -> Symbol:
    view = x.find_view(views.reshape, shape)
    return copies.laid_out(x, range(x.ndim)).reshape(shape) if view is None else view


def _lower_write_back(base: Symbol, part: Symbol, view: AnyPrimitive, setting: Any) -> Symbol:
    if base.find_view(view, setting) == part:
        return base
    if view is views.reshape:
        return copies.copied(part.reshape(base.shape))
    result = copies.copied(base)
    copies.assign(result.take_view(view, setting), part)
    return result


def _lower_view(view: AnyPrimitive, x: Symbol, setting: Any) -> Symbol:
    return x.take_view(view, setting)


# These only choose layouts and record element-wise copies, which suits any device.
COMMON_LOWERINGS: Lowerings = {
    **{
        view: partial(_lower_view, view)
        for view in (views.transpose, views.broadcast, views.index, views.strided)
    },
    views.reshape: _lower_reshape,
    views.write_back: _lower_write_back,
    elementwise.positions: maps.positions,
    elementwise.empty: Symbol.new,
    elementwise.assign: copies.assign,
    elementwise.copy: copies.copied,
    indexing.take_rows: maps.take_rows,
    indexing.join: maps.join,
}
