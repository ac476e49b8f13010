"""A low-rank update of a weight (Hu et al., 2021), and the layer that applies it as a branch."""

from __future__ import annotations

import math
from typing import Any

from deeplayer import kernels
from deeplayer.backend.arrays import Array
from deeplayer.backend.initializers import Constant
from deeplayer.backend.parameter import Parameter
from deeplayer.editing.reparametrized import Reparametrized
from deeplayer.editing.traversal import replace_attributes
from deeplayer.kernels.sequences.ragged import Ragged
from deeplayer.layers.conv1d import Conv1d
from deeplayer.layers.conv2d import Conv2d
from deeplayer.layers.conv_transpose2d import ConvTranspose2d
from deeplayer.layers.dense import Dense
from deeplayer.layers.embedding import Embedding
from deeplayer.layers.per_token import PerToken
from deeplayer.layers.weights import Weights, by_fan_in, move_parameters
from deeplayer_protocols import (
    Frozen,
    Layer,
    NoAdjustment,
    Preserving,
    Stages,
    add,
    calls,
    is_replayable,
    scale,
)


class LowRank(Preserving[Weights, None], replayable=True):
    """weight + scale · b · a, where the weight's axes after the first count as one.

    `b` starts at zero, so at first it changes nothing.
    """

    def __init__(self, weight: Parameter, rank: int, scale: float) -> None:
        row_count, column_count = weight.shape[0], math.prod(weight.shape[1:])
        self.rank, self.scale = rank, scale
        self.a = Parameter((rank, column_count), by_fan_in(column_count), dtype=weight.dtype)
        self.b = Parameter((row_count, rank), Constant(), dtype=weight.dtype)
        for factor in (self.a, self.b):
            factor.convert(weight.dtype, weight.device)

    def multiply(self, array: Array) -> Array:
        return array if self.scale == 1 else scale(array, self.scale)

    def inspectable_apply(self, weight: Array, /) -> tuple[Array, None]:
        update = kernels.matmul(self.b.value, self.multiply(self.a.value))
        return add(weight, kernels.reshape(update, weight.shape)), None

    def adjustment(self, weight: Array, aux: None, gradient: Array, /) -> tuple[Weights, Array]:
        shape = self.b.shape[0], self.a.shape[1]
        matrix = gradient if gradient.shape == shape else kernels.reshape(gradient, shape)
        wrt_a = kernels.matmul_wrt_b(matrix, self.b.value)
        wrt_b = kernels.matmul_wrt_a(matrix, self.a.value)
        return {"a": self.multiply(wrt_a), "b": self.multiply(wrt_b)}, gradient

    def move(self, adjustment: Weights, /) -> None:
        move_parameters(self, adjustment)


class LoRA(Reparametrized, replayable=True):
    """A layer with `LowRank` transforms.

    A frozen layer that is linear in its weight gives inner(x) + up(down(x)) instead, where the two
    narrow layers hold the factors. That forms neither the updated weight nor its gradient.
    """

    _transform_prefix = "lora_"

    def _apply(self, x: Any, /) -> Any:
        if (branch := self._make_branch(x)) is None:
            return super()._apply(x)
        return add(calls.apply(self.inner, "", x), branch.apply(x))

    def _inspectable_apply(self, x: Any, /) -> tuple[Any, Any]:
        if (branch := self._make_branch(x)) is None:
            return super()._inspectable_apply(x)
        result, own_aux = calls.inspectable_apply(self.inner, "", x)
        change, branch_aux = branch.inspectable_apply(x)
        return add(result, change), (own_aux, branch_aux)

    def _backprop(self, x: Any, aux: Any, gradient: Any, /) -> Any:
        if (branch := self._make_branch(x)) is None:
            return super()._backprop(x, aux, gradient)
        direct = calls.backprop(self.inner, "", x, aux[0], gradient)
        return add(direct, branch.backprop(x, aux[1], gradient))

    def _adjustment(self, x: Any, aux: Any, gradient: Any, /) -> tuple[tuple[Any, ...], Any]:
        if (branch := self._make_branch(x)) is None:
            return super()._adjustment(x, aux, gradient)
        (first, second), through_branch = branch.adjustment(x, aux[1], gradient)
        is_b_first = isinstance(self.base, Embedding | ConvTranspose2d)
        wrt_a, wrt_b = (
            part["weight"] for part in ((second, first) if is_b_first else (first, second))
        )
        factors: Any = self.transforms[0]
        if isinstance(self.base, Embedding):
            wrt_a = wrt_a.T
        else:
            if (groups := getattr(self.base, "groups", 1)) > 1:
                wrt_a = kernels.reduce_sum(kernels.reshape(wrt_a, (groups, *factors.a.shape)), 0)
            wrt_a = kernels.reshape(wrt_a, factors.a.shape)
            wrt_b = kernels.reshape(wrt_b, factors.b.shape)
        direct = calls.backprop(self.inner, "", x, aux[0], gradient)
        adjustment = {"a": factors.multiply(wrt_a), "b": wrt_b}
        return (NoAdjustment(), adjustment), add(direct, through_branch)

    def _make_branch(self, x: Any) -> Stages | None:
        base: Any = self.base
        factors = self.transforms[0]
        is_linear = type(base) in (Dense, Embedding, Conv1d, Conv2d, ConvTranspose2d)
        if not (is_linear and isinstance(self.inner, Frozen) and isinstance(factors, LowRank)):
            return None
        if self.names != ("weight",) or not is_replayable(base):
            return None
        groups = getattr(base, "groups", 1)
        if groups > 1 and factors.rank * groups >= base.weight.shape[0]:
            return None  # The branch would be wider than the layer, as in a depthwise one.
        a, b, rank = factors.multiply(factors.a.value), factors.b.value, factors.rank
        if isinstance(base, Embedding):
            up = _with_weight(object.__new__(Dense), a.T)
            return Stages([_with_weight(base, b), PerToken(up) if isinstance(x, Ragged) else up])
        if isinstance(base, Dense):
            return Stages([_with_weight(base, a), _with_weight(base, b)])
        window = base.weight.shape[2:]
        if groups > 1:  # Each group applies the same `a` to its own channels.
            a, rank = kernels.concatenate([a] * groups, 0), rank * groups
        windowed = _with_weight(base, a.reshape(rank, *base.weight.shape[1:]), inputs=rank)
        geometry = {
            "kernel": 1,
            "stride": 1,
            "dilation": 1,
            "padding": (0, 0),
            "output_padding": (0, 0),
        }
        pointwise = _with_weight(base, b.reshape(*b.shape, *(1,) * len(window)), **geometry)
        if isinstance(base, ConvTranspose2d):
            return Stages([replace_attributes(pointwise, outputs=rank), windowed])
        return Stages([windowed, pointwise])


def _with_weight(layer: Layer, weight: Array, **settings: Any) -> Layer:
    return replace_attributes(layer, weight=Parameter.wrap(weight), bias=None, **settings)
