"""The op for a layer that traced code calls. In reverse mode its own `adjustment` is the rule."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from deeplayer.backend.models import walk
from deeplayer.backend.parameter import Parameter
from deeplayer.backend.recording import PARAMETERS_READ
from deeplayer.compiler.ir.primitive import primitive
from deeplayer.compiler.ir.tracing import get_trace
from deeplayer.derivatives.arrays.dtypes import FLOAT64, narrow_dtype, use_precision
from deeplayer.derivatives.arrays.errors import make_tracing_error
from deeplayer.derivatives.arrays.operations import cast, detach, is_symbolic
from deeplayer.derivatives.arrays.subgraphs import Template, as_tracer, borrow, split_arrays
from deeplayer.derivatives.eager import EagerTrace
from deeplayer.derivatives.gradients import build_gradient, convert_numbers, match_gradient
from deeplayer.derivatives.rules.table import (
    FORWARD_RULES,
    LAYER_PRIMITIVES,
    REVERSE_RULES,
    Call,
    add_all,
)
from deeplayer_protocols import Layer, calls, is_training, map_leaves, training
from deeplayer_protocols.errors import brief


@dataclass(frozen=True)
class LayerCall:
    """A call's input, auxiliary data and result, without their arrays.

    If Python ran it, `concrete` holds the three, with their arrays.
    """

    layer: Layer = field(compare=False)
    layer_id: int
    path: str
    is_training: bool
    templates: tuple[Template, Template, Template]
    concrete: tuple[Any, Any, Any] | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return brief(self.layer)

    @contextmanager
    def restore_mode(self) -> Iterator[None]:
        with training(self.is_training), leave_user_code(self.concrete is not None):
            yield


def _select_results(x: Any, aux: Any, results: Sequence[Any], call: LayerCall) -> list[Any]:
    return list(results)


@primitive(_select_results, ["x", "aux", "results"], expansion=_select_results)
def layer_call(x: Any, aux: Any, results: Sequence[Any], call: LayerCall) -> list[Any]:
    """`results`, which the preceding ops computed from `x`."""
    return [result.copy() for result in results]


@primitive(_select_results, ["x", "aux", "results"], expansion=_select_results)
def python_derivative(x: Any, aux: Any, results: Sequence[Any], call: LayerCall) -> list[Any]:
    """`results`, which Python computed from `x`. They have no derivative."""
    return list(results)


@contextmanager
def leave_user_code(runs_python: bool) -> Iterator[None]:
    """Run a layer's own methods as in a pipeline, and with `runs_python` on real arrays."""
    tokens, trace = (calls.INTERCEPTOR.set(None), PARAMETERS_READ.set(None)), get_trace()
    try:
        with use_precision(FLOAT64):
            if runs_python and isinstance(trace, EagerTrace):
                with trace.suspend():
                    yield
            else:
                yield
    finally:
        calls.INTERCEPTOR.reset(tokens[0])
        PARAMETERS_READ.reset(tokens[1])


@contextmanager
def _detach_frozen_weights(layer: Layer) -> Iterator[None]:
    """In the ops of the block, the weights that `layer` has only frozen are constants. Elsewhere in
    the model the same weights may train."""
    trace, live = get_trace(), {id(part) for _, part in walk(layer, skip_frozen=True)}
    frozen = [p.value for _, p in walk(layer) if isinstance(p, Parameter) and id(p) not in live]
    constants = {as_tracer(x).value: detach(as_tracer(x)).value for x in frozen}
    ops, start = trace.graph.ops, len(trace.graph.ops)
    yield
    ops[start:] = [op if op.written else op.substitute(constants) for op in ops[start:]]


def record_call(layer: Layer, path: str, x: Any, runs_python: bool) -> Any:
    """`layer(x)`, whose cotangent will go to the layer's `adjustment`."""
    trace: Any = get_trace()
    concrete = None
    if runs_python:
        given = trace.to_arrays(x)
        with leave_user_code(True):
            y, aux = calls.inspectable_apply(layer, path, given)
        concrete, y, aux = (given, aux, y), trace.to_tracers(convert_numbers(y)), None
        y = map_leaves(lambda a: cast(a, narrow_dtype(a.dtype)) if is_symbolic(a) else a, y)
    else:
        with leave_user_code(False), _detach_frozen_weights(layer):
            y, aux = calls.inspectable_apply(layer, path, x)
    arrays, templates = zip(*map(split_arrays, (x, aux, y)), strict=True)
    call = LayerCall(layer, id(layer), path, is_training(), templates, concrete)
    inputs, saved, outputs = ([as_tracer(a) for a in group] for group in arrays)
    results = layer_call(inputs, saved, outputs, call)
    return templates[2].fill(map(borrow, results))


