"""The pass that replaces each run of ops on shards by one `shard_map`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial

from deeplayer.compiler.cpu.sharding import costs
from deeplayer.compiler.cpu.sharding.levels import Levels, is_plain_view
from deeplayer.compiler.cpu.sharding.lowering import Region, shard_map
from deeplayer.compiler.cpu.sharding.rules import Rows
from deeplayer.compiler.cpu.sharding.splits import Splits, split_op_or_body
from deeplayer.compiler.cpu.stage import get_thread_count
from deeplayer.compiler.ir.graph import Graph, Op, Value
from deeplayer.compiler.ir.primitives import loops
from deeplayer.compiler.ir.primitives.products import product
from deeplayer.compiler.ir.primitives.reductions import reduce
from deeplayer.compiler.ir.structure import flatten_tree

_SEEDS = (product, loops.loop, reduce)
_MOST_SEEDS = 3
_MOST_DELAYS = 4


def shard_batch(graph: Graph, has_constant_weights: bool = False) -> Graph:
    """It runs after the passes that insert copies, and keeps the order of accesses to memory."""
    if any(op.label for op in graph.ops):
        return graph  # A profile times each layer, which a region would hide.
    if not costs.is_worth_sharding(graph.ops) or (seed := _find_seed(graph)) is None:
        return graph
    splits = Splits(graph, dict([seed]))
    excluded, unit_count = (
        _find_early_checks(graph, seed[0]) | _find_image_ops(graph),
        splits.count_units(),
    )
    candidates = {
        op: splits.of_ops[op]
        for op in graph.ops
        if op in splits.of_ops and not is_plain_view(op) and op not in excluded
    }
    sharded, shard_count = costs.choose_shards(candidates, splits.aliases, unit_count)
    floors: dict[Op, int] = {}
    delay_count = 0
    while shard_count > 1 and sharded:
        levels = Levels(splits, sharded, floors)
        crossing = levels.find_crossing_values()
        if scattered := list(levels.find_scattered_writes()):
            delay_count += 1
            for ops, on_shards in scattered:
                if on_shards and delay_count <= _MOST_DELAYS:
                    floors |= dict.fromkeys(ops, max(levels.of_ops[op] for op in ops))
                else:
                    sharded.difference_update(ops)
        elif small := [
            ops
            for level, ops in levels.group_regions().items()
            if not costs.is_worth_a_region(ops, crossing[level], shard_count)
        ]:
            sharded.difference_update(*small)
        else:
            hoists = has_constant_weights or shard_count > get_thread_count()
            create_region = partial(Region, splits, unit_count, shard_count, hoists)
            return graph.rewrite(_create_ops(splits, levels, create_region), {})
    return graph


def _find_seed(graph: Graph) -> tuple[Value, Rows] | None:
    """The batch axis is the first of the data's axes that the first layer with weights keeps."""
    data, seeds = set(graph.inputs), list[Op]()
    for op in graph.ops:
        if not data.isdisjoint(op.inputs):
            data.update(op.outputs)
            if op.primitive in _SEEDS and op.outputs:
                seeds.append(op)
    with_weights = [op for op in seeds if op.primitive is not reduce and not data >= {*op.inputs}]
    for op in (with_weights or seeds)[:_MOST_SEEDS]:
        position, value = next((i, x) for i, x in enumerate(op.inputs) if x in data)
        for axis in range(value.ndim):
            splits = (
                value.shape[axis] > 1 and split_op_or_body(op, position, {value: Rows(axis)})[0]
            )
            if splits and any(isinstance(split, Rows) for split in splits[len(op.inputs) :]):
                return value, Rows(axis)
    return None


def _find_image_ops(graph: Graph) -> set[Op]:
    """Convolutions lay images out with the batch inside, and threads divide them by height."""
    if not any("window" in op.settings for op in graph.ops):
        return set()
    return {op for op in graph.ops if any(x.ndim >= 4 for x in (*op.inputs, *op.outputs))}


def _find_early_checks(graph: Graph, seed: Value) -> set[Op]:
    """The ops that check the inputs. On shards, they would put a barrier before any later write."""
    later, checked, early = {seed}, set[Value](), set[Op]()
    for op in graph.ops:
        if not later.isdisjoint(op.inputs):
            later.update(op.outputs)
    for op in reversed(graph.ops):
        is_check = op.primitive.has_effect and later.isdisjoint(op.inputs)
        if is_check or not checked.isdisjoint(op.outputs):
            checked.update(op.inputs)
            early.add(op)
    return early


def _create_ops(splits: Splits, levels: Levels, create_region: Callable[..., Region]) -> list[Op]:
    graph, regions = splits.graph, levels.group_regions()
    imports = {
        level: dict.fromkeys(
            (x, split)
            for op in ops
            for x, split in zip(op.inputs, splits.of_ops[op], strict=False)
            if levels.of_values[x] < level
        )
        for level, ops in regions.items()
    }
    whole = {*graph.outputs, *graph.updates.values()}
    whole.update(x for operands in imports.values() for x, _ in operands)
    by_level: dict[int, list[Op]] = defaultdict(list)
    for op in reversed(graph.ops):
        level = levels.of_ops[op]
        if op.outputs[0] in whole if is_plain_view(op) else level % 2 == 0:
            whole.update(op.inputs)
            by_level[level + level % 2].append(op)
    for level, ops in regions.items():
        exports = [
            (x, split)
            for op in ops
            for x, split in zip(op.outputs, splits.of_ops[op][len(op.inputs) :], strict=True)
            if x in whole and not is_plain_view(op)
        ]
        settings = {"region": create_region(ops, list(imports[level]), exports)}
        inputs, structure = flatten_tree(([x for x, _ in imports[level]],))
        outputs = tuple(x for x, _ in exports)
        by_level[level] = [Op(shard_map, tuple(inputs), settings, outputs, (), structure)]
    return [op for level in sorted(by_level) for op in reversed(by_level[level])]
