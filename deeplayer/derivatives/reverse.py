"""Reverse mode for a whole function: its forward pass now, and its backward pass later."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

from deeplayer.backend.models import walk
from deeplayer.backend.parameter import Parameter
from deeplayer.backend.recording import PARAMETERS_READ
from deeplayer.compiler.ir.graph import Aliases, ArrayType
from deeplayer.compiler.ir.recording import is_tracing
from deeplayer.compiler.ir.tracing import get_trace
from deeplayer.compiler.replay import Replay
from deeplayer.derivatives.adjustments import Adjustments, find_weights
from deeplayer.derivatives.arrays.operations import copy_array
from deeplayer.derivatives.arrays.subgraphs import as_tracer, borrow, split_arrays
from deeplayer.derivatives.eager import EagerTrace, run_traced
from deeplayer.derivatives.gradients import build_gradient, convert_numbers, match_gradient
from deeplayer.derivatives.layer_calls import layer_call, leave_user_code, run_backward
from deeplayer.derivatives.pullbacks import Pullback, find_cheap_ops, trace_pullback
from deeplayer.derivatives.rules.table import Call, fill_zeros
from deeplayer.derivatives.tape import Tape, make_sources
from deeplayer.derivatives.user_code import raise_order
from deeplayer_protocols import Layer, LayerError, calls, ties


class Linearization:
    """`function(x)`, recorded in the current trace. With a `model`, its weights vary too."""

    def __init__(self, function: Callable[[Any], Any], x: Any, model: Layer | None = None) -> None:
        arrays, template = split_arrays(x)
        sources, trace = make_sources(arrays), get_trace()
        self._x, self._model = template.fill(sources), model
        self._weights = [] if model is None else _list_weights(model)
        live = [trace.capture(w.value if isinstance(w, Parameter) else w) for w in self._weights]
        self._sources = [x.value for x in (*sources, *live)]
        self._tape = Tape()
        with raise_order(1):
            self.y = function(self._x)
        self._tape.stop(split_arrays(self.y)[0])

    @classmethod
    def for_training(cls, function: Callable[[Any], Any], x: Any, model: Layer | None) -> Self:
        """It refuses a result that depends on a `Parameter` which would get no gradient."""
        read: list[Parameter] = []
        token = PARAMETERS_READ.set(read)
        try:
            linearization = cls(function, x, model)
        finally:
            PARAMETERS_READ.reset(token)
        held = {id(part) for _, part in walk(model)}
        for parameter in {id(p): p for p in read if p.trainable and id(p) not in held}.values():
            if linearization._tape.depends_on(as_tracer(parameter.value).value):
                raise LayerError(
                    f"it reads {parameter!r}, which is none of its attributes, and so would get no "
                    "gradient; use that in the forward of a layer that holds it, or write "
                    "dl.stop_gradient(parameter.value)"
                )
        return linearization

    def __call__(self, gradient: Any) -> tuple[Any, Any]:
        """The model's adjustment, and the input's gradient."""
        trace = self._tape.trace
        if isinstance(trace, EagerTrace) and not is_tracing():
            adjustment, backprop = trace.run(self, gradient)
            return adjustment, backprop
        return self.pull_back(match_gradient(self.y, gradient))

    def pull_back(self, cotangents: Sequence[Any]) -> tuple[Any, Any]:
        adjustments = None if self._model is None else Adjustments()
        pulled = self._tape.pull_back(cotangents, self._sources, adjustments)
        count = len(pulled) - len(self._weights)
        backprop = build_gradient(self._x, pulled[:count])
        if adjustments is None or self._model is None:
            return None, backprop
        pairs = zip(self._weights, pulled[count:], strict=True)
        gradients = {id(weight): g for weight, g in pairs if g is not None}
        # A layer's own parameters always have an entry, as they do in a hand-written adjustment.
        for weight in getattr(self._model, "get_own_parameters", dict)().values():
            gradients[id(weight)] = fill_zeros(gradients.get(id(weight)), weight)
        trace = get_trace()
        if isinstance(trace, EagerTrace):
            gradients = trace.to_arrays(gradients)
        with leave_user_code(True):
            return adjustments.assemble(self._model, gradients, self._make_example), backprop

    def _make_example(self, leaf: Layer) -> Any:
        """An adjustment of `leaf` from a recorded call, if there is one. Only its form is used."""
        source = self._tape.trace
        for op in self._tape.ops:
            layer = op.settings["call"].layer if op.primitive is layer_call else None
            if layer is not None and any(inner is leaf for _, inner in ties.walk(layer)):
                with (get_trace() if is_tracing() else source).activate():
                    call = Call(op, [source.wrap(x) for x in op.inputs], ())
                    whole = run_backward(call, calls.parameter_adjustment, [None] * len(op.outputs))
                    whole = source.to_arrays(whole) if isinstance(source, EagerTrace) else whole
                return next((a for x, a in ties.leaf_adjustments(layer, whole) if x is leaf), None)
        return None

    def detach(self) -> tuple[Any, tuple[Any, tuple[Any, ...]]]:
        """The result and the auxiliary data for `run_pullback`, which may both leave the trace."""
        arrays, template = split_arrays(self.y)
        result = template.fill(map(copy_array, arrays))
        if not get_trace().is_compiled:
            return result, (self, ())
        types = [ArrayType(x.shape, x.dtype) for x in arrays]

        def pull_back(cotangents: Sequence[Any]) -> Any:
            return separate_arrays(
                self.pull_back([g if g.dtype.kind == "f" else None for g in cotangents])
            )

        inputs = {*self._sources[: len(self._sources) - len(self._weights)]}
        recomputed = find_cheap_ops(self._tape.ops, inputs)
        pullback, residuals = trace_pullback(pull_back, types, recomputed)
        return result, (_Backward(pullback, template.fill(types)), tuple(residuals))


def _list_weights(model: Layer) -> list[Any]:
    if model._is_composite:
        return list({id(w): w for x in model.children() for w in _list_weights(x)}.values())
    return list({id(w): w for w in find_weights(model).values()}.values())


def separate_arrays(tree: Any) -> Any:
    """`tree`, with copies of the arrays that are broadcast, or that share memory."""
    arrays, template = split_arrays(tree)
    tracers, graph = [as_tracer(x) for x in arrays], get_trace().graph
    aliases, taken = Aliases(graph), {*graph.inputs, *graph.captured}
    sizes = {x: math.prod(x.shape) for op in graph.ops for x in op.outputs}

    def separate(x: Any) -> Any:
        root = aliases[x.value]
        is_shared = root in taken or sizes[root] != x.size
        taken.add(root)
        return copy_array(x) if is_shared else x

    return template.fill(map(separate, tracers))


class _Backward:
    """A traced pullback, with its plans."""

    __slots__ = ("__weakref__", "_pullback", "_replay", "_y")

    def __init__(self, pullback: Pullback, y: Any) -> None:
        self._pullback, self._y, self._replay = pullback, y, Replay(self._run)

    def __call__(self, gradient: Any, residuals: tuple[Any, ...], part: int | None) -> Any:
        return self._replay(gradient, residuals, part)

    def _run(self, gradient: Any, residuals: tuple[Any, ...], part: int | None) -> Any:
        return run_traced(self._trace, gradient, residuals, part)

    def _trace(self, gradient: Any, residuals: tuple[Any, ...], part: int | None) -> Any:
        pairs = zip(match_gradient(self._y, gradient), split_arrays(self._y)[0], strict=True)
        captured = map(get_trace().capture, residuals)
        result = self._pullback([fill_zeros(*pair) for pair in pairs], [*map(borrow, captured)])
        return result if part is None else result[part]


def run_pullback(aux: Any, gradient: Any, part: int | None = None) -> Any:
    """The pair of the adjustment and the input's gradient, or the one at index `part`."""
    backward, residuals = aux
    gradient = convert_numbers(gradient)
    if isinstance(backward, _Backward):
        return backward(gradient, residuals, part)
    return backward(gradient) if part is None else backward(gradient)[part]
