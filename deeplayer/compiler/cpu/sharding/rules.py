"""How each primitive computes one shard of its results from shards of its operands."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from deeplayer.backend.arrays import Shape
from deeplayer.compiler.ir import views
from deeplayer.compiler.ir.formula import Register, ScalarFunction
from deeplayer.compiler.ir.graph import ArrayType, Op
from deeplayer.compiler.ir.primitive import AnyPrimitive
from deeplayer.compiler.ir.primitives import attention, elementwise, indexing, loops
from deeplayer.compiler.ir.primitives.products import product
from deeplayer.compiler.ir.primitives.reductions import reduce


class Rows(NamedTuple):
    """`axis` consists of `outer` blocks, and a shard holds the same range of each."""

    axis: int
    outer: int = 1


class Partial(NamedTuple):
    """Each shard holds one term, and the value is their combination."""

    combine: np.ufunc


# None: each shard sees the whole value.
type Split = Rows | Partial | None
# For each input and then each output of an op, a name for each axis, as in `einsum`.
type Subscripts = list[Sequence[int | str | None]]

SUM = Partial(np.add)


def split_op(op: Op, position: int, split: Rows | Partial) -> list[Split] | None:
    """The split of each input and output of `op`, given that of the one at `position`."""
    values = (*op.inputs, *op.outputs)
    if isinstance(split, Partial):
        return [split] * len(values) if split == SUM and _is_linear(op) else None
    if op.primitive is views.reshape or op.settings.get("view") is views.reshape:
        splits: list[Split] = [
            _reshape_rows(split, values[position].shape, x.shape) for x in values
        ]
        return None if None in splits else splits
    if op.settings.get("view", op.primitive) not in SUBSCRIPT_RULES:
        return None
    subscripts = SUBSCRIPT_RULES[op.primitive](op)
    name = subscripts[position][split.axis]
    if name is None:
        return None
    splits = [
        Rows(names.index(name), split.outer) if name in names else None for names in subscripts
    ]
    if splits[-1] is None:  # The op reduces that axis.
        splits[len(op.inputs) :] = [Partial(op.settings.get("combine", np.add))] * len(op.outputs)
        if op.primitive is product and len(op.inputs) == 3:
            splits[2] = SUM
    return splits


def _is_linear(op: Op) -> bool:
    if any(x.dtype.kind != "f" for x in (*op.inputs, *op.outputs)):
        return False
    if op.primitive is elementwise.evaluate:
        return _is_sum(op.settings["formula"])
    moves = (elementwise.assign, elementwise.copy, elementwise.empty)
    return op.primitive.is_view or op.primitive in moves


def _is_sum(formula: Any) -> bool:
    """Whether it only adds and subtracts its operands."""
    return (
        isinstance(formula, ScalarFunction)
        and all(isinstance(x, Register) for x in formula.results)
        and all(
            function in (np.add, np.subtract, np.negative)
            and all(isinstance(x, Register) for x in operands)
            for function, operands, _ in formula.instructions
        )
    )


def _reshape_rows(rows: Rows, old: Shape, new: Shape) -> Rows | None:
    block_count = math.prod(old[: rows.axis]) * rows.outer
    for axis, size in enumerate(new):
        if block_count < size:
            return None if size % block_count else Rows(axis, block_count)
        if block_count % size:
            break
        block_count //= size
    return None


def _align(x: ArrayType, names: Sequence[Any]) -> list[Any]:
    """The last of `names`, as broadcasting pairs them with the axes of `x`."""
    last = names[len(names) - x.ndim :]
    return [name if size > 1 else None for name, size in zip(last, x.shape, strict=True)]


def _name_elementwise(op: Op) -> Subscripts:
    values = (*op.inputs, *op.outputs)
    if op.primitive is elementwise.update and op.get_arguments(op.inputs)[4] is not None:
        return [[None] * x.ndim for x in values]  # It picks rows.
    names: list[Any] = list(range(len(op.settings.get("shape", op.outputs[0].shape))))
    if op.primitive in (indexing.join, indexing.reverse):
        names[op.settings["axis"]] = None
    return [_align(x, names) for x in values]


def _name_product(op: Op) -> Subscripts:
    batch = range(op.outputs[0].ndim - 2)
    axes = ["mk", "kn", *["mn"] * (len(op.inputs) - 1)]
    values = (*op.inputs, *op.outputs)
    return [_align(x, [*batch, *last]) for x, last in zip(values, axes, strict=True)]


def _name_attention(op: Op) -> Subscripts:
    return [_align(x, [0, None, None, None]) for x in (*op.inputs, *op.outputs)]


def _name_take_rows(op: Op) -> Subscripts:
    names = range(op.outputs[0].ndim)
    return [[None, *names[1:]], [0], names]


def _name_index(base: ArrayType, result: ArrayType, key: tuple[Any, ...]) -> Subscripts:
    """A slice that covers a whole axis also covers any shorter one."""
    parts = list(key) if ... in key else [*key, ...]
    hidden_count = base.ndim - sum(part is not None and part is not ... for part in parts)
    parts[parts.index(...) : parts.index(...) + 1] = [slice(None)] * hidden_count
    base_axes, names = iter(range(base.ndim)), list[int | None]()
    for part in parts:
        axis = None if part is None else next(base_axes)
        if part is None or isinstance(part, slice):
            is_whole = axis is not None and base.shape[axis] == result.shape[len(names)]
            names.append(axis if is_whole else None)
    return [[axis if axis in names else None for axis in range(base.ndim)], names]


def _name_write_back(op: Op) -> Subscripts:
    view, base_value, part_value = op.settings["view"], *op.inputs
    settings = {view.parameters[1]: op.settings["setting"]}
    base, part = SUBSCRIPT_RULES[view](Op(view, (base_value,), settings, (part_value,)))
    return [base, part, base]


def _name_loop(op: Op) -> Subscripts:
    _, sequences, state, *_ = op.get_arguments(op.inputs)
    batch_axes = [1] * len(sequences) + [0] * len(state) + [-1] * len(op.inputs)
    names: Subscripts = [
        [0 if axis == batch_axis else None for axis in range(x.ndim)]
        for x, batch_axis in zip(op.inputs, batch_axes, strict=False)
    ]
    return names + [names[index] for index in op.written]


# Convolutions have no rule: they are faster when threads divide the images by height.
SUBSCRIPT_RULES: dict[AnyPrimitive, Callable[[Op], Subscripts]] = {
    **dict.fromkeys(
        [
            *(elementwise.evaluate, elementwise.update, elementwise.assign, elementwise.copy),
            *(elementwise.empty, views.broadcast, indexing.join, indexing.reverse, reduce),
        ],
        _name_elementwise,
    ),
    product: _name_product,
    attention.attention: _name_attention,
    attention.attention_gradients: _name_attention,
    indexing.take_rows: _name_take_rows,
    views.transpose: lambda op: [range(op.inputs[0].ndim), op.settings["axes"]],
    views.index: lambda op: _name_index(op.inputs[0], op.outputs[0], op.settings["key"]),
    views.write_back: _name_write_back,
    loops.loop: _name_loop,
}
