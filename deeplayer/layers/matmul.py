"""The product of two matrices, as a layer."""

from __future__ import annotations

import numpy as np

from deeplayer import kernels
from deeplayer.kernels.reductions import sum_to_shape
from deeplayer_protocols import Array, Function, StructureError
from deeplayer_protocols.trees import outline


class MatMul(Function[tuple[Array, Array], Array, None], replayable=True):
    """From a pair (a, b) to a · b. Axes before the last two are a batch, and broadcast.

    >>> import deeplayer as dl, numpy as np
    >>> dl.MatMul()((np.array([[1.0, 2.0]]), np.array([[3.0], [4.0]])))
    array([[11.]])
    """

    def inspectable_apply(self, x: tuple[Array, Array], /) -> tuple[Array, None]:
        if not isinstance(x, tuple | list) or len(x) != 2:
            raise StructureError(f"the input must be a pair of matrices, not {outline(x)}")
        return kernels.matmul(*x), None

    def backprop(
        self, x: tuple[Array, Array], aux: None, gradient: Array, /
    ) -> tuple[Array, Array]:
        a, b = x
        return (
            sum_to_shape(kernels.matmul_wrt_a(gradient, b), np.shape(a)),
            sum_to_shape(kernels.matmul_wrt_b(gradient, a), np.shape(b)),
        )
