"""Dead-node elimination, the order of checks, and arena allocation, for every device."""

from __future__ import annotations

import bisect
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from deeplayer.compiler.buffers.nodes import Access
from deeplayer.compiler.buffers.symbol import Buffer


def find_live_nodes[Node: Any](nodes: Sequence[Node], results: Collection[Buffer]) -> list[Node]:
    """The nodes that lead to a result, to a check or to a write of a persistent buffer."""
    live, kept = set(results), []
    for node in reversed(nodes):
        written = [access.symbol.buffer for access in node.accesses if access.writes]
        if getattr(node, "checks", False) or any(b in live or not b.temporary for b in written):
            live.update(access.symbol.buffer for access in node.accesses if not access.writes)
            kept.append(node)
    return kept[::-1]


def find_constant_nodes[Node: Any](
    nodes: Sequence[Node], results: Collection[Buffer]
) -> list[Node]:
    """The nodes that would do the same on every run, if captured arrays never changed."""
    varying = set(results)
    varying.update(a.symbol.buffer for node in nodes for a in node.accesses if _is_outside(a))
    while True:  # A buffer varies if any of its writers does, even a later one.
        kept, previous_count = [], len(varying)
        in_use: set[Buffer] = set()  # By varying nodes so far, which a later write must not pass.
        for node in nodes:
            touched = {access.symbol.buffer for access in node.accesses}
            written = {access.symbol.buffer for access in node.accesses if access.writes}
            if getattr(node, "checks", False) or touched & varying or written & in_use:
                varying |= written
                in_use |= touched
            else:
                kept.append(node)
        if len(varying) == previous_count:
            return kept


def _is_outside(access: Access) -> bool:
    buffer = access.symbol.buffer
    return buffer.argument is not None or (access.writes and buffer.captured is not None)


def hoist_checks[Node: Any](nodes: Sequence[Node]) -> list[Node]:
    """Reorder `nodes` so that each check runs as early as its dependencies allow. A call that fails
    a check has then made the fewest writes."""
    ordered: list[Node] = []
    pending: list[Node] = []
    for node in nodes:
        pending.append(node)
        if not getattr(node, "checks", False):
            continue
        read: set[Buffer] = set()
        written: set[Buffer] = set()
        first: dict[Node, None] = {}
        for earlier in reversed(pending):
            uses = [(access.symbol.buffer, access.writes) for access in earlier.accesses]
            if earlier is node or any(b in written or (writes and b in read) for b, writes in uses):
                first[earlier] = None
                for buffer, writes in uses:
                    (written if writes else read).add(buffer)
        if any(not buffer.temporary for buffer in written):
            continue  # It follows a persistent write, which it cannot prevent.
        ordered += reversed(first)
        pending = [other for other in pending if other not in first]
    return ordered + pending


def assign_offsets(
    lifetimes: Iterable[tuple[int, int, int]], base_offset: int = 0
) -> tuple[list[int], int]:
    """Where each `(size, first stage, last stage)` starts in an arena, and the arena's size.

    `lifetimes` is sorted by first stage. Allocation is first fit.
    """
    starts: list[int] = []
    alive: list[tuple[int, int, int]] = []  # Start, end and last stage, by start.
    total = base_offset
    for size, first, last in lifetimes:
        alive, offset = [entry for entry in alive if entry[2] >= first], base_offset
        for start, end, _ in alive:
            if start - offset >= size:
                break
            offset = max(offset, end)
        bisect.insort(alive, (offset, offset + size, last))
        starts.append(offset)
        total = max(total, offset + size)
    return starts, total
