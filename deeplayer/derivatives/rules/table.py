"""The tables of rules, and the three ways to enter a primitive in them.

Rules are written in NumPy, so their results can be differentiated again. A tangent or a cotangent
that is known to be zero is `None`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from deeplayer.compiler.ir.graph import Op
from deeplayer.compiler.ir.primitive import AnyPrimitive
from deeplayer.compiler.ir.structure import flatten_tree
from deeplayer.derivatives.arrays.subgraphs import as_tracer


class Call(NamedTuple):
    """An op, with an array for each of its inputs and outputs.

    `read` gives the array for any other value of the op's graph.
    `is_masked`: a cotangent may be zero because `np.where` discarded an infinite value.
    `adjustments` collects those of the layers that were called, if they are required.
    """

    op: Op
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    read: Any = None
    is_masked: bool = False
    adjustments: Any = None

    def get(self, name: str) -> Any:
        return self.op.settings[name]

    def apply_to(self, inputs: Iterable[Any]) -> Any:
        """The first result of the same op on other inputs."""
        return flatten_tree(self.op.primitive(*self.op.get_arguments(list(inputs))))[0][0]


class Slice(NamedTuple):
    """A cotangent that is `values` at a basic index, and zero elsewhere."""

    key: tuple[Any, ...]
    values: Any


# From a tangent for each input to one for each output.
type ForwardRule = Callable[[Call, Sequence[Any]], Sequence[Any]]
# From a cotangent for each output to one for each of the inputs at the given indices.
type ReverseRule = Callable[[Call, Sequence[Any], Sequence[int]], Sequence[Any]]
# From the cotangent of the only output to that of the input at one index.
type Transpose = Callable[[Call, Any, int], Any]
# From the primitive's arguments to a list of its outputs.
type Decomposition = Callable[..., Sequence[Any]]

FORWARD_RULES: dict[AnyPrimitive, ForwardRule] = {}
REVERSE_RULES: dict[AnyPrimitive, ReverseRule] = {}
DECOMPOSITIONS: dict[AnyPrimitive, Decomposition] = {}
# Those whose ops may call a layer, and so depend on weights that are not among their inputs.
LAYER_PRIMITIVES: set[AnyPrimitive] = set()


def fill_zeros(array: Any, like: Any) -> Any:
    return as_tracer(np.broadcast_to(like.dtype.type(0), like.shape)) if array is None else array


def add_all(terms: Iterable[Any]) -> Any:
    present = [term for term in terms if term is not None]
    return functools.reduce(operator.add, present) if present else None


def define_rules(
    primitive: AnyPrimitive, forward: Callable[[Call, Sequence[Any]], Any], transpose: Transpose
) -> None:
    """For a primitive with one output. `transpose` is that of `forward` in each tangent."""
    FORWARD_RULES[primitive] = lambda call, tangents: [forward(call, tangents)]
    REVERSE_RULES[primitive] = lambda call, cotangents, indices: [
        transpose(call, cotangents[0], index) for index in indices
    ]


def apply_linear(call: Call, tangents: Sequence[Any]) -> Any:
    """The forward rule of a primitive that is linear in its float inputs together."""
    return call.apply_to(
        fill_zeros(t, x) if x.dtype.kind == "f" else x
        for x, t in zip(call.inputs, tangents, strict=True)
    )


def linear(*primitives: AnyPrimitive) -> Callable[[Transpose], Transpose]:
    """Declare that `primitives` are linear, by decorating their transpose."""

    def register(transpose: Transpose) -> Transpose:
        for primitive in primitives:
            define_rules(primitive, apply_linear, transpose)
        return transpose

    return register


def bilinear(
    primitive: AnyPrimitive, bias_shape: tuple[int, ...] | None = None
) -> Callable[[Transpose], Transpose]:
    """Declare that `primitive` is linear in each of two inputs, by decorating its transpose.

    A third input is a bias, which is added after it is reshaped to `bias_shape`.
    """

    def apply_product_rule(call: Call, tangents: Sequence[Any]) -> Any:
        (a, b), (for_a, for_b, *for_bias) = call.inputs[:2], tangents
        arguments = call.op.get_arguments(call.inputs)[2:]
        arguments[: len(for_bias)] = [None] * len(for_bias)
        terms = [
            primitive(x, y, *arguments)
            for x, y in ((for_a, b), (a, for_b))
            if x is not None and y is not None
        ]
        terms += [t.reshape(bias_shape or t.shape) for t in for_bias if t is not None]
        return np.broadcast_to(add_all(terms), call.op.outputs[0].shape)

    def register(transpose: Transpose) -> Transpose:
        define_rules(primitive, apply_product_rule, transpose)
        return transpose

    return register


def decomposes(primitive: AnyPrimitive) -> Callable[[Decomposition], Decomposition]:
    """Differentiate `primitive` as the decorated function, which has the same derivatives."""
    return lambda function: DECOMPOSITIONS.setdefault(primitive, function)
