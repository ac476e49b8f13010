"""Reading a state dict, from a safetensors file or from memory."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, deserialize, safe_open

from deeplayer.backend.arrays import Array
from deeplayer.backend.devices import on_gpu, to_host
from deeplayer.checkpoints.atomic import PathLike
from deeplayer.checkpoints.file import DTYPES
from deeplayer.interop.pytorch.errors import StateDictError

type Source = PathLike | Mapping[str, Any]

_BY_NAME = {name: dtype for dtype, name in DTYPES.items()}


def read_state_dict(source: Source) -> dict[str, Array]:
    """The tensors of a safetensors file, or of a mapping, as arrays. bfloat16 becomes float32.

    >>> import deeplayer as dl
    >>> from deeplayer.interop.pytorch import read_state_dict, save_state_dict
    >>> save_state_dict("dense.safetensors", dl.Dense(3, 2))
    >>> {name: array.shape for name, array in read_state_dict("dense.safetensors").items()}
    {'bias': (2,), 'weight': (2, 3)}
    """
    if isinstance(source, Mapping):
        return {name: _from_memory(name, tensor) for name, tensor in source.items()}
    path = Path(source).expanduser()
    path.open("rb").close()  # Python's errors name the path and the cause.
    try:
        # Opening checks the header alone, so a large file of another kind is never read.
        with safe_open(path, "numpy") as file:
            if "deeplayer" in (file.metadata() or {}):
                raise StateDictError(f"{path} is a deeplayer checkpoint: read it with dl.load")
        # The opened file would give bfloat16 only to PyTorch.
        tensors = dict(deserialize(path.read_bytes()))  # type: ignore[no-untyped-call]
    except SafetensorError as error:
        raise StateDictError(
            f"{path} is damaged, cut short, or not a safetensors file ({error}). What torch.save "
            "writes is a pickle, which is never read: use safetensors.torch.save_model"
        ) from error
    return {name: decode_tensor(path, name, tensors[name]) for name in sorted(tensors)}


def decode_tensor(path: Path, name: str, tensor: dict[str, Any]) -> Array:
    kind, data = tensor["dtype"], tensor["data"]
    flat: Array
    if kind == "BF16":  # the upper half of a float32
        flat = np.left_shift(np.frombuffer(data, "<u2"), 16, dtype=np.uint32).view(np.float32)
    elif kind in _BY_NAME:
        flat = np.frombuffer(data, _BY_NAME[kind])
    else:
        raise StateDictError(f"{name!r} in {path} is of type {kind}, which cannot be read")
    try:
        return flat.reshape(tuple(tensor["shape"]))
    except ValueError as error:
        raise StateDictError(f"{name!r} in {path} has an impossible shape: {error}") from error


def _from_memory(name: str, tensor: Any) -> Array:
    if hasattr(tensor, "detach"):
        tensor = tensor.detach().cpu()
        tensor = (tensor.float() if "bfloat16" in str(tensor.dtype) else tensor).numpy()
    array = np.asarray(to_host(tensor) if on_gpu(tensor) else tensor)
    if not isinstance(name, str) or not np.can_cast(array.dtype, np.float64):
        raise StateDictError(
            f"a state dict maps names to tensors of real numbers, but {name!r} holds "
            f"a {type(tensor).__name__} of {array.dtype}"
        )
    return array
