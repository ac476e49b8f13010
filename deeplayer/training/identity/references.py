"""Describing a function, class or object by its code and by the values that the code refers to."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import types
from collections.abc import Collection, Iterator
from typing import Any

from deeplayer.backend.parameter import Parameter
from deeplayer.checkpoints.attributes import get_attributes, is_built_in
from deeplayer.training.identity.code import compute_code_digest, is_library, list_used_names
from deeplayer.training.identity.digests import compute_digest, format_scalar, is_array_like
from deeplayer_protocols import Layer, Loss, Optimizer
from deeplayer_protocols.trees import dotted

type Entries = dict[str, Any]
"""By dotted name: a setting's text, `{"digest": ...}` for other values, or a `CodeDigest`."""

_MAX_DEPTH = 24
_MIN_CACHED_SIZE = 1000  # A larger array or container is digested once a run, not at each save.


class ReferenceWalker:
    """Collects `entries`. Of an object or dict that user code refers to, only the attributes and
    keys that the code mentions count, so `args.epochs` may change while a loss reads `args.beta`.

    The objects in `excluded_ids` are described elsewhere.
    """

    def __init__(self, excluded_ids: Collection[int], cache: dict[int, tuple[Any, str]]) -> None:
        self.entries: Entries = {}
        self._excluded_ids, self._cache, self._depth = excluded_ids, cache, 0
        self._visited: dict[tuple[int, frozenset[str]], tuple[str, Any]] = {}

    def visit(self, name: str, value: Any, used: frozenset[str], *, is_setting: bool) -> None:
        """Only a setting is stored as text. Any other value may be data, so it is digested."""
        text = format_scalar(value)
        if isinstance(value, tuple) and len(value) <= 4 and all(map(format_scalar, value)):
            text = f"({', '.join(str(format_scalar(part)) for part in value)})"
        if text is not None:
            self.entries[name] = text if is_setting else {"digest": compute_digest(value)}
            return
        if isinstance(value, Parameter | Optimizer) or id(value) in self._excluded_ids:
            return
        is_code = isinstance(value, type | types.FunctionType)
        first, _ = self._visited.setdefault(
            (id(value), frozenset() if is_code else used), (name, value)
        )
        if first != name:
            self.entries[name] = {"same": first}
        elif self._depth < _MAX_DEPTH:
            self._depth += 1
            self._visit_contents(name, value, used)
            self._depth -= 1

    def _visit_contents(self, name: str, value: Any, used: frozenset[str]) -> None:
        parts: dict[Any, Any] = {}
        if isinstance(value, type):
            parts, used = self._describe_class(name, value)
        elif isinstance(value, types.FunctionType):
            parts, used = self._describe_function(name, value)
        elif isinstance(value, types.MethodType):
            self.visit(name, value.__func__, used, is_setting=False)
            parts = {"self": value.__self__}
            used = _list_names_in([value.__func__])
        elif isinstance(value, functools.partial):
            self.entries[name] = f"a partial with {sorted(value.keywords)}"
            parts = {"func": value.func} | dict(enumerate(value.args)) | value.keywords
        elif isinstance(value, types.ModuleType):
            names = () if is_library(value.__name__) else sorted(used & vars(value).keys())
            parts = {each: vars(value)[each] for each in names}
        elif isinstance(value, dict) and not used.isdisjoint(value):
            parts = {key: value[key] for key in sorted(used.intersection(value))}
        elif is_array_like(value) or isinstance(value, dict | list | tuple | set | frozenset):
            parts = self._describe_collection(name, value)
        elif callable(value) and is_library(type(value).__module__) and hasattr(value, "__name__"):
            self.entries[name] = value.__name__  # A ufunc, or a function with a decorator.
            parts = {"wrapped": getattr(value, "__wrapped__", None)}
        else:
            self.visit(name, type(value), used, is_setting=False)
            used |= list_names_used_by(type(value))
            is_whole = is_built_in(type(value))
            parts = {
                key: part
                for key, part in (get_attributes(value) or getattr(value, "__dict__", {})).items()
                if key in used or (is_whole and key[0] != "_")
            }
        for key, part in parts.items():
            self.visit(dotted(name, str(key)), part, used, is_setting=False)

    def _describe_collection(self, name: str, value: Any) -> dict[Any, Any]:
        is_large = (
            math.prod(getattr(value, "shape", ())) if is_array_like(value) else len(value)
        ) >= _MIN_CACHED_SIZE
        if not is_large and isinstance(value, dict | list | tuple):
            parts = value if isinstance(value, dict) else dict(enumerate(value))
            if any(map(callable, parts.values())):
                self.entries[name] = f"{len(parts)} items"
                return parts
        _, digest = self._cache.get(id(value)) or (value, compute_digest(value))
        if is_large:
            self._cache[id(value)] = value, digest
        self.entries[name] = {"digest": digest}
        return {}

    def _describe_function(self, name: str, function: Any) -> tuple[dict[str, Any], frozenset[str]]:
        code, parts = function.__code__, {}
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The cell is still empty.
                parts[variable] = cell.cell_contents
        if not _is_user_function(function):
            is_public = function.__qualname__.isidentifier() and function.__name__[0] != "_"
            self.entries[name] = function.__name__ if is_public else "a library's function"
            return {key: part for key, part in parts.items() if callable(part)}, frozenset()
        self.entries[name], used = compute_code_digest(code), list_used_names(code)
        parts |= {
            key: function.__globals__[key] for key in sorted(used & function.__globals__.keys())
        }
        names = reversed(code.co_varnames[: code.co_argcount])
        parts |= zip(names, reversed(function.__defaults__ or ()), strict=False)
        return parts | (function.__kwdefaults__ or {}), used

    def _describe_class(self, name: str, kind: type) -> tuple[dict[str, Any], frozenset[str]]:
        base = next(each for each in kind.__mro__ if is_library(each.__module__))
        methods, used = dict(_list_user_methods(kind)), list_names_used_by(kind)
        overridden = sorted(each for each in methods if hasattr(base, each))
        self.entries[name] = base.__name__ + (f" with its own {overridden}" if overridden else "")
        constants = {
            key: member
            for each in reversed(kind.__mro__)
            for key, member in (() if is_library(each.__module__) else vars(each).items())
            if key in used and key[:2] != "__" and not isinstance(member, Layer)
        }
        return constants | methods, used


def list_names_used_by(kind: type) -> frozenset[str]:
    """The names that the user's methods of a class mention."""
    return _list_names_in([method for _, method in _list_user_methods(kind)])


def _list_names_in(functions: list[Any]) -> frozenset[str]:
    unwrapped = filter(_is_user_function, map(inspect.unwrap, functions))
    return frozenset().union(*(list_used_names(function.__code__) for function in unwrapped))


def _list_user_methods(kind: type) -> Iterator[tuple[str, Any]]:
    """A layer's or optimizer's `__init__` is left out: its effect shows in the attributes."""
    has_init = issubclass(kind, Loss) or not issubclass(kind, Layer | Optimizer)
    for base in reversed(kind.__mro__):
        for name, member in vars(base).items():
            if name[:2] == "__" and name != "__call__" and not (has_init and name == "__init__"):
                continue
            if isinstance(member, staticmethod | classmethod):
                member = member.__func__
            elif isinstance(member, property):
                member = member.fget
            is_method = isinstance(member, types.FunctionType) and not is_library(member.__module__)
            if is_method or isinstance(member, functools.partial):
                yield name, member


def _is_user_function(value: Any) -> bool:
    return isinstance(value, types.FunctionType) and not is_library(
        value.__globals__.get("__name__")
    )
