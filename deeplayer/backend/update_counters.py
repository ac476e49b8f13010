"""Which live layers have been trained in this process. Recording it costs a step nothing."""

from __future__ import annotations

import weakref
from typing import Any

from deeplayer.backend.models import walk
from deeplayer_protocols import Layer

_counters: dict[int, list[Any]] = {}  # by id, since a layer need not be hashable


def register_update_counter(model: Layer, counter: Any) -> None:
    """Count the unfrozen layers of `model` as trained once the scalar `counter` is not 0."""
    for _, part in walk(model, skip_frozen=True):
        if isinstance(part, Layer) and not _has_updates(part):
            if id(part) not in _counters:
                weakref.finalize(part, _counters.pop, id(part))
            _counters.setdefault(id(part), []).append(counter)


def mark_trained(model: Layer) -> None:
    if not _has_updates(model):
        register_update_counter(model, 1)


def is_trained(model: Layer) -> bool:
    """Whether any unfrozen layer of `model` has been trained."""
    return any(_has_updates(part) for _, part in walk(model, skip_frozen=True))


def _has_updates(part: object) -> bool:
    return any(_counters.get(id(part), ()))
