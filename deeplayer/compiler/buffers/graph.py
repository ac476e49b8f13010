"""`Graph`: a device's work on buffers, in order. The lowerings append to it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from deeplayer.backend.arrays import Array
from deeplayer.backend.devices import on_gpu
from deeplayer.compiler.buffers.symbol import LOWERING, Buffer, Symbol
from deeplayer.compiler.ir.allocations import Allocation, locate_array
from deeplayer.compiler.ir.graph import Op
from deeplayer.compiler.ir.primitive import AnyPrimitive
from deeplayer.compiler.ir.recording import Label

type Lowerings = Mapping[AnyPrimitive, Callable[..., Any]]


class Graph:
    """`transpose(target, source)` is the device's blocked copy between layouts, if it has one."""

    def __init__(
        self,
        device: str = "cpu",
        lowerings: Lowerings | None = None,
        transpose: Callable[[Symbol, Symbol], None] | None = None,
    ) -> None:
        self.device, self.lowerings, self.transpose = device, lowerings or {}, transpose
        self.nodes: list[Any] = []
        # For each check in order: where it leaves the offending value, and its error.
        self.checks: list[tuple[Symbol, Callable[[float], Exception]]] = []
        self.labels: dict[Any, Label] = {}
        self.label: Label | None = None  # That of the op being lowered.
        self.pending_ops: Sequence[Op] = ()  # Those after it, which a layout may anticipate.
        # For buffers that another graph fills: how to estimate their fractions of nonzeros.
        self.densities: dict[Buffer, Callable[[], list[float]]] = {}
        self.invariants: set[Buffer] = set()  # Of the loop being lowered: their copies are free.
        self._captured: dict[int, Buffer] = {}
        self._derived: dict[Hashable, Any] = {}

    def create_subgraph(self) -> Graph:
        """An empty graph for the same device, with the same buffers for captured arrays."""
        subgraph = Graph(self.device, self.lowerings, self.transpose)
        subgraph._captured = self._captured
        return subgraph

    def add(self, node: Any) -> None:
        self.nodes.append(node)
        if self.label is not None:
            self.labels[node] = self.label
        for access in node.accesses:
            access.symbol.buffer.version += access.writes

    def capture(self, array: Array) -> Symbol:
        """A symbol for an array that the program keeps, such as a table of offsets."""
        allocation, layout = locate_array(array)
        return Symbol(self.get_buffer(allocation), *layout)

    def get_buffer(self, allocation: Allocation) -> Buffer:
        on_host = self.device != "cpu" and not on_gpu(allocation.array)
        buffer = Buffer(allocation.size, captured=allocation.array, on_host=on_host)
        return self._captured.setdefault(allocation.key, buffer)

    def derived[T](self, source: Symbol, how: Hashable, make: Callable[[], T]) -> T:
        """`make()`, done once for as long as nothing writes to `source`."""
        key = (source, source.buffer.version, how)
        if key not in self._derived:
            self._derived[key] = make()
        result: T = self._derived[key]
        return result


def graph() -> Graph:
    current: Graph = LOWERING.get()
    return current


@contextmanager
def use_graph(target: Graph) -> Iterator[Graph]:
    """The lowerings append to `target` within the block."""
    token = LOWERING.set(target)
    try:
        yield target
    finally:
        LOWERING.reset(token)
