"""`Plan`: one function, traced for one set of shapes, ready to run again and again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Array
from deeplayer.backend.devices import DeviceError, is_array, on_gpu, two_devices
from deeplayer.compiler.buffers.copies import copied
from deeplayer.compiler.buffers.graph import Graph
from deeplayer.compiler.buffers.lowering import lower_graph
from deeplayer.compiler.buffers.symbol import LOWERING, Buffer, Symbol
from deeplayer.compiler.cpu import lowerings, results
from deeplayer.compiler.cpu.llvm.interpreter import compile_overlap_check, compile_read_only_check
from deeplayer.compiler.cpu.program import Program, fold_constants
from deeplayer.compiler.cpu.sharding.regions import shard_batch
from deeplayer.compiler.ir.allocations import get_layout
from deeplayer.compiler.ir.inputs import check_writable, is_plain_numbers
from deeplayer.compiler.ir.recording import RECORDING
from deeplayer.compiler.ir.structure import flatten_tree
from deeplayer.compiler.ir.tracer import Tracer
from deeplayer.compiler.ir.tracing import Trace
from deeplayer.compiler.ir.tree_code import compile_unflatten
from deeplayer.compiler.outputs import ReturnedArgument, create_reader, find_whole_view
from deeplayer.compiler.passes.pipeline import run_passes
from deeplayer.compiler.passes.pooling import pool_before_relu

_BYTES_PER_NODE = 6 << 10  # With its share of the guard, as tracemalloc measures them.


def trace(function: Callable[..., Any], values: Sequence[Any]) -> tuple[Trace, list[Any], Any]:
    """Run `function` with a tracer for each array. Returns the trace and the flattened result."""
    host_arrays = [v for v in values if type(v) is np.ndarray and not is_plain_numbers(v)]
    if not any(map(on_gpu, values)):
        try:
            return _trace(function, values, "cpu")
        except DeviceError:  # It found an array on the GPU for itself.
            if host_arrays:
                raise
    if host_arrays:
        raise two_devices(host_arrays[0].shape)
    return _trace(function, values, "cuda")


def _trace(
    function: Callable[..., Any], values: Sequence[Any], device: str
) -> tuple[Trace, list[Any], Any]:
    recorded = Trace(device)
    with recorded.activate():
        arguments = [
            recorded.add_input(x, get_layout(x).steps) if is_array(x) else x for x in values
        ]
        leaves, structure = flatten_tree(function(*arguments))
        leaves = [recorded.capture(leaf) if is_array(leaf) else leaf for leaf in leaves]
        recorded.finish([leaf for leaf in leaves if isinstance(leaf, Tracer)])
    return recorded, leaves, structure


def lower(
    recorded: Trace, values: Sequence[Any], constant: bool = False
) -> tuple[Graph, list[Any]]:
    """The buffer graph of a trace for `values`, and a symbol or an argument for each output."""
    if recorded.free:
        raise TypeError("a traced array was kept, and used after the call that it belongs to")
    device, arguments = recorded.device, {}
    if device == "cuda":
        from deeplayer.compiler.cuda.lowerings import create_graph

        lowered = create_graph()
    else:
        lowered = lowerings.create_graph()
    for index, value in enumerate(values):
        if is_array(value):
            buffer = Buffer(0, argument=index, on_host=device != "cpu" and not on_gpu(value))
            symbol = arguments[index] = Symbol.of(value, buffer)
            buffer.size = symbol.span * value.itemsize

    def prepare_output(output: Symbol) -> Any:
        index = output.buffer.argument
        if index is not None and output == arguments[index]:
            return ReturnedArgument(index)
        if output.buffer.temporary:
            return output
        # The caller may keep a result, so it cannot be a view of weights that move.
        is_view = index is not None and device == "cpu" and values[index].flags.forc
        return output if is_view else copied(output)

    tokens = LOWERING.set(lowered), RECORDING.set(None)
    try:
        optimized = run_passes(recorded.graph, lowered.lowerings)
        if device == "cpu":
            optimized = shard_batch(pool_before_relu(optimized), constant)
        outputs = lower_graph(optimized, list(arguments.values()))
        return lowered, list(map(prepare_output, outputs))
    finally:
        LOWERING.reset(tokens[0])
        RECORDING.reset(tokens[1])


class Plan:
    """The program of `trace`'s result. Run on values like `values`, it gives fresh arrays."""

    guard: Callable[[], bool]
    """Whether all that the trace read from Python is unchanged."""
    runs_python = False
    """Whether a run calls Python code, which needs the host's state to be current."""

    def __init__(
        self, call: tuple[Trace, list[Any], Any], values: Sequence[Any], constant: bool = False
    ) -> None:
        traced, leaves, self._structure = call
        self._unflatten = compile_unflatten(self._structure)
        recorded, outputs = lower(traced, values, constant)
        remaining = iter(outputs)
        leaves = [next(remaining) if isinstance(leaf, Tracer) else leaf for leaf in leaves]
        # An array's flag may change between runs, and native code would not see it.
        self._state = tuple(x for x in traced.written_arrays.values() if isinstance(x, np.ndarray))
        if self._state:
            self._has_read_only_state = compile_read_only_check()(self._state)
        views: dict[Buffer, list[Symbol]] = {}
        for leaf in leaves:
            if isinstance(leaf, Symbol) and leaf.buffer.temporary:
                views.setdefault(leaf.buffer, []).append(leaf)
        slots = {buffer: len(values) + index for index, buffer in enumerate(views)}
        self._program: Any
        viewer: Callable[..., Array]
        if recorded.device == "cuda":
            from deeplayer.compiler.cuda import memory, program

            self._program = program.Program(recorded, slots)
            allocator, viewer = memory.allocator, memory.view
        else:
            if constant:
                fold_constants(recorded, slots)
            self._program = Program(recorded, slots)
            allocator, viewer = results.allocator, np.ndarray
        self._run, self._written = self._program.run, tuple(self._program.written)
        self.nbytes = _estimate_bytes(traced, recorded) + getattr(self._program, "nbytes", 0)
        self._arrays = [i for i, value in enumerate(values) if is_array(value)]
        whole_views = {buffer: find_whole_view(buffer, set(seen)) for buffer, seen in views.items()}
        self._allocators = [allocator(buffer, view) for buffer, view in whole_views.items()]
        self._readers = [create_reader(leaf, slots, whole_views, viewer) for leaf in leaves]
        if self._structure is None and views and not (self._written or self._state):
            [view] = whole_views.values()
            if view is not None:
                self.run = _specialize_run(self._run, self._allocators[0])  # type: ignore[method-assign]

    def run(self, values: Sequence[Any], repeats: int = 1) -> Any:
        if self._state and self._has_read_only_state():
            for array in self._state:
                check_writable(array)
        if self._written and compile_overlap_check()(tuple(values), self._written):
            for index in self._written:
                check_writable(values[index], [values[i] for i in self._arrays if i != index])
        memory = tuple(values)
        if self._allocators:
            memory += tuple([allocate() for allocate in self._allocators])
        self._run(memory, repeats)
        if self._structure == ():
            return None
        if self._structure is None:
            return self._readers[0](memory)
        return self._unflatten([read(memory) for read in self._readers])


def _estimate_bytes(traced: Trace, lowered: Graph) -> int:
    """What a plan keeps alive besides its program's tables: its nodes, and constants of its own."""
    graph = traced.graph
    shared = {id(x.array) for value, x in graph.captured.items() if value not in graph.constants}
    buffers = {access.symbol.buffer for node in lowered.nodes for access in node.accesses}
    own = [b.size for b in buffers if b.captured is not None and id(b.captured) not in shared]
    return sum(own) + _BYTES_PER_NODE * (len(lowered.nodes) + 1)


def _specialize_run(run: Callable[..., None], allocate: Callable[[], Array]) -> Callable[..., Any]:
    """`Plan.run` for a result of one whole array. A bound method would form a reference cycle."""

    def run_for_one_array(values: Sequence[Any], repeats: int = 1) -> Array:
        result = allocate()
        run((*values, result), repeats)
        return result

    return run_for_one_array
