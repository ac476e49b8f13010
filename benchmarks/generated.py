"""Models that nobody has tuned for, drawn from a seed."""

import math
import random
from collections.abc import Callable

from benchmarks.cells import CELLS
from benchmarks.stages import Shape, Stage, convolution, dense_flops, output_shape, stage, trace
from benchmarks.workloads import Inputs, Workload

# These keep a step of the slowest peer to a fraction of a second.
_MOST_FLOPS, _MOST_VALUES = 2e9, 4e6

Body = tuple[list[Stage], Shape]


def generate(seed: int, count: int = 40, derived: bool = False) -> list[Workload]:
    """Families take turns, and each model depends only on the seed and its own number."""
    families = [_derived] if derived else [_dense, _convolutional] * 2 + [_sequential]
    return [
        _model(number, families[number % len(families)], random.Random(f"{seed} {number}"))
        for number in range(count)
    ]


def _model(number: int, family: Callable[[random.Random], Body], rng: random.Random) -> Workload:
    while True:
        stages, shape = family(rng)
        stages.append(stage("Dense", *output_shape(stages, shape), _size(rng, 3, 100)))
        # Batch statistics of very few values turn rounding into different losses.
        batch = _size(rng, 8 if "BatchNorm" in repr(stages) else 1, 1024)
        flops = batch * dense_flops(stages, shape, training=True)
        values = batch * max(math.prod(shape), *(math.prod(out) for out, _ in trace(stages, shape)))
        if flops <= _MOST_FLOPS and values <= _MOST_VALUES:
            break
    steps = int(max(2, min(64, _MOST_FLOPS / flops, _MOST_VALUES / values)))
    inputs: Inputs = "sparse" if rng.random() < 0.4 else "dense"
    return Workload(f"{number} {family.__name__[1:]}", stages, shape, inputs, batch, steps)


def _derived(rng: random.Random) -> Body:
    inputs, width = _size(rng, 2, 200), _size(rng, 4, 128)
    names = rng.choices([name for name in CELLS if name != "burgers"], k=rng.randint(1, 3))
    cells = [stage("Derived", name, width, _size(rng, 8, 192)) for name in names]
    return [stage("Dense", inputs, width), *cells], (inputs,)


def _size(rng: random.Random, low: int, high: int) -> int:
    """Uniform in the logarithm, so that small and large sizes are equally common."""
    return round(low * math.pow(high / low, rng.random()))


def _activation(rng: random.Random) -> Stage:
    return stage(rng.choice(["ReLU", "ReLU", "ReLU", "Tanh", "Sigmoid", "GELU"]))


def _dense(rng: random.Random) -> Body:
    shape = (width,) = (_size(rng, 3, 3000),)
    stages, activation = [], _activation(rng)
    norm = rng.choice([None, None, None, "BatchNorm", "LayerNorm"])
    for _ in range(rng.randint(1, 4)):
        inputs, width = width, _size(rng, 3, 3000)
        stages += [
            stage("Dense", inputs, width),
            *([stage(norm, width)] if norm else []),
            activation,
        ]
        if rng.random() < 0.15:
            square = stage("Dense", width, width)
            stages.append(stage("Residual", square, activation, square))
    return stages, shape


def _convolutional(rng: random.Random) -> Body:
    channels = _size(rng, 1, 16)
    shape = (channels, rng.randint(8, 40), rng.randint(8, 40))
    stages: list[Stage] = []
    activation, normalised = _activation(rng), rng.random() < 0.4
    for _ in range(rng.randint(1, 4)):
        side = min(output_shape(stages, shape)[1:])
        kernel = rng.choice([size for size in (1, 3, 3, 3, 5) if size <= side])
        divisors = [each for each in range(1, channels + 1) if channels % each == 0]
        groups = rng.choice(divisors) if rng.random() < 0.3 else 1
        inputs, channels = channels, groups * _size(rng, 1, 256 // groups)
        stride, padding = rng.choice([1, 1, 2]), rng.choice([0, kernel // 2])
        norm = [stage("BatchNorm", channels)] if normalised else []
        stages += [
            convolution(inputs, channels, kernel, stride, padding, groups),
            *norm,
            activation,
        ]
        if rng.random() < 0.25:
            same = convolution(channels, channels, 3, padding=1)
            stages.append(stage("Residual", same, *norm, activation, same, *norm))
        if min(output_shape(stages, shape)[1:]) >= 4 and rng.random() < 0.5:
            stages.append(stage(rng.choice(["MaxPool2d", "MaxPool2d", "AvgPool2d"]), 2))
    return [*stages, stage(rng.choice(["Flatten", "GlobalAvgPool2d"]))], shape


def _sequential(rng: random.Random) -> Body:
    length, kind = _size(rng, 4, 64), rng.choice(["LSTM", "LSTM", "GRU", "attention", "attention"])
    if kind != "attention":
        features = _size(rng, 3, 256)
        return [stage(kind, features, _size(rng, 3, 256)), stage("Flatten")], (length, features)
    heads = rng.choice([1, 2, 4, 8])
    size = heads * _size(rng, 3, 64)
    block = [stage("Residual", stage("SelfAttention", size, heads)), stage("LayerNorm", size)]
    return [*block * rng.randint(1, 2), stage("Flatten")], (length, size)
