"""`Executable`: launches bound to memory, which replay as one CUDA graph."""

from __future__ import annotations

import time
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Array
from deeplayer.backend.devices import two_devices
from deeplayer.compiler.buffers.symbol import CHECK_BOUNDS, POSITIONS, Buffer, Symbol
from deeplayer.compiler.cuda.blocks import STEP_COUNT
from deeplayer.compiler.cuda.capture import capture_graph
from deeplayer.compiler.cuda.chains import Node
from deeplayer.compiler.cuda.gpu import Check, gpu
from deeplayer.compiler.cuda.kernel import compile_kernels
from deeplayer.compiler.cuda.layout import lay_out_program
from deeplayer.compiler.cuda.memory import Bases, bytes_of, raw
from deeplayer.compiler.ir.inputs import is_plain_numbers

MOST_GRAPHS = 16  # For one executable.
# A graph of repeated steps has about this many launches, so that the gap between graphs is small.
_GRAPH_LAUNCHES = 64

# With this, each temporary is an allocation of its own, so that a sanitizer sees its ends.
SEPARATE_TEMPORARIES = CHECK_BOUNDS


class Executable:
    """`results` gives the index of each result's memory among the arrays of a run. The `narrow`
    buffers hold bfloat16.

    A CUDA graph freezes addresses and numbers, so one is kept for each set of them that comes
    again. CuPy's pool hands a loop the same few addresses over and over.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        results: Mapping[Buffer, int],
        stopped: Symbol,
        checks: Sequence[Check] = (),
        narrow: Collection[Buffer] = (),
        may_be_resident: bool = True,
    ) -> None:
        self._gpu, self._checks = gpu(), checks
        accesses = [access for node in nodes for access in node.accesses]
        buffers = {x.buffer: x for x in (stopped, *(access.symbol for access in accesses))}
        buffers.pop(POSITIONS, None)
        written = {access.symbol.buffer for access in accesses if access.writes}
        self._settings = [
            buffer
            for buffer, symbol in buffers.items()
            if buffer.on_host and buffer.size == symbol.dtype.itemsize and buffer not in written
        ]
        self._indices = {b: b.argument for b in buffers if b.argument is not None} | dict(results)
        self._pointers: dict[Buffer, Any] = {}
        self._mirrors = {}
        for buffer in buffers:
            if buffer.captured is not None and buffer not in self._settings:
                memory: Any = buffer.captured
                if buffer.on_host:
                    self._mirrors[buffer] = self._gpu.mirror(memory, buffer.size)
                    memory = self._mirrors[buffer].device
                # CuPy's pointer keeps its allocation alive.
                self._gpu.require_here(memory.data.device_id)
                self._pointers[buffer] = self._gpu.cupy.cuda.MemoryPointer(memory.data.mem, 0)
        self._reported = [mirror for b, mirror in self._mirrors.items() if b in written]

        layout = lay_out_program(nodes, results, stopped, self._settings, narrow, may_be_resident)
        if SEPARATE_TEMPORARIES:
            self._pointers |= {b: raw(size).data for b, (_, size) in layout.temporaries.items()}
            layout = layout._replace(temporaries={}, arena_size=0)
        self.layout, self.launches = layout, layout.launches
        self.kernels, self._launch_count = list(layout.list_kernels()), layout.count_launches()
        self._is_resident = any(g.resident for launch in layout.schedule for g in launch.groups)
        self._gpu.register_arena_user(self, layout.arena_size)
        self._graphs: dict[Hashable, dict[int, Any]] = {}
        self._nanoseconds: Array | None = None

    def start_profiling(self) -> tuple[list[list[str]], Array]:
        """Each launch's labels, and an array that its time is added to from now on."""
        self._nanoseconds = np.zeros(len(self.launches), np.int64)
        nodes = [[n for c in launch.chains for n in c.nodes] for launch in self.layout.schedule]
        return [[node.label for node in own if node.label] for own in nodes], self._nanoseconds

    def run(self, arrays: Sequence[Any], repeats: int = 1) -> None:
        """The caller holds the GPU's turn."""
        settings = {buffer: self._get_setting(buffer, arrays) for buffer in self._settings}
        pointers = {
            buffer: self._get_pointer(buffer, arrays[index])
            for buffer, index in self._indices.items()
            if buffer not in settings
        }
        for mirror in self._mirrors.values():
            mirror.send()
        arena = self._gpu.get_arena(self.layout.arena_size).data
        key = (arena.ptr, *[pointer.ptr for pointer in pointers.values()], *settings.values())
        self._gpu.expect(self._reported, self._checks)
        graphs = self._graphs.get(key)
        if repeats == 1 and graphs and graphs.get(1):
            graphs[1].launch()
        elif repeats:
            pointers |= {b: arena + offset for b, (offset, _) in self.layout.temporaries.items()}
            settings[STEP_COUNT.buffer] = np.int32(repeats).tobytes()
            bases = Bases(pointers | self._pointers, settings, self.layout.narrow)
            self._run_steps(key, bases, 1 if self._is_resident else repeats)

    def _run_steps(self, key: Hashable, bases: Bases, repeats: int) -> None:
        if not self._graphs:
            compile_kernels(self.kernels)
        if key not in self._graphs:  # The first run is not captured, so that libraries can set up.
            self._launch_eagerly(bases)
            if len(self._graphs) >= MOST_GRAPHS:
                self._graphs.clear()
            self._graphs[key], repeats = {}, repeats - 1
        graphs = self._graphs[key]
        is_worthwhile = self._nanoseconds is None and (repeats > 1 or self._launch_count > 1)
        longest = max(_GRAPH_LAUNCHES // max(self._launch_count, 1), 1)
        for step_count in (longest, 1):
            graph_count, repeats = divmod(repeats, step_count)
            if graph_count and is_worthwhile and not graphs.get(step_count):
                graphs[step_count] = capture_graph(self.layout, bases, step_count)
            if graph := graphs.get(step_count):
                for _ in range(graph_count):
                    graph.launch()
            else:
                for _ in range(graph_count * step_count):
                    self._launch_eagerly(bases)

    def _get_setting(self, buffer: Buffer, arrays: Sequence[Any]) -> bytes:
        host = arrays[self._indices[buffer]] if buffer.captured is None else buffer.captured
        return bytes_of(self._gpu.current(host), buffer.size)

    def _get_pointer(self, buffer: Buffer, array: Any) -> Any:
        if buffer.on_host:
            if not is_plain_numbers(array):
                raise two_devices(array.shape)
            array = self._gpu.cupy.asarray(array)
        if array.size:
            self._gpu.require_here(array.data.device_id)
        return array.data

    def _launch_eagerly(self, bases: Bases) -> None:
        for index, launch in enumerate(self.launches):
            started = time.perf_counter_ns()
            launch(bases)
            if self._nanoseconds is not None:
                self._gpu.cupy.cuda.runtime.deviceSynchronize()
                self._nanoseconds[index] += time.perf_counter_ns() - started
