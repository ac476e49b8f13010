"""Wraps the methods of a replayable layer, so that a direct call acts as a call in a pipeline.

An error from a kernel names the layer. The caller may write into the result: it shares no memory
with the arguments or the auxiliary data.
"""

from collections.abc import Callable
from functools import wraps
from types import FunctionType, MethodType
from typing import Any, cast

from . import calls, hooks
from .errors import locate

Method = Callable[..., Any]


def wrap_methods(cls: type) -> None:
    for name in ("apply", "aux_data", "adjustment", "backprop", "parameter_adjustment", "move"):
        if isinstance(method := vars(cls).get(name), FunctionType):
            setattr(cls, name, _wrap_method(method, name))
    if isinstance(method := vars(cls).get("inspectable_apply"), FunctionType):
        cls.inspectable_apply = _wrap_forward(method)  # type: ignore[attr-defined]


def fuse_pass[F: Method](method: F) -> F:
    """Let the engine run this pass of a composite as a whole, as it does a chain's."""

    @wraps(method)
    def run_pass(self: Any, /, *arguments: Any) -> Any:
        return hooks.engine.run_pass(method, self, *arguments)

    return cast(F, run_pass)


def apply_without_aux(layer: Any, x: Any) -> Any:
    """`inspectable_apply(x)[0]`, with no copy for the sake of auxiliary data that is dropped."""
    method = layer.inspectable_apply
    if type(method) is not MethodType or getattr(method, "__code__", None) is not _FORWARD_CODE:
        return calls.require_pair(method(x), "inspectable_apply")[0]
    try:
        y = calls.require_pair(method.__wrapped__(method.__self__, x), "inspectable_apply")[0]  # type: ignore[attr-defined]
    except ValueError as error:
        raise locate(error, layer)  # noqa: B904 (locate keeps the cause)
    # Most results are new arrays, which are no view of anything.
    return y if getattr(y, "base", y) is None and y is not x else hooks.engine.separate(y, x)


def _wrap_forward(method: Method) -> Method:
    @wraps(method)
    def run_forward(self: object, /, *arguments: Any, **named: Any) -> Any:
        try:
            pair = method(self, *arguments, **named)
        except ValueError as error:
            raise locate(error, self)  # noqa: B904 (locate keeps the cause)
        if type(pair) is not tuple or len(pair) != 2 or type(pair[0]) is float:
            return pair
        return hooks.engine.separate(pair[0], *arguments, pair[1]), pair[1]

    return run_forward


def _wrap_method(method: Method, name: str) -> Method:
    @wraps(method)
    def run_method(self: object, /, *arguments: Any, **named: Any) -> Any:
        try:
            result = method(self, *arguments, **named)
        except ValueError as error:
            raise locate(error, self)  # noqa: B904 (locate keeps the cause)
        if name in ("apply", "backprop"):
            return hooks.engine.separate(result, *arguments[-1:])
        if name == "adjustment" and type(result) is tuple and len(result) == 2:
            return result[0], hooks.engine.separate(result[1], *arguments[-1:])
        return result

    return run_method


_FORWARD_CODE = _wrap_forward(wrap_methods).__code__
