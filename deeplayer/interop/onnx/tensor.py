"""`Tensor`: a value in an ONNX graph."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike
from onnx import ValueInfoProto, helper

from deeplayer.interop.onnx.errors import ExportError
from deeplayer.interop.onnx.formulas import translate

if TYPE_CHECKING:
    from deeplayer.interop.onnx.builder import Builder

type Dimensions = tuple[int | str | None, ...]
"""A free axis has its name in place of a size, and one that depends on free axes has `None`."""


class Tensor(NDArrayOperatorsMixin):
    """Operators, `@`, NumPy's element-wise functions and `np.where` on it add nodes to `graph`."""

    def __init__(self, graph: Builder, name: str, dtype: DTypeLike, shape: Dimensions) -> None:
        self.graph, self.name, self.dtype, self.shape = graph, name, np.dtype(dtype), shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def element_type(self) -> int:
        return helper.np_dtype_to_tensor_dtype(self.dtype)

    def describe(self) -> ValueInfoProto:
        return helper.make_tensor_value_info(self.name, self.element_type, self.shape)

    def astype(self, dtype: DTypeLike) -> Tensor:
        """A cast. Any float type stands for the graph's."""
        target_dtype = self.graph.real if np.dtype(dtype).kind == "f" else np.dtype(dtype)
        if target_dtype == self.dtype:
            return self
        return self.graph.node("Cast", self, to=helper.np_dtype_to_tensor_dtype(target_dtype))

    def transpose(self, *axes: int) -> Tensor:
        return self.graph.node("Transpose", self, perm=[axis % self.ndim for axis in axes])

    def clip(self, min: Any = None, max: Any = None) -> Any:
        return translate(self.graph, np.clip, self, min, max)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
        options.pop("out", None)  # From `x += y`, which here only rebinds the name.
        if method != "__call__" or options:
            raise ExportError(f"np.{ufunc.__name__} exports only when it is called plainly")
        return translate(self.graph, ufunc, *inputs)

    def __array_function__(self, function: Any, types: Any, inputs: Any, options: Any) -> Any:
        return translate(self.graph, function, *inputs, **options)

    def _has_no_values(self, *arguments: Any, **options: Any) -> NoReturn:
        raise ExportError("a tensor in a graph has no values to read or branch on; use np.where")

    __bool__ = __float__ = __array__ = _has_no_values

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, {self.dtype}{list(self.shape)})"
