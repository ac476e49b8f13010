"""Each layer in training mode, beside PyTorch's module with the same weights.

Forward is `inspectable_apply` against a call that autograd records. Backward is `adjustment`
against `autograd.grad`, for the parameters and the input.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

import deeplayer as dl
from benchmarks.operators.case import IMAGES, MATRICES, PRODUCTS, Action, Case, Data, Shape, tensors
from benchmarks.operators.image_cases import PATCHES, POOLS, unfold
from benchmarks.operators.kernel_cases import Arguments, drop, labelled, matrices, row, with_divisor

# Batch, channels and length.
SIGNALS = (8, 8, 32), (32, 64, 256), (5, 7, 301)
# Each builds a layer or a module for an input of a given shape.
Builder = Callable[[Shape], Any]


def rows(
    name: str,
    shapes: Sequence[Shape],
    ours: Builder,
    theirs: Builder,
    random: bool = False,
    example: Callable[[Data], Any] | None = None,
    ways: Sequence[Callable[..., Any] | None] = (None,),
) -> Iterator[Case]:
    """The input is `example(data)`, if that is given. A way is `way(module, x)`, or `None` for a
    plain call. PyTorch stores the numbers that a `random` layer of ours draws again, and the
    indices that a max pool finds again, so their backward rows time both passes."""
    times_both_passes = random or name.startswith("MaxPool")

    def start(data: Data) -> tuple[Any, Any]:
        dl.seed(0)
        return ours(shapes[data.size]), example(data) if example else data.several(1, shapes)[0]

    def our_forward(data: Data) -> Action:
        layer, x = start(data)
        return lambda: layer.inspectable_apply(x)[0]

    def our_backward(data: Data) -> Action:
        layer, x = start(data)
        y, aux = layer.inspectable_apply(x)
        gradient = data.normal(*y.shape)
        if times_both_passes:
            return lambda: layer.adjustment(x, layer.aux_data(x), gradient)
        return partial(layer.adjustment, x, aux, gradient)

    def recorded(way: Any, data: Data) -> tuple[Action, list[Any]]:
        (layer, x), module = start(data), theirs(shapes[data.size])
        theirs_in_order = module.parameters() if isinstance(module, nn.Module) else []
        named = dict(zip(dl.parameters(layer), theirs_in_order, strict=True))
        for key, values in dl.parameters(layer).items():
            named[key].data.copy_(torch.from_numpy(values))
        weights = [named[key] for key in sorted(named)]  # as in a flattened adjustment
        inputs = tensors(x if isinstance(x, tuple) else (x,))
        variables = [each.requires_grad_() for each in inputs if each.is_floating_point()]
        forward = partial(way, module, *inputs) if way else partial(module, *inputs)
        return forward, weights + variables

    def their_forward(way: Any, data: Data) -> Action:
        return recorded(way, data)[0]

    def their_backward(way: Any, data: Data) -> Action:
        forward, variables = recorded(way, data)
        y = forward()
        gradient = tensors(data.normal(*y.shape))
        if times_both_passes:
            return lambda: torch.autograd.grad(forward(), variables, gradient)
        return partial(torch.autograd.grad, y, variables, gradient, retain_graph=True)

    yield Case(f"{name} forward", our_forward, [partial(their_forward, w) for w in ways], random)
    yield Case(f"{name} backward", our_backward, [partial(their_backward, w) for w in ways], random)


def call_channels_last(module: Any, x: Any) -> Any:
    return module(x.contiguous(memory_format=torch.channels_last))


def same(name: str, peer: Any, shapes: Sequence[Shape], settings: Builder) -> Iterator[Case]:
    """A layer and a module that take the same settings."""
    layer, random = getattr(dl, name), name == "Dropout"
    ways: list[Any] = [None, lambda module, x: drop(x)] if random else [None]
    if len(shapes[0]) == 4:
        ways.append(call_channels_last)
    sides = (lambda s: layer(*settings(s))), (lambda s: peer(*settings(s)))
    return rows(name, shapes, *sides, random, ways=ways)


def plain_layers() -> Iterator[Case]:
    for name in ("ReLU", "LeakyReLU", "SELU", "Sigmoid", "Tanh", "GELU", "SiLU", "Softplus"):
        yield from same(name, getattr(nn, name), MATRICES, lambda s: ())
    for name, peer, shapes, settings in (
        ("Softmax", nn.Softmax, MATRICES, lambda s: (1,)),
        ("LogSoftmax", nn.LogSoftmax, MATRICES, lambda s: (1,)),
        ("Dropout", nn.Dropout, MATRICES, lambda s: (0.5,)),
        ("LayerNorm", nn.LayerNorm, MATRICES, lambda s: s[1:]),
        ("BatchNorm", nn.BatchNorm2d, IMAGES, lambda s: s[1:2]),
        ("LocalResponseNorm", nn.LocalResponseNorm, IMAGES, lambda s: (5, 0.1)),
        ("Dense", nn.Linear, [size[:2] for size in PRODUCTS], lambda s: (s[1], s[1])),
        ("Conv1d", nn.Conv1d, SIGNALS, lambda s: (s[1], s[1], 5, 1, 2)),
        ("Conv2d", nn.Conv2d, IMAGES, lambda s: (s[1], s[1], 3, 1, 1)),
        ("ConvTranspose2d", nn.ConvTranspose2d, PATCHES, lambda s: (s[1], s[1], 3, 2, 1, 1)),
        ("MaxPool2d", nn.MaxPool2d, IMAGES, lambda s: POOLS[IMAGES.index(s)]),
        ("AvgPool2d", nn.AvgPool2d, IMAGES, lambda s: POOLS[IMAGES.index(s)]),
        ("MaxPool1d", nn.MaxPool1d, SIGNALS, lambda s: (2,)),
        ("AvgPool1d", nn.AvgPool1d, SIGNALS, lambda s: (3, 2, 1)),
        ("RMSNorm", nn.RMSNorm, MATRICES, lambda s: (s[1], 1e-6)),
        ("GroupNorm", nn.GroupNorm, IMAGES, lambda s: (math.gcd(s[1], 4), s[1])),
        ("Flatten", nn.Flatten, IMAGES, lambda s: ()),
    ):
        yield from same(name, peer, shapes, settings)

    def factors(data: Data) -> Any:
        m, k, n = PRODUCTS[data.size]
        return data.normal(m, k), data.normal(k, n)

    def matrix(data: Data) -> Any:
        batch, channels, height, width = IMAGES[data.size]
        return data.normal(channels, batch * height * width)

    def as_images(s: Shape) -> Any:
        return lambda x: x.view(s[1], s[0], *s[2:]).swapaxes(0, 1)

    mean = partial(torch.mean, dim=(2, 3))
    yield from rows("GlobalAvgPool2d", IMAGES, lambda s: dl.GlobalAvgPool2d(), lambda s: mean)
    yield from rows(
        "Reshape", IMAGES, lambda s: dl.Reshape(s[1], -1), lambda s: nn.Flatten(start_dim=2)
    )
    yield from rows("MatMul", PRODUCTS, lambda s: dl.MatMul(), lambda s: torch.mm, example=factors)
    yield from rows("Im2Col", PATCHES, lambda s: dl.Im2Col(3, padding=1), lambda s: unfold)
    yield from rows("Col2Im", IMAGES, lambda s: dl.Col2Im(*s[2:]), as_images, example=matrix)


def resizing_layers() -> Iterator[Case]:
    def flip(x: Any) -> Any:
        return torch.where(torch.rand(len(x), 1, 1, 1) < 0.5, x.flip(-1), x)

    def crop(x: Any) -> Any:
        batch, _, height, width = x.shape
        windows = functional.pad(x, (2, 2, 2, 2)).unfold(2, height, 1).unfold(3, width, 1)
        return windows[torch.arange(batch), :, *torch.randint(5, (2, batch))]

    def slice_crops(x: Any) -> Any:
        height, width = x.shape[2:]
        parts = zip(
            functional.pad(x, (2, 2, 2, 2)), torch.randint(5, (len(x), 2)).tolist(), strict=True
        )
        return torch.stack([image[:, i : i + height, j : j + width] for image, (i, j) in parts])

    def upsample(mode: Any) -> Iterator[Case]:
        sides = (lambda s: dl.Upsample(2, mode)), (lambda s: nn.Upsample(None, 2, mode))
        return rows(f"Upsample {mode}", IMAGES, *sides, ways=[None, call_channels_last])

    def standardize(s: Shape) -> Any:
        mean, std = torch.full(s[1:], 1.0), torch.full(s[1:], 2.0)
        return lambda x: (x - mean) / std

    yield from upsample("nearest")
    yield from upsample("bilinear")
    yield from rows("RandomFlip", IMAGES, lambda s: dl.RandomFlip(), lambda s: flip, True)
    crops = [None, lambda module, x: slice_crops(x)]
    yield from rows(
        "RandomCrop",
        IMAGES,
        lambda s: dl.RandomCrop((s[2], s[3]), 2),
        lambda s: crop,
        True,
        ways=crops,
    )
    yield from rows("Standardize", MATRICES, lambda s: dl.Standardize([1.0] * s[1], 2), standardize)
    yield from rows(
        "GELU approximate", MATRICES, lambda s: dl.GELU(True), lambda s: nn.GELU("tanh")
    )
    yield from rows(
        "Transpose",
        IMAGES,
        lambda s: dl.Transpose(0, 2, 3, 1) >> dl.Tanh(),
        lambda s: lambda x: x.permute(0, 2, 3, 1).tanh(),
    )
    yield from rows(
        "Product broadcast",
        IMAGES,
        lambda s: dl.Product(dl.Identity(), dl.GlobalAvgPool2d(), broadcast=True),
        lambda s: lambda x: x * x.mean((2, 3), keepdim=True),
    )


def forks() -> Iterator[Case]:
    """Each over the branches ReLU and Tanh."""

    def fork(name: str, combine: Callable[..., Any]) -> Iterator[Case]:
        return rows(
            name,
            MATRICES,
            lambda s: getattr(dl, name)(dl.ReLU(), dl.Tanh()),
            lambda s: lambda x: combine(x.relu(), x.tanh()),
        )

    yield from fork("Sum", torch.add)
    yield from fork("Product", torch.mul)
    yield from fork("Concatenate", lambda *parts: torch.cat(parts, 1))
    yield from rows(
        "Residual", MATRICES, lambda s: dl.Residual(dl.ReLU()), lambda s: lambda x: x + x.relu()
    )


def losses() -> Iterator[Case]:
    """One row each, since a loss gives its value and its derivative in one pass."""

    def loss(name: str, peer: Callable[..., Any], arguments: Arguments) -> Case:
        def ours(x: Any, target: Any) -> Any:
            return getattr(dl, name)(target).inspectable_apply(x)[1]

        def theirs(x: Any, target: Any) -> Any:
            return torch.autograd.grad(peer(x.requires_grad_(), target), x)

        return row(f"{name} both ways", arguments, theirs, ours=ours)

    yield loss("MSE", functional.mse_loss, matrices(2))
    yield loss("L1", functional.l1_loss, matrices(2))
    yield loss("Huber", functional.huber_loss, matrices(2))
    yield loss("BinaryCrossEntropy", functional.binary_cross_entropy_with_logits, with_divisor(1))
    yield loss("CrossEntropy", functional.cross_entropy, labelled)

    def distributions(data: Data) -> Any:
        x, target = data.several(2)
        return x, dl.Softmax()(target)

    def transcripts(data: Data) -> Any:
        batch, classes, steps = SIGNALS[data.size]
        return data.normal(batch, steps, classes), data.random.integers(
            1, classes, (batch, steps // 4)
        )

    def divergence(x: Any, target: Any) -> Any:
        return functional.kl_div(x.log_softmax(1), target, reduction="batchmean")

    def focal(x: Any, labels: Any) -> Any:
        entropy = functional.cross_entropy(x, labels, reduction="none")
        return (torch.expm1(-entropy).square() * entropy).mean()

    def ctc(x: Any, labels: Any) -> Any:
        lengths = [x.shape[1]] * len(x), [labels.shape[1]] * len(x)
        return functional.ctc_loss(x.log_softmax(2).transpose(0, 1), labels, *lengths)

    yield loss("KLDivergence", divergence, distributions)
    yield loss("FocalLoss", focal, labelled)
    yield loss("CTCLoss", ctc, transcripts)


def optimizers() -> Iterator[Case]:
    """On a `Dense` layer. Each L-BFGS call takes five iterations from the same weights."""

    def make_problem(data: Data) -> tuple[Any, Any, Any, Any]:
        row_count, inputs, outputs = PRODUCTS[data.size]
        layer, module = dl.Dense(inputs, outputs), nn.Linear(inputs, outputs)
        return layer, module, data.normal(row_count, inputs), data.normal(row_count, outputs)

    def our_lbfgs(data: Data) -> Action:
        layer, _, x, y = make_problem(data)
        optimizer = dl.LBFGS(layer, max_iterations=5, tolerance=0, line_search=False)
        step = dl.TrainingStep(layer, dl.MSE, optimizer)

        def minimize() -> Any:
            layer.weight.value[...], layer.bias.value[...], optimizer.state = 0, 0, {}
            step(x, y)
            return layer.weight.value

        return minimize

    def their_lbfgs(data: Data) -> Action:
        _, module, x, y = tensors(make_problem(data))
        optimizer = torch.optim.LBFGS(module.parameters(), 1, 5, 99, 0, 0)

        def compute_loss() -> Any:
            optimizer.zero_grad()
            (loss := functional.mse_loss(module(x), y)).backward()
            return loss

        def minimize() -> Any:
            module.weight.data.zero_(), module.bias.data.zero_(), optimizer.state.clear()
            optimizer.step(compute_loss)
            return module.weight

        return minimize

    def our_average(data: Data) -> Action:
        ema = dl.EMA(make_problem(data)[0])

        def update_average() -> Any:
            ema.update()
            return ema.count

        return update_average

    def their_average(data: Data) -> Action:
        weights = [weight.data for weight in make_problem(data)[1].parameters()]
        averages = [weight.clone() for weight in weights]
        return lambda: (torch._foreach_lerp_(averages, weights, 0.001), averages)

    yield Case("LBFGS step", our_lbfgs, [their_lbfgs])
    yield Case("EMA update", our_average, [their_average], random=True)


def cases() -> Iterator[Case]:
    for group in (plain_layers, resizing_layers, forks, losses, optimizers):
        yield from group()
