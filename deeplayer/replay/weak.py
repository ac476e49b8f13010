"""An attribute that does not keep its value alive."""

from __future__ import annotations

import weakref
from typing import Any


class WeakAttribute:
    """For a step that its optimizer caches: a strong reference back would form a cycle, and the
    model's memory would wait for the garbage collector."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else vars(instance)[self._name]()

    def __set__(self, instance: Any, value: Any) -> None:
        vars(instance)[self._name] = weakref.ref(value)
