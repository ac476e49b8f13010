"""`Padded`: a `Ragged` in an ONNX graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from deeplayer.interop.onnx.tensor import Tensor


class Padded:
    """`values` is (batch, steps, ...), with anything at all past each of the (batch,) `lengths`."""

    def __init__(self, values: Tensor, lengths: Tensor) -> None:
        self.values, self.lengths = values, lengths

    def filled(self, filler: float = 0) -> Tensor:
        """The values, with `filler` in the padding."""
        graph, values = self.values.graph, self.values
        batch, steps, *features = graph.sizes(values)
        live = graph.arange(steps) < graph.node("Unsqueeze", self.lengths, [1])
        result: Any = np.where(
            graph.reshape(live, [batch, steps, *[1] * len(features)]), values, filler
        )
        return Tensor(graph, result.name, result.dtype, values.shape)

    def __repr__(self) -> str:
        return f"Padded({self.values}, {self.lengths})"


def on_values(function: Callable[..., Tensor], *operands: Tensor | Padded) -> Tensor | Padded:
    """Apply a function that treats each token on its own, so that padding does no harm."""
    result = function(*(x.values if isinstance(x, Padded) else x for x in operands))
    return Padded(result, operands[0].lengths) if isinstance(operands[0], Padded) else result
