"""Makes the checks for each kind of value that traced code can reach.

Library code is trusted to read only the attributes that its classes name, and to pass arrays to
kernels. `Walker` adds what user code names.
"""

from __future__ import annotations

import array
import datetime
import enum
import functools
import gc
import io
import logging
import numbers
import pathlib
import random
import re
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from types import (
    BuiltinFunctionType,
    FunctionType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np

from deeplayer.backend.devices import on_gpu
from deeplayer.backend.parameter import Parameter
from deeplayer.compiler.guards import checks
from deeplayer.compiler.guards.bytecode import is_library_module
from deeplayer.compiler.guards.classes import (
    AllNames,
    find_library_names,
    get_descriptor_functions,
    has_hidden_state,
)
from deeplayer.compiler.guards.errors import Origin, ReplayError
from deeplayer.compiler.ir.inputs import is_directly_readable
from deeplayer_protocols import Layer, Optimizer

# Comparing this much takes about as long as a small model's training step.
MAX_COMPARED_BYTES = 256 << 10
MAX_COMPARED_ITEMS = 10_000

SCALAR_TYPES = {type(None), bool, int, float, str, bytes, complex, range, slice, type(...)}
# Immutable values, and the world outside Python.
_IGNORED_TYPES = (
    *(numbers.Number, np.generic, np.dtype, np.ufunc, np.finfo, np.iinfo, str, enum.Enum),
    *(re.Pattern, pathlib.PurePath, datetime.date, datetime.timedelta, io.IOBase, logging.Logger),
)
_MUTABLE_CONTAINERS = (list, set, deque, bytearray, array.array, Mapping)
_MAKE_IT_AN_ATTRIBUTE = "make it an attribute of the layer"


class AccessPath(NamedTuple):
    """How a value was reached. `origin` is None if only library code reads it."""

    origin: Origin | None = None
    keys: frozenset[str] | None = None
    attribute: tuple[Any, str] | None = None
    """The layer or optimizer, and the attribute of it, that holds the value."""
    captures_weights: bool = True
    """False in a layer that passes the arrays of its parameters to plans as arguments."""


_LIBRARY_PATH = AccessPath()


class Visitor(ABC):
    """Without `includes_state`, parameters and optimizer state are left out."""

    def __init__(self, traces_attributes: bool, includes_state: bool) -> None:
        self.checks: list[checks.Check] = []
        self.live_attributes: dict[tuple[int, str], tuple[Any, Origin]] = {}
        """The holder and the origin of each attribute whose arrays are read as tracers."""
        self.reads_parameters = False
        self.refusal: tuple[Origin, ReplayError] | None = None
        self._traces_attributes, self._includes_state = traces_attributes, includes_state
        self._visited: dict[Any, Any] = {}
        self._library_names: dict[type, frozenset[str]] = {}
        self._pending: list[tuple[Any, AccessPath]] = []

    @abstractmethod
    def _add_object(self, holder: Any) -> None:
        """Note an object whose attributes user code may name."""

    @abstractmethod
    def _add_function(self, function: FunctionType) -> None:
        """Note a user function that may run."""

    def _drain(self) -> None:
        while self._pending:
            value, path = self._pending.pop()
            if type(value) in SCALAR_TYPES:
                continue
            attribute = path.attribute and (id(path.attribute[0]), path.attribute[1])
            key = id(value), path.origin is None, path.keys, attribute, path.captures_weights
            if key not in self._visited:
                self._visited[key] = value
                self._visit(value, path)

    def _add(self, check: checks.Check, path: AccessPath) -> None:
        self.checks.append(check)
        self._follow(check.snapshot.values(), path)

    def _follow(self, values: Iterable[Any], path: AccessPath) -> None:
        self._pending += [(value, path) for value in values if type(value) not in SCALAR_TYPES]

    def _refuse(self, origin: Origin | None, description: str, remedy: str) -> None:
        if origin is not None and self.refusal is None:
            problem = f"reads `{origin.name}`, {description}"
            self.refusal = origin, origin.create_error(problem, remedy)

    def _visit(self, value: Any, path: AccessPath) -> None:
        origin, cls = path.origin, type(value)
        if cls is FunctionType:
            self._visit_function(value, path)
        elif isinstance(value, Parameter):
            self._visit_parameter(value, path)
        elif checks.is_plan_owner(value):
            if origin is None and path.captures_weights:
                self._visit_owner(value)
            else:  # The path makes no difference, so one visit serves all.
                self._pending.append((value, _LIBRARY_PATH))
        elif isinstance(value, np.ndarray) or on_gpu(value):
            self._visit_array(value, path)
        elif isinstance(value, tuple | frozenset):
            is_rebuilt = cls is tuple or hasattr(cls, "_make")
            self._follow(
                value, path._replace(keys=None, attribute=(is_rebuilt and path.attribute) or None)
            )
            self._pending.append((cls, AccessPath(origin)))
        elif isinstance(value, _MUTABLE_CONTAINERS):
            self._visit_container(value, path)
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, ModuleType):
            self._visit_module(value, origin)
        elif isinstance(value, MethodType):
            self._follow([value.__func__, value.__self__], AccessPath(origin))
        elif isinstance(value, functools.partial):
            self._add(
                checks.Fields(value, ("func", "args", "keywords"), origin), AccessPath(origin)
            )
        elif isinstance(value, weakref.ref):
            self._pending.append((value(), AccessPath(origin)))
        elif isinstance(value, ContextVar):
            self.checks.append(checks.ContextValue(value))
        elif isinstance(value, _IGNORED_TYPES):
            return
        elif isinstance(value, BuiltinFunctionType | MethodWrapperType):
            if not isinstance(value.__self__, ModuleType):  # Such as `settings.get`.
                self._pending.append((value.__self__, AccessPath(origin)))
        elif isinstance(value, functools._lru_cache_wrapper):
            self._visit_cached_function(value, origin)
        elif hasattr(cls, "__get__") and is_library_module(cls.__module__):
            wrapped = [getattr(value, "__wrapped__", None), *get_descriptor_functions(value)]
            self._follow(wrapped, AccessPath(origin))
        else:
            self._visit_instance(value, origin)

    def _visit_function(self, function: FunctionType, path: AccessPath) -> None:
        if not is_library_module(function.__globals__.get("__name__")):
            self._add_function(function)
        elif attributes := vars(function):  # A decorator's wrapper, or a dispatcher.
            registry = attributes.get("registry", {})
            self._follow(
                [attributes.get("__wrapped__"), *registry.values()], AccessPath(path.origin)
            )
        else:
            cells = function.__closure__ or ()
            contents = [checks.Fields(cell, ["cell_contents"]).snapshot for cell in cells]
            self._follow(
                filter(callable, (v for each in contents for v in each.values())), _LIBRARY_PATH
            )

    def _visit_cached_function(self, function: Any, origin: Origin | None) -> None:
        """A cached result, such as a settings object, may be mutable, and has no name."""
        if is_library_module(function.__module__):
            return
        parts = [part for part in gc.get_referents(function) if part is not vars(function)]
        for cache in [part for part in parts if type(part) is dict]:
            self.checks.append(checks.Contents(cache))
            parts += cache.values()
        is_internal = (type(part) is dict or type(part).__module__ == "functools" for part in parts)
        self._follow(
            (p for p, skip in zip(parts, is_internal, strict=True) if not skip), AccessPath(origin)
        )

    def _visit_parameter(self, parameter: Parameter, path: AccessPath) -> None:
        self.reads_parameters |= path.origin is not None
        if self._includes_state:
            names = ("_trainable", "_array" if path.captures_weights else "_dtype")
            self.checks.append(checks.Attributes(parameter, names))

    def _visit_owner(self, owner: Any) -> None:
        """A layer, an optimizer, or an object that lists what is read in `_guarded_names`."""
        cls = type(owner)
        names = frozenset(getattr(owner, "_guarded_names", ()))
        if isinstance(owner, Layer | Optimizer):
            self._visit_class(cls)
            if names:
                self._add(checks.ClassAttributes(cls, names), _LIBRARY_PATH)
            names = names | self._library_names[cls] if names else self._library_names[cls]
        reads_state = self._includes_state and getattr(cls, "_has_traced_state", True)
        if isinstance(owner, Optimizer) and not reads_state:
            names -= {"state"}
        path = AccessPath(captures_weights=getattr(cls, "_captures_weights", True))
        self._add(checks.Attributes(owner, names), path)
        self._add_object(owner)

    def _visit_class(self, cls: type) -> None:
        if cls in self._library_names:
            return
        self._library_names[cls] = frozenset()
        if Layer in cls.__mro__ or Optimizer in cls.__mro__:
            self._library_names[cls] = find_library_names(cls)
            self._add(checks.ClassAttributes(cls, self._library_names[cls]), _LIBRARY_PATH)
        elif is_library_module(cls.__module__):
            return
        else:  # Python calls special methods without naming them.
            names = find_library_names(cls)
            self._add(
                checks.ClassAttributes(cls, {n for n in names if n[:2] == "__"}), _LIBRARY_PATH
            )
        self._add_object(cls)

    def _visit_module(self, module: ModuleType, origin: Origin | None) -> None:
        if module.__name__ in ("random", "numpy.random"):
            origin = origin and origin._replace(name=module.__name__.replace("numpy", "np"))
            self._pending.append(
                (module.seed if module is random else module.rand, AccessPath(origin))
            )
        elif origin is not None:
            self._add_object(module)

    def _visit_array(self, values: Any, path: AccessPath) -> None:
        origin, is_readable = path.origin, is_directly_readable(values)
        if origin is None and is_readable:
            return
        if origin and path.attribute and is_readable and self._traces_attributes:
            holder, name = path.attribute
            self.live_attributes[id(holder), name] = holder, origin
        elif on_gpu(values):
            self._refuse(origin, "an array on the GPU", _MAKE_IT_AN_ATTRIBUTE)
        elif values.nbytes <= MAX_COMPARED_BYTES:
            self.checks.append(checks.ArrayContents(values, origin=origin))
            if values.dtype == object:
                self._follow(values.flat, AccessPath(origin))
            if hasattr(values, "_mask"):  # Naming `np.ma` would import it during the first trace.
                self._add(checks.Attributes(values, ["_mask"], origin), AccessPath(origin))
        elif _is_writable(values):
            if origin is None or path.attribute is not None:
                self.checks.append(checks.ArrayContents(values, origin=origin))
            else:
                remedy = f"{_MAKE_IT_AN_ATTRIBUTE}, set its flags.writeable to False"
                self._refuse(origin, f"a writable array of {values.nbytes:,} bytes", remedy)

    def _visit_container(self, container: Any, path: AccessPath) -> None:
        origin, cls = path.origin, type(container)
        if cls is dict and path.keys is not None:
            self._add(checks.Items(container, path.keys, origin), path._replace(keys=None))
        elif origin is not None and path.attribute is None and len(container) > MAX_COMPARED_ITEMS:
            description = f"a {cls.__name__} of {len(container):,} items"
            self._refuse(origin, description, _MAKE_IT_AN_ATTRIBUTE)
        elif not cls.__module__.startswith("deeplayer"):  # Those are caches.
            attribute = path.attribute if cls in (list, dict) else None
            self._add(
                checks.Contents(container, None, origin),
                path._replace(keys=None, attribute=attribute),
            )
            if not is_library_module(cls.__module__):
                self._visit_class(cls)
                self._add_object(container)

    def _visit_instance(self, value: Any, origin: Origin | None) -> None:
        cls = type(value)
        generators = random.Random, np.random.RandomState, np.random.BitGenerator
        if isinstance(value, random.SystemRandom | Iterator):
            self._refuse(origin, f"an iterator ({cls.__name__})", "pass its items as inputs")
        elif isinstance(value, np.random.Generator):
            self._pending.append((value.bit_generator, AccessPath(origin)))
        elif isinstance(value, generators):
            self.checks += [checks.RandomState(value, origin=origin)] if origin else []
        elif has_hidden_state(value):
            if not callable(value) and cls.__module__ not in ("typing", "types"):
                description = f"a {cls.__module__}.{cls.__qualname__}, whose state is opaque"
                self._refuse(origin, description, "convert it to numbers or a NumPy array")
        elif origin is not None or not is_library_module(cls.__module__):
            # Library methods, such as those of a UserList, read attributes that no user code names.
            is_ours = cls.__module__.startswith("deeplayer.")
            names = AllNames() if is_ours else find_library_names(cls)
            if cls.__dictoffset__ and any(name in names for name in vars(value)):
                self._add(checks.Attributes(value, names, origin), AccessPath(origin))
            self._visit_class(cls)
            self._add_object(value)


def _is_writable(values: Any) -> bool:
    """Whether `values`, or an array that it is a view of, is writable."""
    return isinstance(values, np.ndarray) and (values.flags.writeable or _is_writable(values.base))
