"""Element-wise formulas, copies and new arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Array, Shape
from deeplayer.backend.devices import array_module
from deeplayer.compiler.ir.expressions import Formula, results_of
from deeplayer.compiler.ir.graph import ArrayType
from deeplayer.compiler.ir.inputs import check_writable
from deeplayer.compiler.ir.primitive import primitive


def as_computed(operands: Sequence[Array], real: np.dtype[Any]) -> list[Array]:
    """Copies of the operands as a formula sees them, for the references."""
    return [x.astype(real if x.dtype.kind == "f" else x.dtype) for x in operands]


@primitive(lambda shape: ArrayType(tuple(shape), np.dtype(np.int64)))
def positions(shape: Shape) -> Array:
    """Each element's row-major index, as an operand of a formula. It takes no memory."""
    return np.arange(np.prod(shape, dtype=np.int64)).reshape(shape)


@primitive(lambda shape, dtype: ArrayType(tuple(shape), np.dtype(dtype)))
def empty(shape: Shape, dtype: np.dtype[Any]) -> Array:
    """A row-major array for a loop to fill."""
    return np.full(shape, np.nan, dtype)


@primitive(
    lambda formula, operands, shape, real, dtypes: [ArrayType(shape, x) for x in dtypes],
    ["operands"],
)
def evaluate(
    formula: Formula,
    operands: Sequence[Array],
    shape: Shape,
    real: np.dtype[Any],
    dtypes: Sequence[np.dtype[Any]],
) -> list[Array]:
    """The results of `formula`, computed in `real`, broadcast to `shape` and cast to `dtypes`."""
    results = map(array_module(*operands).asarray, results_of(formula, as_computed(operands, real)))
    return [
        np.broadcast_to(x, shape).astype(dtype) for x, dtype in zip(results, dtypes, strict=True)
    ]


def _infer_extra_types(
    formula: Formula, targets: Any, operands: Any, real: Any, rows: Any, extra: int
) -> list[ArrayType]:
    shape = targets[0].shape if rows is None else (len(rows), *targets[0].shape[1:])
    return [ArrayType(shape, real)] * extra


@primitive(
    _infer_extra_types, ["targets", "operands", "rows"], writes=lambda formula, targets, *_: targets
)
def update(
    formula: Formula,
    targets: Sequence[Array],
    operands: Sequence[Array],
    real: np.dtype[Any],
    rows: Array | None,
    extra: int,
) -> list[Array]:
    """`*targets, *results = formula(*targets, *operands)`, with `extra` results."""
    valid = ... if rows is None else (rows >= 0) & (rows < len(targets[0]))
    old = [target if rows is None else target[rows.clip(0, len(target) - 1)] for target in targets]
    results = evaluate.reference(
        formula, [*old, *operands], old[0].shape, real, [t.dtype for t in targets] + [real] * extra
    )
    for target, result in zip(targets, results, strict=False):
        check_writable(target, [x for x in (*targets, *operands) if x is not target])
        target[... if rows is None else rows[valid]] = result[valid]
    return results[len(targets) :]


@primitive(lambda *_: None, ["target", "source"], writes=lambda target, source: [target])
def assign(target: Array, source: Array) -> None:
    check_writable(target)
    target[...] = source


@primitive(lambda source, order, dtype: ArrayType(source.shape, dtype), ["source"])
def copy(source: Array, order: None, dtype: np.dtype[Any]) -> Array:
    return source.astype(dtype)
