"""NumPy on tensors. The functions and their rules are those of `Derived`, run on real arrays."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from deeplayer.backend.devices import device_of, move_to_same_device, on_gpu, two_devices
from deeplayer.compiler.ir import views
from deeplayer.compiler.ir.graph import Op
from deeplayer.compiler.ir.primitive import AnyPrimitive
from deeplayer.compiler.ir.structure import flatten_tree
from deeplayer.compiler.ir.tracer import (
    ARRAY_METHODS,
    NUMPY_FUNCTIONS,
    call_array_function,
    call_ufunc,
)
from deeplayer.derivatives.arrays.operations import TapeArray, sum_to_shape
from deeplayer.derivatives.rules.calculus import PARTIALS, pull_back_argument
from deeplayer.derivatives.rules.table import REVERSE_RULES, Call, Slice
from deeplayer.graph.tape import CURRENT
from deeplayer_protocols import map_leaves


def _define_operator(ufunc: np.ufunc, is_reflected: bool = False) -> Any:
    """Operands that need no conversion skip the front end, which costs more than they take."""

    def apply(self: TensorOperations, other: Any) -> Any:
        operands = (other, self) if is_reflected else (self, other)
        is_plain = isinstance(other, TensorOperations) or type(other) in (int, float)
        if is_plain and self.data.dtype.kind == "f":
            return self.record_elementwise(ufunc, operands)
        return self.__array_ufunc__(ufunc, "__call__", *operands)

    return apply


class TensorOperations(TapeArray, views.ViewMethods, NDArrayOperatorsMixin):
    """A view of a tensor is a copy, and `+=` makes a new tensor."""

    is_constant = False
    """Whether its gradient is never needed."""
    is_view = False

    __hash__ = object.__hash__
    __add__ = __iadd__ = _define_operator(np.add)
    __sub__ = __isub__ = _define_operator(np.subtract)
    __mul__ = __imul__ = _define_operator(np.multiply)
    __truediv__ = __itruediv__ = _define_operator(np.divide)
    __radd__, __rsub__ = _define_operator(np.add, True), _define_operator(np.subtract, True)
    __rmul__, __rtruediv__ = _define_operator(np.multiply, True), _define_operator(np.divide, True)
    __ipow__, __imod__ = NDArrayOperatorsMixin.__pow__, NDArrayOperatorsMixin.__mod__

    def convert_operand(self, operand: Any) -> Any:
        raise NotImplementedError

    def record_result(self, data: Any, inputs: Sequence[Any], pull_back: Any, *ctx: Any) -> Any:
        """A tensor of `data`. `pull_back(gradient, *ctx)` gives each input's gradient, or None."""
        raise NotImplementedError

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self.data.dtype
        return dtype

    def record_elementwise(self, function: Any, operands: Sequence[Any]) -> Any:
        values = [x.data if isinstance(x, TapeArray) else x for x in operands]
        try:
            y = function(*values)
        except TypeError:
            _require_one_device(operands)
            raise
        if function is np.where:
            CURRENT.graph.has_selection = True
        return self.record_result(
            y, operands, _pull_back_elementwise, function, operands, values, y
        )

    def record_primitive(self, primitive: AnyPrimitive, arguments: Sequence[Any]) -> Any:
        settings = dict(zip(primitive.parameters, arguments, strict=True))
        tensors, structure = flatten_tree(tuple([settings.pop(x) for x in primitive.operands]))
        op = Op(primitive, tuple([x.data for x in tensors]), settings, (), (), structure)
        try:
            result = primitive.reference(*op.get_arguments(op.inputs))
        except TypeError:
            _require_one_device(tensors)
            raise
        y: Any = result[0] if type(result) is list else result
        if primitive.is_view and primitive is not views.broadcast:
            y = y.copy()
        op.outputs = (y,)
        output = self.record_result(y, tensors, _pull_back_op, op, tensors)
        output.is_view = primitive.is_view
        return [output] if type(result) is list else output

    def take_view(self, view: AnyPrimitive, setting: Any) -> Any:
        return self.record_primitive(view, (self, setting))

    def __matmul__(self, other: Any) -> Any:
        a, b = self.data, other.data if isinstance(other, TensorOperations) else None
        if not (type(a) is type(b) is np.ndarray and b.ndim == 1 and a.shape[1:] == b.shape):
            return self.__array_ufunc__(np.matmul, "__call__", self, other)
        # A matrix times a vector is one op, where the front end would add two views.
        return self.record_result(a.dot(b), (self, other), _pull_back_matrix_vector, a, b)

    __imatmul__ = __matmul__

    def __getitem__(self, key: Any) -> Any:
        parts = key if type(key) is tuple else (key,)
        if not all(type(part) in (int, slice) or part is None for part in parts):
            parts = map_leaves(self._convert_index, parts)
        output = self.record_result(self.data[parts].copy(), (self,), _pull_back_index, parts)
        output.is_view = True
        return output

    def _convert_index(self, index: Any) -> Any:
        if isinstance(index, TapeArray):
            return index.data
        return move_to_same_device(index.copy(), self.data) if type(index) is np.ndarray else index

    def __setitem__(self, key: Any, value: Any) -> None:
        NUMPY_FUNCTIONS[operator.setitem](self, key, self.convert_operand(value))

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getattr__(self, name: str) -> Any:
        if name not in ARRAY_METHODS:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return functools.partial(ARRAY_METHODS[name], self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
        for x in inputs if method == "__call__" and on_gpu(self.data) else ():
            if type(x) is np.ndarray and x.ndim:
                raise two_devices(x.shape)
        return call_ufunc(ufunc, method, [*map(self.convert_operand, inputs)], options)

    def __array_function__(self, function: Any, types: Any, inputs: Any, options: Any) -> Any:
        return call_array_function(function, map_leaves(self.convert_operand, inputs), options)

    def __eq__(self, other: object) -> Any:
        is_comparable = isinstance(other, TapeArray | int | float | list) or hasattr(other, "dtype")
        return np.equal(self, other) if is_comparable else NotImplemented

    def __ne__(self, other: object) -> Any:
        equal = self.__eq__(other)
        return equal if equal is NotImplemented else ~equal

    def item(self) -> Any:
        return self.data.item()

    def tolist(self) -> Any:
        return self.data.tolist()

    def __int__(self) -> int:
        return int(self.data)

    def __index__(self) -> int:
        return operator.index(self.data)


def _require_one_device(operands: Sequence[Any]) -> None:
    """CuPy's complaint about a NumPy operand does not say what to do."""
    arrays = [x.data for x in operands if isinstance(x, TapeArray)]
    if len(set(map(device_of, arrays))) > 1:
        raise two_devices(next(x.shape for x in arrays if not on_gpu(x))) from None


def _pull_back_elementwise(
    gradient: Any, function: Any, operands: Sequence[Any], values: Sequence[Any], y: Any
) -> list[Any]:
    slopes, is_masked = [], CURRENT.graph.has_selection
    for x, value, partial in zip(operands, values, PARTIALS[function], strict=False):
        slope = (
            None
            if partial is None or getattr(x, "is_constant", True)
            else partial(gradient, y, *values)
        )
        if slope is not None:
            slope = sum_to_shape(
                pull_back_argument(function, gradient, slope, is_masked), value.shape
            )
        slopes.append(slope)
    return slopes


def _pull_back_op(gradient: Any, op: Op, tensors: Sequence[Any]) -> list[Any]:
    indices = [i for i, x in enumerate(tensors) if not x.is_constant]
    slopes = REVERSE_RULES[op.primitive](Call(op, op.inputs, op.outputs), [gradient], indices)
    by_index = dict(zip(indices, slopes, strict=True))
    return [by_index.get(index) for index in range(len(tensors))]


def _pull_back_matrix_vector(gradient: Any, matrix: Any, vector: Any) -> tuple[Any, Any]:
    return gradient[:, None].dot(vector[None]), gradient.dot(matrix)


def _pull_back_index(gradient: Any, key: tuple[Any, ...]) -> list[Slice]:
    return [Slice(key, gradient)]
