"""Estimates, in cycles, that decide which ops run on shards, and on how many."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from deeplayer.backend.system import get_cache_size
from deeplayer.compiler.cpu.llvm.target import target
from deeplayer.compiler.cpu.partition import ceiling
from deeplayer.compiler.cpu.sharding.rules import Partial, Rows, Split
from deeplayer.compiler.cpu.stage import PARALLEL_CYCLES, get_thread_count
from deeplayer.compiler.ir.graph import Aliases, Op, Value
from deeplayer.compiler.ir.primitives import loops
from deeplayer.compiler.ir.primitives.elementwise import evaluate
from deeplayer.compiler.ir.primitives.products import product
from deeplayer.compiler.ir.primitives.reductions import reduce

_CYCLES_PER_OP = 60
_CYCLES_PER_MOVED_VECTOR = 8  # From another core's cache, and repacked.
_FEWEST_OPS = 3
_SHORT_SHARD_ROWS = 64
_WRITTEN_PER_CACHE = 8  # Smaller shards than this lose more in short loops than they gain.


class Cost(NamedTuple):
    """In vectors, each shard reads all of `whole` and its part of `split`."""

    cycles: float
    whole: float
    split: float
    written: float
    has_terms: bool  # Whether each shard writes all of `whole`, as its term of a sum.


def _estimate_cost(op: Op, splits: Sequence[Split]) -> Cost:
    pairs = list(zip((*op.inputs, *op.outputs), splits, strict=True))
    whole = sum(_count_vectors(x) for x, split in pairs if not isinstance(split, Rows))
    split = sum(
        _count_vectors(x) for x, split in pairs[: len(op.inputs)] if isinstance(split, Rows)
    )
    written = sum(map(_count_vectors, op.outputs))
    split += written / 2 * isinstance(splits[-1], Rows)  # The op that reads them counts them too.
    if op.primitive not in (product, loops.loop):
        whole = 0  # An element-wise op reads no more of any operand than it writes.
    elif op.primitive is loops.loop and whole * target().vector_bytes > get_cache_size(2):
        whole *= op.inputs[0].shape[0]
    return Cost(
        _estimate_cycles(op),
        whole,
        split,
        written,
        op.primitive is product and isinstance(splits[-1], Partial),
    )


def _count_vectors(value: Value) -> float:
    return math.prod(value.shape) * value.dtype.itemsize / target().vector_bytes


def _estimate_cycles(op: Op) -> float:
    if op.primitive.is_view or not op.inputs:
        return 0
    if op.primitive is loops.loop:
        body = op.settings["body"].graph
        return float(op.inputs[0].shape[0] * sum(map(_estimate_cycles, body.ops)))
    if op.primitive is product:
        return _count_vectors(op.outputs[0]) * (op.inputs[0].shape[-1] / 2 + 1)
    return 4 * max(
        map(_count_vectors, op.inputs if op.primitive is reduce else op.outputs), default=0
    )


def is_worth_sharding(ops: Sequence[Op]) -> bool:
    working = [cycles for cycles in map(_estimate_cycles, ops) if cycles]
    return len(working) >= _FEWEST_OPS and sum(working) > 2 * PARALLEL_CYCLES


def _estimate_saved_cycles(op: Op) -> float:
    """Outside a region, each op of each step of a loop needs a barrier, or runs on one thread."""
    if op.primitive is loops.loop:
        body = op.settings["body"].graph
        return float(op.inputs[0].shape[0] * sum(map(_estimate_saved_cycles, body.ops)))
    return min(_estimate_cycles(op) / 2, PARALLEL_CYCLES)


def is_worth_a_region(
    ops: Sequence[Op], crossing: Iterable[tuple[Value, Rows]], shard_count: int
) -> bool:
    """A region saves barriers, and keeps its results in one cache. It pays for values `crossing`
    between it and other ops, most of all where a shard has so few rows that it shares lines."""
    saved = sum(map(_estimate_saved_cycles, ops))
    results = [x for op in ops if not op.primitive.is_view for x in op.outputs]
    saved += _CYCLES_PER_MOVED_VECTOR / 2 * sum(map(_count_vectors, results))
    for value, rows in crossing:
        is_short = value.shape[rows.axis] // rows.outer < _SHORT_SHARD_ROWS * shard_count
        saved -= _CYCLES_PER_MOVED_VECTOR * _count_vectors(value) * (2 if is_short else 0.5)
    return is_worth_sharding(ops) and saved > 0


def choose_shards(
    candidates: Mapping[Op, Sequence[Split]], aliases: Aliases, unit_count: int
) -> tuple[set[Op], int]:
    """The ops to run on shards, and the number of shards. Each depends on the other."""
    thread_count = get_thread_count()
    costs = {op: _estimate_cost(op, splits) for op, splits in candidates.items()}

    def select(ops: Collection[Op], count: int) -> dict[Op, None]:
        share = ceiling(unit_count, min(count, thread_count)) / unit_count
        selected, fusible, local = dict[Op, None](), set[Value](), set[Value]()
        for op in candidates:
            # A formula is better fused into a product that is not sharded.
            roots = [aliases[x] for x in op.inputs]
            follows = op.primitive is evaluate and local.isdisjoint(roots) and fusible & {*roots}
            if op in ops and not follows and _prefers_shards(costs[op], count, share, thread_count):
                selected[op] = None
                local.update(op.outputs)
            elif op.primitive in (product, evaluate):
                fusible.update(op.outputs)
        return selected

    likely = select(candidates, min(thread_count, unit_count))
    shard_count = _count_shards([costs[op] for op in likely], unit_count, thread_count)
    return set(select(likely, shard_count)), shard_count


def _prefers_shards(cost: Cost, shard_count: int, share: float, thread_count: int) -> bool:
    """Whether an op is faster on shards, of which a thread has up to `share` of the rows, than as
    a stage that threads divide in any way. The first moves weights, and the second rows."""
    if cost.has_terms:
        return shard_count * cost.whole <= 1.5 * cost.split + PARALLEL_CYCLES / 32
    on_shards = cost.cycles * share + _CYCLES_PER_MOVED_VECTOR * cost.whole
    alone = cost.cycles / thread_count + _CYCLES_PER_MOVED_VECTOR * cost.split
    return on_shards <= alone + PARALLEL_CYCLES


def _count_shards(costs: Sequence[Cost], unit_count: int, thread_count: int) -> int:
    """As many as there are threads, while each has more work than overhead, and then as many as
    keep a shard in the second-level cache, while the overhead stays small."""
    cycles, whole, _, written, _ = (
        sum(each[i] for each in costs) for i in range(len(Cost._fields))
    )
    overhead = _CYCLES_PER_OP * len(costs) + PARALLEL_CYCLES / 2
    useful = int(cycles / (overhead + _CYCLES_PER_MOVED_VECTOR * whole / 2))
    if useful < thread_count or unit_count <= thread_count:
        count = max(1, min(useful, unit_count, thread_count))
        return ceiling(unit_count, ceiling(unit_count, count))
    cache_vectors = get_cache_size(2) / target().vector_bytes
    if whole > cache_vectors / 2:  # Each shard would evict the weights.
        return thread_count
    fitting = int(written / (_WRITTEN_PER_CACHE * cache_vectors) / thread_count)
    affordable = int(cycles / (16 * (overhead + 2 * whole)) / thread_count)
    return thread_count * max(1, min(fitting, affordable, unit_count // thread_count))
