"""Loops whose body is traced once, however many times it runs."""

from __future__ import annotations

from typing import Any

import numpy as np

from deeplayer.backend.arrays import Array, Shape
from deeplayer.compiler.ir.primitives.elementwise import empty as empty
from deeplayer.compiler.ir.primitives.loops import scan as scan
from deeplayer.kernels.formulas import assign


def zeros(shape: Shape, dtype: np.dtype[Any]) -> Array:
    array = empty(shape, dtype)
    assign(array, 0.0)
    return array
