"""Between a model's arrays and a file's tensors. No other part of a checkpoint moves numbers."""

from __future__ import annotations

from typing import Any

import numpy as np

from deeplayer.backend.arrays import Array, aligned_copy
from deeplayer.backend.devices import overwrite, to_host
from deeplayer.checkpoints.file import DTYPES

# Complex numbers, text and times: safetensors has no type for them, so they are stored as bytes.
_AS_BYTES = "cUSMm"


def transfer(source: Any, target: Array | None = None) -> Array:
    """Copy host numbers into a model's array `target`, or with none, read a model's array."""
    if target is None:
        return np.asarray(to_host(source))
    overwrite(target, source)
    return target


def is_storable(array: Any) -> bool:
    plain = array.dtype.newbyteorder("<") in DTYPES or array.dtype.kind in _AS_BYTES
    return plain and not np.ma.isMaskedArray(array)


def to_tensor(array: Any) -> tuple[Array, dict[str, Any]]:
    """The tensor, which may be a view, and what else `from_tensor` needs."""
    host = transfer(array)
    notes = {"order": "F"} if host.flags.fnc else {}  # NumPy's sums round by layout.
    tensor = np.asarray(host, host.dtype.newbyteorder("<"), order="C")
    if tensor.dtype in DTYPES:
        return tensor, notes
    return tensor[..., None].view(np.uint8), notes | {"dtype": tensor.dtype.str}


def from_tensor(tensor: Array, notes: dict[str, Any]) -> Array:
    """A fresh array."""
    if "dtype" in notes:
        dtype = np.dtype(notes["dtype"])
        if dtype.kind not in _AS_BYTES or tensor.shape[-1:] != (dtype.itemsize,):
            raise ValueError(f"bytes of shape {tensor.shape} are no array of {dtype}")
        tensor = tensor.view(dtype)[..., 0]
    if notes.get("order") == "F":
        return aligned_copy(tensor.T, tensor.dtype).T
    return aligned_copy(tensor, tensor.dtype)