def _unpack(call: Call) -> tuple[LayerCall, list[Any]]:
    """The record, and its input, auxiliary data and result with tracers."""
    *groups, record = call.op.get_arguments([borrow(x) for x in call.inputs])
    return record, [t.fill(group) for t, group in zip(record.templates, groups, strict=True)]


def run_backward(call: Call, method: Callable[..., Any], cotangents: Sequence[Any]) -> Any:
    """`method(layer, path, x, aux, gradient)`. A layer that Python runs gives real arrays."""
    record, (x, aux, y) = _unpack(call)
    gradient, trace = build_gradient(y, cotangents), get_trace()
    if record.concrete is not None:
        assert isinstance(trace, EagerTrace)
        x, aux, y = record.concrete
        gradient = trace.to_arrays(gradient)
        gradient = float(gradient) if isinstance(y, float) else gradient
    with leave_user_code(False), _detach_frozen_weights(record.layer), record.restore_mode():
        return method(record.layer, record.path, x, aux, gradient)


def _mark_python_derivatives(call: Call, given: Sequence[Any], results: list[Any]) -> list[Any]:
    sources = [x for x in (*call.inputs, *given) if x is not None]
    record = call.get("call")
    return [x if x is None else python_derivative(sources, [], [x], record)[0] for x in results]


def _pull_back(call: Call, cotangents: Sequence[Any], indices: Sequence[int]) -> list[Any]:
    record, (x, _, _) = _unpack(call)
    if call.adjustments is None:
        backprop = run_backward(call, calls.backprop, cotangents)
    else:
        adjustment, backprop = run_backward(call, calls.adjustment, cotangents)
        trace = get_trace()
        adjustment = trace.to_arrays(adjustment) if isinstance(trace, EagerTrace) else adjustment
        with leave_user_code(True):
            call.adjustments.collect(record.layer, adjustment)
    pulled = match_gradient(x, convert_numbers(backprop))
    if record.concrete is not None:
        pulled = _mark_python_derivatives(call, cotangents, pulled)
    return [pulled[index] if index < len(pulled) else None for index in indices]


def _push_forward(call: Call, tangents: Sequence[Any]) -> Sequence[Any]:
    if call.get("call").concrete is None:
        return tangents[len(tangents) - len(call.outputs) :]
    x = _unpack(call)[1][0]

    def multiply_row(output: int, index: int) -> Any:
        """Only rows of the Jacobian are available, so each element takes a backward pass."""
        y = call.outputs[output]
        unit = as_tracer(np.eye(1, y.size, index, y.dtype).reshape(y.shape))
        cotangents = [unit if i == output else None for i in range(len(call.outputs))]
        row = match_gradient(x, convert_numbers(run_backward(call, calls.backprop, cotangents)))
        pairs = [
            (g, t) for g, t in zip(row, tangents, strict=False) if g is not None and t is not None
        ]
        return add_all(
            [as_tracer(y.dtype.type(0)), *((g * t).sum(dtype=y.dtype) for g, t in pairs)]
        )

    pushed = [
        np.stack([multiply_row(i, index) for index in range(y.size)]).reshape(y.shape)
        if y.dtype.kind == "f" and y.size
        else None
        for i, y in enumerate(call.outputs)
    ]
    return _mark_python_derivatives(call, tangents, pushed)


def _refuse_higher_derivative(call: Call, *arguments: Any) -> NoReturn:
    raise make_tracing_error(
        f"{call.get('call')} runs in Python, so it has first derivatives only",
        "for higher ones write it as a dl.Derived, or declare its class with replayable=True",
    )


FORWARD_RULES[layer_call], REVERSE_RULES[layer_call] = _push_forward, _pull_back
FORWARD_RULES[python_derivative] = REVERSE_RULES[python_derivative] = _refuse_higher_derivative
LAYER_PRIMITIVES.update([layer_call, python_derivative])
