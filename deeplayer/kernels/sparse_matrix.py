"""A SciPy sparse matrix as the input of a linear layer, at a cost that follows its nonzeros."""

from __future__ import annotations

import sys
from typing import Any, NoReturn, cast

import numpy as np

from deeplayer.backend.arrays import Array, Bundle
from deeplayer.backend.errors import BMLSError
from deeplayer.backend.validation import require_shape
from deeplayer.compiler.dispatch import kernel
from deeplayer.compiler.ir.expressions import unchanged
from deeplayer.compiler.ir.inputs import as_array
from deeplayer.kernels.formulas import convert, elementwise, floats
from deeplayer.kernels.sequences.corpus import Corpus
from deeplayer.kernels.sequences.ragged import Ragged
from deeplayer.kernels.sequences.rows import Picked, each_row, lay_out, reduce_segments
from deeplayer.kernels.sequences.sparse import SparseColumns, summed


class SparseMatrix(Bundle):
    """Each row's column indices and entries: a `Corpus` each in a data set, and a `Ragged` each in
    a batch that is taken from it. Entries with the same index add up."""

    ndim = 2

    def __init__(self, columns: Any, entries: Any, width: int) -> None:
        self.columns, self.entries, self.width = columns, entries, width

    @staticmethod
    def from_scipy(matrix: Any, name: str) -> SparseMatrix:
        """A data set. It shares the memory of a CSR matrix."""
        if matrix.ndim != 2:
            raise BMLSError(f"{name} is sparse, so it must be a matrix; got shape {matrix.shape}")
        csr, width = matrix.tocsr(), int(matrix.shape[1])
        lengths = np.diff(csr.indptr).astype(np.int64)
        columns, entries = (
            Corpus(Ragged.of(as_array(part, name), lengths, 1)) for part in (csr.indices, csr.data)
        )
        if csr.nnz and not 0 <= columns.values.min() <= columns.values.max() < width:
            raise BMLSError(f"{name} has a column index that is not from 0 to {width - 1}")
        return SparseMatrix(columns, entries, width)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.lengths), self.width

    @property
    def lengths(self) -> Any:
        return self.entries.lengths

    @property
    def dtype(self) -> Any:
        return self.entries.dtype

    def part(self, rows: Array) -> SparseMatrix:
        return SparseMatrix(self.columns.part(rows), self.entries.part(rows), self.width)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: slice | Array) -> SparseMatrix:
        return SparseMatrix(self.columns[rows], self.entries[rows], self.width)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise BMLSError("it is a sparse matrix, which only Dense takes; convert it with toarray()")

    def __repr__(self) -> str:
        return f"SparseMatrix(shape={self.shape}, dtype={self.dtype})"


def is_sparse(x: Any) -> bool:
    """Whether `x` is a `SparseMatrix` or SciPy's. Nobody has the latter before it is imported."""
    if type(x) is np.ndarray:
        return False
    scipy = sys.modules.get("scipy.sparse")
    return isinstance(x, SparseMatrix) or (scipy is not None and bool(scipy.issparse(x)))


def as_sparse_batch(x: Any) -> SparseMatrix:
    return x if isinstance(x, SparseMatrix) else SparseMatrix.from_scipy(x, "the input")[:]


@kernel
def sparse_linear(x: SparseMatrix, weight: Array, bias: Array | None) -> Array:
    """x · weightᵀ + bias, in the weight's dtype."""
    if x.width != weight.shape[1]:
        raise BMLSError(f"the input must have shape (batch, {weight.shape[1]}), got {x.shape}")
    offsets, _, entries = _lay_out_entries(x, weight.dtype)
    y = reduce_segments(np.add, np.multiply, offsets, Picked(weight.T, x.columns.buffer), entries)
    return y if bias is None else elementwise(np.add, y, convert(bias, weight.dtype))


@kernel
def sparse_linear_wrt_weight(gradient: Array, x: SparseMatrix) -> SparseColumns:
    """gradientᵀ · x, in the columns in which `x` has an entry."""
    [gradient] = floats(gradient)
    require_shape(gradient, (len(x), gradient.shape[-1]), "the gradient")
    offsets, row_indices, entries = _lay_out_entries(x, gradient.dtype)
    count = offsets[-1, ...]
    terms = each_row(np.multiply, count, Picked(gradient, row_indices), entries)
    return cast(SparseColumns, summed(x.columns.buffer, terms, count, x.width, SparseColumns))


def _lay_out_entries(x: SparseMatrix, dtype: np.dtype[Any]) -> tuple[Array, Array, Array]:
    """Each row's offset, each entry's row index, and the entries in `dtype`."""
    entries = x.entries.buffer
    offsets, row_indices = lay_out(x.lengths, len(entries))
    if entries.dtype != dtype:
        entries = each_row(unchanged, offsets[-1, ...], entries, dtype=dtype)
    return offsets, row_indices, entries
