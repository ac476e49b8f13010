"""Matrix products."""

from __future__ import annotations

from typing import Any

import numpy as np

from deeplayer.backend.arrays import Array
from deeplayer.compiler.ir.graph import ArrayType
from deeplayer.compiler.ir.primitive import primitive

_MOST_FLOAT32_TERMS = 1 << 14


def _infer_product_type(a: ArrayType, b: ArrayType, *_: Any) -> ArrayType:
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return ArrayType((*batch, a.shape[-2], b.shape[-1]), a.dtype)


@primitive(_infer_product_type, ["a", "b", "start"])
def product(
    a: Array, b: Array, start: Array | None, rows_first: bool | None, zeros: str = ""
) -> Array:
    """`start + a @ b`. `rows_first` is a wish for a row-major result, or a column-major one.
    `zeros` names the operand, "a" or "b", that is likely to hold many."""
    is_long = a.shape[-1] > _MOST_FLOAT32_TERMS  # BLAS may add the terms in one running total.
    total = (a.astype(np.float64) @ b.astype(np.float64)).astype(a.dtype) if is_long else a @ b
    result: Array = total if start is None else start + total
    return result
