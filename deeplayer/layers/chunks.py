"""How a layer with state along time takes part in a call of a `StreamingModel`."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from deeplayer_protocols import LayerError


class Chunk:
    """One call. Each layer reads the state that it wrote in the call before, then writes a new one.

    States are paired by the order of the calls, so a layer that is used twice has two. A key-value
    cache needs room for `capacity` steps.
    """

    def __init__(self, states: Sequence[Any] | None, capacity: int) -> None:
        self._states, self.capacity = states, capacity
        self.new_states: list[Any] = []

    def read_state(self) -> Any:
        """None at the start of a stream."""
        if self._states is not None and len(self.new_states) >= len(self._states):
            raise LayerError("the model has changed since the previous chunk; call reset()")
        return None if self._states is None else self._states[len(self.new_states)]

    def write_state(self, state: Any) -> None:
        self.new_states.append(state)


CHUNK: ContextVar[Chunk | None] = ContextVar("chunk", default=None)
