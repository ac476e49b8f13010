"""The padding rule of a loop."""

from __future__ import annotations

from typing import Any

import numpy as np

from deeplayer.compiler.ir.graph import Op
from deeplayer.compiler.ir.primitives import loops
from deeplayer.compiler.ir.primitives.elementwise import copy, update
from deeplayer.compiler.ir.tracer import Tracer
from deeplayer.compiler.ir.tracing import get_trace
from deeplayer.compiler.padding.extents import PaddingError, is_padded
from deeplayer.compiler.padding.rewriter import Padded, Rewriter, get_real_dtype


def pad_loop(rewriter: Rewriter, op: Op, inputs: list[Padded]) -> list[Padded]:
    """Padded steps run too, but they leave the state and the valid elements of slices alone."""
    body, sequences, state, constants, free, room, reverse = op.get_arguments(inputs)
    (time, batch), count = sequences[0].layout[:2], len(sequences)
    layouts = [x.layout[index < count :] for index, x in enumerate(inputs)]
    if len(time) > 1 or any(x.layout[0] != time for x in sequences):
        raise PaddingError("the steps of a loop are not the first elements of its sequences")
    is_batched = sequences[0].value.shape[1] > 1
    if is_batched:  # A device traces such a step again for blocks of rows, which are independent.
        row_count = count + len(state)
        if (
            any(layout[0] != batch or is_padded(*layout[1:]) for layout in layouts[:row_count])
            or any(
                x.value is not given or is_padded(*x.layout) or tracer.array is None
                for x, given, tracer in zip(
                    free, op.inputs[len(inputs) - len(free) :], body.free, strict=True
                )
            )
            or any(is_padded(*x.layout) for x in constants)
        ):
            raise PaddingError("the step of a loop depends on the sizes")
        rewriter.accept_body(body.graph)
    guarded = [i for i in op.written if is_padded(time) and (i >= count or inputs[i].overlaps_base)]

    def run_padded_body(*arrays: Any) -> None:
        operands = [Padded(x.value, layout) for x, layout in zip(arrays, layouts, strict=True)]
        known = rewriter.rewrite_graph(body.graph, operands)
        for index in op.written:
            version = known[body.graph.updates[body.graph.inputs[index]]]
            arrays[index].write(rewriter.convert(version, layouts[index]).value)

    def run_step(is_valid: Any, *arrays: Any) -> None:
        arrays = (*arrays, *map(get_trace().capture, tracers[len(arrays) :] * (not is_batched)))
        saved = [copy(arrays[i], None, arrays[i].dtype) for i in guarded]
        (body.step if is_batched else run_padded_body)(*arrays)
        for old, target in zip(saved, [arrays[i] for i in guarded], strict=True):
            condition = (
                is_valid.reshape(-1, *[1] * (target.ndim - 1)) if target.ndim else is_valid[0]
            )
            update(_keep_valid, [target], [old, condition], get_real_dtype(old.dtype), None, 0)

    if is_batched and not guarded:
        results = rewriter.emit(op, inputs, [inputs[i].layout for i in op.written])
    else:
        tracers: list[Any] = [Tracer(get_trace().graph, x.value) for x in inputs]
        mask = rewriter.make_mask(sequences[0].layout[:2], [0])
        is_valid = mask.broadcast_to(sequences[0].value.shape[:2])
        _, *groups, _, _, _ = op.get_arguments(tracers)
        loops.scan(run_step, [is_valid, *groups[0]], groups[1], groups[2], room, reverse)
        results = [Padded(tracers[i].value, inputs[i].layout) for i in op.written]
    return [
        x._replace(overlaps_base=inputs[i].overlaps_base)
        for i, x in zip(op.written, results, strict=True)
    ]


def _keep_valid(new: Any, old: Any, is_valid: Any) -> Any:
    return np.where(is_valid, new, old)
