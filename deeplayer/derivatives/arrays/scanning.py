"""`scan`: a loop whose step is a pure function, traced once."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from deeplayer.compiler.ir.graph import ArrayType, Graph, Op, Value
from deeplayer.compiler.ir.primitive import primitive
from deeplayer.compiler.ir.primitives import loops
from deeplayer.compiler.ir.primitives.elementwise import assign, empty
from deeplayer.compiler.ir.primitives.reductions import stop_if
from deeplayer.compiler.ir.recording import is_tracing
from deeplayer.compiler.ir.structure import flatten_tree
from deeplayer.compiler.ir.tracer import Tracer
from deeplayer.compiler.ir.tracing import get_trace, trace_graph
from deeplayer.compiler.passes.dead_code import eliminate_dead_code
from deeplayer.derivatives.arrays.dtypes import get_common_dtype, narrow_dtype
from deeplayer.derivatives.arrays.errors import make_tracing_error
from deeplayer.derivatives.arrays.operations import cast
from deeplayer.derivatives.arrays.subgraphs import (
    Template,
    as_tracer,
    borrow,
    inline_graph,
    split_arrays,
)
from deeplayer_protocols import ShapeError, flatten, map_leaves
from deeplayer_protocols.trees import outline

type Step = Callable[[Any, Any], tuple[Any, Any]]
type FlatStep = Callable[[list[Tracer], list[Tracer]], tuple[Sequence[Any], Sequence[Any]]]


@dataclass(eq=False)
class Body:
    """`graph` takes the state, one slice of each sequence and the constants to the next state and
    one slice of each output."""

    graph: Graph
    state_count: int
    sequence_count: int
    length: int
    reverse: bool

    def partition[T](self, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """The state, the sequences and the constants."""
        first, second = self.state_count, self.state_count + self.sequence_count
        return list(operands[:first]), list(operands[first:second]), list(operands[second:])

    def get_output_types(self) -> list[ArrayType]:
        return [
            x if index < self.state_count else ArrayType((self.length, *x.shape), x.dtype)
            for index, x in enumerate(self.graph.outputs)
        ]

    def __str__(self) -> str:
        return str(self.graph)


def _expand_scan(operands: Sequence[Any], body: Body) -> list[Any]:
    initial, sequences, constants = body.partition(operands)
    state = [empty(x.shape, x.dtype) for x in initial]
    for target, source in zip(state, initial, strict=True):
        assign(target, source)
    outputs = [empty(x.shape, x.dtype) for x in body.get_output_types()[len(state) :]]

    def run_step(*arrays: Any) -> None:
        stop = len(arrays) - len(constants)
        slices = [x[0, ...] for x in arrays[1:stop]]
        inputs, targets = slices[: len(sequences)], slices[len(sequences) :]
        current = [borrow(x) for x in targets[len(outputs) :]]
        results: list[Any] = inline_graph(body.graph, [*current, *inputs, *arrays[stop:]])
        for target, result in zip(
            targets, results[len(state) :] + results[: len(state)], strict=True
        ):
            assign(target, result)

    # A batch axis of size 1 keeps the device from splitting the rows, which may interact.
    counter = as_tracer(np.broadcast_to(np.float32(0), (body.length,)))
    batched = [x[:, None] for x in (counter, *sequences, *outputs)]
    loops.scan(run_step, batched, [x[None] for x in state], constants, 1, body.reverse)
    return [*state, *outputs]


def _prune_scan(op: Op, live: Container[Value]) -> Op:
    """Keep the `live` outputs, the state that they depend on, and the operands that those read."""
    body: Body = op.settings["body"]
    kept: list[int] = []
    required = [index for index, x in enumerate(op.outputs) if x in live]
    while required != kept:
        kept = required
        graph = eliminate_dead_code(
            replace(body.graph, outputs=[body.graph.outputs[index] for index in kept])
        )
        used = {*graph.outputs, *(x for inner in graph.ops for x in inner.inputs)}
        read = [index for index, x in enumerate(graph.inputs) if x in used]
        required = sorted({*kept, *(index for index in read if index < body.state_count)})
    state = [index for index in kept if index < body.state_count]
    others = [index for index in read if index >= body.state_count]
    graph.inputs = [graph.inputs[index] for index in state + others]
    sequence_count = sum(index < body.state_count + body.sequence_count for index in others)
    pruned = replace(body, graph=graph, state_count=len(state), sequence_count=sequence_count)
    inputs, structure = flatten_tree(([op.inputs[index] for index in state + others],))
    outputs = tuple(op.outputs[index] for index in kept)
    return Op(op.primitive, tuple(inputs), {"body": pruned}, outputs, (), structure, op.label)


@primitive(
    lambda operands, body: body.get_output_types(),
    ["operands"],
    expansion=_expand_scan,
    prune=_prune_scan,
)
def scan(operands: Sequence[Any], body: Body) -> list[Any]:
    """The last state, then the stacked outputs. Only a trace records it."""
    raise NotImplementedError("outside a trace, a scan is a Python loop")


def bind_scan(
    step: FlatStep, state: Sequence[Any], sequences: Sequence[Any], length: int, reverse: bool
) -> tuple[list[Any], list[Any]]:
    """Record a scan over lists of tracers. What `step` closes over becomes the constants."""
    trace, count = get_trace(), len(state)

    def run_step(*arrays: Tracer) -> list[Any]:
        inputs = [borrow(x) for x in arrays]
        new_state, outputs = step(inputs[:count], inputs[count:])
        return [as_tracer(x) for x in (*new_state, *outputs)]

    types = [*state, *(ArrayType(x.shape[1:], x.dtype) for x in sequences)]
    inner = trace_graph(run_step, types)
    body = Body(eliminate_dead_code(inner.graph), count, len(sequences), length, reverse)
    operands = [trace.capture(x) for x in (*state, *sequences, *inner.free)]
    if body.graph.updates or any(op.primitive.has_effect for op in body.graph.ops):
        return _thread_effects(body, operands)
    # An output that only repeats a sequence or another output is not stored again.
    results: dict[Any, Any] = dict(
        zip(body.partition(body.graph.inputs)[1], sequences, strict=True)
    )
    requested = body.graph.outputs[count:]
    stored = [x for x in dict.fromkeys(requested) if x not in results]
    body.graph.outputs[count:] = stored
    returned = scan(operands, body)
    results.update(zip(stored, returned[count:], strict=True))
    return returned[:count], [borrow(results[x]) for x in requested]


def _thread_effects(body: Body, operands: list[Any]) -> tuple[list[Any], list[Any]]:
    """Make a step pure: the arrays that it writes, such as the random stream's counter, join the
    state, and its checks become outputs that are tested after the loop."""
    state, sequences, constants = body.partition(operands)
    inputs = body.partition(body.graph.inputs)[2]
    written = [index for index, x in enumerate(inputs) if x in body.graph.updates]
    checks: list[Op] = []

    def collect_check(op: Op) -> bool:
        if op.primitive is stop_if:
            checks.append(op)
        return op.primitive is stop_if

    def step(carried: list[Tracer], slices: list[Tracer]) -> tuple[list[Any], list[Any]]:
        checks.clear()
        current = list(constants)
        for index, x in zip(written, carried[len(state) :], strict=True):
            current[index] = x
        arguments = [*carried[: len(state)], *slices, *current]
        results = inline_graph(body.graph, arguments, collect_check)
        flags = [get_trace().wrap(x) for op in checks for x in op.inputs]
        new_state = [*results[: len(state)], *(current[index] for index in written)]
        return new_state, [*results[len(state) :], *flags]

    initial = [*state, *(constants[index] for index in written)]
    final, outputs = bind_scan(step, initial, sequences, body.length, body.reverse)
    count = len(outputs) - 2 * len(checks)
    for op, failed, value in zip(checks, outputs[count::2], outputs[count + 1 :: 2], strict=True):
        stop_if(failed.max(initial=0), value.max(initial=-np.inf), op.settings["error"])
    for index, x in zip(written, final[len(state) :], strict=True):
        assign(constants[index], x)
    return final[: len(state)], outputs[:count]


def scan_arrays(
    step: Step, state: Any, xs: Any, length: int | None = None, reverse: bool = False
) -> Any:
    """`scan` on nestings of arrays: one op in a trace that is compiled, and else a Python loop."""
    shapes = [np.shape(x) for x in flatten(xs)[0]]
    lengths = {shape[:1] for shape in shapes} | (set() if length is None else {(length,)})
    if len(lengths) != 1 or lengths == {()}:
        raise ShapeError(
            f"scan needs sequences with one first axis, or a length; got {outline(xs)} and "
            f"length={length}"
        )
    [(length,)] = lengths
    if not is_tracing() or (length and not get_trace().is_compiled):
        outputs = []
        for index in range(length)[:: -1 if reverse else 1]:
            state, output = step(state, map_leaves(lambda x: x[index], xs))  # noqa: B023
            outputs.append(output)
        ordered = outputs[::-1] if reverse else outputs
        return state, map_leaves(lambda *parts: np.stack(parts), *ordered) if length else None
    (initial, state_template), (sequences, template) = split_arrays(state), split_arrays(xs)
    output_templates: list[Template] = []

    def flat_step(carried: list[Tracer], slices: list[Tracer]) -> tuple[list[Any], list[Any]]:
        old = state_template.fill(carried)
        result = step(old, template.fill(slices))
        if not (isinstance(result, tuple) and len(result) == 2):
            raise make_tracing_error(
                f"the step of a scan returned {outline(result)}", "return the pair (state, y)"
            )
        new, new_template = split_arrays(result[0])
        has_shapes = [x.shape for x in new] == [x.shape for x in carried]
        if new_template.structure != state_template.structure or not has_shapes:
            raise make_tracing_error(
                f"the step of a scan turned the state {outline(old)} into {outline(result[0])}",
                "start from a state with the structure and the shapes that the step returns",
            )
        dtypes[:] = [get_common_dtype(pair) for pair in zip(new, carried, strict=True)]
        if dtypes != [x.dtype for x in carried]:
            raise _StatePromoted
        outputs, output_template = split_arrays(result[1])
        output_templates.append(output_template)
        return [cast(as_tracer(x), y.dtype) for x, y in zip(new, carried, strict=True)], outputs

    dtypes = [narrow_dtype(x.dtype, [x]) for x in initial]
    while not output_templates:
        start = [cast(as_tracer(x), dtype) for x, dtype in zip(initial, dtypes, strict=True)]
        try:
            final, stacked = bind_scan(
                flat_step, start, [*map(as_tracer, sequences)], length, reverse
            )
        except _StatePromoted:
            continue
    return state_template.fill(final), output_templates[0].fill(stacked)


class _StatePromoted(Exception):
    """The step widens the dtype of the state, and so is traced again from the wider one."""
