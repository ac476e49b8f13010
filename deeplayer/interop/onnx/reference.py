"""`onnx.reference`, with the parts of three operators that exports use and that it lacks."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.ops import op_conv_transpose, op_gru, op_lstm


def create_evaluator(exported: onnx.ModelProto) -> ReferenceEvaluator:
    wrappers = {
        op_lstm.LSTM: _run_each_sequence,
        op_gru.GRU: _run_each_sequence,
        op_conv_transpose.ConvTranspose: _run_each_group,
    }
    return ReferenceEvaluator(
        exported, new_ops=[_wrap_operator(*pair) for pair in wrappers.items()]
    )


def _wrap_operator(base: Any, wrapper: Any) -> Any:
    def run(self: Any, *inputs: Any, **attributes: Any) -> Any:
        return wrapper(base._run.__get__(self), *inputs, **attributes)

    return type(base.__name__, (base,), {"op_domain": "", "_run": run})


def _run_each_sequence(run: Any, x: Any, *inputs: Any, **attributes: Any) -> tuple[Any, ...]:
    """The reference ignores `sequence_lens`, which follows the three weights."""
    if len(inputs) < 4 or inputs[3] is None:
        return tuple(run(x, *inputs, **attributes))
    results = []
    for row, length in enumerate(inputs[3]):
        initial = [None if state is None else state[:, [row]] for state in inputs[4:]]
        y, *final = run(x[: max(length, 1), [row]], *inputs[:3], None, *initial, **attributes)
        results.append((np.pad(y[:length], [(0, len(x) - length), *[(0, 0)] * 3]), *final))
    return tuple(np.concatenate(parts, axis=-2) for parts in zip(*results, strict=True))


def _run_each_group(
    run: Any, x: Any, weight: Any, bias: Any = None, group: int = 1, **attributes: Any
) -> tuple[Any]:
    """The reference fails on groups of several channels."""
    biases = [None] * group if bias is None else np.split(bias, group)
    groups = zip(np.split(x, group, 1), np.split(weight, group), biases, strict=True)
    return (np.concatenate([run(*each, group=1, **attributes)[0] for each in groups], 1),)
