"""Running a user's function on tracers, and the layers that it calls."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

from deeplayer.compiler import guards
from deeplayer.compiler.ir.tracing import get_trace
from deeplayer.derivatives.arrays.dtypes import FLOAT32, FLOAT64, DType, use_precision
from deeplayer.derivatives.arrays.errors import TracingError
from deeplayer.derivatives.arrays.subgraphs import borrow, split_arrays
from deeplayer.derivatives.gradients import convert_numbers
from deeplayer.derivatives.layer_calls import leave_user_code, record_call
from deeplayer_protocols import Chain, Layer, calls, is_replayable
from deeplayer_protocols.errors import brief, locate
from deeplayer_protocols.trees import dotted

# How many derivatives will be taken of the running code. Forward mode counts twice, since a layer's
# own methods do not serve it.
_ORDER = ContextVar("derivative_order", default=0)
_IS_STRICT = ContextVar("is_strict", default=False)


class _PythonRequired(BaseException):
    """Ends a compiled trace. It is no `Exception`, so that it passes through strict code."""


@contextmanager
def _set_variable[T](variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def raise_order(increment: int) -> Any:
    return _set_variable(_ORDER, _ORDER.get() + increment)


def is_differentiating() -> bool:
    return _ORDER.get() > 0


def find_precision(tree: Any) -> DType:
    return FLOAT64 if any(x.dtype == FLOAT64 for x in split_arrays(tree)[0]) else FLOAT32


def call_user_code(
    function: Callable[..., Any],
    *arguments: Any,
    real: DType | None = None,
    paths: Mapping[int, str] | None = None,
    is_strict: bool = False,
) -> Any:
    """`function(*arguments)`, which cannot change its arguments. `paths` name layers by their ids.

    With `is_strict`, code that a replay could not repeat is an error, and does not run from Python.
    """
    arrays, template = split_arrays(arguments)
    is_outermost = not _IS_STRICT.get()
    interceptor = calls.INTERCEPTOR.get() if paths is None else None
    try:
        with (
            _set_variable(calls.INTERCEPTOR, interceptor or partial(call_layer, paths or {})),
            # Under an eager trace, each layer has plans of its own, and so falls back on its own.
            _set_variable(_IS_STRICT, (is_strict or not is_outermost) and get_trace().is_compiled),
            use_precision(real or find_precision(arguments)),
            guards.strict() if is_strict else nullcontext(),
        ):
            result = function(*template.fill(map(borrow, arrays)))
    except _PythonRequired as signal:
        if not is_outermost:
            raise
        raise guards.ReplayError(f"{signal} runs in Python") from None
    except ValueError as error:
        # NumPy reports a failure to store a tracer in a plain array as an error of its own.
        if type(error) is ValueError and isinstance(error.__cause__, TracingError):
            raise error.__cause__ from None
        raise
    arrays, template = split_arrays(convert_numbers(result))
    return template.fill(map(borrow, arrays))


def call_layer(paths: Mapping[int, str], layer: Layer, x: Any) -> Any:
    return _call_at(layer, paths.get(id(layer), ""), convert_numbers(x))


def _call_at(layer: Layer, path: str, x: Any) -> Any:
    if type(layer) is Chain and layer._methods.isdisjoint(vars(layer)):
        for name, stage in layer.named_children():
            x = _call_at(stage, dotted(path, name), x)
        return x
    is_compiled, order = get_trace().is_compiled, _ORDER.get()
    # An eager trace leaves a layer to its own compiled plans, unless it needs the ops inside.
    needs_ops = is_compiled or order > 1
    if order > 1 and hasattr(layer, "_differentiable_form"):
        return _call_at(layer._differentiable_form, path, x)
    if getattr(layer, "_is_inlined", False) and needs_ops:
        try:
            return layer._trace_forward(x)  # type: ignore[attr-defined]
        except ValueError as error:
            raise locate(error, layer, path)  # noqa: B904 (locate keeps the cause)
    runs_python = not (needs_ops and is_replayable(layer))
    if runs_python and is_compiled:
        raise _PythonRequired(brief(layer))
    if order or runs_python:
        return record_call(layer, path, x, runs_python)
    with leave_user_code(False):
        arrays, template = split_arrays(calls.apply(layer, path, x))
    return template.fill(map(borrow, arrays))
