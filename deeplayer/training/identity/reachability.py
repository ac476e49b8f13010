"""Whether user code, such as a callback, can reach the memory of given arrays."""

from __future__ import annotations

import gc
import types
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Array
from deeplayer.backend.devices import on_gpu
from deeplayer.training.identity.code import is_library, list_used_names

_MAX_OBJECT_COUNT = 100_000


def may_reach_arrays(roots: Iterable[Any], arrays: Sequence[Array]) -> bool:
    """Follows attributes, items, closures and the globals that user functions name. A foreign array
    or more than `_MAX_OBJECT_COUNT` objects count as reaching `arrays`."""
    stack = list(roots)
    seen: dict[int, Any] = {}  # It holds the objects, so that no id is reused.
    while stack and len(seen) < _MAX_OBJECT_COUNT:
        value = stack.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, np.ndarray):
            if any(np.may_share_memory(value, array) for array in arrays):
                return True
        elif not hasattr(type(value), "__dlpack__"):
            stack += _list_references(value)
        elif not on_gpu(value):
            return True
    return bool(stack)


def _list_references(value: Any) -> list[Any]:
    if isinstance(value, types.FunctionType):
        scope = value.__globals__
        names = () if is_library(scope.get("__name__")) else list_used_names(value.__code__)
        own: list[Any] = [value.__closure__, value.__defaults__, value.__kwdefaults__]
        return own + [scope.get(name) for name in names]
    if isinstance(value, types.ModuleType):
        members = {} if is_library(value.__name__) else vars(value)
        return [member for name, member in members.items() if not name.startswith("__")]
    if isinstance(value, type) and is_library(value.__module__):
        return []
    return gc.get_referents(value)
