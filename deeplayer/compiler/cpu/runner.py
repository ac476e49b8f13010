"""The native loop that runs a program, with the interpreter's lock released.

A program is a table of phases, a phase is a list of tasks, and a task is a range of a table of
calls. Each call is a routine's address, its header's and its row's.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from deeplayer.backend import system
from deeplayer.backend.arrays import Array
from deeplayer.compiler.cpu.llvm.code import Code
from deeplayer.compiler.cpu.llvm.interpreter import ARRAY_DATA, TUPLE_ITEMS, builtin, c_api
from deeplayer.compiler.cpu.llvm.pointer import Pointer
from deeplayer.compiler.cpu.llvm.value import FLOAT32, INT64, Value

# The start of a run's arena holds its limit on threads, and its base addresses.
THREAD_LIMIT_SLOT, ABSOLUTE_SLOT, ARENA_SLOT, FIRST_ARRAY_SLOT = range(4)
CALL_FIELD_COUNT = 3

_POOL, _TIMES, _CLOCK, _BRIEF, _PHASE_COUNT, _PHASES, _ARRAY_COUNT, _ARRAY_INDICES = range(8)


class PhaseRecord(NamedTuple):
    """`bounds` is the address of a table: where each task's calls start, then where they end."""

    bounds: int
    task_count: int
    thread_count: int


def create_program_record(
    pool: int, times: int, brief: bool, phase_count: int, phases: int, array_indices: Sequence[int]
) -> list[int]:
    """`times` is zero, or the address of an integer for each phase that gathers its nanoseconds.
    A `brief` program keeps the interpreter's lock, which is quicker than handing it over."""
    clock = system.get_clock_address() if times else 0
    return [pool, times, clock, brief, phase_count, phases, len(array_indices), *array_indices]


def emit_calls(
    code: Code,
    start: Value,
    stop: Value,
    bases: Value,
    thread_index: Value | int,
    fail: Callable[[Value], object],
) -> None:
    """Make the calls between two addresses. A nonzero status stops the program."""
    for address in code.loop(stop, start, 8 * CALL_FIELD_COUNT):
        routine, header, row = (Pointer.at(address)[i] for i in range(CALL_FIELD_COUNT))
        status = code.call_address(routine, bases, header, row, thread_index)
        with code.when(status != 0):
            fail(status)


def emit_phases(
    code: Code, program: Pointer, bases: Pointer, fail: Callable[[Value], object]
) -> None:
    """Run a program once, in the arena that starts with `bases`."""
    field_count, pool = len(PhaseRecord._fields), program[_POOL]
    for index in code.loop(program[_PHASE_COUNT]):
        phase = Pointer.at(program[_PHASES]) + index * field_count
        bounds, task_count, thread_count = (phase[i] for i in range(field_count))
        thread_count = thread_count.clip(max=bases[THREAD_LIMIT_SLOT])
        _emit_clock(code, program, index, -1)
        with code.when(thread_count > 1):
            share = Pointer.at(pool).load()
            status = code.call_address(share, pool, bounds, task_count, thread_count, bases.address)
            with code.when(status != 0):
                fail(status)
        with code.when(thread_count <= 1):
            table = Pointer.at(bounds)
            emit_calls(code, table[0], table[task_count], bases.address, 0, fail)
        _emit_clock(code, program, index, 1)


def emit_bases(arena: Value, thread_limit: Value) -> Pointer:
    bases = Pointer.at(arena)
    bases[THREAD_LIMIT_SLOT], bases[ABSOLUTE_SLOT], bases[ARENA_SLOT] = thread_limit, 0, arena
    return bases


def _emit_clock(code: Code, program: Pointer, index: Value, sign: int) -> None:
    times, clock = program[_TIMES], program[_CLOCK]
    with code.when(times):
        now = Pointer(clock, code.allocate("i64"), INT64)
        code.call_address(clock, now.address, 0)
        Pointer.at(times)[index] += sign * now[0]


@functools.cache
def compile_entry() -> Callable[[Array], Callable[[tuple[Any, ...], Array, int, int], int]]:
    """Binds a program's record to `run(arrays, arena, repeats, thread_limit)`, which gives zero or
    the status of the routine that failed."""
    code = Code(3, FLOAT32)
    program = Pointer.at(Pointer.at(code.arguments[0])[ARRAY_DATA])
    arrays, arena, *counts = (Pointer.at(Pointer.at(code.arguments[1])[i]) for i in range(4))
    repeats, thread_limit = (c_api(code, "PyLong_AsSsize_t", count.address) for count in counts)
    bases = emit_bases(arena[ARRAY_DATA], thread_limit)
    for position in code.loop(program[_ARRAY_COUNT]):
        index = program[_ARRAY_INDICES + position]
        bases[FIRST_ARRAY_SLOT + index] = Pointer.at(arrays[TUPLE_ITEMS + index])[ARRAY_DATA]
    thread = code.variable(0)
    with code.when((program[_BRIEF] == 0) | (repeats > 1)):
        thread.value = c_api(code, "PyEval_SaveThread")

    def finish(status: Value | int) -> None:
        with code.when(thread.value):
            c_api(code, "PyEval_RestoreThread", thread.value)
        code.leave(c_api(code, "PyLong_FromSsize_t", status))

    for _ in code.loop(repeats):
        emit_phases(code, program, bases, finish)
    finish(0)
    return builtin(code, "run")
