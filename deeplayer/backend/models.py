"""One walk over a model finds its parameters and everything else that it holds."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from deeplayer.backend.arrays import Array
from deeplayer.backend.devices import is_array, on_gpu, parse_device, to_device
from deeplayer.backend.parameter import Parameter
from deeplayer_protocols import Frozen, Layer, flatten, named_leaves, unflatten
from deeplayer_protocols.trees import dotted

_SCALAR_TYPES = frozenset({bool, int, float, str, type(None)})


def walk(model: object, *, skip_frozen: bool = False) -> Iterator[tuple[str, Any]]:
    """Each layer and `Parameter` in `model` with its dotted name, once, in pipeline order."""
    return _search("", model, set(), skip_frozen)


def _search(
    path: str, value: object, seen: set[int], skip_frozen: bool
) -> Iterator[tuple[str, Any]]:
    """`walk` over the leaves of `value`, without the parts whose ids are in `seen`."""
    is_part = isinstance(value, Parameter | Layer)
    leaves: Iterable[tuple[str, Any]] = [(path, value)] if is_part else named_leaves(value, path)
    for name, part in leaves:
        if id(part) in seen or not (is_part or isinstance(part, Parameter | Layer)):
            continue
        if skip_frozen and isinstance(part, Frozen):
            continue
        seen.add(id(part))
        yield name, part
        if isinstance(part, Parameter):
            continue
        for key, member in (*part.named_children(), *vars(part).items()):
            if type(member) in _SCALAR_TYPES or id(member) in seen:
                continue
            if type(member) is not tuple or not seen.issuperset(map(id, member)):
                yield from _search(dotted(name, key), member, seen, skip_frozen)


def parameters(model: object) -> dict[str, Array]:
    """The live array of each trainable `Parameter`, by dotted name, in order. Tied ones come once.

    Those of a frozen layer are omitted; `state` lists them.

    >>> import deeplayer as dl
    >>> list(dl.parameters(dl.Dense(4, 3) >> dl.ReLU() >> dl.Dense(3, 2, bias=False)))
    ['0.weight', '0.bias', '2.weight']
    """
    unfrozen = {id(part) for _, part in walk(model, skip_frozen=True)}
    return {
        name: part.value
        for name, part in walk(model)
        if isinstance(part, Parameter) and part.trainable and id(part) in unfrozen
    }


def state(model: object) -> dict[str, Array]:
    """Like `parameters`, with the frozen weights and the running statistics too."""
    return {name: p.value for name, p in walk(model) if isinstance(p, Parameter)}


def device_of_model(model: object) -> str:
    """The GPU's name if a parameter, or a layer's plain array, is there, and else the CPU's."""
    for _, part in walk(model) if "cupy" in sys.modules else ():
        if any(map(on_gpu, flatten(list(vars(part).values()))[0])):
            return "cuda"
    return "cpu"


def for_model[Model](data: Model, model: object) -> Model:
    """Host data, sent to the GPU if the model is there."""
    return to_device(data, "cuda") if device_of_model(model) == "cuda" else data


def to[Model](model: Model, *, device: str | None = None, dtype: DTypeLike | None = None) -> Model:
    """Convert a model in place, and return it: its parameters and its layers' plain arrays.

    `device` is "cpu" or "cuda". `dtype` applies to floats. An optimizer's state follows at its next
    step.

    >>> import deeplayer as dl
    >>> dl.to(dl.Dense(2, 2), dtype="float64").weight.dtype
    dtype('float64')
    """
    device = None if device is None else parse_device(device)
    real = None if dtype is None else np.dtype(dtype)
    if real is not None and real not in (np.float32, np.float64):
        raise ValueError(f"a model is float32 or float64, got {real}")
    converted: dict[int, tuple[Array, Array]] = {}  # So that shared arrays stay shared.

    def choose_dtype(old: np.dtype[Any]) -> np.dtype[Any]:
        return real if real is not None and old.kind == "f" else old

    def convert(leaf: Any) -> Any:
        if not is_array(leaf) or leaf.dtype.kind not in "biuf":
            return leaf
        if id(leaf) not in converted:
            moved = leaf if device is None else to_device(leaf, device)
            converted[id(leaf)] = leaf, moved.astype(choose_dtype(leaf.dtype), copy=False)
        return converted[id(leaf)][1]

    for _, part in list(walk(model)):
        if isinstance(part, Parameter):
            part.convert(choose_dtype(part.dtype), device)
            continue
        for name, attribute in list(vars(part).items()):
            if isinstance(attribute, Layer) and dataclasses.is_dataclass(attribute):
                continue
            leaves, structure = flatten(attribute)
            new = [convert(leaf) for leaf in leaves]
            if any(a is not b for a, b in zip(leaves, new, strict=True)):
                vars(part)[name] = unflatten(structure, new)
    return model
