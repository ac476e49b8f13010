"""`Program`: a graph as the tables that the native runner walks."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from deeplayer.backend import system
from deeplayer.backend.arrays import Array, aligned_zeros
from deeplayer.compiler.buffers.graph import Graph
from deeplayer.compiler.buffers.lifetimes import find_constant_nodes, find_live_nodes, hoist_checks
from deeplayer.compiler.buffers.nodes import Access
from deeplayer.compiler.buffers.symbol import Buffer
from deeplayer.compiler.cpu import runner
from deeplayer.compiler.cpu.llvm.pointer import OUT_OF_BOUNDS
from deeplayer.compiler.cpu.memory import ARENA, Allocation, plan_arena
from deeplayer.compiler.cpu.phases import Phase, count_useful_threads, group_phases
from deeplayer.compiler.cpu.prefetching import add_prefetches
from deeplayer.compiler.cpu.routine import Call
from deeplayer.compiler.cpu.schedule import fused
from deeplayer.compiler.cpu.stage import PARALLEL_CYCLES, get_thread_count
from deeplayer.compiler.cpu.thread_tuner import ThreadTuner
from deeplayer.compiler.cpu.workers import get_thread_pool


def fold_constants(graph: Graph, results: Mapping[Buffer, int]) -> None:
    """Do now, and take out of `graph`, the work that depends on captured arrays alone."""
    nodes, once = find_live_nodes(graph.nodes, results), Graph()
    once.nodes = find_constant_nodes(nodes, results)
    done, reported = set(once.nodes), {value.buffer for value, _ in graph.checks}
    if any(access.symbol.buffer in reported for node in done for access in node.accesses):
        return
    graph.nodes = [node for node in nodes if node not in done]
    made = {access.symbol.buffer for node in done for access in node.accesses if access.writes}
    for buffer in made & {access.symbol.buffer for node in graph.nodes for access in node.accesses}:
        buffer.captured = aligned_zeros((buffer.size,), np.uint8)
    Program(once, {}).run(())


class Program:
    """`results` gives the place of each result's memory among the arrays of a run. `remote` buffers
    are likely to be in another core's cache."""

    def __init__(
        self, graph: Graph, results: Mapping[Buffer, int], remote: Collection[Buffer] = ()
    ) -> None:
        stages, most_threads = (
            fused(hoist_checks(find_live_nodes(graph.nodes, results)), results),
            get_thread_count(),
        )
        if remote:
            add_prefetches(stages, remote)
        if graph.labels:  # A profile times each phase.
            phases = [Phase([s], count_useful_threads([s], most_threads)) for s in stages]
        else:
            phases = group_phases(stages, most_threads)
        self.phases, self.stages = phases, [stage for phase in phases for stage in phase.stages]
        accesses = [access for stage in self.stages for access in stage.accesses]
        self._places = dict(results)
        for access in accesses:
            if access.symbol.buffer.argument is not None:
                self._places.setdefault(access.symbol.buffer, access.symbol.buffer.argument)
        written = {access.symbol.buffer.argument for access in accesses if access.writes}
        self.written = sorted(place for place in written if place is not None)
        places = sorted(self._places.values())
        threads = max((phase.thread_count for phase in phases), default=1)
        self.thread_count = max([threads, *(stage.nested_thread_count for stage in stages)])
        reserved = 8 * (runner.FIRST_ARRAY_SLOT + max(places, default=0) + 1)
        self._homes, self.arena_size = plan_arena(phases, results, threads, reserved)
        self._checks = graph.checks
        self._tables: list[Array] = []
        self.nanoseconds = np.zeros(len(phases), np.int64)
        self.labels = [
            [graph.labels[node][0] for node in (stage, *stage.absorbed) if node in graph.labels]
            for stage in self.stages
        ]
        for _, programs in list(graph.labels.values())[:1]:
            programs.append(self)
        record = runner.create_program_record(
            get_thread_pool().address if threads > 1 else 0,
            self.nanoseconds.ctypes.data if graph.labels else 0,
            sum(stage.cycles for stage in self.stages) < PARALLEL_CYCLES,
            len(phases),
            self.keep_table([number for phase in phases for number in self._record_phase(phase)]),
            places,
        )
        self.address = self.keep_table(record)
        self._enter = runner.compile_entry()(self._tables[-1])
        # Threads beyond the CPUs would only wait for one another.
        if (limit := min(self.thread_count, len(system.get_available_cpus()))) > 1:
            get_thread_pool().grow(limit)
            self._enter = ThreadTuner(self._enter, limit).run

    def run(self, arrays: tuple[Any, ...], repeats: int = 1) -> None:
        arena = ARENA.memory
        if len(arena) < self.arena_size:
            arena = ARENA.grown(self.arena_size)
        if status := self._enter(arrays, arena, repeats, 1):
            raise self._error(status, arena)

    @property
    def nbytes(self) -> int:
        return sum(table.nbytes for table in self._tables)

    def _error(self, status: int, arena: Array) -> Exception:
        if status == OUT_OF_BOUNDS:
            return AssertionError("a loop went outside its buffer")
        value, error = self._checks[status - 1]
        start = self._homes[value.buffer].start
        return error(arena[start : start + value.dtype.itemsize].view(value.dtype).item())

    def keep_table(self, numbers: Sequence[int] | Array) -> int:
        """The address of a table that lives as long as the program."""
        self._tables.append(np.ascontiguousarray(numbers, np.int64))
        return self._tables[-1].ctypes.data

    def _record_phase(self, phase: Phase) -> runner.PhaseRecord:
        records = {s: [self._record_call(call, s.tasks) for call in s.calls] for s in phase.stages}
        calls: list[int] = []
        ends = [0]
        for groups in phase.assign_tasks():
            for stage, tasks in groups:
                for task, record in itertools.product(tasks, records[stage]):
                    routine, header, table, row_size = record
                    calls += routine, header, table + task * row_size
            ends.append(len(calls))
        bounds = self.keep_table(calls) + 8 * np.array(ends)
        return runner.PhaseRecord(self.keep_table(bounds), len(bounds) - 1, phase.thread_count)

    def _record_call(self, call: Call, task_count: int) -> tuple[int, int, int, int]:
        """The addresses of the routine, its header and its table, and the bytes in a row."""
        pointers = [self._pointer(access) for access in call.pointers.values()]
        columns = [*call.integers.values(), *(column for _, column in pointers)]
        table = np.empty((task_count, len(columns)), np.int64)
        for index, column in enumerate(columns):
            table[:, index] = column
        header = self.keep_table([number for entry, _ in pointers for number in entry])
        return call.address, header, self.keep_table(table), 8 * len(columns)

    def _pointer(self, access: Access) -> tuple[list[int], Any]:
        """A pointer's entry in the header, and its byte offset for each task."""
        symbol, buffer = access.symbol, access.symbol.buffer
        if buffer.captured is not None:
            slot, home = (
                runner.ABSOLUTE_SLOT,
                Allocation(buffer.size, start=buffer.captured.ctypes.data),
            )
        elif buffer in self._places:
            slot, home = runner.FIRST_ARRAY_SLOT + self._places[buffer], Allocation(buffer.size)
        else:
            slot, home = runner.ARENA_SLOT, self._homes[buffer]
        elements = symbol.start + access.offsets - home.origins
        entry = [slot, home.private, home.start, home.start + home.size]
        return entry, home.start + elements * symbol.dtype.itemsize
