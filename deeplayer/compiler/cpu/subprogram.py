"""A program that is one task of another: the body of a loop, or a shard of a batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from deeplayer.backend.arrays import CACHE_LINE
from deeplayer.compiler.buffers.graph import Graph, graph
from deeplayer.compiler.buffers.nodes import Access, Column
from deeplayer.compiler.buffers.symbol import Buffer, Symbol
from deeplayer.compiler.cpu import runner
from deeplayer.compiler.cpu.llvm.pointer import Pointer
from deeplayer.compiler.cpu.llvm.value import FLOAT32
from deeplayer.compiler.cpu.memory import create_scratch
from deeplayer.compiler.cpu.partition import ceiling
from deeplayer.compiler.cpu.program import Program
from deeplayer.compiler.cpu.routine import Call, Routine
from deeplayer.compiler.cpu.stage import Stage, get_thread_count, use_one_thread

_CYCLES_PER_CALL = 40


class Binding(NamedTuple):
    """In iteration t of a task, a subprogram's buffer starts `offsets[task] + t * advance` elements
    into `symbol`."""

    symbol: Symbol
    offsets: Column = 0
    advance: int = 0


class Variant(NamedTuple):
    """The work of the tasks of one size, and its buffer for each binding."""

    graph: Graph
    buffers: Sequence[Buffer]


@dataclass(eq=False)
class _NestedStage(Stage):
    programs: list[Program] = field(default_factory=list)  # They own the tables that it reads.


def add_subprograms(
    variants: Sequence[Variant],
    variant_indices: Sequence[int],
    bindings: Sequence[Binding],
    iteration_count: int = 1,
) -> None:
    """Add a stage whose task i runs `variants[variant_indices[i]]`. Any other buffer that a variant
    reads and does not write is taken from the enclosing graph, whole."""
    read: dict[Buffer, None] = {}
    written: set[Buffer] = set()
    for access in (
        a for variant in variants for node in variant.graph.nodes for a in node.accesses
    ):
        written.add(access.symbol.buffer) if access.writes else read.setdefault(
            access.symbol.buffer
        )
    bound = {buffer for variant in variants for buffer in variant.buffers}
    shared = [buffer for buffer in read if buffer not in written and buffer not in bound]
    prefetches = iteration_count == 1 and len(variant_indices) > 1 and get_thread_count() > 1
    for buffer in shared:
        buffer.is_replicated |= prefetches
    with use_one_thread(len(variant_indices) > 1):
        programs = [
            Program(
                inner,
                {buffer: index for index, buffer in enumerate([*buffers, *shared])},
                [*buffers, *shared] if prefetches else (),
            )
            for inner, buffers in variants
        ]
    pointers, reads = {}, {}
    for index, (symbol, offsets, _) in enumerate(bindings):
        buffers = {variant.buffers[index] for variant in variants}
        writes = not buffers.isdisjoint(written)
        pointers[f"x{index}"] = Access(symbol, offsets, writes)
        if writes and not buffers.isdisjoint(read):
            reads[f"read{index}"] = Access(symbol)
    for index, buffer in enumerate(shared):
        pointers[f"shared{index}"] = Access(Symbol(buffer, (buffer.size,), (1,), np.dtype("u1")))
    arena_size = ceiling(max(program.arena_size for program in programs), CACHE_LINE) * CACHE_LINE
    create_arena = create_scratch if len(variant_indices) > 1 else Symbol.new
    arena = Access(create_arena((arena_size,), np.dtype("u1")), writes=True)
    advances = [advance * symbol.dtype.itemsize for symbol, _, advance in bindings]
    integers: dict[str, Column] = {
        "program": np.array([program.address for program in programs])[variant_indices],
        "iteration_count": iteration_count,
        "array_count": len(pointers),
        "advancing_count": len(advances) if iteration_count > 1 else 0,
        "advances": programs[0].keep_table(advances),
    }
    call = Call(_run_subprogram, FLOAT32, (), {"arena": arena} | pointers | reads, integers, 1)
    cycles = [sum(s.cycles + _CYCLES_PER_CALL * s.tasks for s in p.stages) for p in programs]
    stage = _NestedStage(
        [call],
        len(variant_indices),
        iteration_count * float(np.take(cycles, variant_indices).sum()),
        nested_thread_count=programs[0].thread_count,
        programs=programs,
    )
    graph().add(stage)


def _run_subprogram(code: Routine) -> None:
    integers, thread_limit = code.integers, Pointer.at(code.arguments[0])[runner.THREAD_LIMIT_SLOT]
    bases = runner.emit_bases(code.pointers["arena"].address, thread_limit)
    slots, advances = bases + runner.FIRST_ARRAY_SLOT, Pointer.at(integers["advances"])
    for index in code.loop(integers["array_count"]):
        slots[index] = code.get_pointer(index + 1).address
    for _ in code.loop(integers["iteration_count"]):
        runner.emit_phases(code, Pointer.at(integers["program"]), bases, code.leave)
        for index in code.loop(integers["advancing_count"]):
            slots[index] += advances[index]
