"""Element-wise fusion: formulas are inlined into the formula or reduction that first reads them."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from deeplayer.compiler.ir.expressions import results_of
from deeplayer.compiler.ir.formula import Register, ScalarFunction, trace_formula
from deeplayer.compiler.ir.graph import Aliases, Graph, Op, Value
from deeplayer.compiler.ir.primitives.elementwise import evaluate
from deeplayer.compiler.ir.primitives.reductions import reduce
from deeplayer.compiler.ir.structure import flatten_tree
from deeplayer.compiler.passes.recomputation import find_recomputable_values

# A loop with more pointers than this keeps them on the stack, and streams too many arrays at once.
_MOST_ARRAYS = 16
_MOST_INSTRUCTIONS = 256


@dataclass(eq=False)
class _Group:
    """Ops that become one, at the position of the last. They are listed from the last backwards."""

    position: int
    ops: list[Op]
    inputs: set[Value]
    outputs: list[Value]
    instruction_count: int = 0

    def has_room(self, op: Op, exported: Sequence[Value]) -> bool:
        root = self.ops[0]
        if not (root.primitive is evaluate or (root.primitive is reduce and not exported)):
            return False
        if any(op.settings[name] != root.settings[name] for name in ("shape", "real")):
            return False
        inputs = self.inputs - {*op.outputs} | {*op.inputs}
        array_count = sum(bool(x.shape) for x in (*inputs, *self.outputs, *exported))
        instruction_count = self.instruction_count + len(op.settings["formula"].instructions)
        return array_count <= _MOST_ARRAYS and instruction_count <= _MOST_INSTRUCTIONS

    def add_producer(self, op: Op, exported: Sequence[Value]) -> None:
        self.ops.append(op)
        self.outputs += exported
        self.inputs = self.inputs - {*op.outputs} | {*op.inputs}
        self.instruction_count += len(op.settings["formula"].instructions)


def fuse_elementwise(graph: Graph) -> Graph:
    """A result that later ops also read becomes one more output, unless each can recompute it."""
    if not any(map(_is_fusible, graph.ops)):
        return graph
    aliases = Aliases(graph)
    writes: dict[Value, list[int]] = defaultdict(list)
    for position, op in enumerate(graph.ops):
        for index in op.written:
            writes[aliases[op.inputs[index]]].append(position)

    def is_written_between(value: Value, start: int, stop: int) -> bool:
        positions = writes.get(aliases[value], ())
        return bisect.bisect(positions, start) < bisect.bisect(positions, stop)

    def can_join(group: _Group, op: Op, position: int, exported: Sequence[Value]) -> bool:
        delayed = any(is_written_between(x, position, group.position) for x in op.inputs)
        return not delayed and group.has_room(op, exported)

    recomputable = find_recomputable_values(graph).difference(graph.outputs)
    readers: dict[Value, set[_Group]] = defaultdict(set)
    groups: list[_Group] = []
    for position, op in reversed(list(enumerate(graph.ops))):
        joined: Collection[_Group] = ()
        exported: list[Value] = []
        if _is_fusible(op) and (found := set().union(*[readers[x] for x in op.outputs])):
            if recomputable.issuperset(op.outputs) and all(
                can_join(group, op, position, ()) for group in found
            ):
                joined = found
            else:
                first = min(found, key=lambda each: each.position)
                exported = [x for x in op.outputs if readers[x] - {first} or x in graph.outputs]
                joined = [first] if can_join(first, op, position, exported) else ()
        for group in joined:
            group.add_producer(op, exported)
        if not joined:
            groups.append(_Group(position, [op], set(op.inputs), list(op.outputs)))
        for value in op.inputs:
            readers[value].update(joined or groups[-1:])
    return graph.rewrite([_merge_group(group) for group in reversed(groups)], {})


def _is_fusible(op: Op) -> bool:
    formula = op.settings.get("formula")
    return (
        op.primitive is evaluate
        and isinstance(formula, ScalarFunction)
        and formula.fusible
        and all(type(result) is Register for result in formula.results)
    )


def _merge_group(group: _Group) -> Op:
    root, *producers = group.ops
    if not producers:
        return root
    inputs = [*dict.fromkeys(x for op in group.ops[::-1] for x in op.inputs if x in group.inputs)]
    real = root.settings["real"]

    def compute_outputs(*operands: Any) -> tuple[Any, ...]:
        loaded, stored = dict(zip(inputs, operands, strict=True)), {}
        for op in reversed(group.ops):
            results = results_of(op.settings["formula"], [loaded[x] for x in op.inputs])
            for value, result in zip(op.outputs, results, strict=True):
                if op is not root:  # It is converted as a store and a load would convert it.
                    result = result.astype(value.dtype)
                    loaded[value] = result.astype(real) if value.dtype.kind == "f" else result
                stored[value] = result
        return tuple(stored[value] for value in group.outputs)

    formula = trace_formula(compute_outputs, [x.dtype for x in inputs], real)
    settings = root.settings | {"formula": formula}
    if root.primitive is evaluate:
        settings["dtypes"] = [value.dtype for value in group.outputs]
    structure, outputs = flatten_tree((inputs,))[1], tuple(group.outputs)
    return replace(root, inputs=(*inputs,), settings=settings, outputs=outputs, structure=structure)
