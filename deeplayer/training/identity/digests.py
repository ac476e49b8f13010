"""SHA-256 digests of data, which are the same in every process and Python version."""

from __future__ import annotations

import collections
import datetime
import enum
import hashlib
import math
import numbers
import pathlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Array
from deeplayer.backend.devices import is_array
from deeplayer.backend.parameter import Parameter
from deeplayer.checkpoints.attributes import get_attributes
from deeplayer.checkpoints.tensors import transfer
from deeplayer.kernels.sequences.corpus import Corpus
from deeplayer.kernels.sequences.ragged import Ragged
from deeplayer.kernels.sparse_matrix import SparseMatrix
from deeplayer.training.data.deferred import Deferred

_CHUNK_ELEMENT_COUNT = 1 << 18
_ARRAY_PROTOCOLS = "__array__", "__array_interface__"


def compute_digest(root: Any) -> str:
    """A digest of all the numbers and text in `root`. Memory layout does not affect it, and neither
    does a wider dtype that holds the same values."""
    digest, pending = hashlib.sha256(), [root]
    visited: dict[int, Any] = {}  # Objects can form cycles.
    while pending:
        value = pending.pop()
        text = format_scalar(value)
        if text is not None:
            digest.update(f"{text};".encode())
        elif isinstance(value, Parameter):  # Weights are state, and no part of a definition.
            pending.append(value.shape)
        elif isinstance(value, SparseMatrix):
            pending += [value.columns, value.entries, value.width]
        elif isinstance(value, Ragged | Corpus):
            pending += [value.values, value.lengths]
        elif isinstance(value, np.ndarray) and value.dtype.hasobject:
            pending.append(value.tolist())
        elif is_array(value) or isinstance(value, Deferred):
            digest.update(f"array{list(value.shape)}".encode())
            for chunk in _split_array(value):
                digest.update(chunk.dtype.str.encode())
                digest.update(chunk.reshape(-1).view(np.uint8).data)
        elif is_array_like(value):
            pending.append(np.asarray(value.detach().cpu() if hasattr(value, "detach") else value))
        elif isinstance(value, set | frozenset):
            pending.append(sorted(map(compute_digest, value)))
        elif isinstance(value, list | tuple | collections.deque | dict):
            digest.update(f"items{len(value)}".encode())
            pending += value.items() if isinstance(value, dict) else value
        elif id(value) not in visited:
            visited[id(value)] = value
            pending.append(sorted((get_attributes(value) or {}).items()))
    return digest.hexdigest()


def is_array_like(value: Any) -> bool:
    """Whether `value` is an array, of NumPy or of another library such as pandas or PyTorch."""
    return is_array(value) or any(hasattr(type(value), name) for name in _ARRAY_PROTOCOLS)


def format_scalar(value: Any) -> str | None:
    """The text of a number, string or the like, with 2 and 2.0 alike. `None` for anything else."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float):
        return repr(int(value) if value.is_integer() and abs(value) < 2**53 else float(value))
    if isinstance(value, str | pathlib.PurePath | np.dtype | datetime.date | datetime.timedelta):
        return ascii(str(value))
    return repr(value) if isinstance(value, numbers.Number | bytes | range | slice | None) else None


def _split_array(array: Any) -> Iterator[Array]:
    """Consecutive rows of `array` on the host, each chunk in a canonical dtype."""
    array = array if array.shape else array.reshape(1)
    row_count = max(1, _CHUNK_ELEMENT_COUNT // max(1, math.prod(array.shape[1:])))
    for start in range(0, array.shape[0], row_count):
        chunk = transfer(array[start : start + row_count])
        dtype = chunk.dtype.newbyteorder("<")
        if dtype.kind in "biu":
            is_byte = chunk.min(initial=0) >= 0 and chunk.max(initial=0) < 256
            dtype = np.dtype("u1" if is_byte else "<i8")
        elif dtype.kind == "f" and dtype.itemsize != 4:
            with np.errstate(over="ignore"):
                dtype = np.dtype("<f4" if (chunk.astype("f4") == chunk).all() else "<f8")
        yield np.ascontiguousarray(chunk, dtype)
