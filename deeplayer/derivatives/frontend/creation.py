"""New arrays that `forward` may write into."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from deeplayer.compiler.ir.recording import is_tracing
from deeplayer.derivatives.arrays.dtypes import narrow_dtype
from deeplayer.derivatives.arrays.operations import as_operand, copy_array, lift, make_constant
from deeplayer.derivatives.frontend.registry import implements


@implements(np.full_like)
def _full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    fill = lift(as_operand(fill_value), a, np.dtype(dtype or a.dtype))
    return copy_array(np.broadcast_to(fill, a.shape if shape is None else shape))


def _fill_like(value: int, a: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    return _full_like(a, value, dtype, shape=shape)


def _create_like(function: Any, *arguments: Any, **options: Any) -> Any:
    """A call with `like=`, which NumPy has removed from the options."""
    array = (np.zeros if function is np.empty else function)(*arguments, **options)
    if not is_tracing():
        return array
    dtype = array.dtype if "dtype" in options else narrow_dtype(array.dtype)
    return copy_array(make_constant(array.astype(dtype)))


implements(np.zeros_like, np.empty_like)(partial(_fill_like, 0))
for _function in (np.zeros, np.ones, np.empty, np.full, np.eye, np.arange):
    implements(_function)(partial(_create_like, _function))
implements(np.ones_like)(partial(_fill_like, 1))
