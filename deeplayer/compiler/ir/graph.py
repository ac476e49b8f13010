"""The pure, device-neutral graph. Each value is defined once, and never changes."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Shape
from deeplayer.compiler.ir.allocations import Allocation
from deeplayer.compiler.ir.primitive import AnyPrimitive
from deeplayer.compiler.ir.recording import LABEL, Label
from deeplayer.compiler.ir.structure import unflatten_tree


class ArrayType:
    __slots__ = ("dtype", "shape")

    def __init__(self, shape: Shape, dtype: np.dtype[Any]) -> None:
        self.shape, self.dtype = shape, dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


class Value(ArrayType):
    """One version of an array. It has no layout: the lowerings choose that."""

    __slots__ = ()


@dataclass(eq=False, slots=True)
class Op:
    """`outputs` are the primitive's results, then a new version of `inputs[i]` for each `i` in
    `written`. `structure` is the nesting of `inputs` among the primitive's operands."""

    primitive: AnyPrimitive
    inputs: tuple[Value, ...]
    settings: dict[str, Any]
    outputs: tuple[Value, ...]
    written: tuple[int, ...] = ()
    structure: Hashable = None
    label: Label | None = field(default_factory=LABEL.get)

    @property
    def results(self) -> tuple[Value, ...]:
        return self.outputs[: len(self.outputs) - len(self.written)]

    @property
    def new_versions(self) -> list[tuple[Value, Value]]:
        """Each written input, with the output that succeeds it."""
        versions = self.outputs[len(self.outputs) - len(self.written) :]
        return [(self.inputs[i], new) for i, new in zip(self.written, versions, strict=True)]

    def get_arguments(self, values: Sequence[Any]) -> list[Any]:
        """The primitive's positional arguments, with one of `values` for each input."""
        operands = values if self.structure is None else unflatten_tree(self.structure, values)
        named = self.settings | dict(zip(self.primitive.operands, operands, strict=True))
        return [named[name] for name in self.primitive.parameters]

    def substitute(self, replacements: Mapping[Value, Value]) -> Op:
        if replacements.keys().isdisjoint(self.inputs):
            return self
        return replace(self, inputs=tuple(replacements.get(x, x) for x in self.inputs))


@dataclass(eq=False)
class Graph:
    """`captured` values are arrays that outlive the graph, such as weights, and `constants` are
    those of them that never change. `updates` gives the last version of each input or captured
    value that is written."""

    inputs: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    captured: dict[Value, Allocation] = field(default_factory=dict)
    constants: set[Value] = field(default_factory=set)
    updates: dict[Value, Value] = field(default_factory=dict)

    def add(self, op: Op) -> None:
        self.ops.append(op)

    def rewrite(self, ops: list[Op], replacements: Mapping[Value, Value]) -> Graph:
        """This graph with other ops, and with `replacements` applied to its outputs."""
        return replace(self, ops=ops, outputs=[replacements.get(x, x) for x in self.outputs])

    def __str__(self) -> str:
        numbers: dict[Value, int] = defaultdict(itertools.count().__next__)

        def format_values(values: Sequence[Value], typed: bool = False) -> str:
            return ", ".join(f"%{numbers[x]}: {x}" if typed else f"%{numbers[x]}" for x in values)

        lines = [f"graph({format_values(self.inputs, True)}):"]
        for value in self.captured:
            kind = "constant" if value in self.constants else "captured"
            lines.append(f"{format_values([value], True)} = {kind}")
        for op in self.ops:
            arguments = [format_values(op.inputs)] if op.inputs else []
            arguments += [f"{name}={_format_setting(x)}" for name, x in op.settings.items()]
            call = f"{op.primitive}({', '.join(arguments)})".replace("\n", "\n  ")
            lines.append(f"{format_values(op.outputs, True)} = {call}" if op.outputs else call)
        lines += [f"store %{numbers[new]} in %{numbers[x]}" for x, new in self.updates.items()]
        return "\n  ".join([*lines, f"return {format_values(self.outputs)}"])


def _format_setting(setting: Any) -> str:
    if type(setting) is list:
        return f"[{', '.join(map(_format_setting, setting))}]"
    return str(getattr(setting, "__name__", setting))


class Aliases(dict[Value, Value]):
    """For each value of a graph, the first value whose memory it may share after lowering. Views
    and new versions share their operand's."""

    def __init__(self, graph: Graph) -> None:
        self.written: set[Value] = set()
        for op in graph.ops:
            if op.primitive.is_view:
                self[op.outputs[0]] = self[op.inputs[0]]
            elif op.written:
                for old, new in op.new_versions:
                    self[new] = self[old]
                    self.written.add(self[old])

    def __missing__(self, value: Value) -> Value:
        return value
