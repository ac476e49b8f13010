"""Reports each user function that starts to run in the current context, with `sys.monitoring`."""

from __future__ import annotations

import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any

from deeplayer.compiler.guards.bytecode import is_library_module

# An unseeded generator, NumPy's too, starts from one of these.
ENTROPY_CODES = (
    random.SystemRandom.getrandbits.__code__,
    random.SystemRandom.random.__code__,
    random.Random.__init__.__code__,
)

_listener: ContextVar[Callable[[FrameType], None] | None] = ContextVar("listener", default=None)
_lock = threading.Lock()
_tool_id, _listener_count = 0, 0


@contextmanager
def monitor_calls(listener: Callable[[FrameType], None]) -> Iterator[None]:
    """Call `listener(frame)` before a user function, or one of `ENTROPY_CODES`, runs."""
    token = _listener.set(listener)
    _count_listener(1)
    try:
        yield
    finally:
        _count_listener(-1)
        _listener.reset(token)


def _count_listener(change: int) -> None:
    """Events are global to the interpreter, so they are on while any thread listens."""
    global _tool_id, _listener_count
    monitoring, event = sys.monitoring, sys.monitoring.events.PY_START
    with _lock:
        if not _listener_count:
            # Debuggers, coverage tools and profilers have reserved 0, 1 and 2.
            _tool_id = next(i for i in (4, 3, 5, 2, 1, 0) if monitoring.get_tool(i) is None)
            monitoring.use_tool_id(_tool_id, "deeplayer")
            monitoring.register_callback(_tool_id, event, _on_start)
            monitoring.set_events(_tool_id, event)
        _listener_count += change
        if not _listener_count:
            monitoring.set_events(_tool_id, 0)
            monitoring.free_tool_id(_tool_id)


def _on_start(code: CodeType, _offset: int) -> Any:
    frame = sys._getframe(1)
    if is_library_module(frame.f_globals.get("__name__")) and code not in ENTROPY_CODES:
        return sys.monitoring.DISABLE
    if (listener := _listener.get()) is not None:
        listener(frame)
    return None
