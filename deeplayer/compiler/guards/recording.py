"""Watches one trace: what user code reads, and whether it has side effects."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from types import FrameType
from typing import Any, NoReturn

from deeplayer.backend import random
from deeplayer.backend.devices import is_array
from deeplayer.compiler.guards import checks
from deeplayer.compiler.guards.bytecode import is_library_module
from deeplayer.compiler.guards.errors import Origin, ReplayError
from deeplayer.compiler.guards.generator import Draws
from deeplayer.compiler.guards.guard import Guard
from deeplayer.compiler.guards.monitor import ENTROPY_CODES, monitor_calls
from deeplayer.compiler.guards.visitor import SCALAR_TYPES
from deeplayer.compiler.guards.walker import Walker
from deeplayer.compiler.ir.inputs import is_directly_readable
from deeplayer.compiler.ir.recording import is_tracing
from deeplayer.compiler.ir.structure import flatten_tree
from deeplayer.compiler.ir.tracer import Tracer
from deeplayer.compiler.ir.tracing import get_trace

_USE_GENERATOR = "draw from dl.generator()"

_is_strict = ContextVar("is_strict", default=False)
_current: ContextVar[Recording | None] = ContextVar("guard_recording", default=None)
# By the ids of their roots, the guards that reach no user code: those serve every shape.
_library_guards = weakref.WeakValueDictionary[tuple[int, ...], Guard]()


@contextmanager
def strict() -> Iterator[None]:
    """User code that runs in the block raises `ReplayError` if it cannot be replayed.

    Outside such a block, the traced function runs from Python instead.
    """
    token = _is_strict.set(True)
    try:
        yield
    except Exception:
        if (recording := _current.get()) is not None:
            recording.is_strict = True
        raise
    finally:
        _is_strict.reset(token)


class Recording:
    """With `traces_attributes`, user code gets tracers for a layer's array attributes."""

    def __init__(self, roots: Collection[Any], traces_attributes: bool) -> None:
        self._roots = [root for root in roots if type(root) not in SCALAR_TYPES]
        self._traces_attributes, self._key = traces_attributes, tuple(map(id, self._roots))
        guard = _library_guards.get(self._key)
        self._reused = guard if guard is not None and guard.holds() else None
        self.walker = Walker(() if self._reused else self._roots, traces_attributes)
        self.draws = Draws(functools.partial(_refuse_call, self.walker))
        self.traced_attributes: dict[tuple[int, str], Any] = {}
        self.is_strict = False
        """Whether the failure of the trace, if any, came from code under `strict`."""
        self._was_concurrent = False
        self._copies: list[checks.Check] = []

    def run[T](self, trace: Callable[[], T]) -> T:
        """`trace()`. Side effects of user code are undone, and raise `ReplayError`."""
        tokens = _current.set(self), random.DRAW_RECORDER.set(self.draws)
        try:
            with monitor_calls(self._on_start) if self.walker.functions else nullcontext():
                return trace()
        finally:
            _current.reset(tokens[0])
            random.DRAW_RECORDER.reset(tokens[1])
            self._undo_side_effects()
            self._raise_refusal(self.walker)  # User code may have caught it.

    def create_guard(self) -> Callable[[], bool] | None:
        walker = self.walker
        if self._was_concurrent:  # The trace may have read either value, so it serves only once.
            return False.__bool__
        if self._reused and self._reused.holds():
            return self._reused.holds
        # Library code may have created state, such as an optimizer's, which the plan now holds.
        if self._reused or any(check.find_changed_keys() for check in walker.checks):
            walker = Walker(self._roots, self._traces_attributes)
            for code, is_strict in self.walker.started.items():
                walker.start(code, is_strict)
            self._raise_refusal(walker)
        kept = [check for check in walker.checks if not isinstance(check, checks.RandomState)]
        if not kept:
            return None
        guard = Guard(kept, self._roots)
        if not walker.functions:
            _library_guards[self._key] = guard
        return guard.holds

    def _raise_refusal(self, walker: Walker) -> None:
        if walker.refusal is not None:
            self.is_strict = walker.refusal[0].is_strict
            raise walker.refusal[1]

    def trace_attribute(self, key: tuple[int, str], value: Any) -> Any:
        if key not in self.traced_attributes:
            self.traced_attributes[key] = self._trace_arrays(
                value, self.walker.live_attributes[key]
            )
        return self.traced_attributes[key]

    def _trace_arrays(self, value: Any, path: tuple[Any, Origin]) -> Any:
        if is_array(value):
            return get_trace().capture(value) if is_directly_readable(value) else value
        if type(value) is tuple or hasattr(type(value), "_make"):
            items = [self._trace_arrays(item, path) for item in value]
            return getattr(type(value), "_make", tuple)(items)
        if type(value) is list:
            copy: Any = [self._trace_arrays(item, path) for item in value]
        elif type(value) is dict:
            copy = {key: self._trace_arrays(item, path) for key, item in value.items()}
        else:
            return value
        self._copies.append(checks.Contents(copy, origin=path[1]))
        return copy

    def _on_start(self, frame: FrameType) -> None:
        code, walker = frame.f_code, self.walker
        if code in ENTROPY_CODES:
            caller = frame.f_back
            if caller and _is_user_frame(caller) and frame.f_locals.get("x") is None:
                _refuse_call(walker, "draws from an unseeded generator", _USE_GENERATOR)
        elif code in walker.functions and code not in walker.started:
            walker.start(code, _is_strict.get())
            self._raise_refusal(walker)
            for holder, _ in walker.live_attributes.values():
                cls: Any = type(holder)
                if cls.__getattribute__ is not _get_attribute:
                    cls.__getattribute__ = _get_attribute

    def _undo_side_effects(self) -> None:
        changes = []
        for check in (*self.walker.checks, *self._copies):
            for key in check.find_changed_keys() if check.origin is not None else ():
                origin = self.walker.find_writer(check, key)
                if origin is None:
                    self._was_concurrent = True
                elif not _is_cached_constant(check, key):
                    changes.append((check, key, origin))
        for check, key, _ in changes[::-1]:  # The earliest snapshot is restored last.
            check.restore(key)
        if changes and self.walker.refusal is None:
            check, _, origin = changes[0]
            self.walker.refusal = origin, _create_side_effect_error(check, origin)


