"""The plans of the transforms of one function, which are freed with that function."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from deeplayer.compiler.ir.recording import is_tracing
from deeplayer.compiler.replay import Replay
from deeplayer_protocols import Layer

type Function = Callable[..., Any]

_ATTRIBUTE = "_deeplayer_plans"
_by_owner: dict[tuple[int, Any], _FunctionPlans] = {}


class _FunctionPlans:
    """`target` is the function, or a weak reference to it."""

    _guarded_names = ("target",)

    def __init__(self, target: Any, identity: Any = None) -> None:
        self.target, self.identity, self.run = target, identity, Replay(self._run)

    def _run(self, transform: Function, *arguments: Any) -> Any:
        is_weak = isinstance(self.target, weakref.ref)
        return transform(self.target() if is_weak else self.target, *arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _FunctionPlans, (None,)


def run_transform(transform: Function, function: Function, *arguments: Any) -> Any:
    """`transform(function, *arguments)`, replayed unless a trace is active."""
    if is_tracing():
        return transform(function, *arguments)
    plans = _find_plans(function)  # This reference keeps plans that are not cached for the call.
    return plans.run(transform, *arguments)


def _find_plans(function: Function) -> _FunctionPlans:
    """Those of a function, a layer or a layer's method last between calls."""
    if type(function) is FunctionType:
        identity = (
            id(function),
            function.__code__,
            id(function.__defaults__),
            id(function.__kwdefaults__),
        )
        plans: _FunctionPlans | None = vars(function).get(_ATTRIBUTE)
        if plans is None or plans.identity != identity:
            plans = vars(function)[_ATTRIBUTE] = _FunctionPlans(_copy_function(function), identity)
        return plans
    is_method = isinstance(function, MethodType)
    owner = getattr(function, "__self__", None) if is_method else function
    key = id(owner), getattr(function, "__func__", None) if is_method else None
    if key not in _by_owner:
        if isinstance(owner, Layer):
            reference: Any = weakref.WeakMethod if is_method else weakref.ref
            _by_owner[key] = _FunctionPlans(reference(function, lambda _: _by_owner.pop(key, None)))
        elif type(function).__module__ == "numpy":
            _by_owner[key] = _FunctionPlans(function)
    return _by_owner.get(key) or _FunctionPlans(function)


def _copy_function(function: FunctionType) -> FunctionType:
    """It shares the variables of `function`. Plans that held the original would form a cycle."""
    parts = function.__code__, function.__globals__, None, function.__defaults__
    copy = FunctionType(*parts, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
