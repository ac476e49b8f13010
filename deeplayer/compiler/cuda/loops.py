"""`Loop`: a few steps of a scan, which are lowered once and launched again on other addresses."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from deeplayer.compiler.buffers.copies import copied
from deeplayer.compiler.buffers.graph import graph, use_graph
from deeplayer.compiler.buffers.lifetimes import find_constant_nodes
from deeplayer.compiler.buffers.nodes import Access
from deeplayer.compiler.buffers.symbol import POSITIONS, Buffer, Symbol
from deeplayer.compiler.cuda.tunable import Tunable
from deeplayer.compiler.ir.primitives.loops import unroll_loop

# Steps of plain work share launches. So an iteration takes as many as have this many nodes,
_ITERATION_NODES = 128
# and a scan within these limits is unrolled, which lets it share launches with the work around it.
_MOST_UNROLLED_STEPS, _MOST_UNROLLED_NODES = 24, 2048


class Binding(NamedTuple):
    """In iteration i, a buffer of the body starts `i * advance` bytes into `source`."""

    source: Buffer
    advance: int


@dataclass(eq=False)
class Loop:
    """`body` runs for each of `iterations`. The `varying` buffers hold its sequences and its state.
    Any other temporary that it writes lasts for one iteration."""

    body: Sequence[Any]
    iterations: range
    bindings: Mapping[Buffer, Binding]
    varying: frozenset[Buffer]
    label: str | None = None

    def get_source(self, buffer: Buffer) -> Buffer:
        return self.bindings[buffer].source if buffer in self.bindings else buffer

    @functools.cached_property
    def outer_buffers(self) -> set[Buffer]:
        """The body's buffers that outlive an iteration."""
        accesses = [access for node in self.body for access in node.accesses]
        local = {a.symbol.buffer for a in accesses if a.writes and a.symbol.buffer.temporary}
        return {a.symbol.buffer for a in accesses} - (local - self.varying)

    @functools.cached_property
    def accesses(self) -> list[Access]:
        """To whole buffers of the enclosing graph."""
        uses: dict[tuple[Symbol, bool], None] = {}
        for access in (access for node in self.body for access in node.accesses):
            buffer, dtype = access.symbol.buffer, access.symbol.dtype
            if buffer in self.outer_buffers:
                source = self.get_source(buffer)
                whole = Symbol(source, (source.size // dtype.itemsize,), (1,), dtype)
                uses[whole, access.writes] = None
        return [Access(whole, writes=writes) for whole, writes in uses]


def walk_nodes(nodes: Sequence[Any]) -> Iterator[Any]:
    """The nodes, with each loop replaced by its body."""
    for node in nodes:
        yield from walk_nodes(node.body) if isinstance(node, Loop) else [node]


def hoist_invariants(nodes: Sequence[Any]) -> list[Any]:
    """What every iteration would repeat, such as rounding a weight, moves ahead of its loop."""
    kept: list[Any] = []
    for node in nodes:
        if isinstance(node, Loop):
            body = hoist_invariants(node.body)
            once = dict.fromkeys(find_constant_nodes(body, node.varying))
            kept += once
            node = replace(node, body=[inner for inner in body if inner not in once])
        kept.append(node)
    return kept


def scan(
    step: Callable[..., None],
    sequences: Sequence[Symbol],
    state: Sequence[Symbol],
    constants: Sequence[Symbol],
    room: int,
    reverse: bool,
) -> None:
    def unroll_steps(arrays: Sequence[Symbol], start: int, stop: int) -> None:
        unroll_loop(step, [x[start:stop] for x in arrays], state, constants, room, reverse)

    def lower_body(step_count: int) -> list[Any]:
        with use_graph(graph().create_subgraph()) as inner:
            unroll_steps(windows, 0, step_count)
        return inner.nodes

    length = len(sequences[0])
    stored = [copied(x) if x.buffer is POSITIONS else x for x in sequences]
    windows, buffers = _create_windows(stored)
    body = lower_body(1)
    is_plain = not any(isinstance(node, Tunable | Loop) for node in body)
    # The body's analysis cannot relate two windows on one buffer, so those must stay in one step.
    has_aliases = len({binding.source for binding in buffers}) < len(buffers)
    step_count = _ITERATION_NODES // max(len(body), 1) if is_plain and not has_aliases else 1
    step_count = max(step_count, 1)
    is_short = length <= _MOST_UNROLLED_STEPS and length * len(body) <= _MOST_UNROLLED_NODES
    if length < 2 * step_count or (is_plain and is_short):
        unroll_steps(sequences, 0, length)
        return
    iteration_count = length // step_count
    loop = Loop(
        body if step_count == 1 else lower_body(step_count),
        range(iteration_count)[:: -1 if reverse else 1],
        {own: Binding(source, advance * step_count) for (source, advance), own in buffers.items()},
        frozenset(x.buffer for x in (*windows, *state)),
    )
    if not reverse:
        graph().add(loop)
    unroll_steps(sequences, iteration_count * step_count, length)
    if reverse:
        graph().add(loop)


def _create_windows(sequences: Sequence[Symbol]) -> tuple[list[Symbol], dict[Binding, Buffer]]:
    """The sequences as the body sees them, and its buffer for each source and advance in a step.

    Views that advance together share one, so that a step depends on what the last one wrote.
    """
    windows, buffers = [], dict[Binding, Buffer]()
    for x in sequences:
        if advance := x.steps[0] * x.dtype.itemsize:
            own = replace(x.buffer, shift_unit=math.gcd(x.buffer.shift_unit, advance))
            x = replace(x, buffer=buffers.setdefault(Binding(x.buffer, advance), own))
        windows.append(x)
    return windows, buffers
