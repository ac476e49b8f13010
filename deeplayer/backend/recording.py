"""The context that decides what a call of a primitive, or a read of a parameter, does."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

# A `Trace`, which records primitives, or a `Reference`, which runs them as plain NumPy. Both have
# `apply(primitive, arguments)`, `device` and `traces`. With None, each kernel runs its own plan.
RECORDING: ContextVar[Any] = ContextVar("recording", default=None)

# While it is a list, each `Parameter` whose value a trace reads is appended to it.
PARAMETERS_READ: ContextVar[list[Any] | None] = ContextVar("parameters_read", default=None)
