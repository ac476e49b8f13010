"""Gives a plan its guard, or replaces the plan by Python where a replay could be wrong."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Collection, Sequence
from types import MethodType
from typing import Any

from deeplayer.compiler.guards.errors import ReplayError
from deeplayer.compiler.guards.generator import DrawingPlan
from deeplayer.compiler.guards.guard import Guard
from deeplayer.compiler.guards.recording import Recording
from deeplayer.compiler.guards.walker import Walker

ALWAYS_VALID: Callable[[], bool] = True.__bool__
"""The guard of a plan that depends on nothing but its arguments."""

# The names through which user code can find the size of an axis.
_SIZE_NAMES = {"shape", "size", "len", "__len__", "nbytes", "strides", "getattr", "attrgetter"}

_logger = logging.getLogger("deeplayer")


class PythonPlan:
    """Stands for a plan, and calls the function itself on every run."""

    guard: Callable[[], bool]
    runs_python = True
    nbytes = 4096  # About what its guard takes.

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def run(self, values: Sequence[Any], repeats: int = 1) -> Any:
        result = None
        for _ in range(repeats):
            result = self._function(*values)
        return result


def create_guarded_plan(
    create_plan: Callable[[], Any], roots: Collection[Any], fallback: Callable[..., Any]
) -> Any:
    """`create_plan()`, guarded on what its trace reads from `roots`, or a plan of `fallback`."""
    recording = Recording(roots, traces_attributes=True)
    try:
        try:
            plan = recording.run(create_plan)
        except Exception as first_error:
            if not recording.traced_attributes:
                raise
            # The code may need an attribute's values, as for a branch. Compare them instead.
            first, recording = recording, Recording(roots, traces_attributes=False)
            try:
                plan = recording.run(create_plan)
            except Exception:
                if not isinstance(first_error, ReplayError):
                    raise
                recording = first
                raise first_error from None
        guard = recording.create_guard()
    except Exception as error:
        # Python has the values of parameters and draws, which a trace lacks.
        needs_values = recording.walker.reads_parameters or recording.draws.generators
        if recording.is_strict or not (isinstance(error, ReplayError) or needs_values):
            raise
        _logger.info("Running from Python: %s", str(error))
        plan = PythonPlan(fallback)
        plan.guard = Guard(Walker(roots).checks).holds
        return plan
    if recording.draws.generators:
        plan = DrawingPlan(plan, recording.draws.generators)
    plan.guard = guard or ALWAYS_VALID
    plan.reads_sizes = any(_SIZE_NAMES.intersection(x.co_names) for x in recording.walker.started)
    return plan


def weaken_method[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """`function`, with no strong reference to its instance if it is a bound method."""
    if not isinstance(function, MethodType):
        return function
    unbound, reference = function.__func__, weakref.ref(function.__self__)

    def call(*arguments: P.args, **options: P.kwargs) -> Any:
        return unbound(reference(), *arguments, **options)

    return call


class Memo[T]:
    """The result of an object's method, computed again when a layer or a setting changes."""

    _guarded_names = ()

    def __init__(self, method: Callable[[], T]) -> None:
        self._compute = weaken_method(method)
        self._entry: tuple[Callable[[], bool], T] | None = None

    def get(self) -> T:
        entry = self._entry
        if entry is None or not entry[0]():
            result, walker = self._compute(), Walker([self._compute], includes_state=False)
            entry = self._entry = Guard(walker.checks).holds, result
        return entry[1]
