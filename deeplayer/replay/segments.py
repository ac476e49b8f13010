"""Runs a sequence of phases. Each run of compiled phases is one segment: one native call."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from deeplayer.compiler.ir.structure import flatten_tree, holds_only_arrays, unflatten_tree
from deeplayer.compiler.replay import Replay


class Phase(NamedTuple):
    """`function(step, *inputs)` gives a tuple with a value for each of `outputs`."""

    function: Callable[..., tuple[Any, ...]]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    is_compiled: bool
    layers: tuple[Any, ...] | None = None
    """All that a compiled phase reads, if that is less than the whole step."""


def run_phases(phases: Sequence[Phase], step: Any, values: dict[str, Any]) -> None:
    """Call each phase, and add its outputs to `values`."""
    for function, inputs, outputs, _, _ in phases:
        values.update(zip(outputs, function(step, *[values[name] for name in inputs]), strict=True))


class _Structure:
    """The structure of a value that only segments read, so that Python need not rebuild it."""

    def __init__(self, structure: Hashable) -> None:
        self.structure = structure


class _CompiledSegment:
    _guarded_names = ("_roots",)

    def __init__(
        self, step: Any, phases: Sequence[Phase], later_inputs: set[str], flat_names: set[str]
    ) -> None:
        self._step, self._phases, self._flat_names = weakref.ref(step), phases, flat_names
        written = [name for phase in phases for name in phase.outputs]
        read = dict.fromkeys(name for phase in phases for name in phase.inputs)
        self.inputs = [name for name in read if name not in written]
        self.outputs = [name for name in written if name in later_inputs]
        reads_step = any(phase.layers is None for phase in phases)
        self._roots = self._step if reads_step else [phase.layers for phase in phases]
        self._structures: dict[Hashable, _Structure] = {}  # Plans compare them by identity.
        self.replay = Replay(self.call_phases)

    def call_phases(self, *arguments: Any) -> tuple[Any, ...]:
        values = dict(zip(self.inputs, arguments, strict=True))
        for name in self._flat_names.intersection(self.inputs):
            values[name] = unflatten_tree(values[name][0].structure, values[name][1:])
        run_phases(self._phases, self._step(), values)
        for name in self._flat_names.intersection(self.outputs):
            leaves, structure = flatten_tree(values[name])
            values[name] = self._structures.setdefault(structure, _Structure(structure)), *leaves
        return tuple(values[name] for name in self.outputs)


class Schedule:
    """`phases` as segments. `arrays` names the given values that must hold only arrays."""

    def __init__(
        self, step: Any, phases: Sequence[Phase], arrays: Sequence[str], results: Sequence[str]
    ) -> None:
        compiled = [phase for phase in phases if phase.is_compiled]
        in_python = [phase for phase in phases if not phase.is_compiled]
        flat_names = {name for phase in compiled for name in phase.outputs} - set(results)
        flat_names -= {name for phase in in_python for name in phase.inputs}
        unchecked = {*arrays, *(name for phase in in_python for name in phase.outputs)}
        self._segments: list[tuple[Any, list[str] | None]] = []
        end = 0
        for is_compiled, group in itertools.groupby(phases, lambda phase: phase.is_compiled):
            members = list(group)
            end += len(members)
            if is_compiled:
                later = {*results, *(name for phase in phases[end:] for name in phase.inputs)}
                segment = _CompiledSegment(step, members, later, flat_names)
                self._segments.append((segment, [n for n in segment.inputs if n in unchecked]))
                unchecked -= set(segment.inputs)
            else:
                self._segments.append((members, None))

    def run(self, step: Any, values: dict[str, Any]) -> None:
        can_replay = True  # Until a value comes up that is not made of arrays.
        for segment, unchecked in self._segments:
            if unchecked is None:
                run_phases(segment, step, values)
                continue
            for name in unchecked:
                can_replay = can_replay and holds_only_arrays(values[name])
            run = segment.replay if can_replay else segment.call_phases
            outputs = run(*map(values.__getitem__, segment.inputs))
            values.update(zip(segment.outputs, outputs))  # noqa: B905 (a keyword is slow)
