"""Broadcasting between the outputs of branches, and its gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from deeplayer import kernels
from deeplayer.backend.arrays import Array, Shape
from deeplayer.compiler.ir.inputs import as_array
from deeplayer.kernels.reductions import sum_to_shape
from deeplayer_protocols import ShapeError


def broadcast_batches(outputs: Sequence[Any]) -> list[Array]:
    """The arrays, repeated to one shape."""
    arrays = [as_array(output, "each branch's output") for output in outputs]
    rank = max(array.ndim for array in arrays)
    shapes = [pad_shape(array.shape, rank) for array in arrays]
    try:
        common = np.broadcast_shapes(*shapes)
    except ValueError:
        given = " and ".join(str(array.shape) for array in arrays)
        raise ShapeError(f"the shapes {given} do not broadcast") from None
    return [
        array if array.shape == common else np.broadcast_to(array.reshape(shape), common)
        for array, shape in zip(arrays, shapes, strict=True)
    ]


def pad_shape(shape: Shape, rank: int) -> Shape:
    """`shape` with `rank` axes. NumPy's rule would pair the batch with another axis."""
    if len(shape) not in (0, rank) and (len(shape), rank) != (2, 4):
        raise ShapeError(
            f"shape {shape} could pair with different axes of an output that has {rank}; "
            "give it axes of size 1 with Reshape, such as Reshape(1, -1) or Reshape(-1, 1)"
        )
    return (*shape, *(1,) * (rank - len(shape)))


def sum_to_batch(output: Any, gradient: Array) -> Array:
    """The gradient of `output`, from that of its repeated form."""
    shape = np.shape(output)
    return kernels.reshape(sum_to_shape(gradient, pad_shape(shape, gradient.ndim)), shape)
