"""`SparseRows`: a matrix of which only some rows are not zero."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from deeplayer.backend.arrays import Array, Bundle
from deeplayer.backend.devices import to_host
from deeplayer.backend.errors import BMLSError
from deeplayer.backend.validation import whole_number
from deeplayer.compiler.dispatch import kernel
from deeplayer.compiler.ir.expressions import Formula, unchanged
from deeplayer.compiler.ir.inputs import as_array
from deeplayer.kernels.formulas import convert, elementwise, floats, positions
from deeplayer.kernels.indexing import require_indices
from deeplayer.kernels.reductions import reduce_sum
from deeplayer.kernels.sequences.rows import (
    Picked,
    capacity_for,
    each_row,
    group,
    joined,
    reduce_segments,
    update_rows,
    with_capacity,
)


class SparseRows(Bundle):
    """A (height, width) matrix that is `values[i]` in row `rows[i]`, and zero elsewhere.

    The values of a repeated row are summed, so `rows` are distinct. Their order is not promised.
    No operation but `dense`, or adding a dense matrix, takes time that depends on the height.

    >>> import deeplayer as dl
    >>> matrix = dl.SparseRows([2, 0, 2], [[1.0], [10.0], [100.0]], height=3)
    >>> len(matrix.rows), matrix.dense().ravel()
    (2, array([ 10.,   0., 101.]))

    Kernels see `indices` and `buffer`, whose rows after the first `count` are garbage.
    """

    indices: Array
    buffer: Array
    count: Array
    height: int

    __array_priority__ = 1  # So that NumPy's operators defer to ours, and do not make it dense.

    def __init__(self, rows: ArrayLike, values: ArrayLike, height: int) -> None:
        keys, terms = as_array(rows, "the rows"), as_array(values, "the values")
        if terms.ndim != 2 or keys.shape != terms.shape[:1]:
            raise BMLSError(
                f"the rows and values must have shapes (n,) and (n, width), "
                f"got {keys.shape} and {terms.shape}"
            )
        capacity, height = capacity_for(len(keys)), whole_number(height, "height", 1)
        buffers = with_capacity(keys, capacity), with_capacity(terms, capacity)
        self.indices, self.buffer, self.count = _check_and_sum(
            *buffers, np.array(len(keys)), height
        )
        self.height = height

    @classmethod
    def of(cls, indices: Array, buffer: Array, count: Array, height: int) -> Self:
        """From its attributes, unchecked. For kernels."""
        made = object.__new__(cls)
        made.indices, made.buffer, made.count, made.height = indices, buffer, count, height
        return made

    @property
    def rows(self) -> Array:
        return self.indices[: int(self.count)]

    @property
    def values(self) -> Array:
        return self.buffer[: int(self.count)]

    @property
    def shape(self) -> tuple[int, int]:
        return self.height, self.buffer.shape[1]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.buffer.dtype

    def with_buffer(self, buffer: Array) -> SparseRows:
        return self.of(self.indices, buffer, self.count, self.height)

    def orient(self, matrix: Array) -> Array:
        """A view of a matrix of this shape, with the axis that `rows` indexes first."""
        return matrix

    def dense(self) -> Array:
        return _to_dense(self)

    def astype(self, dtype: DTypeLike) -> SparseRows:
        return self if dtype == self.dtype else self.map(unchanged, dtype=dtype)

    def map(self, formula: Formula, *operands: Any, dtype: DTypeLike | None = None) -> SparseRows:
        """`formula(values, *operands)` on these rows alone.

        Operands are scalars, or matrices of this shape.
        """
        kind = self.dtype if dtype is None else np.dtype(dtype)
        return _map(formula, kind, self, *map(as_array, operands))

    def add_to(self, matrix: Array) -> None:
        """`matrix += self`, in place."""
        _add_to(matrix, self.indices, self.buffer, self.count, self.height, type(self))

    def __add__(self, other: SparseRows | Array) -> Any:
        return _add(self, other if isinstance(other, SparseRows) else as_array(other))

    __radd__ = __add__

    def __sub__(self, other: SparseRows | Array) -> Any:
        return self + -other

    def __rsub__(self, other: Array) -> Any:
        return -self + other

    def __mul__(self, factor: Any) -> SparseRows:
        return self.map(np.multiply, factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> SparseRows:
        return self.map(np.divide, divisor)

    def __neg__(self) -> SparseRows:
        return self.map(np.negative)

    def __abs__(self) -> SparseRows:
        return self.map(np.absolute)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("sparse rows cannot be seen as an array without a copy")
        return np.asarray(to_host(self.dense()), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.rows, self.values, self.height)

    def __repr__(self) -> str:
        held = f"{self.count} of " if isinstance(self.count, np.ndarray) else ""
        return f"SparseRows({held}{self.height} rows, width={self.shape[1]}, dtype={self.dtype})"


class SparseColumns(SparseRows):
    """The transpose of `SparseRows(rows, values, height)`: its column `rows[i]` is `values[i]`.

    It is the gradient of a `Dense` layer's weight for a sparse input.

    >>> import deeplayer as dl
    >>> dl.SparseColumns([2], [[1.0, 5.0]], 3).dense()
    array([[0., 0., 1.],
           [0., 0., 5.]])
    """

    @property
    def shape(self) -> tuple[int, int]:
        return self.buffer.shape[1], self.height

    def orient(self, matrix: Array) -> Array:
        return matrix.T

    def __repr__(self) -> str:
        return f"SparseColumns(shape={self.shape}, dtype={self.dtype})"


def summed(
    keys: Array, terms: Array, count: Array, height: int, kind: type[SparseRows] = SparseRows
) -> SparseRows:
    """Inside a kernel: the first `count` terms, added up by their keys, which are in range."""
    rows, offsets, order, found = group(keys, count, min(len(keys), height))
    sums = reduce_segments(np.add, unchanged, offsets, terms, order=order, count=found)
    return kind.of(rows, sums, found, height)


def update_at(
    formula: Formula, tables: Sequence[Array], x: SparseRows, *operands: Any
) -> list[SparseRows]:
    """Inside a kernel: `update(formula, tables, x, *operands)`, on the rows of `x` alone."""
    results = update_rows(
        formula, x.count, list(map(x.orient, tables)), x.indices, x.buffer, *operands
    )
    return [x.with_buffer(result) for result in results]


def sum_of(formula: Formula, x: SparseRows, dtype: DTypeLike) -> Array:
    """Inside a kernel: the sum of `formula(values)`."""
    ends = elementwise(np.multiply, positions((2,)), x.count, dtype=np.int64)
    return reduce_sum(reduce_segments(np.add, formula, ends, x.buffer, dtype=dtype))


def _require_shape(x: SparseRows, other: Any) -> None:
    if x.shape != other.shape:
        raise BMLSError(f"sparse rows of shape {x.shape} do not go with shape {other.shape}")


@kernel
def _check_and_sum(
    keys: Array, terms: Array, count: Array, height: int
) -> tuple[Array, Array, Array]:
    require_indices(keys, height, "row")
    total = summed(convert(keys, np.dtype(np.int64)), floats(terms)[0], count, height)
    return total.indices, total.buffer, total.count


@kernel
def _map(formula: Formula, dtype: np.dtype[Any], x: SparseRows, *operands: Array) -> SparseRows:
    for other in operands:
        if other.ndim:
            _require_shape(x, other)
    picked = [Picked(x.orient(other), x.indices) if other.ndim else other for other in operands]
    return x.with_buffer(each_row(formula, x.count, x.buffer, *picked, dtype=dtype))


@kernel
def _add_to(
    matrix: Array, indices: Array, buffer: Array, count: Array, height: int, kind: type[SparseRows]
) -> None:
    x = kind.of(indices, buffer, count, height)
    _require_shape(x, matrix)
    update_at(np.add, [matrix], x)


@kernel
def _to_dense(x: SparseRows) -> Array:
    dense: Array = _add(x, np.broadcast_to(x.dtype.type(0), x.shape))
    return dense


@kernel
def _add(x: SparseRows, other: Any) -> Any:
    _require_shape(x, other)
    if type(other) is not type(x):
        other = other.dense() if isinstance(other, SparseRows) else other
        total = elementwise(unchanged, other, dtype=np.result_type(x.dtype, other.dtype))
        x.add_to(total)
        return total
    keys, count = joined(x.indices, x.count, other.indices, other.count)
    terms, _ = joined(x.buffer, x.count, other.buffer, other.count)
    return summed(keys, terms, count, x.height, type(x))
