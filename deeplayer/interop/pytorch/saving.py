"""A model's weights as a state dict."""

from __future__ import annotations

import importlib

import numpy as np
import safetensors.numpy
from numpy.typing import DTypeLike

from deeplayer.backend.arrays import Array
from deeplayer.backend.devices import to_host
from deeplayer.backend.models import walk
from deeplayer.checkpoints.atomic import PathLike, open_atomic, resolve_path
from deeplayer.checkpoints.weights import require_finite_weights
from deeplayer.interop.pytorch.entries import COUNTER
from deeplayer.interop.pytorch.errors import StateDictError
from deeplayer.interop.pytorch.loading import fits
from deeplayer.interop.pytorch.naming import Names, named_entries
from deeplayer.layers.batch_norm import BatchNorm
from deeplayer_protocols import Layer
from deeplayer_protocols.trees import dotted


def state_dict(model: Layer, names: Names = None) -> dict[str, Array]:
    """Copies of the model's arrays under PyTorch's names, with all that a strict load expects.

    So a tied array is there under each of its names, and `num_batches_tracked` is there as 0.

    >>> import deeplayer as dl
    >>> from deeplayer.interop.pytorch import state_dict
    >>> list(state_dict(dl.Dense(4, 3) >> dl.ReLU() >> dl.Dense(3, 2), {"2": "head"}))
    ['0.weight', '0.bias', 'head.weight', 'head.bias']
    """
    tensors = {}
    for name, entry in named_entries(model, names).items():
        tensors[name] = np.array(to_host(entry.array), order="C")
        if isinstance(entry.layer, BatchNorm) and entry.key == "running_var":
            tensors[dotted(name.rpartition(".")[0], COUNTER)] = np.zeros((), np.int64)
    return tensors


def save_state_dict(
    path: PathLike, model: Layer, names: Names = None, *, dtype: DTypeLike | None = None
) -> None:
    """Write `state_dict(model, names)` as a safetensors file, atomically.

    `dtype` converts the floats: "float16", "float32", "float64", or with the package ml_dtypes
    "bfloat16". A value too large for it is an error.

    >>> import deeplayer as dl
    >>> from deeplayer.interop.pytorch import save_state_dict
    >>> save_state_dict("model.safetensors", dl.Dense(3, 2), ["fc"], dtype="float16")
    """
    tensors = state_dict(model, names)
    if resolve_path(path).exists():
        require_finite_weights(walk(model), path)
    if dtype is not None:
        real = np.dtype(
            importlib.import_module("ml_dtypes").bfloat16 if dtype == "bfloat16" else dtype
        )
        if real.name not in ("float16", "bfloat16", "float32", "float64"):
            raise StateDictError(f"weights are float16, bfloat16, float32 or float64, not {real}")
        floats = {name: array for name, array in tensors.items() if array.dtype.kind == "f"}
        if large := [repr(name) for name, array in floats.items() if not fits(array, real)]:
            raise StateDictError(f"nothing is written, for {real} overflows in:", large)
        tensors |= {name: array.astype(real) for name, array in floats.items()}
    contents = safetensors.numpy.save(tensors, {"format": "pt"})  # transformers requires this key
    with open_atomic(path) as file:
        file.write(contents)
