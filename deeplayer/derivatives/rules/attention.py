"""Attention's reverse rule. Other derivatives are those of the primitives' expansions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from deeplayer.compiler.ir.primitives import attention
from deeplayer.derivatives.rules.table import REVERSE_RULES, Call, fill_zeros

_FIRST_BIAS = 4  # Among the op's inputs, after q, k, v and the limits.


def _pull_back(call: Call, cotangents: Sequence[Any], indices: Sequence[int]) -> list[Any]:
    operands, settings = call.op.get_arguments(call.inputs)
    result, log_totals = call.outputs
    gradient = fill_zeros(cotangents[0], result)
    means = (gradient * result).sum(3, keepdims=True)
    upstream = [gradient, log_totals, means if cotangents[1] is None else means - cotangents[1]]
    gradients = attention.attention_gradients(operands, upstream, settings)
    return [
        gradients[index]
        if index < len(gradients)
        else attention.compute_bias_gradient(operands, upstream, settings, index - _FIRST_BIAS)
        for index in indices
    ]


REVERSE_RULES[attention.attention] = _pull_back
