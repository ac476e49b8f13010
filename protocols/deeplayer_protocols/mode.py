"""The modes of a forward pass. Each thread and each asynchronous task has its own."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar, Token

_training = ContextVar("training", default=False)
_recomputing = ContextVar("recomputing", default=False)

is_training: Callable[[], bool] = _training.get
"""Whether dropout and batch statistics are active."""

is_recomputing: Callable[[], bool] = _recomputing.get
"""Whether this forward pass repeats an earlier one, and so must not update running statistics."""


class _Switch:
    # A class, since a generator-based context manager costs three times as much on each step.
    __slots__ = ("enabled", "tokens", "variable")

    def __init__(self, variable: ContextVar[bool], enabled: bool) -> None:
        self.variable = variable
        self.enabled = enabled
        self.tokens: list[Token[bool]] = []

    def __enter__(self) -> None:
        self.tokens.append(self.variable.set(self.enabled))

    def __exit__(self, *exception: object) -> None:
        self.variable.reset(self.tokens.pop())


def training(enabled: bool = True) -> AbstractContextManager[None, None]:
    """Turn dropout and batch statistics on (or off) inside a `with` block.

    >>> import deeplayer as dl
    >>> with dl.training():
    ...     dl.is_training()
    True
    """
    return _Switch(_training, bool(enabled))


def recomputing(enabled: bool = True) -> AbstractContextManager[None, None]:
    """Mark the forward passes inside a `with` block as repeats of earlier ones."""
    return _Switch(_recomputing, bool(enabled))
