"""The code of one group: its blocks' rows, their phases between barriers, and shared memory."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from deeplayer.compiler.buffers.lifetimes import assign_offsets
from deeplayer.compiler.buffers.nodes import Access
from deeplayer.compiler.buffers.symbol import Buffer, Symbol
from deeplayer.compiler.cuda.chains import Chain
from deeplayer.compiler.cuda.elements import ChainWriter, Rows, get_unroll
from deeplayer.compiler.cuda.groups import Group
from deeplayer.compiler.cuda.partitions import Partition
from deeplayer.compiler.cuda.source import THREADS, WARP, SharedCopy, Source
from deeplayer.compiler.cuda.teams import DEVICE_THREADS, FEWEST_TERMS, floor_power_of_two
from deeplayer.compiler.cuda.work import BlockWork

# How many steps a resident group takes. It is passed by value.
STEP_COUNT = Symbol(Buffer(4, on_host=True), (), (), np.dtype(np.int32))

_FEWEST_BLOCKS = 256  # A block takes one row until there are more blocks than this.
_BLOCK_ELEMENTS = 4096  # And no more rows than hold this many elements of a chain.
# For copies of buffers. A block may have 48 KiB, and teams need some of that.
_SHARED_BYTES, _RESIDENT_SHARED_BYTES = 20 << 10, 40 << 10


class GroupWriter:
    """A group's blocks. `private` buffers are touched by no other group, and are not results."""

    def __init__(self, group: Group, private: Collection[Buffer]) -> None:
        self._group, self._private, head = group, private, group.chains[0].works[0]
        self._phases = _list_phases(group.chains)
        size = head.like.size
        self._partition = group.partition or Partition(size, {group.chains[0]: 1}, {})
        count = self._partition.row_count
        if group.partition is None:
            # Threads take several elements only once there are enough to fill the card.
            unroll = get_unroll(group.chains[0], head.team) if head.team == 1 else 1
            unroll = min(unroll, max(1, 2 * size // DEVICE_THREADS))
            self._block_rows = min(THREADS // head.team * unroll, count)
        else:
            widest = max(w.like.size for c in group.chains for w in c.works) // count
            widest = max(widest, *(c.works[0].term_count for c in group.chains))
            wanted = floor_power_of_two(min(count // _FEWEST_BLOCKS, _BLOCK_ELEMENTS // widest))
            self._block_rows = min(max(wanted, group.partition.fewest_rows), count)
        self.block_count = -(-count // self._block_rows)
        if isinstance(head, BlockWork):
            self.block_count = head.block_count

    def write(self, writer: ChainWriter, block: Any) -> None:
        code, chain = writer.code, self._group.chains[0]
        if isinstance(head := chain.works[0], BlockWork):
            writer.write_block(chain, head, block)
            return
        first = block * self._block_rows if self.block_count > 1 else code.value(0)
        rows = Rows(self._partition.row_count, self._block_rows, first)
        with self._copy_to_shared(writer, rows):
            steps = code.load(STEP_COUNT, 0) if self._group.resident else 1
            for _ in code.loop(steps, unroll=1):
                for phase in self._phases:
                    self._write_phase(writer, phase, rows)
                    if self._group.resident or phase is not self._phases[-1]:
                        code.barrier()

    def _write_phase(self, writer: ChainWriter, chains: Sequence[Chain], rows: Rows) -> None:
        """Each chain starts at the warp after its predecessor's last, so small ones overlap."""
        code, shift = writer.code, 0
        thread = code.thread
        for chain in chains:
            count = chain.works[0].like.size // rows.row_count * rows.per_block
            team = self._choose_team(chain, count)
            code.thread = (thread + (THREADS - shift)).split(THREADS)[1] if shift else thread
            writer.write_rows(chain, rows, self._partition.row_sizes[chain], team)
            shift = (shift + -(-count * team // WARP) * WARP) % THREADS
        code.thread = thread

    def _choose_team(self, chain: Chain, element_count: int) -> int:
        head = chain.works[0]
        if head.team == 1 or self._group.partition is None:
            return head.team
        # A team that spans warps takes two barriers, so it must save many terms.
        largest = head.term_count // WARP
        if head.packed:
            largest = max(largest, min(head.term_count // FEWEST_TERMS, WARP))
        # From global memory, a team reads whole sectors.
        smallest = 8 if head.packed and not self._group.resident else 1
        return floor_power_of_two(min(max(THREADS // element_count, smallest), largest))

    @contextmanager
    def _copy_to_shared(self, writer: ChainWriter, rows: Rows) -> Iterator[None]:
        """Keep in shared memory what passes between phases, and a resident group's state."""
        code = writer.code
        uses: dict[Buffer, list[tuple[int, Access]]] = defaultdict(list)
        for index, phase in enumerate(self._phases):
            for access in (access for chain in phase for access in chain.accesses):
                uses[access.symbol.buffer].append((index, access))
        parts = self._choose_parts(uses, rows)
        lives = sorted(
            (
                (0, len(self._phases))
                if b.captured is not None
                else (uses[b][0][0], uses[b][-1][0]),
                i,
            )
            for i, b in enumerate(parts)
        )
        buffers = [list(parts)[index] for _, index in lives]
        budget = _RESIDENT_SHARED_BYTES if self._group.resident else _SHARED_BYTES
        while True:
            sizes = [_count_shared_bytes(parts[buffer]) for buffer in buffers]
            offsets, total = assign_offsets(
                (n, *life) for n, (life, _) in zip(sizes, lives, strict=True)
            )
            if total <= budget:
                break
            # What is touched only at a thread's own element loses least in global memory.
            ranks = [
                (all(a.boxed for _, a in uses[b]), n) for b, n in zip(buffers, sizes, strict=True)
            ]
            evicted = ranks.index(max(ranks))
            del buffers[evicted], lives[evicted]

        with code.reserve_shared(total) as base:
            copies = {}
            for buffer, offset in zip(buffers, offsets, strict=True):
                part, step = parts[buffer], self._partition.row_steps.get(buffer, 0)
                name = code.declare_shared(part.dtype, base + offset)
                origin = rows.first * step if step else part.start
                is_stored = buffer.temporary and buffer not in self._private
                copies[buffer] = SharedCopy(name, origin, is_stored, _get_padded_row(part))
            state = {parts[b]: copy for b, copy in copies.items() if not b.temporary}
            _transfer_state(code, state, is_upload=True)
            code.shared_copies = copies
            yield
            code.shared_copies = {}
            _transfer_state(code, state, is_upload=False)

    def _choose_parts(
        self, uses: dict[Buffer, list[tuple[int, Access]]], rows: Rows
    ) -> dict[Buffer, Symbol]:
        """For each buffer that can be copied, a view with the extent of a block's part of it."""
        parts = {}
        for buffer, seen in uses.items() if self._group.partition else ():
            symbols = [access.symbol for _, access in seen]
            dtype, step = symbols[0].dtype, self._partition.row_steps.get(buffer)
            written = [access.symbol for _, access in seen if access.writes]
            if not written or any(symbol.dtype != dtype for symbol in symbols):
                continue
            start, end = min(x.start for x in symbols), max(x.start + x.span for x in symbols)
            part = Symbol(buffer, (end - start,), (1,), dtype, start)
            if buffer.captured is not None and self._group.resident:
                matrices = [x for x in symbols if x.size > x.span and x.ndim > 1]
                row_size = max([1, *(step for x in matrices for step in x.steps)])
                parts[buffer] = part.reshape(-1, row_size) if part.size % row_size == 0 else part
            elif buffer.temporary and step is not None:
                if buffer not in self._private and not _is_whole_write(seen[0][1]):
                    continue  # The group may read what another has written.
                if not step:
                    parts[buffer] = part
                elif end <= step * rows.row_count:
                    parts[buffer] = Symbol(buffer, (step * rows.per_block,), (1,), dtype)
        return parts


def _is_whole_write(access: Access) -> bool:
    x = access.symbol
    return access.writes and access.boxed and x.size * x.dtype.itemsize == x.buffer.size


def _get_padded_row(part: Symbol) -> int:
    """The row size of a matrix whose columns would each lie in one or two banks, or else 0."""
    size = part.shape[-1]
    return size if part.ndim > 1 and size >= 16 and size == floor_power_of_two(size) else 0


def _count_shared_bytes(part: Symbol) -> int:
    padding = 4 * len(part) if _get_padded_row(part) else 0
    return -(-(part.size + padding) * part.dtype.itemsize // 16) * 16


def _transfer_state(code: Source, state: dict[Symbol, SharedCopy], is_upload: bool) -> None:
    for part, copy in state.items():
        with code.mark_wide(part.dtype == np.float64):
            for start in code.loop(part.size, 0, THREADS, unroll=4):
                with code.when((offset := start + code.thread) < part.size):
                    code.shared_copies = {} if is_upload else {part.buffer: copy}
                    value = code.load(part, offset)
                    code.shared_copies = {part.buffer: copy} if is_upload else {}
                    code.store(part, offset, value)
    if state and is_upload:
        code.barrier()


def _list_phases(chains: Sequence[Chain]) -> list[list[Chain]]:
    phases: dict[Chain, int] = {}
    for chain in sorted(chains, key=lambda chain: chain.depth):
        phases[chain] = 1 + max((phases.get(other, 0) for other in chain.predecessors), default=0)
    ordered = sorted(phases, key=phases.__getitem__)
    return [list(members) for _, members in itertools.groupby(ordered, phases.__getitem__)]
