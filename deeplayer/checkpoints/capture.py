"""A model's state as JSON values and tensors."""

from __future__ import annotations

import collections
import enum
import fractions
import math
import pathlib
import random
from collections.abc import Callable
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Array
from deeplayer.backend.devices import is_array
from deeplayer.backend.models import walk
from deeplayer.backend.parameter import Parameter
from deeplayer.checkpoints.attributes import (
    built_in_name,
    class_name,
    get_attributes,
    held_by,
    is_code,
    is_value,
)
from deeplayer.checkpoints.file import CheckpointError
from deeplayer.checkpoints.tensors import is_storable, to_tensor
from deeplayer.layers.branches import Residual
from deeplayer_protocols import Combinator, Fork, Function, Layer, ties
from deeplayer_protocols.trees import dotted

Node = Any
"""A JSON value. An object has a `kind`; anything else stands for itself."""

SEQUENCES: dict[str, type] = {
    kind.__name__: kind for kind in (list, tuple, set, frozenset, collections.deque)
}
TEXTS: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "float": (float, float.__repr__, float),
    "complex": (complex, repr, complex),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "path": (pathlib.PurePath, str, pathlib.Path),
    "fraction": (fractions.Fraction, str, lambda s: fractions.Fraction(*map(int, s.split("/")))),
}
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
ARGUMENTS = {
    "deeplayer:Ragged": ("values", "lengths"),
    "deeplayer:SparseRows": ("rows", "values", "height"),
    "deeplayer:Vocabulary": ("words", "unknown"),
}
"""Built-in values that are stored as their constructor's arguments. Their inside may change."""


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state(False)


