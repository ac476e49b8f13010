"""From the nodes of a description back to values."""

from __future__ import annotations

import collections
import copy
import enum
import functools
import random
import reprlib
from collections.abc import Callable
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Array
from deeplayer.backend.devices import is_array, move_to_same_device, on_gpu
from deeplayer.backend.parameter import Parameter
from deeplayer.checkpoints import attributes
from deeplayer.checkpoints.capture import ARGUMENTS, GENERATORS, SEQUENCES, TEXTS, Capture, Node
from deeplayer.checkpoints.tensors import from_tensor, transfer
from deeplayer.compiler.ir.inputs import is_writable
from deeplayer_protocols import Layer
from deeplayer_protocols.trees import outline

ABSENT: Any = type("Absent", (), {})()
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


class Decoder:
    """Turns nodes into values, guided by the values that they will replace.

    It changes nothing: `writes` collects what is to be done in place, and `problems` what does not
    fit. A value that is already right comes back as the same object.
    """

    def __init__(self, present: Capture, tensors: dict[str, Array]) -> None:
        self.problems: list[str] = []
        self.writes: list[Callable[[], object]] = []
        self.filled: set[int] = set()
        self.assignments: list[tuple[Array, Array]] = []
        """The stored tensor and the live array of each parameter."""
        self.fixed_shapes = False
        """Whether a plain array may be replaced only by one of its shape."""
        self._present, self._tensors = present, tensors
        self._made: dict[str, Any] = {}
        arrays = [v.value if isinstance(v, Parameter) else v for v in present.live.values()]
        self._sharers = collections.Counter(_get_base_id(a) for a in arrays if is_array(a))

    def decode(self, node: Node, old: Any, name: str) -> Any:
        kind = node["kind"] if isinstance(node, dict) else "plain"
        if kind == "code":
            return old if old is not ABSENT and old is not None else self.differ(name, "code", old)
        if kind == "layer":
            there = self._present.owners.get(node["path"], [old])
            layer = old if any(each is old for each in there) else there[-1]
            return self.differ(name, "a layer", old) if layer is ABSENT else layer
        if kind == "parameter":
            return self._parameter(node, old, name)
        if isinstance(old, Parameter | Layer):
            return self.differ(name, reprlib.repr(node) if kind == "plain" else kind, old)
        if kind == "plain":
            return old if type(old) is type(node) and repr(old) == repr(node) else node
        if kind == "same":
            return self._made[node["name"]]
        if kind in TEXTS:
            return TEXTS[kind][2](node["text"])
        if kind == "enum":
            found = self._class(node, old, name)
            return (
                old if found is None else vars(enum.EnumType)["__getitem__"](found, node["member"])
            )
        build = self._BUILDERS.get(kind, Decoder._sequence)
        made = self._made[node["name"]] = build(self, node, old, name)
        return made

    def changes(self, state: dict[str, Node], old: dict[str, Any], prefix: str) -> dict[str, Any]:
        """The attributes that must be set, to turn `old` into `state`."""
        new = {n: self.decode(node, old.get(n, ABSENT), prefix + n) for n, node in state.items()}
        return {name: value for name, value in new.items() if value is not old.get(name, ABSENT)}

    def differ(self, name: str, stored: str, old: Any) -> Any:
        shown = repr(old) if isinstance(old, Parameter | int | str | tuple) else outline(old)
        has = "nothing" if old is ABSENT else shown[:100]
        self.problems.append(f"{name}: the file has {stored}, the model has {has}")
        return old

    def _parameter(self, node: Node, old: Any, name: str) -> Any:
        tensor = self._tensors[node["name"]]
        if "dtype" in node:
            tensor = from_tensor(tensor, node)
        stored = f"shape {tensor.shape} of {tensor.dtype}"
        if not isinstance(old, Parameter):
            return self.differ(name, f"a parameter with {stored}", old)
        first = self._present.names.get(id(old))
        if first != node["name"]:
            self.problems.append(
                f"{name}: the ties differ; it is {node['name']} in the file, {first} in the model"
            )
        elif id(old) not in self.filled:
            if (old.shape, old.dtype) != (tensor.shape, tensor.dtype):
                self.problems.append(
                    f"{name}: the file has {stored}, the model has shape {old.shape} of {old.dtype}"
                )
            self.assignments.append((tensor, old.value))
            columns = {key: list(map(str, names)) for key, names in node.get("columns", {}).items()}
            self.writes.append(lambda: setattr(old, "table_columns", columns or None))
        self.filled.add(id(old))
        return old

    def _array(self, node: Node, old: Any, name: str) -> Any:
        new = from_tensor(self._tensors[node["name"]], node)
        if node["kind"] == "scalar":
            return new[()]
        if not is_array(old):
            return new
        if old.shape != new.shape and self.fixed_shapes and old.size and new.size:
            self.problems.append(
                f"{name}: the file has shape {new.shape}, the model has shape {old.shape}"
            )
        if (old.shape, old.dtype) != (new.shape, new.dtype) or not self._claim(old):
            return move_to_same_device(new, old)
        # The array may be one that the user passed in, so only views of each other are written.
        if self._sharers[_get_base_id(old)] > 1 and is_writable(old):
            self.writes.append(functools.partial(transfer, new, old))
            return old
        return old if transfer(old).tobytes() == new.tobytes() else move_to_same_device(new, old)

    def _sequence(self, node: Node, old: Any, name: str) -> Any:
        kind, items = node["kind"], node["items"]
        parts = list(old) if isinstance(old, list | tuple | collections.deque) else []
        if self.fixed_shapes and len(parts) != len(items) and attributes.holds(parts, np.ndarray):
            return self.differ(name, f"a {kind} of {len(items)}", old)
        padded = parts + [ABSENT] * (len(items) - len(parts))
        new = [self.decode(item, padded[i], f"{name}.{i}") for i, item in enumerate(items)]
        if kind in ("range", "slice"):
            return range(*new) if kind == "range" else slice(*new)
        found: Any = self._class(node, old, name) if kind == "namedtuple" else SEQUENCES[kind]
        same = type(old) is found and len(old) == len(new) and _are_identical(new, parts)
        if found is None or (same and (isinstance(old, tuple) or self._claim(old))):
            return old
        if kind == "namedtuple":
            return found._make(new)
        return found(new, node["maxlen"]) if kind == "deque" else found(new)

    def _floats(self, node: Node, old: Any, name: str) -> Any:
        items = self._tensors[node["name"]].tolist()
        return self._sequence({"kind": "list", "items": items}, old, name)

    def _dict(self, node: Node, old: Any, name: str) -> Any:
        known = old if isinstance(old, dict) else {}
        keys = [self.decode(key, ABSENT, name) for key in node["keys"]]
        if self.fixed_shapes:
            for key in known.keys() - set(keys):
                if attributes.holds(known[key], np.ndarray):
                    self.differ(f"{name}.{key}", "nothing", known[key])
        new = copy.copy(known)  # It may be a defaultdict.
        new.clear()
        for key, item in zip(keys, node["items"], strict=True):
            new[key] = self.decode(item, known.get(key, ABSENT), f"{name}.{key}")
        same = (
            known is old
            and list(new) == list(known)
            and _are_identical([*new.values()], [*known.values()])
        )
        return old if same and self._claim(old) else new

    def _generator(self, node: Node, old: Any, name: str) -> Any:
        state = self.decode(node["state"], ABSENT, name)
        family = {kind.__name__: kind for kind in GENERATORS}[node["class"]]
        new: Any = random.Random()
        if family is not random.Random:
            algorithm = _BIT_GENERATORS[_BIT_GENERATORS.index(state["bit_generator"])]
            new = family(getattr(np.random, algorithm)())
        _set_generator(new, state)
        if not isinstance(old, family) or str(old).split(" at ")[0] != str(new).split(" at ")[0]:
            return new
        if not self._claim(old):
            return new
        self.writes.append(functools.partial(_set_generator, old, state))
        return old

    def _value(self, node: Node, old: Any, name: str) -> Any:
        fields, kind = ARGUMENTS[node["class"]], self._class(node, ABSENT, name)
        items = zip(fields, node["items"], strict=False)
        arguments = [self.decode(item, ABSENT, f"{name}.{field}") for field, item in items]
        if node["class"] == "deeplayer:Vocabulary" and len(arguments) == 1:
            arguments += arguments[0][:1]  # In version 1, the unknown word is the first.
        return kind(*arguments)

    def _object(self, node: Node, old: Any, name: str) -> Any:
        kind = self._class(node, old, name)
        if kind is None:
            return old
        known = attributes.get_attributes(old) if type(old) is kind else None
        if known is not None and not attributes.is_value(kind) and self._claim(old):
            self._made[node["name"]] = old
            if changes := self.changes(node["state"], known, f"{name}."):
                self.writes.append(functools.partial(attributes.set_attributes, old, changes))
            return old
        if known is not None:
            new = self._made[node["name"]] = copy.copy(old)
            changes = self.changes(node["state"], known, f"{name}.")
            attributes.set_attributes(new, changes)
            return new if changes else old
        if hasattr(kind, "__setstate__") and not attributes.is_value(kind):
            return self.differ(name, f"a {kind.__name__}", old)
        new = self._made[node["name"]] = (
            kind() if kind.__module__ == "types" else object.__new__(kind)
        )
        for attribute, value in self.changes(node["state"], {}, f"{name}.").items():
            object.__setattr__(new, attribute, value)
        return new

    def _class(self, node: Node, old: Any, name: str) -> Any:
        """The old value's class if it has the stored name, wherever it is defined now."""
        if type(old).__name__ == node["class"].replace(":", ".").rpartition(".")[2]:
            return type(old)
        found = attributes.find_class(node["class"])
        if found is None:
            self.differ(name, f"a {node['class']}, which is not an imported class of data", old)
        return found

    def _claim(self, old: Any) -> bool:
        """Whether `old` is still free. Distinct nodes of the file must stay distinct."""
        free = id(old) not in self.filled
        self.filled.add(id(old))
        return free

    _BUILDERS: dict[str, Callable[[Decoder, Node, Any, str], Any]] = {  # noqa: RUF012
        "array": _array,
        "scalar": _array,
        "dict": _dict,
        "floats": _floats,
        "generator": _generator,
        "object": _object,
        "value": _value,
    }


def _are_identical(new: list[Any], old: list[Any]) -> bool:
    return len(new) == len(old) and all(a is b for a, b in zip(new, old, strict=True))


def _get_base_id(array: Any) -> int:
    if on_gpu(array):
        return int(array.data.mem.ptr)
    return id(array if array.base is None else array.base)


def _set_generator(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
