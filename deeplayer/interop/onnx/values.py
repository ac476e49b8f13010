"""A model's inputs and outputs as ONNX has them: a flat set of named arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from deeplayer.backend.arrays import Array
from deeplayer.backend.devices import to_device, to_host
from deeplayer.backend.models import device_of_model
from deeplayer.interop.onnx.errors import ExportError
from deeplayer.kernels.sequences.ragged import Ragged
from deeplayer_protocols import Layer, named_leaves


def lengths_name(name: str) -> str:
    return f"{name}.lengths"


def named_arrays(value: Any, name: str, real: DTypeLike) -> dict[str, Array]:
    """Each leaf under its dotted path from `name`. A `Ragged` is padded, and has its lengths."""
    arrays = {}
    for path, leaf in named_leaves(value, name):
        if isinstance(leaf, Ragged):
            lengths = to_host(leaf.lengths)
            arrays[path] = to_host(leaf.padded())[:, : lengths.max(initial=1)]
            arrays[lengths_name(path)] = lengths
        else:
            arrays[path] = np.asarray(to_host(leaf))
        if arrays[path].dtype.kind not in "biuf":
            raise ExportError(
                f"ONNX takes arrays of numbers, but {path} is a {type(leaf).__name__}"
            )
    return {
        path: np.asarray(array, real if array.dtype.kind == "f" else array.dtype.name, order="C")
        for path, array in arrays.items()
    }


def output_of(model: Layer, x: Any) -> Any:
    """`model(x)`, whichever devices they are on."""
    return model(to_device(x, device_of_model(model)))


def as_input(x: Any) -> Any:
    """A list of numbers, at any depth, is one array, as it is to a layer."""
    is_numbers = isinstance(x, list) and all(np.isscalar(leaf) for _, leaf in named_leaves(x))
    return np.asarray(x) if is_numbers else x