class Capture:
    """Describes a model. `tensors` may be views of its arrays, so use them before it moves.

    What cannot be stored is an error, or if `lenient`, passes for code.
    """

    def __init__(self, model: Any, *, lenient: bool = False) -> None:
        self.tensors: dict[str, Array] = {}
        self.names: dict[int, str] = {}
        """The name of each thing that has an identity, by `id`."""
        self.live: dict[str, Any] = {}
        self.slots: dict[str, tuple[Any, str, Any]] = {}
        """The owner, attribute and value behind each entry of the description's `state`."""
        self.owners: dict[str, list[Any]] = {}
        """The objects at each path: a layer, and then the wrappers around it."""
        self.model: dict[str, Any] = {"layers": {}, "forks": {}, "state": {}}
        self._lenient = lenient
        self._places: dict[int, str] = {}
        self._open: set[int] = set()
        self._code: list[tuple[str, Any]] = []
        if isinstance(model, dict | list | tuple):
            for name, part in model.items() if isinstance(model, dict) else enumerate(model):
                self._visit(part, str(name))
        else:
            self._visit(model, "")
        for name, code in self._code:
            held = [each for each in held_by(code) if isinstance(each, Parameter | Layer)]
            if any(isinstance(p, Parameter) and id(p) not in self.names for _, p in walk(held)):
                self._refuse(name, "is a function that holds weights of its own")

    def optimizer(self, optimizer: Any) -> Node:
        """Describe an optimizer of the model."""
        found = self._attributes(optimizer, "the optimizer")
        trains = None
        if isinstance(found.get("model"), Layer):
            leaves = [layer for _, layer in ties.walk(found.pop("model")) if not layer.children()]
            leaves = [layer for layer in leaves if not isinstance(layer, Function)]
            # Aliases, as in an RBM's default optimizer, are one layer: they share their `vars`.
            owners = (x for each in self.owners.values() for x in each if isinstance(x, Layer))
            paths = {id(vars(layer)): self._places[id(layer)] for layer in owners}
            if any(id(vars(layer)) not in paths for layer in leaves):
                raise CheckpointError("the optimizer was made for another model")
            trains = [paths[id(vars(layer))] for layer in leaves]
        self._places[id(optimizer)] = "optimizer:"
        state = {name: self.encode(value, f"optimizer:{name}") for name, value in found.items()}
        return {"class": built_in_name(type(optimizer)), "trains": trains, "state": state}

    def _visit(self, owner: Any, path: str) -> None:
        first = self._places.get(id(owner))
        self._places.setdefault(id(owner), path)
        children = owner.named_children() if isinstance(owner, Layer) else []
        for name, child in children:
            self._visit(child, dotted(path, name))
        if not children:
            tied = {} if first is None or isinstance(owner, Function) else {"tied": first}
            self.model["layers"][path] = {"class": built_in_name(type(owner)), **tied}
        if isinstance(owner, Fork | Combinator | Residual):
            self.model["forks"].setdefault(path, []).append(built_in_name(type(owner)))
        if first is not None:
            return
        self.owners.setdefault(path, []).append(owner)
        listed = {id(child) for _, child in children}
        for attribute, value in self._attributes(owner, path or "the model").items():
            parts = value if isinstance(value, tuple | list) else [value]
            if listed and parts and all(id(part) in listed for part in parts):
                continue  # Wrappers leave no trace, so a frozen model loads a live one's file.
            name = _make_unique_name(dotted(path, attribute), self.slots)
            self.slots[name] = owner, attribute, value
            self.model["state"][name] = self.encode(value, name)

    def _attributes(self, owner: Any, name: str) -> dict[str, Any]:
        found = get_attributes(owner)
        if found is None:
            raise CheckpointError(f"{name} is a {type(owner).__name__}, which cannot be stored")
        return found

    def encode(self, value: Any, name: str) -> Node:
        kind = type(value)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if isinstance(value, Layer) or id(value) in self._places:
            if id(value) not in self._places:
                self._visit(value, name)
            return {"kind": "layer", "path": self._places[id(value)]}
        if is_code(value):
            self._code.append((name, value))
            return {"kind": "code"}
        if isinstance(value, enum.Enum):
            return {"kind": "enum", "class": class_name(kind), "member": value.name}
        for label, (base, spell, _) in TEXTS.items():
            if isinstance(value, base) and not isinstance(value, np.generic):
                return {"kind": label, "text": spell(value)}
        if id(value) in self._open:
            return self._refuse(name, "contains itself")
        if id(value) in self.names:
            same = "parameter" if isinstance(value, Parameter) else "same"
            return {"kind": same, "name": self.names[id(value)]}
        name = _make_unique_name(name, self.live)
        self.live[name] = value
        if not isinstance(value, tuple | frozenset | np.generic):
            self.names[id(value)] = name
        if isinstance(value, (*SEQUENCES.values(), dict)) or is_value(kind):
            self._open.add(id(value))
        node = self._contents(value, name)
        self._open.discard(id(value))
        return node | {"name": name}

    def _contents(self, value: Any, name: str) -> Node:
        def encoded(pairs: Any) -> list[Node]:
            return [self.encode(part, f"{name}.{key}") for key, part in pairs]

        if isinstance(value, Parameter | np.generic) or is_array(value):
            array = value.value if isinstance(value, Parameter) else value
            if not is_storable(array):
                return self._refuse(name, f"is a {type(array).__name__} of dtype {array.dtype}")
            self.tensors[name], notes = to_tensor(array)
            if isinstance(value, Parameter) and value.table_columns:
                notes = {**notes, "columns": value.table_columns}
            plain = "array" if is_array(value) else "scalar"
            return {"kind": "parameter" if isinstance(value, Parameter) else plain, **notes}
        if isinstance(value, GENERATORS):
            family = next(base for base in GENERATORS if isinstance(value, base)).__name__
            state = self.encode(generator_state(value), f"{name}.state")
            return {"kind": "generator", "class": family, "state": state}
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            items = encoded(zip(value._fields, value, strict=True))
            return {"kind": "namedtuple", "class": class_name(type(value)), "items": items}
        if isinstance(value, dict) and not getattr(value, "__dict__", None):
            keys = [self.encode(key, f"{name}.key") for key in value]
            return {"kind": "dict", "keys": keys, "items": encoded(value.items())}
        if type(value) is list and len(value) > 8 and set(map(type, value)) == {float}:
            self.tensors[name] = np.array(value, "<f8")  # A history grows with every epoch.
            return {"kind": "floats"}
        if type(value) in SEQUENCES.values():
            limit = {"maxlen": value.maxlen} if hasattr(value, "maxlen") else {}
            return {"kind": type(value).__name__, "items": encoded(enumerate(value)), **limit}
        if isinstance(value, range | slice):
            items = encoded(enumerate((value.start, value.stop, value.step)))
            return {"kind": type(value).__name__, "items": items}
        if (known := class_name(type(value))) in ARGUMENTS:
            items = encoded((field, getattr(value, field)) for field in ARGUMENTS[known])
            return {"kind": "value", "class": known, "items": items}
        found = get_attributes(value)
        if found is None:
            return self._refuse(name, f"is a {type(value).__name__}")
        state = dict(zip(found, encoded(found.items()), strict=True))
        return {"kind": "object", "class": class_name(type(value)), "state": state}

    def _refuse(self, name: str, reason: str) -> Node:
        if self._lenient:
            return {"kind": "code"}
        raise CheckpointError(
            f"{name} {reason}, which cannot be stored. If it is no part of the state, "
            "leave it out in its owner's __getstate__"
        )


def _make_unique_name(name: str, taken: dict[str, Any]) -> str:
    unique, count = name, 1
    while unique in taken or unique == "__metadata__":
        count += 1
        unique = f"{name}#{count}"
    return unique
