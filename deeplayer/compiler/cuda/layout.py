"""From concrete nodes to launches, and to the offset of each temporary in the arena."""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from deeplayer.compiler.buffers.lifetimes import assign_offsets
from deeplayer.compiler.buffers.nodes import Access
from deeplayer.compiler.buffers.symbol import Buffer, Symbol
from deeplayer.compiler.cuda.blocks import STEP_COUNT
from deeplayer.compiler.cuda.chains import Chain, Node, build_chains
from deeplayer.compiler.cuda.gpu import gpu
from deeplayer.compiler.cuda.groups import Group
from deeplayer.compiler.cuda.inlining import inline_producers, recompute_element
from deeplayer.compiler.cuda.kernel import Kernel
from deeplayer.compiler.cuda.library import LibraryCall, create_workspace
from deeplayer.compiler.cuda.loops import Loop, hoist_invariants
from deeplayer.compiler.cuda.memory import Bases
from deeplayer.compiler.cuda.narrowing import narrow_buffers
from deeplayer.compiler.cuda.schedule import Launch, schedule_launches
from deeplayer.compiler.cuda.source import Storage

_ALIGNMENT = 256  # That of cudaMalloc, which the libraries' quickest kernels count on.


class Layout(NamedTuple):
    """`launches` has an entry for each of `schedule`. `temporaries` gives the offset and the size
    in bytes of those that are in global memory."""

    schedule: list[Launch]
    launches: list[Kernel | LibraryCall | LoopLaunch]
    narrow: Collection[Buffer]
    temporaries: dict[Buffer, tuple[int, int]]
    arena_size: int

    def list_kernels(self) -> Iterator[Kernel]:
        for launch in self.launches:
            if isinstance(launch, LoopLaunch):
                yield from launch.body.list_kernels()
            elif isinstance(launch, Kernel):
                yield launch

    def count_launches(self) -> int:
        """Those of one run, in which a loop's count once for each iteration."""
        return sum(
            len(x.loop.iterations) * x.body.count_launches() if isinstance(x, LoopLaunch) else 1
            for x in self.launches
        )


class LoopLaunch:
    """A loop whose `body` is laid out, with its temporaries in `workspace`.

    It has its own `side_streams`, so that it never waits for a loop that runs beside it.
    """

    def __init__(self, loop: Loop, body: Layout) -> None:
        self.loop, self.body = loop, body
        self.workspace = create_workspace(body.arena_size)
        self.accesses = [*loop.accesses, Access(self.workspace, writes=True)]
        self.side_streams = gpu().create_side_streams()

    def iterate_bases(self, bases: Bases) -> Iterator[Bases]:
        bindings = [
            (buffer, bases.pointers[source], advance // 2 if source in bases.narrow else advance)
            for buffer, (source, advance) in self.loop.bindings.items()
            if buffer in self.loop.outer_buffers
        ]
        for index in self.loop.iterations:
            moved = {buffer: pointer + index * advance for buffer, pointer, advance in bindings}
            yield replace(bases, pointers=ChainMap(moved, bases.pointers))  # type: ignore[arg-type]

    def __call__(self, bases: Bases) -> None:
        for inner in self.iterate_bases(bases):
            for launch in self.body.launches:
                launch(inner)


def lay_out_program(
    nodes: Sequence[Node],
    results: Collection[Buffer],
    stopped: Symbol,
    settings: Collection[Buffer],
    narrow: Collection[Buffer],
    may_be_resident: bool,
) -> Layout:
    nodes, narrow = narrow_buffers(nodes, results, narrow)
    nodes, producers = inline_producers(hoist_invariants(nodes), results)
    inlined = {buffer: partial(recompute_element, work) for buffer, work in producers.items()}
    storage = Storage({*settings, STEP_COUNT.buffer}, narrow, inlined)
    schedule = schedule_launches(build_chains(nodes, stopped, settings), may_be_resident)
    fleeting, private = _find_local_buffers(schedule, results)

    def create_launch(timing: Launch) -> Kernel | LibraryCall | LoopLaunch:
        node = timing.chains[0].nodes[0]
        if isinstance(node, Loop):
            body = lay_out_program(node.body, node.outer_buffers, stopped, settings, narrow, False)
            return LoopLaunch(node, body)
        if isinstance(node, LibraryCall):
            return node
        return Kernel(timing.groups, stopped, storage, fleeting, private)

    launches = list(map(create_launch, schedule))

    lives: dict[Buffer, tuple[int, int, int]] = {}
    for timing, launch in zip(schedule, launches, strict=True):
        uses = launch.slots if isinstance(launch, Kernel) else launch.accesses
        for buffer in (use.symbol.buffer for use in uses):
            if buffer.temporary and buffer not in results and buffer not in storage.settings:
                size = buffer.size // 2 if buffer in narrow else buffer.size
                _, first_level, last_level = lives.get(buffer, (0, timing.level, 0))
                lives[buffer] = size, first_level, max(last_level, timing.deadline - 1)
    aligned = [(-(-size // _ALIGNMENT) * _ALIGNMENT, *life) for size, *life in lives.values()]
    offsets, arena_size = assign_offsets(aligned)  # type: ignore[arg-type]
    temporaries = {b: (offset, lives[b][0]) for b, offset in zip(lives, offsets, strict=True)}
    for loop in (launch for launch in launches if isinstance(launch, LoopLaunch)):
        start, _ = temporaries.pop(loop.workspace.buffer)
        temporaries |= {b: (start + offset, n) for b, (offset, n) in loop.body.temporaries.items()}
    return Layout(schedule, launches, narrow, temporaries, arena_size)


def _find_local_buffers(
    schedule: Sequence[Launch], results: Collection[Buffer]
) -> tuple[set[Buffer], set[Buffer]]:
    """The temporaries that stay in one chain's registers, and those that stay in one group."""
    uses: dict[Buffer, list[tuple[Group, Chain, Access]]] = defaultdict(list)
    for group in (group for launch in schedule for group in launch.groups):
        for chain in group.chains:
            for access in chain.accesses:
                if access.symbol.buffer.temporary and access.symbol.buffer not in results:
                    uses[access.symbol.buffer].append((group, chain, access))
    fleeting, private = set(), set()
    for buffer, ((owner, producer, first), *others) in uses.items():
        if all(group is owner for group, _, _ in others):
            private.add(buffer)
        if first.writes and all(c is producer and a.boxed for _, c, a in uses[buffer]):
            fleeting.add(buffer)
    return fleeting, private
