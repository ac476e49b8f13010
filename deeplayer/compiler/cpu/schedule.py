"""From a graph to stages: element-wise work is fused into its producer.

A formula is given the boxes of the stage that made its operand, so each task applies it while its
block is still in the cache. That puts an activation inside a product, and an optimizer's update
inside the weight gradient, wherever the data's dependencies allow.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from deeplayer.compiler.buffers.nodes import Access, Map
from deeplayer.compiler.buffers.symbol import Buffer, Symbol
from deeplayer.compiler.cpu.composition import can_follow, composed
from deeplayer.compiler.cpu.elementwise import call_of, cycles_of, stage_of
from deeplayer.compiler.cpu.image_blocks import expand_packings
from deeplayer.compiler.cpu.inlining import inline_producers
from deeplayer.compiler.cpu.stage import PARALLEL_CYCLES, AccessHistory, Stage, get_thread_count


def fused(nodes: Sequence[Map | Stage], results: Collection[Buffer]) -> list[Stage]:
    timeline = _Timeline()
    users: dict[Buffer, set[Map | Stage]] = defaultdict(set)
    for node in _hoist_scalars(nodes):
        for access in node.accesses:
            users[access.symbol.buffer].add(node)
        for buffer in (a.symbol.buffer for a in node.accesses if not a.writes):
            if timeline.has_written(buffer):  # This reader should find the result in the cache.
                buffer.is_replicated = False
        if isinstance(node, Stage):
            if node.follows is None or not timeline.absorb(node):
                timeline.append(node)
        elif not timeline.absorb(node):
            timeline.append(stage_of(node))
    stages = [stage for stage in timeline.stages if stage is not None]
    bodies: dict[Stage, list[Map | Stage]] = {stage: [] for stage in stages}
    for stage, body in bodies.items():
        for run in _runs(stage.absorbed):
            made = {a.symbol.buffer for node in run for a in node.accesses if a.writes}
            private = [b for b in made if b.temporary and b not in results and users[b] <= {*run}]
            body.append(composed(run, private) if run[1:] else run[0])
    if any(stage.packings for stage in stages):
        inline_producers(bodies, results)
    for stage, body in bodies.items():
        if stage.packings:
            written = [a.symbol for node in (stage, *body) for a in node.accesses if a.writes]
            own = {stage, *stage.absorbed}
            expand_packings(
                stage, [x for x in written if x.buffer in results or users[x.buffer] - own]
            )
        for node in body:
            if isinstance(node, Stage):
                stage.calls += node.calls
                continue
            boxes = stage.boxes_over(node.shape)
            assert boxes is not None
            stage.calls.append(call_of(node, boxes))
    return list(bodies)


def _hoist_scalars(nodes: Sequence[Map | Stage]) -> list[Map | Stage]:
    """Formulas on scalars come as early as their operands and the checks allow. An optimizer's
    coefficients are then ready when the first gradient is, and each update can join its gradient
    where that stands, while its operands are still in the cache."""
    history, last_check, positions = AccessHistory(), -1, {}
    for position, node in enumerate(nodes):
        if isinstance(node, Stage):
            last_check = position if node.checks else last_check
        elif not node.shape:
            position = max(history.find_last_conflict(node.accesses), last_check)
        history.record(node.accesses, position)
        positions[node] = position
    return sorted(nodes, key=positions.__getitem__)


def _runs(absorbed: Sequence[Map | Stage]) -> list[list[Any]]:
    """The nodes in order, with the maps grouped into those that can be one loop."""
    runs: list[list[Any]] = []
    for node in absorbed:
        if (
            runs
            and isinstance(node, Map)
            and isinstance(runs[-1][0], Map)
            and can_follow(runs[-1], node)
        ):
            runs[-1].append(node)
        else:
            runs.append([node])
    return runs


def _touched(stage: Stage) -> list[Access]:
    """A stage's accesses while it is scheduled, when the maps that it absorbed have no calls."""
    return stage.accesses + [access for node in stage.absorbed for access in node.accesses]


class _Timeline:
    """Stages in order, as maps are absorbed into them."""

    def __init__(self) -> None:
        self.stages: list[Stage | None] = []
        self._history = AccessHistory()
        self._checked = -1

    def append(self, stage: Stage) -> None:
        self.stages.append(stage)
        self._history.record(_touched(stage), len(self.stages) - 1)
        if stage.checks:
            self._checked = len(self.stages) - 1

    def has_written(self, buffer: Buffer) -> bool:
        return buffer in self._history.written

    def absorb(self, node: Map | Stage) -> bool:
        """Put `node` into a stage that makes one of its operands, if that changes no result. A
        reduction of rows may also join another that reads the same rows."""
        sources = [a.symbol.buffer for a in node.accesses if not a.writes]
        places = {self._history.written.get(buffer, -1) for buffer in sources}
        if isinstance(node, Stage) and node.rows is not None and node.tasks > 1:
            places |= {self._history.read.get(buffer, -1) for buffer in sources}
        for place in sorted(places - {-1}, reverse=True):
            stage = self.stages[place]
            if stage is None or not _fits(stage, node):
                continue
            lasting = any(a.writes and not a.symbol.buffer.temporary for a in node.accesses)
            earliest = max(
                self._history.find_last_conflict(node.accesses), self._checked if lasting else -1
            )
            can_wait = self._history.find_last_conflict(_touched(stage)) <= place
            if earliest > place and not can_wait:
                continue
            stage.cycles += cycles_of(node) if isinstance(node, Map) else node.cycles
            stage.absorbed.append(node)
            if earliest <= place:
                self._history.record(node.accesses, place)
            else:
                self.stages[place] = None
                self.append(stage)
            return True
        return False


def _fits(stage: Stage, node: Map | Stage) -> bool:
    """Whether each task would share data with `node` only inside its own box."""
    if isinstance(node, Stage):
        pairs = (node.rows, stage.rows), (node.boxes, stage.boxes)
        has_same_rows = all(x is not None and x.equals(y) for x, y in pairs)
        if stage.boxes is not node.follows and not has_same_rows:
            return False
    elif stage.boxes_over(node.shape) is None or (
        stage.tasks == 1 and cycles_of(node) > PARALLEL_CYCLES and get_thread_count() > 1
    ):
        return False
    shared = [
        (ours, theirs)
        for ours in node.accesses
        for theirs in _touched(stage)
        if ours.symbol.buffer is theirs.symbol.buffer and (ours.writes or theirs.writes)
    ]
    return all(a.boxed and b.boxed and _same_box(a.symbol, b.symbol) for a, b in shared)


def _same_box(ours: Symbol, theirs: Symbol) -> bool:
    """Whether ours is their view, or their row's result spread over that row."""
    if ours.size == theirs.size:
        return ours == theirs or ours.squeeze() == theirs.squeeze()
    spreads = ours.ndim == theirs.ndim and all(
        b in (a, 1) for a, b in zip(ours.shape, theirs.shape, strict=True)
    )
    return spreads and replace(ours, shape=theirs.shape) == theirs
