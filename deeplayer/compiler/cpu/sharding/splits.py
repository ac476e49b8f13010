"""The batch axis of each value, propagated from one op in both directions.

Any choice is correct, since an op only runs on shards that its rule allows. A poor choice costs
barriers.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import starmap
from typing import Any

from deeplayer.backend.arrays import Shape
from deeplayer.compiler.buffers.symbol import LOWERING
from deeplayer.compiler.cpu.sharding.rules import Partial, Rows, Split, split_op
from deeplayer.compiler.ir import views
from deeplayer.compiler.ir.graph import Aliases, Graph, Op, Value
from deeplayer.compiler.ir.primitives import loops
from deeplayer.compiler.ir.primitives.reductions import reduce
from deeplayer.compiler.passes.pipeline import run_passes

type Shard = tuple[Value, Split]


class Splits:
    """`of_ops` gives the split of each input and output of the ops that can run on shards."""

    def __init__(self, graph: Graph, seeds: Mapping[Value, Rows]) -> None:
        self.graph, self.aliases = graph, Aliases(graph)
        self.of_values: dict[Value, Rows | Partial] = dict(seeds)
        self.of_ops: dict[Op, list[Split]] = {}
        self.of_bodies: dict[Op, Splits] = {}
        self._neighbors: dict[Value, list[tuple[Op, int]]] = defaultdict(list)
        for op in graph.ops:
            for position, value in enumerate((*op.inputs, *op.outputs)):
                self._neighbors[value].append((op, position))
        self._propagate()

    def count_units(self) -> int:
        """The largest number of equal shards."""
        lengths = [body.count_units() for body in self.of_bodies.values()]
        for op, splits in self.of_ops.items():
            for value, split in zip((*op.inputs, *op.outputs), splits, strict=True):
                if isinstance(split, Rows):
                    lengths.append(value.shape[split.axis] // split.outer)
        return math.gcd(*lengths)

    def resize(
        self,
        ops: Sequence[Op],
        inputs: Sequence[Shard],
        outputs: Sequence[Shard],
        fraction: Fraction,
    ) -> Graph:
        """The graph of some of the ops, for a shard with `fraction` of the rows."""

        @functools.cache
        def resize_value(value: Value, split: Split) -> Value:
            if split is None:
                return value
            return Value(resize_shape(value.shape, split, fraction), value.dtype)

        resized = list(ops)
        for index, op in enumerate(ops):
            if op in self.of_ops:
                values = tuple(map(resize_value, (*op.inputs, *op.outputs), self.of_ops[op]))
                resized[index] = self._resize_op(op, values, fraction)
        return Graph([*starmap(resize_value, inputs)], resized, [*starmap(resize_value, outputs)])

    def _resize_whole_graph(self, fraction: Fraction) -> Graph:
        graph = self.graph
        inputs, versions = (
            [(x, self.of_values.get(x)) for x in values]
            for values in (graph.inputs, graph.updates.values())
        )
        resized = self.resize(graph.ops, inputs, versions, fraction)
        written = [resized.inputs[graph.inputs.index(x)] for x in graph.updates]
        updates = dict(zip(written, resized.outputs, strict=True))
        return replace(graph, inputs=resized.inputs, ops=resized.ops, updates=updates)

    def _resize_op(self, op: Op, values: tuple[Value, ...], fraction: Fraction) -> Op:
        inputs, outputs = values[: len(op.inputs)], values[len(op.inputs) :]
        settings = dict(op.settings)
        if op.primitive is reduce:
            pairs = zip((*op.inputs, *op.outputs), self.of_ops[op], strict=True)
            value, rows = next((x, split) for x, split in pairs if isinstance(split, Rows))
            axis = rows.axis + len(settings["shape"]) - value.ndim
            settings["shape"] = resize_shape(settings["shape"], Rows(axis), fraction)
        elif "shape" in settings:
            settings["shape"] = outputs[0].shape
        elif settings.get("view") is views.reshape:
            settings["setting"] = inputs[1].shape
        elif (body := self.of_bodies.get(op)) is not None:
            settings["body"] = replace(settings["body"], graph=body._resize_whole_graph(fraction))
        return replace(op, inputs=inputs, settings=settings, outputs=outputs)

    def _propagate(self) -> None:
        aliases, queues = self.aliases, {Rows: deque[Value](), Partial: deque[Value]()}
        queues[Rows].extend(self.of_values)
        while queue := queues[Rows] or queues[Partial]:
            value = queue.popleft()
            for op, position in self._neighbors[value]:
                if op in self.of_ops or not self._decide(op, position):
                    continue
                for x, split in zip((*op.inputs, *op.outputs), self.of_ops[op], strict=True):
                    # A whole value serves as the first shard's term, unless it is accumulated into.
                    is_term = isinstance(split, Partial) and x in op.inputs
                    if (
                        split
                        and x not in self.of_values
                        and (not is_term or aliases[x] in aliases.written)
                    ):
                        self.of_values[x] = split
                        queues[type(split)].append(x)

    def _decide(self, op: Op, position: int) -> bool:
        splits, body = split_op_or_body(op, position, self.of_values)
        if splits is not None:
            self.of_ops[op] = splits
        if body is not None:
            self.of_bodies[op] = body
        return splits is not None

    def is_separable(self) -> bool:
        """Whether each shard can run all of the graph without the others."""
        found, graph = self.of_values, self.graph
        for op in graph.ops:
            actual = [found.get(x) for x in (*op.inputs, *op.outputs)]
            if actual != self.of_ops.get(op, [None] * len(actual)):
                return False
        unchanged = all(found.get(x) == found.get(new) for x, new in graph.updates.items())
        return unchanged and all(x not in found and x not in graph.updates for x in graph.captured)


def split_op_or_body(
    op: Op, position: int, known: Mapping[Value, Rows | Partial]
) -> tuple[list[Split] | None, Splits | None]:
    """`split_op`, but a loop with a batch of one is split along an axis that its body allows."""
    values = (*op.inputs, *op.outputs)
    splits = split_op(op, position, known[values[position]])
    if splits is not None or op.primitive is not loops.loop:
        return splits, None
    body, sequences, *_ = op.get_arguments(op.inputs)
    if sequences[0].shape[1] > 1:
        return None, None
    graph = run_passes(body.graph, LOWERING.get().lowerings)
    seeds = {
        graph.inputs[index]: _shift(known[value], -(index < len(sequences)))
        for index, value in zip([*range(len(op.inputs)), *op.written], values, strict=True)
        if isinstance(known.get(value), Rows)
    }
    if not seeds or any(
        rows.axis < 0 for rows in seeds.values()
    ):  # The steps depend on each other.
        return None, None
    inner = Splits(graph, seeds)
    if not inner.is_separable():
        return None, None
    splits = [
        _shift(inner.of_values.get(x), i < len(sequences)) for i, x in enumerate(graph.inputs)
    ]
    return splits + [splits[index] for index in op.written], inner


def resize_shape(shape: Shape, split: Split, fraction: Fraction) -> Shape:
    axis = split.axis if isinstance(split, Rows) else -1
    return tuple(int(size * fraction) if i == axis else size for i, size in enumerate(shape))


def _shift(split: Any, distance: int) -> Any:
    return split._replace(axis=split.axis + distance) if isinstance(split, Rows) else split
