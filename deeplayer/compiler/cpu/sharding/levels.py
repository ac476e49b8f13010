"""Ops at odd levels run on shards, and those at even levels on whole arrays.

So a change of level is a barrier. A view costs nothing, and is repeated wherever it is needed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from deeplayer.compiler.cpu.sharding.rules import Rows, Split
from deeplayer.compiler.cpu.sharding.splits import Splits
from deeplayer.compiler.ir import views
from deeplayer.compiler.ir.graph import Op, Value


def is_plain_view(op: Op) -> bool:
    return op.primitive.is_view and op.primitive is not views.write_back


class Levels:
    """Each op gets the lowest level that its operands, its effects and `floors` allow."""

    def __init__(self, splits: Splits, sharded: Collection[Op], floors: Mapping[Op, int]) -> None:
        self._splits, graph, aliases = splits, splits.graph, splits.aliases
        self.of_ops: dict[Op, int] = {}
        self.of_values: dict[Value, int] = defaultdict(int)
        self._shards: dict[Value, Split] = {}  # The values that are computed on shards.
        lasting = {*graph.inputs, *graph.captured}
        last_reads, last_effect = defaultdict[Value, int](int), 0
        for op in graph.ops:
            operands = list(zip(op.inputs, splits.of_ops.get(op, ()), strict=False))
            if is_plain_view(op):
                on_shards = bool(operands) and self.has_shards(*operands[0])
                level = self.of_values[op.inputs[0]]
            else:
                written = [aliases[op.inputs[index]] for index in op.written]
                on_shards = op in sharded
                has_effect = op.primitive.has_effect or not lasting.isdisjoint(written)
                bounds = [floors.get(op, 0), last_effect * has_effect]
                bounds += [last_reads[root] for root in written]
                if on_shards:
                    bounds += [self.of_values[x] + (not self.has_shards(x, s)) for x, s in operands]
                else:
                    bounds += [self.of_values[x] for x in op.inputs]
                level = max(bounds)
                level += level % 2 != on_shards
                last_effect = max(last_effect, level * has_effect)
                for value in op.inputs:
                    last_reads[aliases[value]] = max(last_reads[aliases[value]], level)
            if on_shards:
                self._shards.update(
                    zip(op.outputs, splits.of_ops[op][len(op.inputs) :], strict=True)
                )
            elif is_plain_view(op):
                level += level % 2
            self.of_ops[op] = level
            self.of_values.update(dict.fromkeys(op.outputs, level))

    def has_shards(self, value: Value, split: Split) -> bool:
        return split is not None and self._shards.get(value) == split

    def group_regions(self) -> dict[int, list[Op]]:
        regions = defaultdict(list)
        for op, level in self.of_ops.items():
            if level % 2:
                regions[level].append(op)
        return regions

    def find_crossing_values(self) -> dict[int, list[tuple[Value, Rows]]]:
        """For each region, the split values that it takes from other ops or gives to them."""
        splits, crossing = self._splits, defaultdict[int, dict[Value, tuple[Value, Rows]]](dict)
        given = {*splits.graph.inputs, *splits.graph.captured}
        for op, level in self.of_ops.items():
            for value in () if is_plain_view(op) else op.inputs:
                root, rows = splits.aliases[value], splits.of_values.get(value)
                if isinstance(rows, Rows) and self.of_values[value] < level and root not in given:
                    for side in (level, self.of_values[root]):
                        crossing[side][root] = value, rows
        return defaultdict(list, {level: [*found.values()] for level, found in crossing.items()})

    def find_scattered_writes(self) -> Iterator[tuple[list[Op], bool]]:
        """A region may only write memory that it creates. For other memory that one writes, this
        yields the ops that create and write it, and whether they all run on shards."""
        aliases = self._splits.aliases
        writers: dict[Value, list[Op]] = defaultdict(list)
        for op in self.of_ops:
            indices = [0] if op.primitive is views.write_back else op.written
            for root in {aliases[op.inputs[index]] for index in indices}:
                writers[root].append(op)
        creators = {value: op for op in self.of_ops for value in op.outputs}
        for root, ops in writers.items():
            levels = {self.of_ops[op] for op in ops}
            if any(level % 2 for level in levels) and levels != {self.of_values[root]}:
                on_shards = all(level % 2 for level in (*levels, self.of_values[root]))
                yield [*ops, *([creators[root]] if root in creators else [])], on_shards
