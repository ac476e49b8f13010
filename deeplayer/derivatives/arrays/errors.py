"""Errors for code that cannot be traced, with the user's line and the remedy."""

from __future__ import annotations

import os
import traceback
from pathlib import Path

import numpy as np

import deeplayer_protocols
from deeplayer_protocols import LayerError

USE_GRAPH_LAYER = "or use a deeplayer.graph.GraphLayer, which runs anew on each call"

_LIBRARY_DIRECTORIES = tuple(
    f"{directory}{os.sep}"
    for directory in (
        Path(__file__).parents[2],
        Path(deeplayer_protocols.__file__).parent,
        Path(np.__file__).parent,
    )
)


class TracingError(LayerError, TypeError):
    """Traced code does something that has no traced form, such as a branch on a value."""


def make_tracing_error(problem: str, remedy: str) -> TracingError:
    """An error that quotes the innermost line of the call stack outside the library."""
    frames = traceback.extract_stack()
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARY_DIRECTORIES)]
    location = "".join(
        f'\n  File "{frame.filename}", line {frame.lineno}\n    {frame.line}' for frame in own[-1:]
    )
    return TracingError(f"{problem}; {remedy}{location}")


def make_unsupported_error(name: str) -> TracingError:
    return make_tracing_error(
        f"{name} has no traced form",
        "compose it from the supported NumPy, or call a hand-written Layer that computes it",
    )
