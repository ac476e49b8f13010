"""Data sets: any nesting of arrays, sparse matrices, `Ragged`s and `Items`, a row an example."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, overload

import numpy as np

from deeplayer import kernels
from deeplayer.backend.arrays import Array
from deeplayer.backend.devices import move_to_same_device, to_host
from deeplayer.backend.errors import BMLSError
from deeplayer.compiler.dispatch import kernel
from deeplayer.compiler.ir.inputs import as_array
from deeplayer.compiler.ir.recording import is_tracing
from deeplayer.kernels.indexing import take_valid_rows
from deeplayer.kernels.sequences.corpus import Corpus
from deeplayer.kernels.sequences.ragged import Ragged
from deeplayer.kernels.sparse_matrix import SparseMatrix, is_sparse
from deeplayer_protocols import ShapeError, StructureError, flatten, map_leaves, named_leaves
from deeplayer_protocols.trees import dotted


class Items[T]:
    """Examples that are Python objects, such as trees. `fit` gives the model `Items` of a batch.

    >>> import deeplayer as dl
    >>> trees = dl.Items([(1, (2, 3)), 4, (5, 6)])
    >>> list(trees[1:])
    [4, (5, 6)]
    """

    dtype = np.dtype(object)

    def __init__(self, items: Iterable[T]) -> None:
        self.items = list(items)

    @property
    def shape(self) -> tuple[int]:
        return (len(self.items),)

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[T]:
        return iter(self.items)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice | Array) -> Items[T]: ...
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Items(self.items[index])
        return Items(self.items[i] for i in index) if np.ndim(index) else self.items[index]

    def __repr__(self) -> str:
        return f"Items({len(self)} objects)"


def as_examples(data: Any, name: str) -> Any:
    """`data` with leaves that can be cut into batches. A list is a list of examples; other
    containers hold parts."""

    def convert_part(part: Any) -> Any:
        if isinstance(part, Ragged | Corpus | SparseMatrix | Items):
            return Corpus(part) if isinstance(part, Ragged) else part
        if is_sparse(part):
            return SparseMatrix.from_scipy(part, name)
        return (
            _stack_examples(part, name) if isinstance(part, list) and part else as_array(part, name)
        )

    return map_leaves(convert_part, data, is_leaf=is_one_part)


def is_one_part(data: Any) -> bool:
    """Whether a container holds examples, and not the parts of each example."""
    is_numbers = type(data) is tuple and bool(data) and np.isscalar(data[0])
    return is_numbers or isinstance(data, list) or is_sparse(data)  # SciPy's DOK is a dict.


def _stack_examples(examples: list[Any], name: str) -> Any:
    hint = "give sequences as Ragged.from_lists(...), and other objects as Items(...)"
    try:
        if isinstance(examples[0], dict) or dataclasses.is_dataclass(examples[0]):
            return map_leaves(lambda *values: as_array(values, name), *examples)
        return as_array(examples, name)
    except (BMLSError, StructureError) as error:
        raise type(error)(f"{error}; {hint}") from None


def count_examples(**data: Any) -> int:
    """The number of examples, which every array must agree on."""
    shapes = {
        dotted(name, path): leaf.shape
        for name, part in data.items()
        for path, leaf in named_leaves(part)
    }
    counts = {shape[:1] for shape in shapes.values()}
    if len(counts) != 1 or () in counts:
        listed = ", ".join(f"{name} has shape {shape}" for name, shape in shapes.items())
        raise ShapeError(f"every array must have one row for each example, but {listed}")
    return int(counts.pop()[0])


def list_arrays(data: Any) -> Iterator[Any]:
    """The leaves of `data`, with sequences and sparse matrices replaced by their elements."""
    for leaf in flatten(data)[0]:
        for part in (leaf.columns, leaf.entries) if isinstance(leaf, SparseMatrix) else (leaf,):
            yield part.values if isinstance(part, Corpus | Ragged) else part


def count_bytes(data: Any) -> int:
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in list_arrays(data))


def slice_examples(data: Any, start: int, stop: int) -> Any:
    return map_leaves(lambda leaf: leaf[start:stop], data)


def take_examples(data: Any, rows: Array) -> Any:
    """The given examples, in fresh arrays."""
    return map_leaves(lambda leaf: _take_leaf_rows(leaf, rows), data)


def _take_leaf_rows(leaf: Any, rows: Array) -> Any:
    if isinstance(leaf, SparseMatrix):
        columns, entries = take_examples((leaf.columns, leaf.entries), rows)
        return SparseMatrix(columns, entries, leaf.width)
    if type(leaf) is type(rows) is np.ndarray and not is_tracing():
        return as_array(leaf[rows])  # The kernel would need a plan for each size of data set.
    if not isinstance(leaf, Ragged | Corpus | Items):
        return _take_rows(leaf, rows if is_tracing() else move_to_same_device(rows, leaf))
    if is_tracing() and isinstance(leaf, Items):
        raise BMLSError("built-in layers cannot take Items; they need arrays or a Ragged")
    return leaf[
        move_to_same_device(rows, leaf.lengths) if isinstance(leaf, Corpus) else to_host(rows)
    ]


def copy_examples(data: Any) -> Any:
    """`data` in fresh arrays, which an iterable that reuses its buffers cannot overwrite."""
    return map_leaves(lambda leaf: leaf if isinstance(leaf, Items) else copy.deepcopy(leaf), data)


def join_examples(parts: Sequence[Any]) -> Any:
    """Batches of one structure, end to end."""

    def joined(*leaves: Any) -> Any:
        if isinstance(leaves[0], Items):
            return Items(item for leaf in leaves for item in leaf)
        if isinstance(leaves[0], Ragged):
            return Ragged.concatenate(leaves)
        return np.concatenate(leaves)

    return map_leaves(joined, *parts)


@kernel
def _take_rows(examples: Array, rows: Array) -> Array:
    return take_valid_rows(examples, rows, examples.dtype)


def take_batch(data: Any, order: Array, start: Array, size: int) -> Any:
    """The examples `order[start : start + size]`, for a `start` that a replay reads afresh."""
    indices = kernels.elementwise(np.add, kernels.positions((size,)), start, dtype=np.int64)
    return take_examples(data, take_examples(order, indices))