def _create_side_effect_error(check: checks.Check, origin: Origin) -> ReplayError:
    if isinstance(check, checks.RandomState):
        return origin.create_error(f"draws from `{origin.name}`", _USE_GENERATOR)
    is_container = isinstance(check, checks.Contents | checks.ArrayContents)
    problem = f"{'modifies' if is_container else 'assigns to'} `{origin.name}`"
    return origin.create_error(problem, "return the value, or keep it in a Parameter")


def _refuse_call(walker: Walker, problem: str, remedy: str) -> NoReturn:
    """Raise the error for what the innermost line of user code is calling."""
    frame = sys._getframe()
    while not _is_user_frame(frame) and frame.f_back is not None:
        frame = frame.f_back
    code = frame.f_code
    origin = Origin(code.co_filename, frame.f_lineno, code.co_qualname, "", _is_strict.get())
    walker.refusal = origin, origin.create_error(problem, remedy)
    raise walker.refusal[1]


def _is_user_frame(frame: FrameType) -> bool:
    return not is_library_module(frame.f_globals.get("__name__"))


def _is_cached_constant(check: checks.Check, key: Any) -> bool:
    """Whether a `cached_property` stored a value that holds no tracer."""
    holder = check.holder
    return (
        isinstance(check, checks.Attributes)
        and isinstance(getattr(type(holder), key, None), functools.cached_property)
        and not any(isinstance(leaf, Tracer) for leaf in flatten_tree(vars(holder).get(key))[0])
    )


def _get_attribute(holder: Any, name: str) -> Any:
    """The `__getattribute__` of a class with live attributes. Only a trace sees a difference."""
    value, recording = object.__getattribute__(holder, name), _current.get()
    if recording is None or (id(holder), name) not in recording.walker.live_attributes:
        return value
    return recording.trace_attribute((id(holder), name), value) if is_tracing() else value
