"""Reductions of formulas, and checks of values."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Array, Shape
from deeplayer.backend.devices import array_module
from deeplayer.compiler.ir.expressions import IDENTITY, Formula, results_of
from deeplayer.compiler.ir.graph import ArrayType
from deeplayer.compiler.ir.primitive import primitive
from deeplayer.compiler.ir.primitives.elementwise import as_computed


def _infer_reduced_types(
    combine: np.ufunc,
    formula: Formula,
    operands: Any,
    shape: Shape,
    axes: Shape,
    real: Any,
    count: int,
) -> list[ArrayType]:
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return [ArrayType(kept, real)] * count


@primitive(_infer_reduced_types, ["operands"])
def reduce(
    combine: np.ufunc,
    formula: Formula,
    operands: Sequence[Array],
    shape: Shape,
    axes: tuple[int, ...],
    real: np.dtype[Any],
    count: int,
) -> list[Array]:
    """The `count` results of `formula`, combined along `axes`, which are kept with size 1."""
    library, results = array_module(*operands), results_of(formula, as_computed(operands, real))
    terms = [np.broadcast_to(library.asarray(x), shape).astype(real) for x in results]
    if not math.prod(shape):
        kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
        return [library.full(kept, IDENTITY[combine], real) for _ in terms]
    fold = getattr(library, {"add": "sum", "maximum": "max", "minimum": "min"}[combine.__name__])
    # NumPy adds pairwise only along the contiguous axis.
    options = {"dtype": np.float64} if combine is np.add and real.kind == "f" else {}
    return [library.asarray(fold(x, axes, keepdims=True, **options)).astype(real) for x in terms]


@primitive(lambda *_: None, ["failed", "value"], has_effect=True)
def stop_if(failed: Array, value: Array, error: Callable[[float], Exception]) -> None:
    if failed > 0:
        raise error(value.item())
