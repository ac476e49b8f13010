"""`Stage`: tasks that may run at the same time, each making the same calls on its own block."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from deeplayer.backend import system
from deeplayer.backend.arrays import Array, Shape
from deeplayer.backend.threads import get_num_threads
from deeplayer.compiler.buffers.graph import graph
from deeplayer.compiler.buffers.nodes import Access, Map
from deeplayer.compiler.buffers.symbol import Buffer, Symbol
from deeplayer.compiler.cpu.partition import TaskPartition
from deeplayer.compiler.cpu.routine import Call

# Below this, another core costs more than it saves. Tuned on small models, with two cores that
# shared a last-level cache and with two that did not.
PARALLEL_CYCLES = 16_000
_PRODUCER_WINDOW = 64  # The latest nodes, among which an operand's producer is looked for.

_IS_SERIAL = ContextVar("is_serial", default=False)


def get_thread_count() -> int:
    """The number of threads that the work being lowered is planned for. The limit is the host's
    CPUs and not the process's, so that affinity changes no result."""
    return 1 if _IS_SERIAL.get() else min(get_num_threads(), system.count_host_cpus())


@contextmanager
def use_one_thread(enabled: bool = True) -> Iterator[None]:
    token = _IS_SERIAL.set(enabled or _IS_SERIAL.get())
    try:
        yield
    finally:
        _IS_SERIAL.reset(token)


class Packing(NamedTuple):
    """Each task evaluates `node` on its box of `regions`, into its thread's `scratch`."""

    node: Map
    regions: TaskPartition
    scratch: Symbol


@dataclass(eq=False)
class Stage:
    """`cycles` is a rough cost. With `boxes`, element-wise work on the result can join the stage.
    A reduction whose tasks take whole `rows` can also be joined by work on all of their elements.
    A stage that `checks` can stop the program."""

    calls: list[Call]
    tasks: int
    cycles: float
    boxes: TaskPartition | None = None
    checks: bool = False
    rows: TaskPartition | None = None
    # The boxes of another stage, which its tasks read one each, so that it can join that stage.
    follows: TaskPartition | None = None
    absorbed: list[Any] = field(default_factory=list)
    nested_thread_count: int = 1  # The threads that its single task shares its own work with.
    packings: list[Packing] = field(default_factory=list)  # They come before the calls.
    # Tasks that add into the same memory run in order on one thread. These are the groups' bounds.
    groups: Array | None = None

    @property
    def accesses(self) -> list[Access]:
        accesses = [access for call in self.calls for access in call.pointers.values()]
        for node, _, scratch in self.packings:
            accesses += [*(Access(x.symbol) for x in node.inputs), Access(scratch, writes=True)]
        return accesses

    def boxes_over(self, shape: Shape) -> TaskPartition | None:
        followers = [x.boxes for x in self.absorbed if isinstance(x, Stage)]
        candidates = [boxes for boxes in (self.boxes, self.rows, *followers) if boxes is not None]
        return next(filter(None, (boxes.reshape(shape) for boxes in candidates)), None)


def find_producer_boxes(operands: Sequence[Symbol], like: Symbol) -> TaskPartition | None:
    """The boxes of the stage that makes one of the operands that are laid out as `like`, itself or
    through element-wise work."""
    sources = {x for x in operands if x.shape == like.shape and x.steps == like.steps}
    for node in reversed(graph().nodes[-_PRODUCER_WINDOW:]):
        if not any(access.writes and access.symbol in sources for access in node.accesses):
            continue
        if isinstance(node, Map):
            sources |= {x.symbol for x in node.inputs if x.symbol.steps == like.steps}
        elif (boxes := node.boxes_over(like.shape)) is not None:
            return cast(TaskPartition, boxes)
    return None


class AccessHistory:
    """The last position in a schedule at which each buffer is written, and at which it is read."""

    def __init__(self) -> None:
        self.written: dict[Buffer, int] = {}
        self.read: dict[Buffer, int] = {}

    def record(self, accesses: Sequence[Access], position: int) -> None:
        for access in accesses:
            last = self.written if access.writes else self.read
            last[access.symbol.buffer] = max(last.get(access.symbol.buffer, -1), position)

    def find_last_conflict(self, accesses: Sequence[Access]) -> int:
        written = [self.written.get(access.symbol.buffer, -1) for access in accesses]
        read = [self.read.get(access.symbol.buffer, -1) for access in accesses if access.writes]
        return max(written + read)
