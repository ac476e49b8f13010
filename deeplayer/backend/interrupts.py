"""Ctrl-C between steps, never inside one."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


class InterruptHold:
    """From `defer` to `deliver`, or as a context, Ctrl-C is pending. A second one acts at once."""

    def __init__(self, handler: Any) -> None:
        self.is_pending = False
        self._handler, self._is_deferring = handler, False

    def handle_signal(self, number: int, frame: FrameType | None) -> None:
        self.is_pending = self._is_deferring and not self.is_pending
        if not self.is_pending:
            self._handler(number, frame)

    def defer(self) -> None:
        self._is_deferring = True

    def deliver(self, *exception: object) -> None:
        self._is_deferring = False
        if self.is_pending:
            self.handle_signal(signal.SIGINT, None)

    __enter__, __exit__ = defer, deliver


@contextmanager
def intercept_interrupts() -> Iterator[InterruptHold]:
    """Route Ctrl-C through an `InterruptHold`. Only the main thread receives signals."""
    handler = signal.getsignal(signal.SIGINT)
    hold = InterruptHold(handler)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield hold
        return
    signal.signal(signal.SIGINT, hold.handle_signal)
    try:
        yield hold
    finally:
        signal.signal(signal.SIGINT, handler)
