"""The kernels that slide a window or normalise, on the terms of `kernel_cases`."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from benchmarks.operators.case import IMAGES, MATRICES, Case, Data
from benchmarks.operators.kernel_cases import Arguments, aten, images, matrices, row, with_channels
from deeplayer import kernels

# The kernel, the stride and the padding, at each size.
POOLS = (2, 2, 0), (2, 2, 0), (3, 2, 1)
PATCHES = (8, 8, 8, 8), (16, 16, 32, 32), (5, 7, 19, 23)


def in_either_layout(operator: Callable[..., Any]) -> list[Callable[..., Any]]:
    """Some of PyTorch's operators are faster on channels-last images, even with the copy."""
    last = torch.channels_last
    return [operator, lambda x, *rest: operator(x.contiguous(memory_format=last), *rest)]


def pools() -> Iterator[Case]:
    def forward(data: Data) -> Sequence[Any]:
        return *data.several(1, IMAGES), *POOLS[data.size], POOLS[data.size][-1]

    def backward(data: Data) -> Sequence[Any]:
        (x, *window), (kernel, stride, pad) = forward(data), POOLS[data.size]
        sizes = [(size + 2 * pad - kernel) // stride + 1 for size in x.shape[2:]]
        return data.normal(*x.shape[:2], *sizes), x, *window

    def by_shape(data: Data) -> Sequence[Any]:
        gradient, x, *window = backward(data)
        return gradient, x.shape, *window

    # PyTorch stores the index of the maximum that we find again, so both passes are timed together.
    def run_our_passes(gradient: Any, x: Any, *window: int) -> Any:
        return kernels.max_pool(x, *window), kernels.max_pool_wrt_x(gradient, x, *window)

    def run_their_passes(x: Any, gradient: Any, *pairs: list[int]) -> Any:
        y, indices = aten.max_pool2d_with_indices.default(x, *pairs)
        return y, aten.max_pool2d_with_indices_backward.default(gradient, x, *pairs, False, indices)

    def largest(gradient: Any, x: Any, *window: int) -> Sequence[Any]:
        return x, gradient, *([n, n] for n in (*window[:3], 1))

    def mean(gradient: Any, shape: Any, *window: int) -> Sequence[Any]:
        return gradient, torch.empty(shape), *([n, n] for n in window[:3]), False, True, None

    for name, peer in (("max_pool", torch.max_pool2d), ("avg_pool", functional.avg_pool2d)):
        yield row(name, forward, in_either_layout(peer), lambda *arguments: arguments[:4])
    yield row(
        "max_pool_wrt_x", backward, in_either_layout(run_their_passes), largest, run_our_passes
    )
    yield row("avg_pool_wrt_x", by_shape, aten.avg_pool2d_backward.default, mean)


def convolutions() -> Iterator[Case]:
    """3 × 3, with padding 1, and as many channels out as in."""

    def weight(data: Data) -> Any:
        channels = IMAGES[data.size][1]
        return data.normal(channels, channels, 3, 3)

    def forward(data: Data) -> Sequence[Any]:
        x, bias = with_channels(1, 1)(data)
        return x, weight(data), bias, 1, 1, 1

    def wrt_x(data: Data) -> Sequence[Any]:
        return *data.several(1, IMAGES), weight(data), IMAGES[data.size], 1, 1, 1

    def backward(wanted: int, gradient: Any, x: Any, weight: Any) -> Any:
        ones, mask = [1, 1], [wanted == part for part in range(3)]
        settings = None, ones, ones, ones, False, [0, 0], 1, mask
        return aten.convolution_backward.default(gradient, x, weight, *settings)[wanted]

    def with_weight(gradient: Any, x: Any, *_: int) -> Sequence[Any]:
        return 1, gradient, x, torch.empty(x.shape[1], x.shape[1], 3, 3)

    yield row("convolution", forward, in_either_layout(torch.conv2d))
    yield row("convolution_wrt_x", wrt_x, backward, lambda g, w, *_: (0, g, g, w))
    yield row("convolution_wrt_weight", images(2, 3, 1, 1, 1), backward, with_weight)
    yield row("convolution_wrt_bias", images(1), partial(torch.sum, dim=(0, 2, 3)))


def columns() -> Iterator[Case]:
    """PyTorch keeps the batch as the first axis. Only views of its arrays are rearranged."""

    def matrix(taps: int, *settings: int) -> Arguments:
        def arguments(data: Data) -> Sequence[Any]:
            batch, channels, height, width = shape = PATCHES[data.size]
            return data.normal(channels * taps, batch * height * width), shape, *settings

        return arguments

    def batch_first(x: Any, shape: Any, *_: int) -> Sequence[Any]:
        return x.view(len(x), shape[0], -1).swapaxes(0, 1).contiguous(), shape[2:], 3, 1, 1

    def as_images(x: Any, shape: Any) -> Sequence[Any]:
        return [x.view(shape[1], shape[0], *shape[2:]).swapaxes(0, 1)]

    yield row("im2col", lambda data: (*data.several(1, PATCHES), 3, 1, 1, 1), unfold)
    yield row("im2col_wrt_x", matrix(9, 3, 1, 1, 1), functional.fold, batch_first)
    yield row("col2im", matrix(1), torch.clone, as_images)
    yield row("col2im_wrt_x", images(1), lambda x: x.swapaxes(0, 1).contiguous())


def unfold(x: Any, *_: int) -> Any:
    return functional.unfold(x, 3, padding=1).swapaxes(0, 1)


def batch_norms() -> Iterator[Case]:
    def forward(x: Any, weight: Any, bias: Any) -> Any:
        return torch.native_batch_norm(x, weight, bias, None, None, True, 0.1, 1e-5)

    def saved(wanted: str) -> Callable[..., Sequence[Any]]:
        def arguments(gradient: Any, x: Any, weight: Any = None) -> Sequence[Any]:
            mask = [part in wanted for part in "xwb"]
            return gradient, x, weight, None, None, *forward(x, weight, None)[1:], True, 1e-5, mask

        return arguments

    def with_moments(data: Data) -> Sequence[Any]:
        """PyTorch is given the statistics too."""
        gradient, x = images(2)(data)
        return gradient, x, *kernels.moments(x, (0, 2, 3))

    backward = aten.native_batch_norm_backward.default
    yield row("batch_norm", with_channels(1, 2), in_either_layout(lambda *a: forward(*a)[0]))
    yield row("batch_norm_gradients", with_channels(2, 1), backward, saved("xwb"))
    yield row("batch_norm_wrt_x", with_channels(2, 1), backward, saved("x"))
    yield row("batch_norm_wrt_weight", with_moments, backward, lambda g, x, *_: saved("w")(g, x))
    yield row("batch_norm_wrt_bias", images(1), partial(torch.sum, dim=(0, 2, 3)))


def layer_norms() -> Iterator[Case]:
    def with_features(count: int, vectors: int) -> Arguments:
        return lambda data: data.several(count) + data.several(vectors, [s[1:] for s in MATRICES])

    def saved(wanted: str) -> Callable[..., Sequence[Any]]:
        def arguments(gradient: Any, x: Any, weight: Any = None) -> Sequence[Any]:
            weight = torch.ones(x.shape[1]) if weight is None else weight
            statistics = torch.native_layer_norm(x, weight.shape, weight, weight, 1e-5)[1:]
            mask = [part in wanted for part in "xwb"]
            return gradient, x, weight.shape, *statistics, weight, weight, mask

        return arguments

    def with_moments(data: Data) -> Sequence[Any]:
        gradient, x = data.several(2)
        return gradient, x, x.mean(1), x.var(1)

    def wrt_weight(gradient: Any, x: Any, mean: Any, variance: Any) -> Any:
        return kernels.layer_norm_wrt_weight(gradient, x, mean=mean, variance=variance)

    backward = aten.native_layer_norm_backward.default
    yield row(
        "layer_norm", with_features(1, 2), torch.layer_norm, lambda x, w, b: (x, w.shape, w, b)
    )
    yield row("layer_norm_gradients", with_features(2, 1), backward, saved("xwb"))
    yield row("layer_norm_wrt_x", with_features(2, 1), backward, saved("x"))
    yield row(
        "layer_norm_wrt_weight",
        with_moments,
        backward,
        lambda g, x, *_: saved("w")(g, x),
        wrt_weight,
    )
    yield row("layer_norm_wrt_bias", matrices(1), partial(torch.sum, dim=0))


def local_response_norms() -> Iterator[Case]:
    """PyTorch composes this one, so its gradient has to go through autograd."""

    def saved(gradient: Any, x: Any, *settings: Any) -> Sequence[Any]:
        return functional.local_response_norm(x.requires_grad_(), *settings), x, gradient

    backward = partial(torch.autograd.grad, retain_graph=True)
    yield row("local_response_norm", images(1, 5, 0.1), functional.local_response_norm)
    yield row("local_response_norm_wrt_x", images(2, 5, 0.1), backward, saved)


def cases() -> Iterator[Case]:
    for group in (pools, convolutions, columns, batch_norms, layer_norms, local_response_norms):
        yield from group()
