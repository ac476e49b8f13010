"""Why a function cannot be replayed, with the source line that is the cause."""

from __future__ import annotations

import linecache
from typing import NamedTuple

from deeplayer_protocols import LayerError

_RUN_IN_PYTHON = "or use a GraphLayer or a hand-written Layer, which run in Python on every call"


class ReplayError(LayerError):
    """Traced code does something that a replay could not repeat."""


class Origin(NamedTuple):
    """The line of user code that refers to a value, and the name that it uses."""

    filename: str
    line: int
    function: str
    name: str
    is_strict: bool

    def create_error(self, problem: str, remedy: str) -> ReplayError:
        source = linecache.getline(self.filename, self.line).strip()
        return ReplayError(
            f"{self.function} {problem}, so it cannot be replayed; {remedy}, {_RUN_IN_PYTHON}\n"
            f'  File "{self.filename}", line {self.line}\n    {source}'.rstrip()
        )
