"""The primitives of ragged, sparse and recurrent layers, as operations on whole arrays.

A layer's own `adjustment` gives its first derivatives in reverse mode. These serve the others.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from deeplayer.compiler.ir.primitives.elementwise import evaluate
from deeplayer.compiler.ir.primitives.loops import Body, loop
from deeplayer.compiler.ir.primitives.rows import Picked, each_row, reduce_segments
from deeplayer.derivatives.arrays.operations import gather_rows, lift, scatter_rows
from deeplayer.derivatives.arrays.scanning import scan_arrays
from deeplayer.derivatives.arrays.subgraphs import borrow, inline_graph
from deeplayer.derivatives.rules.elementwise import replace_rows
from deeplayer.derivatives.rules.table import decomposes


def _read_rows(operands: Sequence[Any], rows: Any, is_live: Any) -> list[Any]:
    """Each operand at `rows`. Dead rows hold garbage, so they are read as zeros."""

    def read(x: Any) -> Any:
        if not isinstance(x, Picked) and not x.ndim:
            return x
        table, indices = (
            (x.table, gather_rows(x.rows, rows)) if isinstance(x, Picked) else (x, rows)
        )
        taken = gather_rows(table, np.where(is_live, indices, 0))
        return np.where(is_live[:, None], taken, table.dtype.type(0))

    return [read(x) for x in operands]


@decomposes(each_row)
def _decompose_each_row(
    formula: Any, count: Any, targets: Any, operands: Any, shape: Any, real: Any, dtypes: Any
) -> list[Any]:
    rows = lift(np.arange(shape[0]), count)
    is_live = rows < count
    arguments = _read_rows([*targets, *operands], rows, is_live)
    results = evaluate(formula, arguments, shape, real, [x.table.dtype for x in targets] + dtypes)
    tables = [
        replace_rows(x.table, np.where(is_live, x.rows[: shape[0]], -1), values)
        for x, values in zip(targets, results, strict=False)
    ]
    return [*(np.where(is_live[:, None], x, 0) for x in results[len(targets) :]), *tables]


@decomposes(reduce_segments)
def _decompose_reduce_segments(
    combine: np.ufunc,
    formula: Any,
    offsets: Any,
    order: Any,
    count: Any,
    operands: Any,
    shape: Any,
    real: Any,
) -> list[Any]:
    segment_count, row_count = len(offsets) - 1, shape[0] if order is None else len(order)
    positions = lift(np.arange(row_count), count)
    is_live = positions < gather_rows(offsets, count.reshape(1))
    # A position's segment is the number of segments that end at or before it.
    ends = np.where(np.arange(segment_count) < count, offsets[1:], row_count)
    marks = scatter_rows(np.add, np.ones_like(ends, np.float64), ends, row_count + 1)
    owners = np.where(is_live, marks[:-1].cumsum().astype(np.int64), segment_count)
    arguments = _read_rows(
        operands, positions if order is None else np.where(is_live, order, 0), is_live
    )
    [terms] = evaluate(formula, arguments, (row_count, shape[1]), real, [real])
    return [scatter_rows(combine, terms, owners, segment_count + 1)[:-1]]


@decomposes(loop)
def _decompose_loop(
    body: Body, sequences: Any, state: Any, constants: Any, free: Any, room: int, reverse: bool
) -> list[Any]:
    """A sequence that is another's view one step earlier becomes state, as written state does."""
    operands = [*sequences, *state, *constants, *free]
    written = [i for i, x in enumerate(body.graph.inputs) if x in body.graph.updates]
    stacked = [index for index in written if index < len(sequences)]
    sources = {index: index for index in written if index not in stacked} | {
        index: source
        for index, x in enumerate(sequences)
        for source in stacked
        if index not in written and _is_previous_step(x, sequences[source], reverse)
    }

    def step(carried: dict[int, Any], slices: list[Any]) -> tuple[Any, Any]:
        current = [*slices, *operands[len(slices) :]]
        arguments = [borrow(carried.get(index, x)) for index, x in enumerate(current)]
        inline_graph(body.graph, arguments)
        return {i: arguments[source] for i, source in sources.items()}, [
            arguments[i] for i in stacked
        ]

    first = -1 if reverse else 0
    initial = {i: operands[i][first] if i < len(sequences) else operands[i] for i in sources}
    final, outputs = scan_arrays(step, initial, list(sequences), reverse=reverse)
    return [*outputs, *(final[index] for index in written[len(stacked) :])]


def _is_previous_step(x: Any, other: Any, reverse: bool) -> bool:
    """Whether the two are slices of one array, and `x` holds the previous step of `other`."""
    if x.base is not other.base or x.shape != other.shape:
        return False
    return bool(x.locate() - other.locate() == (1 if reverse else -1) * x.steps[0])
