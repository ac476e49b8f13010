"""The processes that train together. By default that is this one alone."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self


class ProcessGroup:
    """One process, for which agreeing is nothing. `Ranks` is the same for several."""

    rank, size = 0, 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        pass

    def together(self) -> AbstractContextManager[None]:
        """A block with no communication inside. If it fails on one rank, it fails on all."""
        return nullcontext()

    def broadcast(self, value: Any) -> Any:
        """The first rank's `value`."""
        return value

    def gather(self, value: Any) -> list[Any]:
        """Each rank's `value`."""
        return [value]

    def copy_first(self, model: Any, optimizer: Any, local: Callable[[], Any]) -> None:
        """Give every rank the first one's state, but for the dict that `local` finds."""

    def require_same(self, source: Any) -> None:
        """Arrays are split among the ranks, so each must have been given all of them."""
