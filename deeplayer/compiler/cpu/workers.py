"""The thread pool, which shares a phase's tasks with the calling thread.

Each thread starts on its own range of tasks, the same on every run, so its data stays in its cache.
Then it steals what others have left. The caller never waits for a thread that has not begun, so a
busy machine costs only that thread's share. Results depend on the tasks, not on who runs them.

Tasks are numbered by tickets, which increase from phase to phase. So starting a phase writes one
cache line at any thread count, and a thread that is late finds every ticket of its phase taken.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from typing import NamedTuple

import numpy as np

from deeplayer.backend import system
from deeplayer.backend.arrays import aligned_zeros
from deeplayer.backend.threads import MAX_THREAD_COUNT
from deeplayer.compiler.cpu.llvm.code import Code, Variable
from deeplayer.compiler.cpu.llvm.compiler import address_of
from deeplayer.compiler.cpu.llvm.instructions import where
from deeplayer.compiler.cpu.llvm.pointer import Pointer
from deeplayer.compiler.cpu.llvm.target import target
from deeplayer.compiler.cpu.llvm.value import FLOAT32, Value
from deeplayer.compiler.cpu.runner import emit_calls

# Integers in the pool's record. Those that different threads write lie two cache lines apart.
_STRIDE = 16
_SHARE, _YIELD, _ACQUIRE, _RELEASE = range(4)
_OWNED = _STRIDE
_FIRST_TICKET, _TASK_COUNT, _THREAD_COUNT, _BOUNDS, _BASES = range(2 * _STRIDE, 2 * _STRIDE + 5)
_DONE_COUNT, _STATUS = range(3 * _STRIDE, 3 * _STRIDE + 2)
_THREADS = 4 * _STRIDE
# And in each thread's part of it.
_NEXT_TICKET = 0
_ASLEEP, _SLEEP_LOCK, _POOL, _INDEX = range(_STRIDE, _STRIDE + 4)
_THREAD_SIZE = 2 * _STRIDE

_NO_TICKET = -1  # While the fields of the next phase are being written.
# Looking at another thread's ticket makes its next claim a cache miss, so stealing waits for about
# as long as a thread takes to notice a phase and to report its end.
_SPINS_TO_STEAL = 32
_SPINS_PER_YIELD = 256
_SPINS_TO_SLEEP = 1 << 15  # About a millisecond, which outlasts the Python between two kernels.


class ThreadPool:
    """Native threads, which hold no Python state, and sleep when there is no work for them."""

    def __init__(self) -> None:
        self._record = aligned_zeros((_THREADS + MAX_THREAD_COUNT * _THREAD_SIZE,), np.int64)
        self.address = self._record.ctypes.data
        self._share = address_of(emit_share(), "share")
        self._serve = address_of(emit_serve(), "serve")
        # The threads read the record until the process ends.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._record))
        self.size = 1
        self._restart()
        system.register_at_fork(after_in_child=self._restart)

    def grow(self, size: int) -> None:
        """Start threads until there are `size`, counting the caller."""
        python, pointer = ctypes.pythonapi, ctypes.c_void_p
        allocate_lock = system.get_function_address(python.PyThread_allocate_lock)
        with self._lock:
            for index in range(self.size, size):
                thread = self._record[_THREADS + index * _THREAD_SIZE :]
                thread[_SLEEP_LOCK] = ctypes.PYFUNCTYPE(pointer)(allocate_lock)()
                thread[_POOL], thread[_INDEX] = self.address, index
                python.PyThread_acquire_lock(pointer(int(thread[_SLEEP_LOCK])), 1)
                python.PyThread_start_new_thread(pointer(self._serve), pointer(thread.ctypes.data))
                self.size = index + 1

    def _restart(self) -> None:
        record, python = self._record, ctypes.pythonapi
        record[:] = 0
        record[_SHARE], record[_YIELD] = self._share, system.get_yield_address()
        record[_ACQUIRE] = system.get_function_address(python.PyThread_acquire_lock)
        record[_RELEASE] = system.get_function_address(python.PyThread_release_lock)
        self._lock, size, self.size = threading.Lock(), self.size, 1
        self.grow(size)


get_thread_pool = functools.cache(ThreadPool)


class _Phase(NamedTuple):
    first_ticket: Value
    task_count: Value
    thread_count: Value


def _get_thread(pool: Pointer, index: Value) -> Pointer:
    thread: Pointer = pool + _THREADS + index * _THREAD_SIZE
    return thread


def _emit_pause(code: Code, pool: Pointer, spins: Variable) -> None:
    if target().x86:
        code.do(code.call("void", "llvm.x86.sse2.pause"))
    else:  # Arm's `yield` is a no-op on most cores, and `isb` stalls about as long as `pause`.
        code.do(code.call("void", "llvm.aarch64.isb", ("i32", "15")))
    spins.value += 1
    with code.when(spins.value % _SPINS_PER_YIELD == 0):
        code.call_address(pool[_YIELD])


def _emit_work(code: Code, pool: Pointer, phase: _Phase, index: Value, steals: bool) -> Value:
    """Run the tasks of thread `index`, or if it `steals` those of the others, and count them.

    A phase lasts until its tasks are done, so whoever has claimed one may read its tables.
    """
    done_count, (first_ticket, task_count, thread_count) = code.variable(0), phase
    for distance in code.loop(thread_count, 1) if steals else [code.value(0)]:
        owner = (index + distance) % thread_count
        start, stop = (first_ticket + task_count * i // thread_count for i in (owner, owner + 1))
        next_ticket = _get_thread(pool, owner) + _NEXT_TICKET
        seen = code.variable(next_ticket.watch())
        # A thread that is at work keeps its last task, whose data is in its cache.
        stop = where(seen.value > start, stop - steals, stop)
        with code.while_(lambda: seen.value < stop):  # noqa: B023
            ticket = seen.value.clip(min=start)
            with code.when(next_ticket.compare_and_swap(seen.value, ticket + 1)):
                bounds = Pointer.at((pool + _BOUNDS).watch()) + (ticket - first_ticket)
                bases = (pool + _BASES).watch()
                emit_calls(code, bounds[0], bounds[1], bases, index, (pool + _STATUS).publish)
                done_count.value += 1
            seen.value = next_ticket.watch()
    return done_count.value


def emit_share() -> Code:
    """`share(pool, bounds, task_count, thread_count, bases)` runs a phase and gives its status."""
    code = Code(5, FLOAT32)
    pool, (_, bounds, task_count, thread_count, bases) = (
        Pointer.at(code.arguments[0]),
        code.arguments,
    )
    with code.when((pool + _OWNED).atomic("xchg", 1) != 0):  # Another Python thread has the pool.
        table = Pointer.at(bounds)
        emit_calls(code, table[0], table[task_count], bases, 0, code.leave)
        code.leave(0)
    first_ticket = (pool + _FIRST_TICKET).watch() + (pool + _TASK_COUNT).watch() + 1
    expected = code.variable((pool + _DONE_COUNT).watch() + task_count)
    (pool + _FIRST_TICKET).publish(_NO_TICKET)
    for field, value in enumerate([task_count, thread_count, bounds, bases], _TASK_COUNT):
        (pool + field).publish(value)
    (pool + _FIRST_TICKET).atomic("xchg", first_ticket)
    for index in code.loop(thread_count, 1):
        thread = _get_thread(pool, index)
        with code.when((thread + _ASLEEP).watch()), code.when((thread + _ASLEEP).atomic("xchg", 0)):
            code.call_address(pool[_RELEASE], (thread + _SLEEP_LOCK).watch())
    phase, spins = _Phase(first_ticket, task_count, thread_count), code.variable(0)
    expected.value -= _emit_work(code, pool, phase, code.value(0), steals=False)
    with code.while_(lambda: (pool + _DONE_COUNT).watch() != expected.value):
        _emit_pause(code, pool, spins)
        with code.when(spins.value == _SPINS_TO_STEAL):
            expected.value -= _emit_work(code, pool, phase, code.value(0), steals=True)
    status = (pool + _STATUS).watch()
    with code.when(status):
        (pool + _STATUS).publish(0)
    (pool + _OWNED).publish(0)
    code.leave(status)
    return code


def emit_serve() -> Code:
    """The main loop of a thread, given its part of the pool's record."""
    code = Code(1, FLOAT32)
    thread = Pointer.at(code.arguments[0])
    pool, index, asleep = Pointer.at(thread[_POOL]), thread[_INDEX], thread + _ASLEEP
    spins, first_ticket = code.variable(0), pool + _FIRST_TICKET

    def work(phase: _Phase, steals: bool) -> None:
        done_count = _emit_work(code, pool, phase, index, steals)
        with code.when(done_count):
            (pool + _DONE_COUNT).atomic("add", done_count)

    with code.while_(lambda: code.value(1)):
        # A sequence lock: the fields belong together if the ticket is the same before and after.
        phase = _Phase(*((pool + i).watch() for i in (_FIRST_TICKET, _TASK_COUNT, _THREAD_COUNT)))
        is_stable = (first_ticket.watch() == phase.first_ticket) & (
            phase.first_ticket != _NO_TICKET
        )
        takes_part = is_stable & (index < phase.thread_count)
        with code.when(takes_part):
            work(phase, steals=False)
            spins.value = 0
        with code.while_(lambda: first_ticket.watch() == phase.first_ticket):
            _emit_pause(code, pool, spins)
            has_surplus = takes_part & (phase.task_count > phase.thread_count)
            with code.when(has_surplus & (spins.value == _SPINS_TO_STEAL)):
                work(phase, steals=True)
            with code.when(spins.value >= _SPINS_TO_SLEEP):
                asleep.atomic("xchg", 1)
                # Work may have come meanwhile. If its caller saw the flag, its release is taken.
                waits = code.variable(1)
                with code.when(first_ticket.watch() != phase.first_ticket):
                    waits.value = asleep.atomic("xchg", 0) == 0
                with code.when(waits.value):
                    code.call_address(pool[_ACQUIRE], (thread + _SLEEP_LOCK).watch(), 1)
                    spins.value = _SPINS_TO_STEAL
    return code
