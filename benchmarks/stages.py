"""A model described once, for every framework: a list of stages, its weights and its cost."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.cells import CELLS

Shape = tuple[int, ...]
Floats = NDArray[np.float32]
GATES = {"LSTM": 4, "GRU": 3}
WRAPPERS = ("Residual", "PerToken", "Chain")


class Stage(NamedTuple):
    """A deeplayer layer's name and arguments.

    The arguments of a `Residual`, a `PerToken` or a `Chain` are its inner stages, and those of a
    `Sum` are its branches. Those of a `Derived` are a name in `CELLS`, a width and an inner size.
    """

    kind: str
    arguments: tuple[Any, ...] = ()

    def __repr__(self) -> str:
        return f"{self.kind}({', '.join(map(repr, self.arguments))})"


def stage(kind: str, *arguments: Any) -> Stage:
    return Stage(kind, arguments)


def convolution(
    inputs: int,
    outputs: int,
    kernel: int,
    stride: int = 1,
    padding: int = 0,
    groups: int = 1,
    bias: bool = True,
) -> Stage:
    return stage("Conv2d", inputs, outputs, kernel, stride, padding, 1, groups, bias)


def perceptron(widths: Sequence[int], activation: str) -> list[Stage]:
    """Dense layers with the activation between them, and none after the last."""
    stages = []
    for inputs, outputs in itertools.pairwise(widths):
        stages += [stage("Dense", inputs, outputs), stage(activation)]
    return stages[:-1]


def leaves(stages: Sequence[Stage]) -> Iterator[Stage]:
    """The stages in order, with wrappers and sums flattened."""
    for each in stages:
        yield from leaves(each.arguments) if each.kind in (*WRAPPERS, "Sum") else [each]


def parameter_shapes(leaf: Stage) -> list[Shape]:
    """PyTorch's shapes, in PyTorch's order."""
    match leaf:
        case ("Dense", (inputs, outputs)):
            return [(outputs, inputs), (outputs,)]
        case ("Conv2d", (inputs, outputs, kernel, _, _, _, groups, bias)):
            return [(outputs, inputs // groups, kernel, kernel), *[(outputs,)] * bias]
        case ("BatchNorm" | "LayerNorm", (size,)):
            return [(size,), (size,)]
        case ("LSTM" | "GRU", (inputs, hidden)):
            rows = GATES[leaf.kind] * hidden
            return [(rows, inputs), (rows, hidden), (rows,), (rows,)]
        case ("SelfAttention", (size, *_)):
            return [(3 * size, size), (3 * size,), (size, size), (size,)]
        case ("Embedding" | "PositionalEmbedding", (row_count, size)):
            return [(row_count, size)]
        case ("Derived", (name, *sizes)):
            cell = CELLS[name](*sizes)
            layers = [shape for n, m in cell.layer_sizes for shape in ((m, n), (m,))]
            return [*layers, *cell.weight_shapes]
        case ("RBM", (visible, hidden)):
            return [(hidden, visible), (visible,), (hidden,)]
    return []


def initial_weights(stages: Sequence[Stage], rng: np.random.Generator) -> list[Floats]:
    """Matrices of standard deviation 1/√fan-in, small biases, and normalisation gains near one."""
    weights = []
    for leaf in leaves(stages):
        for position, shape in enumerate(parameter_shapes(leaf)):
            values = rng.standard_normal(shape, np.float32)
            values *= math.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.01
            is_gated = leaf.kind == "Derived" and leaf.arguments[0] == "gated"
            if (leaf.kind.endswith("Norm") and position == 0) or (is_gated and position == 6):
                values += 1
            weights.append(values)
    return weights


def trace(stages: Sequence[Stage], shape: Shape) -> Iterator[tuple[Shape, int]]:
    """For one example of `shape`: each leaf's output shape and its forward multiply-adds."""
    for leaf in stages:
        if leaf.kind in (*WRAPPERS, "Sum"):
            branches = (
                [[each] for each in leaf.arguments] if leaf.kind == "Sum" else [leaf.arguments]
            )
            traced = [entry for branch in branches for entry in trace(branch, shape)]
            yield from traced
            shape = traced[-1][0]
            continue
        cost = sum(math.prod(each) for each in parameter_shapes(leaf) if len(each) > 1)
        match leaf:
            case ("Dense" | "RBM", (_, outputs)):
                shape, cost = (*shape[:-1], outputs), cost * math.prod(shape[:-1])
            case ("Conv2d", (_, outputs, kernel, stride, padding, *_)):
                sides = [(side + 2 * padding - kernel) // stride + 1 for side in shape[1:]]
                shape, cost = (outputs, *sides), cost * math.prod(sides)
            case ("MaxPool2d" | "AvgPool2d", (kernel,)):
                shape = (shape[0], shape[1] // kernel, shape[2] // kernel)
            case ("GlobalAvgPool2d", _):
                shape = shape[:1]
            case ("Flatten", _):
                shape = (math.prod(shape),)
            case ("LSTM" | "GRU", (_, hidden)):
                shape, cost = (shape[0], hidden), cost * shape[0]
            case ("SelfAttention", (size, *_)):
                cost = shape[0] * (cost + 2 * shape[0] * size)
            case ("Embedding", (_, size)):
                shape, cost = (*shape, size), 0
            case ("PositionalEmbedding", _):
                cost = 0
            case ("Derived", (name, *sizes)):
                cell, shape = CELLS[name](*sizes), (1,) if name == "burgers" else shape
                cost += (cell.pass_count - 1) * sum(map(math.prod, cell.layer_sizes))
        yield shape, cost


def output_shape(stages: Sequence[Stage], shape: Shape) -> Shape:
    return [shape, *(output for output, _ in trace(stages, shape))][-1]


def dense_flops(stages: Sequence[Stage], shape: Shape, *, training: bool) -> int:
    """The arithmetic of one example's products, with no zero skipped and no fast convolution."""
    costs = [cost for _, cost in trace(stages, shape)]
    if not training:
        return 2 * sum(costs)
    if stages[0].kind == "RBM":
        return 2 * 5 * costs[0]  # three passes of the chain, and two sets of statistics
    return 2 * (3 * sum(costs) - costs[0])  # the first layer's input needs no gradient
