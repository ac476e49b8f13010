"""A derived layer's `forward`, traced at several sizes of the free axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from deeplayer.backend.models import device_of_model, for_model
from deeplayer.compiler.guards.recording import Recording
from deeplayer.compiler.ir.graph import ArrayType, Graph, Value
from deeplayer.compiler.ir.primitive import primitive
from deeplayer.compiler.ir.recording import RECORDING
from deeplayer.compiler.ir.tracing import Trace
from deeplayer.derivatives.arrays.dtypes import narrow_dtype
from deeplayer.derivatives.arrays.subgraphs import Template, as_tracer, borrow, split_arrays
from deeplayer.derivatives.gradients import convert_numbers
from deeplayer.derivatives.layer_calls import leave_user_code
from deeplayer.derivatives.user_code import call_layer, call_user_code, is_differentiating
from deeplayer.interop.onnx.errors import ExportError
from deeplayer.interop.onnx.free_sizes import PROBE_COUNT, SCHEMES, choose_sizes
from deeplayer.interop.onnx.tensor import Tensor
from deeplayer_protocols import Layer, calls, flatten, unflatten


@primitive(lambda x, layer, template, types: list(types), ["x"], expansion=lambda *_: None)
def exported_call(x: Sequence[Any], layer: Layer, template: Template, types: Any) -> list[Any]:
    """A call of a layer, which its own exporter will add. It is never lowered."""
    raise NotImplementedError


class Probe(NamedTuple):
    graph: Graph
    arrays: dict[Value, Any]
    """The weights and attributes that it reads, by their values."""
    result: Template


def _record_call(layer: Layer, x: Any) -> Any:
    if is_differentiating():  # The derivative needs the operations inside the layer.
        return call_layer({}, layer, x)
    arrays, template = split_arrays(convert_numbers(x))
    zeros = for_model(template.fill(np.zeros(a.shape, a.dtype) for a in arrays), layer)
    with leave_user_code(False):
        token = RECORDING.set(None)
        try:
            outputs, result = split_arrays(convert_numbers(layer(zeros)))
        finally:
            RECORDING.reset(token)
    types = [ArrayType(y.shape, narrow_dtype(y.dtype)) for y in outputs]
    return result.fill(
        map(borrow, exported_call([*map(as_tracer, arrays)], layer, template, types))
    )


def _trace_probe(layer: Any, structure: Any, types: Sequence[ArrayType]) -> Probe:
    trace, recording = Trace(device_of_model(layer)), Recording([layer], traces_attributes=True)

    def run_forward() -> Any:
        x, real = layer._convert_input(unflatten(structure, map(trace.add_input, types)))
        return call_user_code(layer.forward, x, real=real, is_strict=True)

    token = calls.INTERCEPTOR.set(_record_call)
    try:
        with trace.activate():
            outputs, result = split_arrays(recording.run(run_forward))
            trace.finish(outputs)
    finally:
        calls.INTERCEPTOR.reset(token)
    if recording.draws.generators or trace.graph.updates:
        raise ExportError("forward draws random numbers or changes state outside the training mode")
    return Probe(trace.graph, trace.find_captured_arrays(), result)


def trace_probes(layer: Layer, x: Any) -> list[Probe]:
    tensors, structure = flatten(x)
    if not all(isinstance(tensor, Tensor) for tensor in tensors):
        raise ExportError("a derived layer exports on arrays, and not on a Ragged")
    # An axis with no name is taken to equal the others at its index.
    names = [
        [n if isinstance(n, int) else (n or i,) for i, n in enumerate(t.shape)] for t in tensors
    ]
    free = list(dict.fromkeys(n for shape in names for n in shape if isinstance(n, tuple)))
    errors = []
    for scheme in SCHEMES:
        sizes = {name: choose_sizes(number, scheme) for number, name in enumerate(free)}
        probes = []
        try:
            for index in range(PROBE_COUNT if free else 1):
                shapes: list[Any] = [
                    tuple(sizes[n][index] if n in sizes else n for n in shape) for shape in names
                ]
                types = [ArrayType(s, t.dtype) for s, t in zip(shapes, tensors, strict=True)]
                probes.append(_trace_probe(layer, structure, types))
        except (ValueError, IndexError) as error:
            errors.append(error)
        else:
            return probes
    raise ExportError(f"with the free axes {[name for (name,) in free]}: {errors[0]}") from errors[
        0
    ]
