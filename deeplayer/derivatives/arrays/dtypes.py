"""Type promotion: NumPy's, except that constants and integers do not widen a float32 model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from deeplayer.compiler.ir.tracer import Tracer

type DType = np.dtype[Any]

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)

_KEEPS_FLOAT32: ContextVar[bool] = ContextVar("keeps_float32", default=False)


@contextmanager
def use_precision(real: DType) -> Iterator[None]:
    """If `real` is float32, a result in the block is float64 only if a computed operand is."""
    token = _KEEPS_FLOAT32.set(real == FLOAT32)
    try:
        yield
    finally:
        _KEEPS_FLOAT32.reset(token)


def narrow_dtype(dtype: DType, operands: Sequence[Any] = ()) -> DType:
    """The dtype in which to compute where NumPy would use `dtype` for `operands`."""
    if dtype.kind != "f" or dtype == FLOAT32:
        return dtype
    if dtype.itemsize < 4:
        return FLOAT32
    if _KEEPS_FLOAT32.get() and not any(
        isinstance(x, Tracer) and x.dtype == FLOAT64 and x.base.array is None for x in operands
    ):
        return FLOAT32
    return FLOAT64


def get_common_dtype(operands: Sequence[Any]) -> DType:
    """`np.result_type` of arrays and Python numbers, narrowed."""
    return narrow_dtype(np.result_type(*(getattr(x, "dtype", x) for x in operands)), operands)


def get_float_dtype(*operands: Any) -> DType:
    """The dtype of a mean or a norm of `operands`."""
    dtype = get_common_dtype(operands)
    return dtype if dtype.kind == "f" else narrow_dtype(FLOAT64)
