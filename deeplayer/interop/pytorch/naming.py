"""From a model's names to PyTorch's. One rule serves for loading and for saving."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence

from deeplayer.checkpoints.nodes import list_prefixes, replace_prefix
from deeplayer.interop.pytorch.entries import Entry, entries, is_recurrent
from deeplayer.interop.pytorch.errors import StateDictError
from deeplayer_protocols import Layer
from deeplayer_protocols.trees import dotted

type Names = Sequence[str] | Mapping[str, str] | Callable[[str], str] | None
"""How PyTorch names the model's arrays.

- `None`: as the model does. A `Chain` counts its stages as `nn.Sequential` does.
- A list: the module's name for each layer that has weights, in pipeline order.
- A mapping from the start of a dotted name to PyTorch's start. The longest that fits is used.
- A function from each of the model's names to PyTorch's.
"""


def named_entries(model: Layer, names: Names) -> dict[str, Entry]:
    """The model's entries by PyTorch's names."""
    found = entries(model)
    rename = names if callable(names) else _make_renamer(found, names)
    named: dict[str, Entry] = {}
    problems = []
    for entry in found:
        name = rename(entry.name)
        if not isinstance(name, str):
            problems.append(f"{entry} is named {name!r}, which is not a string")
            continue
        if is_recurrent(entry.layer):
            name = _name_stacked_layer(name, entry, named)
        if named.setdefault(name, entry).holder is not entry.holder:
            problems.append(f"{name!r} names both {named[name]} and {entry}")
    if problems:
        raise StateDictError("the names do not tell the model's arrays apart:", problems)
    return named


def _name_stacked_layer(name: str, entry: Entry, named: dict[str, Entry]) -> str:
    """Recurrent layers that are given one name are that module's layers 0, 1, 2..."""
    start, mark, end = name.rpartition("_l0")
    names = (f"{start}_l{depth}{end}" for depth in itertools.count())
    return next(n for n in names if named.get(n, entry).holder is entry.holder) if mark else name


def _make_renamer(
    found: list[Entry], names: Sequence[str] | Mapping[str, str] | None
) -> Callable[[str], str]:
    if names is None:
        return str
    if not isinstance(names, Mapping):
        return _by_list(found, names).__getitem__
    known = {start for entry in found for start in list_prefixes(entry.name)}
    if unused := [start for start in names if start and start not in known]:
        raise StateDictError(
            f"no name in the model starts with {', '.join(map(repr, unused))}. The mapping goes "
            f"from the model's names, like {[entry.name for entry in found[:3]]}, to PyTorch's"
        )
    return functools.partial(replace_prefix, replacements=names)


def _by_list(found: list[Entry], modules: Sequence[str]) -> dict[str, str]:
    if isinstance(modules, str):
        raise StateDictError(f"names is a list, a mapping or a function, not the text {modules!r}")
    paths = list(dict.fromkeys(entry.path for entry in found))
    if len(paths) != len(modules):
        raise StateDictError(
            f"{len(modules)} names are given for {len(paths)} layers with weights, "
            f"which are at the stages {paths}"
        )
    module_at = dict(zip(paths, modules, strict=True))
    return {entry.name: dotted(module_at[entry.path], entry.key) for entry in found}
