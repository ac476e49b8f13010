"""Which attributes of an object are its state, and how they are set."""

from __future__ import annotations

import copyreg
import dataclasses
import functools
import inspect
import logging
import sys
import types
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Bundle
from deeplayer.backend.devices import on_gpu
from deeplayer.backend.parameter import Parameter
from deeplayer.optimizers.rule import Rule
from deeplayer_protocols import Layer, flatten
from deeplayer_protocols.describe import get_signature

_CODE = (type, types.ModuleType, functools.partial, np.ufunc, np.dtype, logging.Logger)
_DERIVED = ("input_width", "output_width", "_names")
_NEW = vars(copyreg)["__newobj__"]


def is_code(value: Any) -> bool:
    """Whether `value` belongs to the program, which builds it again, and not to the state."""
    return isinstance(value, _CODE) or inspect.isroutine(value)


def held_by(code: Any) -> list[Any]:
    """What a closure, a bound method or a partial function carries."""
    if isinstance(code, functools.partial):
        return [*held_by(code.func), *flatten((code.args, code.keywords))[0]]
    if inspect.isfunction(code):
        return flatten((inspect.getclosurevars(code).nonlocals, code.__defaults__))[0]
    return [code.__self__] if inspect.ismethod(code) else []


def is_value(kind: type) -> bool:
    """Whether an instance stands for its contents, and so is replaced and never written into."""
    conforms = hasattr(kind, "move") or hasattr(kind, "__add__") or issubclass(kind, Bundle)
    return conforms or dataclasses.is_dataclass(kind)


def is_built_in(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in ("deeplayer", "deeplayer_protocols")


def built_in_name(kind: type) -> str:
    """The concrete built-in class that `kind` is or extends. Users may rename theirs."""
    for base in kind.__mro__:
        if is_built_in(base) and base.__name__[0] != "_" and not inspect.isabstract(base):
            return base.__name__
    return ""


def holds(value: Any, kinds: Any) -> bool:
    """Whether a leaf is of one of the `kinds`. An array on the GPU counts as NumPy's."""
    return any(issubclass(np.ndarray if on_gpu(x) else type(x), kinds) for x in flatten(value)[0])


def get_attributes(owner: Any) -> dict[str, Any] | None:
    """The state by name, following `__getstate__`, or `None` if some of it is hidden."""
    if type(owner) is types.SimpleNamespace:
        return dict(vars(owner))
    try:
        make, arguments, state, *items = owner.__reduce_ex__(2)
    except (TypeError, ValueError, RuntimeError, NotImplementedError):
        return None
    if make is not _NEW or len(arguments) != 1 or any(items) or type(owner) is object:
        return None
    if dataclasses.is_dataclass(owner) and isinstance(state, list):  # frozen, with slots
        return {field.name: getattr(owner, field.name) for field in dataclasses.fields(owner)}
    if isinstance(state, tuple) and not hasattr(owner, "__setstate__"):  # with slots
        state = (state[0] or {}) | state[1]
    if not isinstance(state, dict | None):
        return None
    found = {name: value for name, value in (state or {}).items() if name != "__orig_class__"}
    if isinstance(owner, Rule):
        # Its own private arrays are derived from the rest, and a schedule is a pure function.
        own = is_built_in(type(owner))
        skipped = ("_lr", "_rates", "schedule")
        kept = {n: v for n, v in found.items() if n not in skipped and not (own and n[0] == "_")}
        return kept | {"lr": owner.lr}
    if isinstance(owner, Layer) and built_in_name(type(owner)):
        # Nothing that a built-in class works out for itself, so a later release may change that.
        own = is_built_in(type(owner))
        return {n: v for n, v in found.items() if n not in _DERIVED and not (own and n[0] == "_")}
    return found


def set_attributes(owner: Any, changes: dict[str, Any]) -> None:
    if isinstance(owner, Rule):
        for name, value in changes.items():
            setattr(owner, name, value)
    elif hasattr(owner, "__setstate__") and not hasattr(type(owner), "__slots__"):
        owner.__setstate__(owner.__getstate__() | changes)
    else:
        for name, value in changes.items():
            object.__setattr__(owner, name, value)


def class_name(kind: type) -> str:
    """`module:name`. A built-in class goes by its public name, so that its file may move."""
    module = kind.__module__
    if is_built_in(kind):
        public = "deeplayer", ".".join(module.split(".")[:2]), module
        module = next(
            (m for m in public if getattr(sys.modules[m], kind.__name__, None) is kind), module
        )
    return f"{module}:{kind.__qualname__}"


def find_class(name: str) -> type | None:
    """A class of plain data that the program has imported. A file never imports or calls code."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if not isinstance(found, type) or found is types.SimpleNamespace:
        return found if isinstance(found, type) else None
    acts = hasattr(found, "__del__") or issubclass(found, Layer | Parameter)
    standard = found.__module__.partition(".")[0] in sys.stdlib_module_names
    return None if acts or standard else found


@functools.cache
def get_arguments(kind: Any) -> frozenset[str]:
    return frozenset(get_signature(kind.__init__).parameters)
