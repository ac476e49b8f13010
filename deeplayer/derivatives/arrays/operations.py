"""One function for each primitive that NumPy's functions are reduced to.

Each takes tracers, the tensors of a tape, or plain arrays, and so a derivative rule that is written
with them serves all three.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from deeplayer.backend.devices import is_array, move_to_same_device, on_gpu
from deeplayer.backend.parameter import Parameter
from deeplayer.compiler.ir.expressions import unchanged
from deeplayer.compiler.ir.formula import trace_formula
from deeplayer.compiler.ir.graph import Value
from deeplayer.compiler.ir.primitive import AnyPrimitive
from deeplayer.compiler.ir.primitives import elementwise, indexing, products, reductions
from deeplayer.compiler.ir.recording import is_tracing
from deeplayer.compiler.ir.tracer import Tracer
from deeplayer.compiler.ir.tracing import Trace, get_trace
from deeplayer.derivatives.arrays import primitives
from deeplayer.derivatives.arrays.dtypes import FLOAT32, FLOAT64, DType
from deeplayer.derivatives.arrays.errors import make_tracing_error
from deeplayer.kernels import reductions as reduction_kernels
from deeplayer_protocols import flatten

_NUMBERS = (bool, int, float)
_constants: weakref.WeakKeyDictionary[Trace, dict[Hashable, Value]] = weakref.WeakKeyDictionary()


class TapeArray:
    """An array that has its `data`, and records each operation on a tape as it runs."""

    data: Any

    def make_constant(self, array: Any) -> Any:
        raise NotImplementedError

    def record_primitive(self, primitive: AnyPrimitive, arguments: Sequence[Any]) -> Any:
        raise NotImplementedError

    def record_elementwise(self, function: Any, operands: Sequence[Any]) -> Any:
        raise NotImplementedError

    def rebind(self, new: Any) -> None:
        """Take the value of `new`. Such an array has no aliases, so that is how it is written."""
        raise NotImplementedError


def is_symbolic(x: Any) -> bool:
    """Whether operations on `x` are recorded."""
    return isinstance(x, Tracer | TapeArray)


def as_operand(x: Any) -> Any:
    """A Python number, or an array of any kind."""
    if isinstance(x, Parameter) and (is_tracing() or not isinstance(x, TapeArray)):
        x = x.value
    if type(x) in _NUMBERS or is_symbolic(x) or is_array(x):
        return x
    if isinstance(x, list | tuple) and any(map(is_symbolic, flatten(x)[0])):
        return np.stack([as_operand(part) for part in x])
    return np.asarray(x)


def make_placeholder(x: Any) -> Any:
    """An array of the shape of `x`, with no memory, on which NumPy can validate arguments."""
    return np.empty(np.shape(x), [])


def make_constant(array: Any) -> Tracer:
    """A tracer of a host array. Equal constants are one value, and a broadcast is not stored."""
    trace, array = get_trace(), np.asarray(array)
    if array.dtype.kind not in "biuf":
        raise make_tracing_error(f"dtype {array.dtype} cannot be traced", "use real numbers")
    stored = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    content = stored.tobytes()
    if stored.size > 1 and content == content[: stored.itemsize] * stored.size:
        stored, content = stored.flat[:1].reshape((1,) * array.ndim), content[: stored.itemsize]
    known, key = _constants.setdefault(trace, {}), (stored.shape, stored.dtype, content)
    if key not in known:
        known[key] = trace.constant(stored.astype(stored.dtype.newbyteorder("="))).value
    return trace.wrap(known[key]).broadcast_to(array.shape)


def lift(x: Any, like: Any, dtype: DType | None = None) -> Any:
    """`x` as the kind of array that `like` is."""
    if is_symbolic(x):
        return x if dtype is None else cast(x, dtype)
    if isinstance(like, Tracer) and on_gpu(x):
        return lift(get_trace().capture(x), like, dtype)
    array = x if is_array(x) else np.asarray(x, dtype)
    if dtype is not None and dtype != array.dtype:
        array = array.astype(dtype)
    if isinstance(like, TapeArray):
        return like.make_constant(array)
    return make_constant(array) if isinstance(like, Tracer) else move_to_same_device(array, like)


def lift_all(operands: Sequence[Any], dtypes: Sequence[DType]) -> list[Any]:
    like = next(filter(is_symbolic, operands))
    return [lift(x, like, dtype) for x, dtype in zip(operands, dtypes, strict=True)]


def make_zeros(like: Any, shape: tuple[int, ...], dtype: DType) -> Any:
    """Read-only zeros that take no memory."""
    return np.broadcast_to(lift(0, like, dtype), shape)


def _bind(primitive: AnyPrimitive, x: Any, *arguments: Any) -> Any:
    """Apply `primitive` to `arguments`, whose arrays are of the same kind as `x`."""
    if isinstance(x, Tracer):
        return primitive(*arguments)
    if isinstance(x, TapeArray):
        return x.record_primitive(primitive, arguments)
    return primitive.reference(*arguments)


@functools.lru_cache(4096)
def _trace_function(function: Any, slots: tuple[Any, ...], real: DType) -> Any:
    """Each slot is the dtype of an argument, or a number with its `repr`: 0.0 equals -0.0."""

    def formula(*arguments: Any) -> Any:
        remaining = iter(arguments)
        return function(*[slot[0] if type(slot) is tuple else next(remaining) for slot in slots])

    return trace_formula(formula, tuple(s for s in slots if type(s) is not tuple), real)


def map_elements(
    function: Any, operands: Sequence[Any], dtypes: Sequence[DType], result: DType
) -> Any:
    """One element-wise NumPy function, on `operands` cast to `dtypes`."""
    like = next(filter(is_symbolic, operands))
    values = [
        lift(x, like, dtype)
        if is_symbolic(x) or np.ndim(x) or on_gpu(x)
        else np.array(x, dtype).item()
        for x, dtype in zip(operands, dtypes, strict=True)
    ]
    if isinstance(like, TapeArray):
        return cast(like.record_elementwise(function, values), result)
    arrays: list[Any] = [x for x in values if isinstance(x, Tracer)]
    shape = arrays[0].shape if len(arrays) == 1 else np.broadcast_shapes(*[x.shape for x in arrays])
    slots = tuple(x.dtype if isinstance(x, Tracer) else (x, repr(x)) for x in values)
    real = FLOAT64 if FLOAT64 in (*dtypes, result) else FLOAT32
    formula = _trace_function(function, slots, real)
    return elementwise.evaluate(formula, arrays, shape, real, [result])[0]


def copy_array(x: Any, dtype: DType | None = None) -> Any:
    dtype = x.dtype if dtype is None else dtype
    if isinstance(x, Tracer):
        if dtype.kind not in "biuf" or dtype == np.float16:
            raise make_tracing_error(f"dtype {dtype} cannot be traced", "use float32 or float64")
        return map_elements(unchanged, [x], [x.dtype], dtype)
    return _bind(elementwise.copy, x, x, None, dtype)


def cast(x: Any, dtype: DType) -> Any:
    return x if x.dtype == dtype else copy_array(x, dtype)


def reduce_axes(combine: np.ufunc, x: Any, axes: tuple[int, ...]) -> Any:
    """The sum, maximum or minimum of floats along `axes`, which are kept with size 1."""
    if not axes:
        return copy_array(x)
    formula = _trace_function(unchanged, (x.dtype,), x.dtype)
    return _bind(reductions.reduce, x, combine, formula, [x], x.shape, axes, x.dtype, 1)[0]


def sum_to_shape(x: Any, shape: tuple[int, ...]) -> Any:
    """The transpose of broadcasting from `shape`."""
    return x if x.shape == shape else reduction_kernels.sum_to_shape(x, shape, np.sum)


def multiply_matrices(a: Any, b: Any, row_major: bool | None = True) -> Any:
    return _bind(products.product, a, a, b, None, row_major, "")


def join_arrays(parts: Sequence[Any], axis: int) -> Any:
    parts = [part for part in parts if part.shape[axis]] or parts[:1]
    return _bind(indexing.join, parts[0], parts, axis, parts[0].dtype)


def reverse_axes(x: Any, axes: Sequence[int]) -> Any:
    for axis in axes:
        x = _bind(indexing.reverse, x, x, axis)
    return x


def gather_rows(table: Any, rows: Any) -> Any:
    return _bind(indexing.take_rows, table, table, rows, table.dtype)


def scatter_rows(combine: np.ufunc, values: Any, rows: Any, row_count: int) -> Any:
    # An invalid index fails its check, but in a loop that is reported only afterwards.
    rows = np.clip(cast(rows, np.dtype(np.int64)), 0, max(row_count - 1, 0))
    return _bind(primitives.scatter, values, combine, values, rows, row_count)


def cumulate(combine: np.ufunc, x: Any, axis: int) -> Any:
    if combine is np.add:
        return _bind(primitives.cumulative_sum, x, x, axis)
    return primitives.accumulate_by_doubling(combine, x, axis)


def detach(x: Any) -> Any:
    return x.make_constant(x.data) if isinstance(x, TapeArray) else _bind(primitives.detach, x, x)


def _get_condition(value: Any, condition: Any) -> Any:
    return condition


def require_all(condition: Any, values: Any, make_error: Callable[[float], Exception]) -> None:
    """On each run, raise `make_error(value)` for one of `values` where `condition` is false."""
    if isinstance(condition, Tracer):
        reduction_kernels.require(_get_condition, detach(values), condition, error=make_error)
    elif not condition.data.all():
        raise make_error(values.data[~condition.data].max().item())


def require_writable(target: Any) -> None:
    if not is_symbolic(target):
        raise make_tracing_error(
            "a plain NumPy array cannot hold traced values",
            "make it from a traced array x, with np.zeros_like(x, shape=...)",
        )


def write_array(target: Any, values: Any) -> None:
    """`target[...] = values`."""
    require_writable(target)
    values = np.broadcast_to(lift(values, target, target.dtype), target.shape)
    if isinstance(target, TapeArray):
        target.rebind(copy_array(values))
    else:
        elementwise.assign(target, values)
