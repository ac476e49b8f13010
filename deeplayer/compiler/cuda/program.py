"""`Program`: a buffer graph on the GPU, whose lowerings are tuned once it is known to recur."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from deeplayer.backend.devices import two_devices
from deeplayer.compiler.buffers.graph import Graph
from deeplayer.compiler.buffers.lifetimes import find_live_nodes
from deeplayer.compiler.buffers.symbol import Buffer
from deeplayer.compiler.cuda import choices
from deeplayer.compiler.cuda.executable import Executable
from deeplayer.compiler.cuda.gpu import gpu
from deeplayer.compiler.cuda.loops import walk_nodes
from deeplayer.compiler.cuda.selection import compute_choice_key, select_lowerings
from deeplayer.compiler.cuda.tunable import Tunable
from deeplayer.compiler.cuda.tuning import tune_nodes


class Program:
    """`results` gives the index of each result's memory among the arrays of a run."""

    def __init__(self, graph: Graph, results: Mapping[Buffer, int]) -> None:
        self._nodes, self._results = find_live_nodes(graph.nodes, results), results
        written = [a.symbol for node in self._nodes for a in node.accesses if a.writes]
        arguments = {x.buffer.argument: x for x in written if x.buffer.argument is not None}
        self.written = sorted(arguments)
        for x in arguments.values():
            if x.buffer.on_host:
                raise two_devices(x.shape)
        self._stopped = graph.capture(gpu().stopped)
        self._checks = [(report.buffer.captured, error) for report, error in graph.checks]
        tunable = [node for node in walk_nodes(self._nodes) if isinstance(node, Tunable)]
        self._keys = {node: compute_choice_key(node) for node in tunable}
        self._selected: dict[Tunable, str] = {}
        self._is_final = False
        self.executable: Executable | None = None

        self._labels = {node: label for node, (label, _) in graph.labels.items()}
        self.labels: list[list[str]] = []
        self.nanoseconds = np.zeros(0, np.int64)
        for _, programs in list(graph.labels.values())[:1]:
            programs.append(self)

    def run(self, arrays: tuple[Any, ...], repeats: int = 1) -> None:
        device = gpu()
        with device.turn():
            if not self._is_final:
                # It recurs if this is its second run, or if a training loop holds the outer turn.
                self._build(self.executable is not None or device.depth > 1)
            assert self.executable is not None
            self.executable.run(arrays, repeats)

    def _build(self, recurs: bool) -> None:
        is_final = recurs or not choices.is_tuning_enabled()
        if recurs and choices.is_tuning_enabled():
            tune_nodes(self._keys)
        preferred = {node: choices.find_choice(key) for node, key in self._keys.items()}
        is_outdated = any(preferred[n] not in (None, name) for n, name in self._selected.items())
        if self.executable is None or is_outdated:
            nodes, self._selected = select_lowerings(
                self._nodes, self._results, preferred, self._labels
            )
            self.executable = Executable(
                nodes, self._results, self._stopped, self._checks, may_be_resident=not self._labels
            )
            if self._labels:
                self.labels, self.nanoseconds = self.executable.start_profiling()
        for node, name in self._selected.items():
            choices.record_use(self._keys[node], name, is_final)
        self._is_final = is_final
