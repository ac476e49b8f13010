"""Loading a state dict into a model: all of it, or nothing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from numpy.typing import DTypeLike

from deeplayer.backend.arrays import Array
from deeplayer.backend.devices import overwrite
from deeplayer.checkpoints.nodes import list_prefixes
from deeplayer.interop.pytorch.entries import COUNTER, Entry
from deeplayer.interop.pytorch.errors import StateDictError
from deeplayer.interop.pytorch.files import Source, read_state_dict
from deeplayer.interop.pytorch.naming import Names, named_entries
from deeplayer_protocols import Layer


def load_state_dict(
    source: Source, model: Layer, names: Names = None, *, ignore: Iterable[str] = ()
) -> None:
    """Copy a state dict, from a safetensors file or a mapping, into `model`.

    `ignore` lists PyTorch's names for modules or tensors to leave out on both sides, such as a
    head that is to be trained afresh. All else must match, but for `num_batches_tracked`.
    Otherwise the error names each mismatch, and the model is as it was. Floats take the model's
    precision.

    >>> import deeplayer as dl
    >>> from deeplayer.interop.pytorch import load_state_dict
    >>> model = dl.Dense(2, 1) >> dl.ReLU()
    >>> load_state_dict({"fc.weight": [[1.0, 2.0]], "fc.bias": [0.5]}, model, ["fc"])
    >>> model([[1.0, 1.0]])
    array([[3.5]], dtype=float32)
    """
    entries, tensors = named_entries(model, names), read_state_dict(source)
    ignored = {ignore} if isinstance(ignore, str) else set(ignore)
    known = {start for name in entries | tensors for start in list_prefixes(name)}
    problems = [f"there is no {name!r} to ignore" for name in sorted(ignored - known)]
    entries = {
        name: entry for name, entry in entries.items() if ignored.isdisjoint(list_prefixes(name))
    }
    problems += [
        f"{name!r}, of shape {tensor.shape}, has no place in the model"
        for name, tensor in tensors.items()
        if name not in entries and ignored.isdisjoint(list_prefixes(name)) and not _is_counter(name)
    ]
    aliases = defaultdict(list)
    for name, entry in entries.items():
        aliases[id(entry.holder)].append(name)
    for tied in aliases.values():
        problems += _list_mismatches(entries[tied[0]], tied, tensors)
    if problems:
        raise StateDictError("the state dict does not fit the model, which is unchanged:", problems)
    # Copies first, since a mapping may hold the model's own arrays under other names.
    values = {
        name: tensors[name].astype(entry.holder.dtype, copy=isinstance(source, Mapping))
        for name, entry in entries.items()
        if name in tensors
    }
    for name, value in values.items():
        overwrite(entries[name].array, value)


def _is_counter(name: str) -> bool:
    return name.split(".")[-1] == COUNTER


def _list_mismatches(entry: Entry, tied: list[str], tensors: dict[str, Array]) -> Iterator[str]:
    """A tied array needs only one of its names: safetensors' `save_model` drops the others."""
    present, target = [name for name in tied if name in tensors], entry.holder
    if not present:
        yield f"{tied[0]!r} is missing: {entry}, of shape {target.shape}"
    if isinstance(target, np.ndarray) and not target.flags.writeable:
        yield f"{entry} is read-only"
    for name in present:
        tensor = tensors[name]
        if tensor.shape != target.shape:
            yield f"{name!r} has shape {tensor.shape}, but {entry} has {target.shape}"
        elif not fits(tensor, target.dtype):
            yield f"{name!r} holds {tensor.dtype} values unfit for {entry}, of {target.dtype}"
        elif name != present[0] and not np.array_equal(tensor, tensors[present[0]], equal_nan=True):
            yield f"{name!r} differs from {present[0]!r}, but the model ties them"


def fits(array: Array, dtype: DTypeLike) -> bool:
    """Whether conversion only rounds: nothing overflows, and integers are not taken for weights."""
    if (array.dtype.kind in "biu") != (np.dtype(dtype).kind in "biu"):
        return False
    if np.can_cast(array.dtype, dtype):
        return True
    with np.errstate(over="ignore"):
        converted = array.astype(dtype)
    if array.dtype.kind in "biu":
        return np.array_equal(converted, array)
    return np.array_equal(np.isinf(converted), np.isinf(array))
