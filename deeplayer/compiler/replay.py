"""`Replay`: a traced function of layers."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from deeplayer.backend.random import get_stream_index
from deeplayer.compiler.guards.errors import ReplayError
from deeplayer.compiler.ir.recording import is_tracing
from deeplayer.compiler.traced import Traced
from deeplayer_protocols import Layer, is_recomputing, is_replayable, is_training
from deeplayer_protocols.errors import brief


class Replay(Traced):
    """It has separate plans for each mode."""

    def context(self) -> Hashable:
        return is_training(), is_recomputing(), get_stream_index()

    def create_fallback(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function  # The layers' kernels have plans of their own.

    def bind(self, *arguments: Any) -> Callable[[], Any]:
        """A call on `arguments` that looks its plan up again only when the guard fails."""
        plan, values = self.plan(*arguments)

        def run() -> Any:
            nonlocal plan, values
            if not plan.guard():
                plan, values = self.plan(*arguments)
            return plan.run(values)

        return run


def require_replayable(*layers: Layer) -> None:
    """End the trace, so that Python runs the function, if one of `layers` has been overridden."""
    for layer in layers if is_tracing() else ():
        if not is_replayable(layer):
            raise ReplayError(f"{brief(layer)} has a method that is overridden or patched")
