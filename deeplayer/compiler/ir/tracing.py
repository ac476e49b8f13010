"""`Trace`: records the primitives that Python code calls as a pure graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Array, Shape, is_byte_buffer_view
from deeplayer.backend.devices import DeviceError, on_gpu, two_devices
from deeplayer.compiler.ir import views
from deeplayer.compiler.ir.allocations import Allocation, Layout, locate_array
from deeplayer.compiler.ir.graph import ArrayType, Graph, Op, Value
from deeplayer.compiler.ir.inputs import check_writable
from deeplayer.compiler.ir.primitive import AnyPrimitive
from deeplayer.compiler.ir.primitives.elementwise import assign, copy
from deeplayer.compiler.ir.recording import RECORDING, is_tracing
from deeplayer.compiler.ir.structure import flatten_tree, unflatten_tree
from deeplayer.compiler.ir.tracer import Tracer

# A program for the GPU keeps a copy of each host array that it uses, and compares them on each run.
MOST_MIRRORED_BYTES = 4 << 20


class Trace:
    """`device` is where the arguments are. It serves only to reject arrays that are elsewhere.

    A tracer of another graph becomes one more input, and is listed in `free`. With a `parent`,
    arrays are captured there first, so that the parent's graph orders their reads and writes.
    """

    traces = True
    is_compiled = True  # Or else each op runs as it is recorded.

    def __init__(self, device: str = "cpu", parent: Trace | None = None) -> None:
        self.device, self.graph, self._parent = device, Graph(), parent
        self.free: list[Tracer] = []
        self.written_arrays: dict[int, Array] = {}
        self._external: dict[Value, Tracer] = {}
        self._lifted: dict[int, Tracer] = {}
        self._allocations: dict[int, Tracer] = {}
        self._captured: dict[tuple[int, Layout, bool], Tracer] = {}

    @contextmanager
    def activate(self) -> Iterator[None]:
        token = RECORDING.set(self)
        try:
            yield
        finally:
            RECORDING.reset(token)

    def add_input(self, like: Any, steps: Shape | None = None) -> Tracer:
        value = Value(like.shape, like.dtype)
        self.graph.inputs.append(value)
        tracer = self._external[value] = Tracer(self.graph, value, steps)
        return tracer

    def finish(self, outputs: Sequence[Any]) -> None:
        self.graph.outputs = [self.capture(output).value for output in outputs]
        self.graph.updates = {x: t.value for x, t in self._external.items() if t.value is not x}

    def wrap(self, value: Value) -> Tracer:
        """A tracer of any value of the graph, which later writes do not reach."""
        return Tracer(self.graph, value, borrowed=True)

    def capture(self, array: Any) -> Tracer:
        """The tracer of an array that outlives the trace, such as a layer's weights."""
        if isinstance(array, Tracer):
            return array if array.graph is self.graph else self._lift(array)
        if self._parent is not None:
            return self._lift(self._parent.capture(array))
        allocation, layout = locate_array(array)
        key = allocation.key, layout, isinstance(array, np.ndarray) and array.flags.writeable
        if key not in self._captured:
            self._check_device(array, allocation)
            if allocation.key not in self._allocations:
                self._add_allocation(allocation)
            whole = self._allocations[allocation.key]
            token = RECORDING.set(self)
            is_whole = array is allocation.array and layout == allocation.layout
            tracer = whole if is_whole else whole.take_view(views.strided, layout)
            RECORDING.reset(token)
            tracer.array, self._captured[key] = array, tracer
        return self._captured[key]

    def assign(self, target: Array, source: Any) -> None:
        """Record `target[...] = source`."""
        if source is not self.capture(target):
            self.apply(assign, (target, source))

    def find_captured_arrays(self) -> dict[Value, Array]:
        """The arrays captured so far, by their current values."""
        return {x.value: x.array for x in self._captured.values() if x.array is not None}

    def constant(self, array: Any) -> Tracer:
        """A snapshot of a host array, which constant folding may read."""
        tracer = self._add_allocation(locate_array(np.array(array, order="C"))[0])
        self.graph.constants.add(tracer.value)
        return self.wrap(tracer.value)

    def apply(self, primitive: AnyPrimitive, arguments: Sequence[Any]) -> Any:
        if primitive.is_view and primitive is not views.write_back:
            return self.capture(arguments[0]).take_view(primitive, arguments[1])
        settings = dict(zip(primitive.parameters, arguments, strict=True))
        leaves, structure = flatten_tree(tuple([settings.pop(x) for x in primitive.operands]))
        tracers = [self.capture(leaf) for leaf in leaves]
        written: dict[Tracer, int] = {}
        if primitive.writes is not None:
            for target in map(self.capture, primitive.writes(*arguments)):
                written[target] = [tracer is target for tracer in tracers].index(True)
                self._prepare_write(target)
        types, nesting = flatten_tree(primitive.shape_rule(*arguments))
        results = [Value(each.shape, each.dtype) for each in types]
        versions = [Value(target.shape, target.dtype) for target in written]
        inputs, outputs = tuple([tracer.value for tracer in tracers]), (*results, *versions)
        self.graph.add(Op(primitive, inputs, settings, outputs, (*written.values(),), structure))
        for target, version in zip(written, versions, strict=True):
            target.write(version)
        borrowed = primitive.is_view
        return unflatten_tree(nesting, [Tracer(self.graph, x, None, borrowed) for x in results])

    def trace_subgraph(self, function: Callable[..., Any], types: Sequence[ArrayType]) -> Trace:
        """`trace_graph`, for the primitives that hold a graph."""
        return trace_graph(function, types)

    def _prepare_write(self, target: Tracer) -> None:
        for array in target.find_written_arrays():
            check_writable(array)
            self.written_arrays[id(array)] = array
        if (base := target.base).borrowed:
            base.write(self.apply(copy, (base, None, base.dtype)).value)
            base.borrowed = False

    def _lift(self, outer: Tracer) -> Tracer:
        if id(outer) not in self._lifted:
            self._lifted[id(outer)] = self.add_input(outer)
            self._lifted[id(outer)].array = outer.array
            self.free.append(outer)
        return self._lifted[id(outer)]

    def _add_allocation(self, allocation: Allocation) -> Tracer:
        value = Value(allocation.layout.shape, allocation.layout.dtype)
        tracer = Tracer(self.graph, value, allocation.layout.steps)
        tracer.array = None if on_gpu(allocation.array) else allocation.array
        self.graph.captured[value] = allocation
        self._external[value] = self._allocations[allocation.key] = tracer
        return tracer

    def _check_device(self, array: Array, allocation: Allocation) -> None:
        if on_gpu(array):
            if self.device == "cpu":
                raise DeviceError(
                    f"an array of shape {array.shape} is on the GPU, and the input is on the CPU; "
                    "move it with dl.to_device(x, 'cuda'), or the model with "
                    "dl.to(model, device='cpu')"
                )
        elif self.device != "cpu" and (
            is_byte_buffer_view(array) or allocation.size > MOST_MIRRORED_BYTES
        ):
            raise two_devices(array.shape)


def get_trace() -> Trace:
    current = RECORDING.get()
    assert isinstance(current, Trace), "no trace is active"
    return current


def trace_graph(
    function: Callable[..., Sequence[Any] | None], types: Sequence[ArrayType], device: str = "cpu"
) -> Trace:
    """Trace `function` into a graph of its own, on one tracer for each of `types`. Inside another
    trace, the arrays and tracers that it closes over become its last inputs."""
    trace = Trace(get_trace().device, get_trace()) if is_tracing() else Trace(device)
    with trace.activate():
        trace.finish(function(*[trace.add_input(each) for each in types]) or ())
    return trace
