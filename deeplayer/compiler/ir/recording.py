"""The context that decides what a call of a primitive does."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from deeplayer.backend.recording import RECORDING as RECORDING

# While a step is profiled: the name of the part being traced, and the list of timed programs.
type Label = tuple[str, list[Any]]
LABEL: ContextVar[Label | None] = ContextVar("label", default=None)


def is_tracing() -> bool:
    current = RECORDING.get()
    return current is not None and current.traces
