"""The fully connected layer."""

from __future__ import annotations

import math
from typing import Any, Generic, cast

import numpy as np
from typing_extensions import TypeVar

from deeplayer import kernels
from deeplayer.backend.initializers import Initializer, LeCun
from deeplayer.backend.parameter import Parameter
from deeplayer.backend.validation import whole_number
from deeplayer.compiler.ir.inputs import as_array
from deeplayer.kernels.sparse_matrix import (
    as_sparse_batch,
    is_sparse,
    sparse_linear,
    sparse_linear_wrt_weight,
)
from deeplayer.layers.weights import Weights, move_parameters, new_bias, value_of
from deeplayer_protocols import Array, Layer, Matrix, ShapeError
from deeplayer_protocols.widths import Layout

Rows = TypeVar("Rows", bound=Array, default=Matrix)


class Dense(Layer[Rows, Rows, Weights, None], Generic[Rows], replayable=True):
    """y = x · weightᵀ + bias, from (..., inputs) to (..., outputs).

    `weight` is (outputs, inputs), and starts as `initializer` says, by default with variance
    1 / inputs. The bias starts uniform within ±1 / √inputs. To a type checker it takes a
    `Matrix`, and `Dense[Sequences]` or `Dense[Array]` takes other ranks.

    x may be a SciPy sparse matrix. It has no gradient, and the weight's is `SparseColumns`.

    >>> import deeplayer as dl, numpy as np
    >>> dl.Dense(3, 2)(np.ones((5, 3))).shape
    (5, 2)
    """

    _input_layout, _output_layout = Layout.ROWS | Layout.FEATURES_LAST, None

    def __init__(
        self,
        inputs: int,
        outputs: int,
        bias: bool = True,
        *,
        initializer: Initializer | None = None,
    ) -> None:
        self.inputs = self.input_width = whole_number(inputs, "inputs", 1)
        self.outputs = self.output_width = whole_number(outputs, "outputs", 1)
        self.weight = Parameter((outputs, inputs), initializer or LeCun())
        self.bias = new_bias(bias, outputs, inputs)

    def inspectable_apply(self, x: Rows, /) -> tuple[Rows, None]:
        weight, bias = self.weight.value, value_of(self.bias)
        if is_sparse(x):
            return cast(Rows, sparse_linear(as_sparse_batch(x), weight, bias)), None
        y = kernels.linear(_as_rows(x, weight.shape[1]), weight, bias)
        return _with_leading_axes(y, x), None

    def adjustment(self, x: Rows, aux: None, gradient: Rows, /) -> tuple[Weights, Rows]:
        outputs, inputs = self.weight.shape
        rows = kernels.convert(_as_rows(gradient, outputs), self.weight.dtype)
        adjustment: dict[str, Any]
        if is_sparse(x):
            backprop: Any = None
            adjustment = {"weight": sparse_linear_wrt_weight(rows, as_sparse_batch(x))}
        else:
            backprop = _with_leading_axes(kernels.linear_wrt_x(rows, self.weight.value), gradient)
            adjustment = {"weight": kernels.linear_wrt_weight(rows, _as_rows(x, inputs))}
        if self.bias is not None:
            adjustment["bias"] = kernels.linear_wrt_bias(rows)
        return adjustment, backprop

    def backprop(self, x: Rows, aux: None, gradient: Rows, /) -> Any:
        if is_sparse(x):
            return None
        rows = _as_rows(gradient, self.weight.shape[0])
        return _with_leading_axes(kernels.linear_wrt_x(rows, self.weight.value), gradient)

    def move(self, adjustment: Weights, /) -> None:
        move_parameters(self, adjustment)


def _as_rows(x: Any, width: int) -> Any:
    """(..., width) as a matrix. The kernels check a matrix's width."""
    x = x if hasattr(x, "ndim") else as_array(x, "x")
    if x.ndim == 2:
        return x
    if x.shape[-1:] != (width,):
        raise ShapeError(f"expected shape (..., {width}), got {x.shape}")
    return kernels.reshape(x, (math.prod(x.shape[:-1]), width))


def _with_leading_axes(rows: Matrix, like: Any) -> Any:
    if getattr(like, "ndim", None) == 2:
        return rows
    return kernels.reshape(rows, (*np.shape(like)[:-1], rows.shape[1]))
