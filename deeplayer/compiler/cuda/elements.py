"""The code of one chain: which elements each thread takes, and what it does for them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from deeplayer.compiler.buffers.symbol import Buffer, Symbol
from deeplayer.compiler.cuda.chains import Chain
from deeplayer.compiler.cuda.source import THREADS, WARP, Source
from deeplayer.compiler.cuda.work import BlockWork, Element, ThreadIndex, flatten, locate

# A thread takes so many elements at a time. Its stores come last, so that all its loads overlap.
UNROLL = 4
_MOST_UNROLLED_TERMS = 32


class Rows(NamedTuple):
    """A block takes `per_block` rows from row `first` on, out of `row_count`."""

    row_count: int
    per_block: int
    first: Any


class ChainWriter(NamedTuple):
    """`fleeting` buffers never leave the registers. A failed check sets the flag `stopped`."""

    code: Source
    stopped: Symbol
    fleeting: Collection[Buffer]

    def write_block(self, chain: Chain, head: BlockWork, block: Any) -> None:
        with self.code.mark_wide(chain.wide):
            self.code.real = head.real
            for elements in head.compute(self.code, block):
                for part in [[x] for x in elements] if _has_targets(chain) else [elements]:
                    self._write_elements(chain, part, 0, 1)

    def write_rows(self, chain: Chain, rows: Rows, row_size: int, team: int) -> None:
        code, head = self.code, chain.works[0]
        count, slots = head.like.size // rows.row_count * rows.per_block, THREADS // team
        unroll = min(get_unroll(chain, team), -(-count // slots))
        # Warps with no element skip the chain, unless its teams meet at a barrier.
        idle_from = -(-count * team // WARP) * WARP if _stays_in_warp(chain, team) else THREADS
        with (
            self.code.mark_wide(chain.wide),
            code.when(code.thread < idle_from if idle_from < THREADS else None),
        ):
            if head.packed:
                slot, lane = code.thread.split(team)
            else:
                lane, slot = code.thread.split(slots)
            for start in code.loop(count, 0, slots * unroll, unroll=1):
                is_ragged = count % (slots * unroll) != 0
                indices = [start + slot + slots * copy for copy in range(unroll)]
                elements = [_find_element(x, count, is_ragged, rows, row_size) for x in indices]
                self._write_elements(chain, elements, lane, team)

    def _write_elements(
        self, chain: Chain, elements: Sequence[Element], lane: Any, team: int
    ) -> None:
        code, (head, *rest) = self.code, chain.works
        is_running = code.load(self.stopped, 0) == 0 if chain.guarded else None
        is_first = lane == 0 if team > 1 else None
        registers: list[dict[Symbol, Any]] = [{} for _ in elements]

        def compute_works(works: Sequence[Any]) -> None:
            for element, known in zip(elements, registers, strict=True):
                for work in works:
                    place = ThreadIndex(code, work.like, element.number)
                    if work is head:
                        place = ThreadIndex(code, work.like, element.number, lane, team)
                    is_done = work is head and element.values
                    values = element.values if is_done else work.evaluate(code, place, known)
                    outputs = [flatten(x, work.like) for x in work.outputs]
                    known.update(zip(outputs, values, strict=True))

        def store_results(element: Element, known: dict[Symbol, Any]) -> None:
            for output, value in known.items():
                if output.buffer not in self.fleeting:
                    code.store(output, locate(code, output, element.number), value)

        # Every thread of a team takes part in its head. Otherwise only writes need a guard.
        is_collective = team > 1 or not chain.is_plain
        compute_works([head] * is_collective)
        works = rest if is_collective else chain.works
        if len(elements) == 1:
            with code.when(
                elements[0].is_active, is_first, is_running if _has_targets(chain) else None
            ):
                compute_works(works)
                with code.when(is_running):
                    store_results(elements[0], registers[0])
            return
        compute_works(works)
        for element, known in zip(elements, registers, strict=True):
            with code.when(element.is_active, is_first, is_running):
                store_results(element, known)


def get_unroll(chain: Chain, team: int) -> int:
    is_short = chain.works[0].term_count <= _MOST_UNROLLED_TERMS * team
    return UNROLL if is_short and _stays_in_warp(chain, team) and not _has_targets(chain) else 1


def _stays_in_warp(chain: Chain, team: int) -> bool:
    return team == 1 or (chain.works[0].packed and team <= WARP)


def _has_targets(chain: Chain) -> bool:
    return any(work.targets for work in chain.works)


def _find_element(index: Any, count: int, is_ragged: bool, rows: Rows, row_size: int) -> Element:
    """The block's element `index`, out of `row_count`. One that does not exist repeats another."""
    is_active = None
    if is_ragged:
        index, is_active = np.minimum(index, count - 1), index < count
    run_size = rows.per_block * row_size
    outer, within = index.split(run_size) if count > run_size else (0, index)
    within, period = within + rows.first * row_size, rows.row_count * row_size
    if rows.row_count % rows.per_block:
        is_active = within < period if is_active is None else is_active & (within < period)
        within = np.minimum(within, period - 1)
    return Element(within + outer * period, is_active)
