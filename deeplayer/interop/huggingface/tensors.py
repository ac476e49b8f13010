"""A model's safetensors files, read a block at a time straight into its parameters."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from deeplayer.backend.arrays import Array, Shape
from deeplayer.backend.parameter import Parameter
from deeplayer.interop.huggingface.errors import PretrainedModelError
from deeplayer.interop.pytorch.files import decode_tensor
from deeplayer_protocols import Layer

_BLOCK_ELEMENTS = 1 << 18
_ITEM_BYTES = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2}
_OLD_SUFFIXES = {"gamma": "weight", "beta": "bias"}


class _Entry(NamedTuple):
    path: Path
    offset: int
    dtype: str
    shape: Shape


class Tensors:
    """The tensors by name, without `prefix`, which a model with a task's head puts before them.

    safetensors' own reader maps the whole file, which would count twice in the peak memory.
    """

    def __init__(self, paths: Iterable[Path], prefix: str) -> None:
        self._entries: dict[str, _Entry] = {}
        self._used: set[str] = set()
        for path in paths:
            try:
                with safe_open(path, "numpy"), path.open("rb") as file:  # It checks the header.
                    size = int.from_bytes(file.read(8), "little")
                    header = json.loads(file.read(size))
            except SafetensorError as error:
                raise PretrainedModelError(
                    f"{path.name} is damaged or cut short: {error}"
                ) from None
            header.pop("__metadata__", None)
            for name, tensor in header.items():
                stem, dot, suffix = name.removeprefix(prefix).rpartition(".")
                offset = 8 + size + tensor["data_offsets"][0]
                entry = _Entry(path, offset, tensor["dtype"], tuple(tensor["shape"]))
                self._entries[stem + dot + _OLD_SUFFIXES.get(suffix, suffix)] = entry

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def are_different(self, first: str, second: str) -> bool:
        """Whether both tensors exist, and differ."""
        if first not in self or second not in self:
            return False
        shape = self._entries[first].shape
        blocks = [_read_blocks(name, self._find(name, shape)) for name in (first, second)]
        return not all(map(np.array_equal, *blocks))

    def fill_layer[L: Layer](self, layer: L, name: str, transposed: bool = False) -> L:
        """Fill the layer's `weight` and, if it has one, its `bias`."""
        for key in ("weight", "bias"):
            self.fill(getattr(layer, key, None), {f"{name}.{key}": None}, transposed)
        return layer

    def fill(
        self, parameter: Parameter | None, parts: dict[str, int | None], transposed: bool = False
    ) -> None:
        """Stack the named tensors, which have the given numbers of rows, or None for all."""
        if parameter is None:
            return
        rows, *rest = parameter.shape[:: -1 if transposed else 1]
        entries = [self._find(name, (count or rows, *rest)) for name, count in parts.items()]
        parameter.value = np.broadcast_to(np.float32(0), parameter.shape)
        target = parameter.value.T if transposed else parameter.value
        for name, entry in zip(parts, entries, strict=True):
            for block in _read_blocks(name, entry):
                target[: len(block)] = block
                target = target[len(block) :]

    def _find(self, name: str, shape: Shape) -> _Entry:
        if (entry := self._entries.get(name)) is None:
            raise PretrainedModelError(f"the weights have no tensor {name!r}")
        if entry.shape != shape:
            raise PretrainedModelError(
                f"the tensor {name!r} has shape {entry.shape}, but config.json implies {shape}"
            )
        if entry.dtype not in _ITEM_BYTES:
            raise PretrainedModelError(
                f"the tensor {name!r} has dtype {entry.dtype}; expected {', '.join(_ITEM_BYTES)}"
            )
        self._used.add(name)
        return entry

    def require_used(self, pattern: str) -> None:
        """Refuse an unread tensor whose name starts with a match: its effect would be missing."""
        for name in sorted(self._entries.keys() - self._used):
            if re.match(pattern, name):
                raise PretrainedModelError(f"config.json gives the tensor {name!r} no use")


def _read_blocks(name: str, entry: _Entry) -> Iterator[Array]:
    """Consecutive runs of the tensor's rows."""
    row_count, *rest = entry.shape or (1,)
    block_rows = max(1, _BLOCK_ELEMENTS // max(math.prod(rest), 1))
    with entry.path.open("rb") as file:
        file.seek(entry.offset)
        for start in range(0, row_count, block_rows):
            shape = min(block_rows, row_count - start), *rest
            data = file.read(math.prod(shape) * _ITEM_BYTES[entry.dtype])
            tensor = {"dtype": entry.dtype, "shape": shape, "data": data}
            yield decode_tensor(entry.path, name, tensor)
