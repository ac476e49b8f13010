"""The named workloads, and the ratio to the fastest peer that each should reach."""

import itertools
from typing import Literal, NamedTuple

from benchmarks.stages import Shape, Stage, convolution, perceptron, stage

Inputs = Literal["dense", "sparse", "mnist", "binary mnist", "sst", "tokens", "points"]


class Workload(NamedTuple):
    name: str
    stages: list[Stage]
    shape: Shape  # of one example
    inputs: Inputs
    batch: int
    steps: int  # in an epoch: few enough for the slowest peer to finish one in about a second
    must: float | None = None
    goal: float | None = None


_RELU, _POOL, _FLATTEN = stage("ReLU"), stage("MaxPool2d", 2), stage("Flatten")
_LENET = [
    *(convolution(1, 6, 5, padding=2), _RELU, _POOL, convolution(6, 16, 5), _RELU, _POOL),
    *(_FLATTEN, *perceptron([400, 120, 84, 10], "ReLU")),
]
_VGG = [
    *(convolution(3, 32, 3, padding=1), _RELU, convolution(32, 32, 3, padding=1), _RELU, _POOL),
    *(convolution(32, 64, 3, padding=1), _RELU, convolution(64, 64, 3, padding=1), _RELU, _POOL),
    *(_FLATTEN, stage("Dense", 64 * 8 * 8, 10)),
]
_CBOW = [
    stage("Embedding", 18_281, 64),  # room for every word of SST's training sentences
    stage("SequencePool", "mean"),
    *perceptron([64, 64, 64, 5], "Tanh"),
]
_OWN = [stage("Dense", 32, 48), *[stage("Derived", "gated", 48, 96)] * 3, stage("Dense", 48, 10)]
_WIDE = perceptron([784, 1024, 1024, 10], "ReLU")


def _normalized(
    inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1
) -> list[Stage]:
    layer = convolution(inputs, outputs, kernel, stride, kernel // 2, groups, bias=False)
    return [layer, stage("BatchNorm", outputs)]


def _build_resnet20() -> list[Stage]:
    """Shortcuts that halve the image are 1×1 convolutions."""
    stages = [*_normalized(3, 16, 3), _RELU]
    for inputs, outputs in itertools.pairwise([16, *[16] * 3, *[32] * 3, *[64] * 3]):
        stride = outputs // inputs
        body = [*_normalized(inputs, outputs, 3, stride), _RELU, *_normalized(outputs, outputs, 3)]
        shortcut = stage("Chain", *_normalized(inputs, outputs, 1, stride))
        block = (
            stage("Residual", *body)
            if stride == 1
            else stage("Sum", stage("Chain", *body), shortcut)
        )
        stages += [block, _RELU]
    return [*stages, stage("GlobalAvgPool2d"), stage("Dense", 64, 10)]


def _build_mobile() -> list[Stage]:
    stages, inputs = [*_normalized(3, 32, 3), _RELU], 32
    for outputs, stride in [(64, 1), (128, 2), (128, 1), (256, 2), (256, 1)]:
        stages += [*_normalized(inputs, inputs, 3, stride, groups=inputs), _RELU]
        stages += [*_normalized(inputs, outputs, 1), _RELU]
        inputs = outputs
    return [*stages, stage("GlobalAvgPool2d"), stage("Dense", inputs, 10)]


def build_gpt(length: int, width: int, head_count: int, block_count: int) -> list[Stage]:
    """A decoder-only transformer over 65 symbols, with normalization before each sublayer."""
    norm = stage("LayerNorm", width)
    attention = stage("Residual", norm, stage("SelfAttention", width, head_count, True))
    expansion = stage("PerToken", norm, *perceptron([width, 4 * width, width], "GELU"))
    return [
        stage("Embedding", 65, width),
        stage("PositionalEmbedding", length, width),
        *[attention, stage("Residual", expansion)] * block_count,
        stage("PerToken", norm, stage("Dense", width, 65)),
    ]


WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("tiny", perceptron([16, 32, 32, 4], "Tanh"), (16,), "dense", 32, 1000, 2.2, 4),
        Workload("mlp", perceptron([784, 256, 128, 10], "ReLU"), (784,), "mnist", 128, 200, 2.2, 3),
        Workload("lenet", _LENET, (1, 28, 28), "mnist", 64, 100, 4.5, 6.5),
        Workload("vgg", _VGG, (3, 32, 32), "dense", 64, 8, 1.6, 2.5),
        Workload("wide", _WIDE, (784,), "mnist", 512, 24, 1.35, 1.7),
        Workload("cbow", _CBOW, (), "sst", 32, 267, 20, 40),
        Workload("rbm", [stage("RBM", 784, 500)], (784,), "binary mnist", 100, 100, 2.5, 4),
        Workload("own", _OWN, (32,), "dense", 64, 200, 2, 3),
        Workload("pinn", [stage("Derived", "burgers", 2, 20)], (2,), "points", 256, 100, 2.5, 5),
        Workload("ode", [stage("Derived", "ode", 2, 32)], (2,), "points", 32, 100, 3, 6),
        Workload("gpt", build_gpt(64, 128, 4, 4), (64,), "tokens", 12, 12, 1.5, 1.8),
        Workload("resnet20", _build_resnet20(), (3, 32, 32), "dense", 64, 4, 1.7, 2.3),
        Workload("mobile", _build_mobile(), (3, 32, 32), "dense", 64, 4, 2, 3),
    ]
}

# Through the other interfaces these must be twice as fast as PyTorch, and the rest never slower.
_TWICE = {
    "loop": ("tiny", "mlp", "lenet", "cbow"),
    "learn": ("tiny", "mlp", "lenet", "cbow"),
    "predict1": ("tiny", "mlp", "lenet"),
    "predict256": (),
}
INTERFACES = ("fit", *_TWICE)


def adapted(workload: Workload, interface: str) -> Workload:
    """The workload with the batch size and the target that go with one of `INTERFACES`."""
    if interface == "fit":
        return workload
    workload = workload._replace(must=2 if workload.name in _TWICE[interface] else 1, goal=None)
    if interface.startswith("predict"):
        batch = int(interface.removeprefix("predict"))
        steps = max(1, min(workload.steps * workload.batch // batch, 256))
        return workload._replace(batch=batch, steps=steps)
    return workload
