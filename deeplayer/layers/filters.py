"""What the convolution layers share."""

from __future__ import annotations

import math
from typing import Generic

from deeplayer import kernels
from deeplayer.backend.arrays import Array, Shape
from deeplayer.backend.initializers import Initializer, LeCun
from deeplayer.backend.parameter import Parameter
from deeplayer.backend.validation import whole_number
from deeplayer.layers.weights import Weights, move_parameters, new_bias
from deeplayer_protocols import Layer, ShapeError
from deeplayer_protocols.variables import I
from deeplayer_protocols.widths import Layout


class Filters(Layer[I, I, Weights, None], Generic[I]):
    """Channels in groups, a weight, and perhaps a bias for each output channel."""

    _input_layout, _output_layout = Layout.CHANNELS_FIRST, None

    def __init__(self, inputs: int, outputs: int, groups: int) -> None:
        self.inputs = self.input_width = whole_number(inputs, "inputs", 1)
        self.outputs = self.output_width = whole_number(outputs, "outputs", 1)
        self.groups = whole_number(groups, "groups", 1)
        if inputs % groups or outputs % groups:
            raise ShapeError(
                f"{inputs} inputs and {outputs} outputs do not divide into {groups} groups"
            )

    def _draw(self, shape: Shape, bias: bool, initializer: Initializer | None) -> None:
        self.weight = Parameter(shape, initializer or LeCun())
        self.bias = new_bias(bias, self.outputs, math.prod(shape[1:]))

    def _with_bias(self, weight: Array, gradient: Array) -> Weights:
        """The adjustment, from the weight's part of it and the output's gradient."""
        if self.bias is None:
            return {"weight": weight}
        return {"weight": weight, "bias": kernels.convolution_wrt_bias(gradient)}

    def move(self, adjustment: Weights, /) -> None:
        move_parameters(self, adjustment)
