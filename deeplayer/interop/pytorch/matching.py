"""Pairing a model's layers with a state dict's modules by shape, and by order where it is known.

The order of the keys is no evidence. safetensors sorts them, and PyTorch's own order is that in
which modules were made, not that in which they run. A number in a name may count either way: a
decoder often runs `dec2` before `dec1`.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import pairwise, permutations, product

from deeplayer.backend.arrays import Array, Shape
from deeplayer.interop.pytorch.entries import COUNTER, entries
from deeplayer.interop.pytorch.errors import StateDictError
from deeplayer.interop.pytorch.files import Source, read_state_dict
from deeplayer_protocols import Layer

type Shapes = dict[str, Shape]
_NUMBER = re.compile(r"\d{1,18}")


def match_names(model: Layer, source: Source) -> list[str]:
    """The `names` under which `source` holds the model's layers, found by shape and order.

    A layer is paired with the module that has its shapes. If several have, their names must differ
    in numbers alone. These give the order if they are indices (`blocks.2`, `blocks.10`), or if the
    shapes of other modules show that they count upwards. Anything less certain is an error.

    >>> import deeplayer as dl
    >>> from deeplayer.interop.pytorch import match_names, state_dict
    >>> model = dl.Dense(3, 3) >> dl.Dense(3, 3) >> dl.Dense(3, 1)
    >>> tensors = state_dict(model, ["fc2", "fc10", "fc11"])
    >>> match_names(model, dict(sorted(tensors.items())))
    ['fc2', 'fc10', 'fc11']
    """
    ours: dict[str, Shapes] = defaultdict(dict)
    for entry in entries(model):
        ours[entry.path][entry.key] = entry.holder.shape
    paths = _by_shapes(ours)
    modules = _by_shapes(_group_by_module(read_state_dict(source), ours.values()))
    paired: dict[str, str] = {}
    problems = []
    for shapes in paths | modules:
        own_paths = paths.get(shapes, [])
        module_names = sorted(modules.get(shapes, []), key=_parse_numbers)
        if len(own_paths) != len(module_names):
            problems.append(f"{shapes} fits the stages {own_paths}, but the modules {module_names}")
        elif len(set(map(_mask_numbers, module_names))) > 1:
            problems.append(
                f"nothing tells which of {module_names} is which of the stages {own_paths}"
            )
        else:
            paired |= zip(own_paths, module_names, strict=True)
    names = [paired[path] for path in ours if path in paired]
    if problems := problems or _find_order_conflict(names):
        raise StateDictError("shapes and order do not settle the names, so list them:", problems)
    if problems := _list_open_orders(list(modules.values()), names):
        raise StateDictError(
            f"shapes do not settle the order. If the modules run as numbered, pass names={names}:",
            problems,
        )
    return names


def _list_open_orders(groups: list[list[str]], names: list[str]) -> list[str]:
    """Neighbours of equal shapes whose order rests on a number that may count downwards."""
    position = {name: index for index, name in enumerate(names)}
    ordered = [sorted(group, key=position.__getitem__) for group in groups]
    ascending = {  # No pairing within the two groups could put `second` before `first`.
        _find_counter(first, second)
        for earlier, later in permutations(ordered, 2)
        if position[earlier[-1]] < position[later[0]]
        for first, second in product(earlier, later)
        if _mask_numbers(first) == _mask_numbers(second)
    }
    return [
        f"{first!r} and {second!r} have the same shapes, and either may run first"
        for group in ordered
        for first, second in pairwise(group)
        if (counter := _find_counter(first, second)) and counter not in ascending
    ]


def _find_counter(first: str, second: str) -> tuple[str, int] | None:
    """The pattern and the first dotted part in which two names differ. `None` for an index."""
    pairs = enumerate(zip(first.split("."), second.split("."), strict=True))
    index, part = next((index, one) for index, (one, other) in pairs if one != other)
    return None if part.isdecimal() else (_mask_numbers(first), index)


def _group_by_module(tensors: Mapping[str, Array], layers: Iterable[Shapes]) -> dict[str, Shapes]:
    # A key may have dots of its own, as attention's out_proj.weight has.
    keys = sorted({key for shapes in layers for key in shapes if "." in key}, key=len, reverse=True)
    modules: dict[str, Shapes] = defaultdict(dict)
    for name, tensor in tensors.items():
        key = next((key for key in keys if f".{name}".endswith(f".{key}")), name.split(".")[-1])
        if key != COUNTER:
            modules[name.removesuffix(key).removesuffix(".")][key] = tensor.shape
    return modules


def _by_shapes(layers: Mapping[str, Shapes]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name, shapes in layers.items():
        groups[str(dict(sorted(shapes.items())))].append(name)
    return groups


def _find_order_conflict(names: list[str]) -> list[str]:
    """Where the shapes show that the numbers do not count upwards, so that they give no order."""
    series = defaultdict(list)
    for name in names:
        series[_mask_numbers(name)].append(name)
    return [
        f"by their shapes {first!r} runs before {second!r}, against their numbers"
        for members in series.values()
        for first, second in pairwise(members)
        if _parse_numbers(first) >= _parse_numbers(second)
    ]


def _mask_numbers(name: str) -> str:
    return _NUMBER.sub("0", name)


def _parse_numbers(name: str) -> list[int]:
    return [int(number) for number in _NUMBER.findall(name)]
