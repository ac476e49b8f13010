"""Chains: works with equally many elements, which a thread does in turn, in registers."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from deeplayer.compiler.buffers.nodes import Access
from deeplayer.compiler.buffers.symbol import Buffer, Symbol
from deeplayer.compiler.cuda.library import LibraryCall
from deeplayer.compiler.cuda.loops import Loop
from deeplayer.compiler.cuda.work import BlockWork, Work, squeezed

# A kernel's parameters must fit in 4 KiB, and each of these takes at most 8 bytes.
MOST_PARAMETERS = 512
_MOST_PARALLEL_WRITES = 16  # To parts of one buffer. It keeps the analysis linear.
_ELEMENT_COST = 3  # Of a work's loads, formula and stores, in terms of a reduction.

type Node = Work | LibraryCall | Loop
type ParameterKey = tuple[Buffer, int, np.dtype[np.generic]]


@dataclass(eq=False)
class Chain:
    """Works that one thread does in turn, or else one call of a library, or one loop.

    `depth` is the length of the longest path that leads to it. A `guarded` chain writes nothing
    once a check has failed. A `wide` one has float64 in it.
    """

    nodes: list[Node]
    accesses: list[Access]
    guarded: bool = False
    wide: bool = False
    depth: int = 0
    predecessors: dict[Chain, None] = field(default_factory=dict)
    successors: dict[Chain, None] = field(default_factory=dict)

    @property
    def works(self) -> list[Work]:
        return [node for node in self.nodes if isinstance(node, Work)]

    @property
    def is_plain(self) -> bool:
        """Whether any threads of any block can do it."""
        return not isinstance(self.nodes[0], BlockWork | LibraryCall | Loop)

    @property
    def parameters(self) -> set[ParameterKey]:
        return {(a.symbol.buffer, a.symbol.start, a.symbol.dtype) for a in self.accesses}

    @functools.cached_property
    def cost(self) -> int:
        """In terms of a reduction. It is read only once the chain is complete."""
        return sum(work.like.size * (work.term_count + _ELEMENT_COST) for work in self.works)


@dataclass
class _Uses:
    """A buffer's last writes, which are disjoint, what those waited for, and its readers since."""

    writes: list[tuple[Chain, Symbol]] = field(default_factory=list)
    before_writes: dict[Chain, None] = field(default_factory=dict)
    readers: dict[Chain, None] = field(default_factory=dict)

    def list_dependencies(self, access: Access) -> dict[Chain, None]:
        if self._is_independent_write(access):
            return self.before_writes
        writers = {chain: None for chain, _ in self.writes}
        return writers | self.readers if access.writes else writers

    def add(self, chain: Chain, access: Access) -> None:
        if not access.writes:
            self.readers[chain] = None
        elif self._is_independent_write(access):
            self.writes.append((chain, access.symbol))
        else:
            self.before_writes = self.list_dependencies(access)
            self.writes, self.readers = [(chain, access.symbol)], {}

    def _is_independent_write(self, access: Access) -> bool:
        return (
            access.writes
            and not self.readers
            and 0 < len(self.writes) < _MOST_PARALLEL_WRITES
            and all(_are_disjoint(access.symbol, other) for _, other in self.writes)
        )


def _are_disjoint(a: Symbol, b: Symbol) -> bool:
    """Whether two views lie in separate ranges of offsets, modulo some period."""

    def get_range(x: Symbol, period: int) -> tuple[int, int]:
        span = sum(
            (size - 1) * (step % period) for size, step in zip(x.shape, x.steps, strict=True)
        )
        return x.start % period, x.start % period + span

    for period in {*a.steps, *b.steps, a.buffer.size} - {0} if a.dtype == b.dtype else ():
        first, second = sorted([get_range(a, period), get_range(b, period)])
        if first[1] < second[0] and second[1] < period:
            return True
    return False


def build_chains(
    nodes: Sequence[Node], stopped: Symbol, settings: Collection[Buffer]
) -> list[Chain]:
    """By depth. A failed check sets the flag `stopped`. `settings` are passed by value."""
    chains: list[Chain] = []
    uses: dict[Buffer, _Uses] = defaultdict(_Uses)
    for node in nodes:
        chain = single = _create_chain(node, stopped, settings)
        accesses = list(single.accesses)
        producers: dict[Chain, None] = {}
        earlier: dict[Chain, None] = {}
        for access in accesses:
            dependencies = uses[access.symbol.buffer].list_dependencies(access)
            earlier |= dependencies
            producers |= {
                c: None for c, _ in uses[access.symbol.buffer].writes if c in dependencies
            }
        for host in sorted(producers, key=lambda producer: -producer.depth):
            if isinstance(node, Work) and _can_append(host, single, earlier):
                aligned = _create_chain(_align_order(node, host.works[0]), stopped, settings)
                if _keeps_elements_private(host, aligned):
                    chain = host
                    host.nodes += aligned.nodes
                    host.accesses += aligned.accesses
                    host.guarded |= aligned.guarded
                    break
        else:
            chains.append(single)
        for other in earlier:
            if other is not chain:
                other.successors[chain] = chain.predecessors[other] = None
                chain.depth = max(chain.depth, other.depth + 1)
        for access in sorted(accesses, key=lambda access: access.writes):
            uses[access.symbol.buffer].add(chain, access)
    return sorted(chains, key=lambda chain: chain.depth)


def _create_chain(node: Node, stopped: Symbol, settings: Collection[Buffer]) -> Chain:
    if isinstance(node, LibraryCall):
        return Chain([node], list(node.accesses))
    guarded = any(a.writes and not a.symbol.buffer.temporary for a in node.accesses)
    accesses = [*node.accesses, *[Access(stopped)] * guarded]
    if isinstance(node, Loop):
        return Chain([node], accesses)
    dtypes = [a.symbol.dtype for a in node.accesses if a.symbol.buffer not in settings]
    wide = np.dtype(np.float64) in (node.real, *dtypes)
    return Chain([node], accesses, guarded, wide)


def _can_append(host: Chain, single: Chain, earlier: Collection[Chain]) -> bool:
    [work] = single.works
    if not host.works or host.wide != single.wide or not single.is_plain or work.team > 1:
        return False
    head = host.works[0]
    if work.like.size != head.like.size or (isinstance(head, BlockWork) and not head.outputs):
        return False
    # The host may be postponed only while nothing waits for it.
    if host.successors and any(c.depth >= host.depth for c in earlier if c is not host):
        return False
    return len(host.parameters | single.parameters) <= MOST_PARAMETERS // 2


def _align_order(work: Work, head: Work) -> Work:
    """`work` with its elements numbered as those of `head` are, if their shapes are equal."""
    leader = squeezed(head.like)
    if leader.shape != squeezed(work.like).shape or leader.steps == squeezed(work.like).steps:
        return work
    steps = iter(leader.steps)
    like = replace(work.like, steps=tuple(next(steps) if n > 1 else 0 for n in work.like.shape))
    return replace(work, like=like)


def _keeps_elements_private(host: Chain, single: Chain) -> bool:
    """Whether each element of a buffer that either writes is touched by one thread only."""
    return all(
        ours.boxed and theirs.boxed and ours.symbol == theirs.symbol
        for ours in single.accesses
        for theirs in host.accesses
        if ours.symbol.buffer is theirs.symbol.buffer and (ours.writes or theirs.writes)
    )
