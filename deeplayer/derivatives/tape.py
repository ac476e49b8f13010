"""`Tape`: the ops that a function added to a trace, and the two sweeps that differentiate them.

A sweep appends more ops to the current trace, so an enclosing tape differentiates those in turn.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from deeplayer.compiler.ir import views
from deeplayer.compiler.ir.graph import Graph, Op, Value
from deeplayer.compiler.ir.structure import flatten_tree
from deeplayer.compiler.ir.tracer import Tracer
from deeplayer.compiler.ir.tracing import get_trace
from deeplayer.compiler.passes.common_subexpressions import eliminate_common_subexpressions
from deeplayer.derivatives.arrays import primitives
from deeplayer.derivatives.arrays.errors import make_unsupported_error
from deeplayer.derivatives.arrays.operations import make_constant
from deeplayer.derivatives.arrays.subgraphs import as_tracer, borrow
from deeplayer.derivatives.cotangents import Cotangents
from deeplayer.derivatives.rules.elementwise import is_compound, is_selection
from deeplayer.derivatives.rules.table import (
    DECOMPOSITIONS,
    FORWARD_RULES,
    LAYER_PRIMITIVES,
    REVERSE_RULES,
    Call,
)

_VIEWS = (views.transpose, views.reshape, views.broadcast, views.index)


def make_sources(arrays: Iterable[Any]) -> list[Tracer]:
    """Tracers to differentiate with respect to. Other uses of the same arrays are constants."""
    return [borrow(primitives.identity(as_tracer(x))) for x in arrays]


class Tape:
    """It records from its creation until `stop`."""

    def __init__(self) -> None:
        self.trace = get_trace()
        self._start = len(self.trace.graph.ops)

    def stop(self, results: Iterable[Any]) -> Tape:
        self.outputs = [as_tracer(x).value for x in results]
        self.ops = self.trace.graph.ops[self._start :]
        return self

    def depends_on(self, value: Value) -> bool:
        """Whether an output has a derivative in `value`."""
        return not _prune(self.ops, self.outputs, [value], False)[1].isdisjoint(self.outputs)

    def push_forward(self, seeds: Mapping[Value, Any]) -> list[Any]:
        """The tangent of each output, from those of some earlier values."""
        tangents, reader = dict(seeds), _Reader(self)
        for op in _prune(self.ops, self.outputs, seeds, False)[0]:
            given = [tangents.get(x) for x in op.inputs]
            if all(t is None for t in given):
                continue
            if (decomposed := _decompose(op, reader, FORWARD_RULES)) is not None:
                tape, inputs = decomposed
                pairs = zip(inputs, given, strict=True)
                results = tape.push_forward({x: t for x, t in pairs if t is not None})
            else:
                results = list(FORWARD_RULES[op.primitive](reader.make_call(op), given))
            tangents.update(zip(op.outputs, results, strict=True))
        return [tangents.get(x) for x in self.outputs]

    def pull_back(
        self,
        seeds: Sequence[Any],
        sources: Sequence[Value],
        adjustments: Any = None,
        is_masked: bool = False,
        recomputed: Collection[Value] = (),
    ) -> list[Any]:
        """The cotangent of each of `sources`, from one for each output.

        The adjustments of the layers that were called go to `adjustments`, if that is given. The
        `recomputed` values are not read from the tape's trace.
        """
        merged = _merge_duplicates(self.ops, self.outputs)
        ops, active = _prune(merged.ops, merged.outputs, sources, adjustments is not None)
        cotangents, reader = Cotangents(), _Reader(self, recomputed)
        for output, seed in zip(merged.outputs, seeds, strict=True):
            cotangents.add(output, seed)
        for op in reversed(ops):
            if not any(x in cotangents for x in op.outputs):
                continue
            given = [cotangents.take(x) for x in op.outputs]
            if all(g is None for g in given):
                continue
            indices = [index for index, x in enumerate(op.inputs) if x in active]
            if (decomposed := _decompose(op, reader, REVERSE_RULES)) is not None:
                tape, inputs = decomposed
                results = tape.pull_back(given, [inputs[i] for i in indices], None, is_masked)
            else:
                call = reader.make_call(op)._replace(is_masked=is_masked, adjustments=adjustments)
                results = list(REVERSE_RULES[op.primitive](call, given, indices))
            is_masked = is_masked or is_selection(op)
            for index, result in zip(indices, results, strict=True):
                cotangents.add(op.inputs[index], result)
        return [cotangents.take(x) for x in sources]


class _Reader:
    """Gives the rules a tracer for each value of a tape, in the current trace.

    Where that is a graph of its own, it takes views, weights and constants again, so that only
    computed values have to be saved for it.
    """

    def __init__(self, tape: Tape, recomputed: Collection[Value] = ()) -> None:
        self._tape, self._recomputed = tape, recomputed
        self._producers = {x: op for op in tape.ops for x in op.outputs}
        self._arrays = tape.trace.find_captured_arrays() if get_trace() is not tape.trace else {}
        self._tracers: dict[Value, Tracer] = {}

    def make_call(self, op: Op) -> Call:
        # A rule may extend the op in its graph, of which `op` may be a rewritten copy.
        original = self._producers[op.outputs[0]]
        return Call(
            original, [*map(self.read, op.inputs)], [*map(self.read, op.outputs)], self.read
        )

    def read(self, value: Value) -> Tracer:
        if value not in self._tracers:
            self._tracers[value] = self._create_tracer(value)
        return self._tracers[value]

    def _create_tracer(self, value: Value) -> Any:
        source, op = self._tape.trace, self._producers.get(value)
        if value in self._arrays:
            return get_trace().capture(self._arrays[value])
        if get_trace() is not source and value in source.graph.constants:
            return make_constant(source.graph.captured[value].array)
        if op is not None and op.primitive is primitives.identity:
            return self.read(op.inputs[0])
        if op is not None and (op.primitive in _VIEWS or value in self._recomputed):
            results = op.primitive(*op.get_arguments([*map(self.read, op.inputs)]))
            return flatten_tree(results)[0][op.outputs.index(value)]
        return borrow(source.wrap(value))


def _decompose(op: Op, reader: _Reader, rules: Collection[Any]) -> tuple[Tape, list[Value]] | None:
    """A tape of simpler ops with the derivatives of `op`, and the values of its inputs there."""
    if op.primitive in rules and not is_compound(op):
        return None
    decomposition = DECOMPOSITIONS.get(op.primitive, op.primitive.expansion)
    if decomposition is None:
        raise make_unsupported_error(f"this derivative of the operation {op.primitive}")
    inputs = [reader.read(x) for x in op.inputs]
    # Each gets a value of its own, and keeps the aliases that a loop's sequences rely on.
    inputs = [x.rename(primitives.identity(x).value) for x in inputs]
    values, tape = [x.value for x in inputs], Tape()
    return tape.stop(flatten_tree(decomposition(*op.get_arguments(inputs)))[0]), values


def _prune(
    ops: Sequence[Op], outputs: Sequence[Value], sources: Iterable[Value], has_weights: bool
) -> tuple[list[Op], set[Value]]:
    """The ops between `sources` and `outputs`, and the values that depend on `sources`."""
    active, dependent = set(sources), []
    for op in ops:
        is_source = has_weights and op.primitive in LAYER_PRIMITIVES
        if op.primitive is not primitives.detach and (
            is_source or not active.isdisjoint(op.inputs)
        ):
            active.update(x for x in op.outputs if x.dtype.kind == "f")
            dependent.append(op)
    needed, kept = set(outputs), []
    for op in reversed(dependent):
        if any(x in needed and x in active for x in op.outputs):
            needed.update(op.inputs)
            kept.append(op)
    return kept[::-1], active


def _merge_duplicates(ops: Sequence[Op], outputs: Sequence[Value]) -> Graph:
    """Work that was recorded twice, as by two `jvp`s of one network, is differentiated once."""
    replacements: dict[Value, Value] = {}
    remaining = []
    for original in ops:
        op = original.substitute(replacements)
        if op.primitive is primitives.identity:
            replacements[op.outputs[0]] = op.inputs[0]
        else:
            remaining.append(op)
    return eliminate_common_subexpressions(
        Graph(outputs=list(outputs)).rewrite(remaining, replacements)
    )
