"""Adding and scaling adjustments goes through the kernels, so that composites can be replayed."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from deeplayer.compiler.ir.tracer import NUMPY_FUNCTIONS, Tracer
from deeplayer.kernels.formulas import elementwise
from deeplayer_protocols.values import add_leaf, scale_leaf

NUMPY_FUNCTIONS.setdefault(np.negative, partial(elementwise, np.negative))


def _is_native(x: Any) -> bool:
    return isinstance(x, Tracer) or (type(x) is np.ndarray and x.dtype.char in "fd")


@add_leaf.register(np.ndarray)
@add_leaf.register(Tracer)
def _add(a: Any, b: Any) -> Any:
    traced = isinstance(a, Tracer) or isinstance(b, Tracer)
    return elementwise(np.add, a, b) if traced or (_is_native(a) and _is_native(b)) else a + b


@scale_leaf.register(np.ndarray)
@scale_leaf.register(Tracer)
def _scale(a: Any, factor: Any) -> Any:
    if isinstance(factor, Tracer) or _is_native(a):
        return elementwise(np.multiply, a, factor, dtype=a.dtype if a.dtype.kind == "f" else None)
    return a * factor
