"""A trace whose ops run as they are recorded, so that Python can be called between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from deeplayer.backend.arrays import Array
from deeplayer.backend.devices import on_gpu
from deeplayer.compiler.ir.graph import Graph, Op, Value
from deeplayer.compiler.ir.recording import RECORDING
from deeplayer.compiler.ir.structure import flatten_tree
from deeplayer.compiler.ir.tracer import Tracer
from deeplayer.compiler.ir.tracing import Trace
from deeplayer.compiler.ir.views import write_back
from deeplayer.compiler.reference import Reference
from deeplayer.derivatives.arrays.subgraphs import split_arrays


class _EagerGraph(Graph):
    """Writes happen in place, as NumPy's do. The versions that they overwrite are copied first."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self.memory: dict[Value, Array] = {}
        self._snapshots: dict[Value, Array] = {}
        self._written: set[Value] = set()
        self._roots: dict[Value, Value] = {}
        self._aliases: dict[Value, list[Value]] = defaultdict(list)
        self._reference = Reference(device)

    def read(self, value: Value) -> Array:
        if value in self.captured:
            return self.captured[value].array
        return self._snapshots[value] if value in self._snapshots else self.memory[value]

    def add(self, op: Op) -> None:
        super().add(op)
        operands = [self.read(x) for x in op.inputs]
        is_in_place = op.primitive is write_back and op.inputs[1] in self._written
        if is_in_place:
            operands[0] = self.memory[op.inputs[0]]
        self._written.update(op.outputs if is_in_place else op.outputs[len(op.results) :])
        for index in op.written:
            root = self._roots.get(op.inputs[index], op.inputs[index])
            for value in (root, *self._aliases.pop(root, ())):
                if value not in self._snapshots:
                    self._snapshots[value] = self.memory[value].copy()
        token = RECORDING.set(self._reference)
        try:
            results = flatten_tree(op.primitive(*op.get_arguments(operands)))[0]
        finally:
            RECORDING.reset(token)
        if is_in_place:
            operands[0][...], results = results[0], operands[:1]
        self.memory.update(
            zip(op.outputs, results + [operands[i] for i in op.written], strict=True)
        )
        views = [(op.inputs[0], op.outputs[0])] if op.primitive.is_view else op.new_versions
        for source, view in views:
            root = self._roots[view] = self._roots.get(source, source)
            self._aliases[root].append(view)


class EagerTrace(Trace):
    is_compiled = False
    graph: _EagerGraph

    def __init__(self, device: str) -> None:
        super().__init__(device)
        self.graph, self._outer = _EagerGraph(device), RECORDING.get()
        self._by_identity: dict[int, Tracer] = {}

    def capture(self, array: Any) -> Tracer:
        if isinstance(array, Tracer):
            return super().capture(array)
        if id(array) not in self._by_identity:
            tracer = self._by_identity[id(array)] = self.add_input(array)
            tracer.array = self.graph.memory[tracer.value] = array
        return self._by_identity[id(array)]

    def to_tracers(self, tree: Any) -> Any:
        """Tracers of copies of the arrays in `tree`, which their owner may go on to change."""
        arrays, template = split_arrays(tree)
        return template.fill(self.wrap(self.capture(x.copy()).value) for x in arrays)

    def to_arrays(self, tree: Any) -> Any:
        """Copies of the values of the tracers in `tree`."""
        arrays, template = split_arrays(tree)
        return template.fill(
            self.graph.read(x.value).copy() if isinstance(x, Tracer) else x for x in arrays
        )

    @contextmanager
    def suspend(self) -> Iterator[None]:
        """In the block, kernels run as they do outside this trace."""
        token = RECORDING.set(self._outer)
        try:
            yield
        finally:
            RECORDING.reset(token)

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with self.activate():
            return self.to_arrays(function(*self.to_tracers(arguments)))


def run_traced(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function of tracers: in the current trace, or else in an eager one."""
    current = RECORDING.get()
    if current is not None and current.traces:
        return function(*arguments)
    device = "cuda" if any(map(on_gpu, flatten_tree(arguments)[0])) else "cpu"
    return EagerTrace(device).run(function, *arguments)
