"""Each kernel beside the PyTorch operator for the same job.

PyTorch's gradients are its own backward operators, called without autograd, and they get for free
whatever its forward pass would have saved.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from benchmarks.operators.case import IMAGES, MATRICES, PRODUCTS, Action, Case, Data, tensors
from deeplayer import kernels

aten = torch.ops.aten
Arguments = Callable[[Data], Sequence[Any]]


def row(
    name: str,
    arguments: Arguments,
    peer: Callable[..., Any] | list[Callable[..., Any]],
    saved: Callable[..., Sequence[Any]] = lambda *arguments: arguments,
    ours: Callable[..., Any] | None = None,
    random: bool = False,
) -> Case:
    """`saved` turns the kernel's arguments into the peer's, outside the timing."""

    def theirs(way: Callable[..., Any], data: Data) -> Action:
        return partial(way, *saved(*tensors(arguments(data))))

    kernel = ours or getattr(kernels, name)
    ways = [partial(theirs, way) for way in (peer if isinstance(peer, list) else [peer])]
    return Case(name, lambda data: partial(kernel, *arguments(data)), ways, random)


def matrices(count: int, *settings: Any) -> Arguments:
    return lambda data: (*data.several(count), *settings)


def images(count: int, *settings: Any) -> Arguments:
    return lambda data: (*data.several(count, IMAGES), *settings)


def with_divisor(count: int) -> Arguments:
    return lambda data: (*data.several(count), data.fractions(*MATRICES[data.size]))


def with_channels(count: int, vectors: int, *settings: Any) -> Arguments:
    def arguments(data: Data) -> Sequence[Any]:
        channels = [data.fractions(IMAGES[data.size][1]) for _ in range(vectors)]
        return *data.several(count, IMAGES), *channels, *settings

    return arguments


def arithmetic() -> Iterator[Case]:
    for name in ("add", "sub", "mul", "div"):
        yield row(name, with_divisor(1), getattr(torch, name))
        yield row(f"axis_{name}", with_channels(1, 1, 1), getattr(torch, name), _along)
    for name in ("add_wrt_a", "add_wrt_b", "sub_wrt_a", "axis_add_wrt_a", "axis_sub_wrt_a"):
        yield row(name, matrices(1), torch.clone)
    yield row("sub_wrt_b", matrices(1), torch.neg)
    yield row("mul_wrt_a", matrices(2), torch.mul)
    yield row("mul_wrt_b", matrices(2), torch.mul)
    yield row("div_wrt_a", with_divisor(1), torch.div)
    yield row("div_wrt_b", with_divisor(2), lambda g, a, b: (g * a).div_(b).div_(b).neg_())
    others = 0, 2, 3
    yield row("axis_add_wrt_b", images(1, 1), lambda g, _: g.sum(others))
    yield row("axis_sub_wrt_b", images(1, 1), lambda g, _: g.sum(others).neg_())
    yield row("axis_mul_wrt_a", with_channels(1, 1, 1), torch.mul, _along)
    yield row("axis_mul_wrt_b", images(2, 1), lambda g, a, _: (g * a).sum(others))
    yield row("axis_div_wrt_a", with_channels(1, 1, 1), torch.div, _along)
    yield row(
        "axis_div_wrt_b", with_channels(2, 1, 1), lambda g, a, b, _: (g * a).sum(others) / -(b * b)
    )


def _along(a: Any, b: Any, axis: int) -> Sequence[Any]:
    return a, b[:, None, None]


def reductions() -> Iterator[Case]:
    def spread(data: Data) -> Sequence[Any]:
        return data.normal(MATRICES[data.size][0], 1), MATRICES[data.size], 1

    yield row("reduce_sum", matrices(1, 1), torch.sum)
    yield row("reduce_mean", matrices(1, 0), torch.mean)
    yield row("reduce_sum_wrt_x", spread, lambda g, shape, _: g.expand(shape).contiguous())
    yield row("reduce_mean_wrt_x", spread, lambda g, shape, _: g.expand(shape) / shape[1])
    yield row(
        "moments", matrices(1, 1), [lambda x, _: torch.var_mean(x, 1, False)[::-1], _two_passes]
    )


def _two_passes(x: Any, axis: int) -> Any:
    mean = x.mean(axis, True)
    return mean, (x - mean).square_().mean(axis)


def activations() -> Iterator[Case]:
    def with_result(name: str) -> Arguments:
        def arguments(data: Data) -> Sequence[Any]:
            gradient, x = data.several(2)
            with kernels.reference():
                return gradient, np.ascontiguousarray(getattr(kernels, name)(x))

        return arguments

    def ending(*rest: Any) -> Callable[..., Sequence[Any]]:
        return lambda *arrays: (*arrays, *rest)

    def selu(gradient: Any, y: Any) -> Sequence[Any]:
        return gradient, 1.6732632423543772, 1.0507009873554805, 1, True, y

    for name, forward, backward, saved in (
        ("relu", torch.relu, aten.threshold_backward, ending(0)),
        ("leaky_relu", functional.leaky_relu, aten.leaky_relu_backward, ending(0.01, False)),
        ("gelu", functional.gelu, aten.gelu_backward, ending()),
        ("silu", functional.silu, aten.silu_backward, ending()),
        ("softplus", functional.softplus, aten.softplus_backward, ending(1, 20)),
    ):
        yield row(name, matrices(1), forward)
        yield row(f"{name}_wrt_x", matrices(2), backward.default, saved)
    # On both sides, these gradients start from the forward result.
    for name, settings, backward, saved in (
        ("selu", (), aten.elu_backward.default, selu),
        ("sigmoid", (), aten.sigmoid_backward.default, ending()),
        ("tanh", (), aten.tanh_backward.default, ending()),
        ("softmax", (1,), torch._softmax_backward_data, ending(1, torch.float32)),
        ("log_softmax", (1,), torch._log_softmax_backward_data, ending(1, torch.float32)),
    ):
        ours = partial(_from_result, getattr(kernels, f"{name}_wrt_x"))
        yield row(name, matrices(1, *settings), getattr(torch, name))
        yield row(f"{name}_wrt_x", with_result(name), backward, saved, ours)

    yield row("dropout", matrices(1, 0.5), [partial(torch.dropout, train=True), drop], random=True)
    # PyTorch stores the mask that we draw again, so both passes are timed together.
    ways: list[Callable[..., Any]] = [_drop_natively_in_both_passes, _drop_in_both_passes]
    yield row("dropout_wrt_x", matrices(2, 0.5), ways, ours=_run_dropout_passes, random=True)


def _run_dropout_passes(x: Any, gradient: Any, rate: float) -> Any:
    key = kernels.next_key()
    return kernels.dropout(x, rate, key), kernels.dropout_wrt_x(gradient, rate, key)


def _drop_natively_in_both_passes(x: Any, gradient: Any, rate: float) -> Any:
    y, mask = torch.native_dropout(x, rate, True)
    return y, aten.native_dropout_backward.default(gradient, mask, 1 / (1 - rate))


def _drop_in_both_passes(x: Any, gradient: Any, rate: float) -> Any:
    mask = torch.rand_like(x).ge_(rate).div_(1 - rate)
    return x * mask, gradient * mask


def drop(x: Any, rate: float = 0.5) -> Any:
    return x * torch.rand_like(x).ge_(rate).div_(1 - rate)


def _from_result(kernel: Callable[..., Any], gradient: Any, y: Any) -> Any:
    return kernel(gradient, y, y=y)


def products() -> Iterator[Case]:
    def of(*shapes: str) -> Arguments:
        return lambda data: [
            data.normal(*(PRODUCTS[data.size]["mkn".index(axis)] for axis in shape))
            for shape in shapes
        ]

    yield row("matmul", of("mk", "kn"), torch.mm)
    yield row("matmul_wrt_a", of("mn", "kn"), torch.mm, lambda g, b: (g, b.T))
    yield row("matmul_wrt_b", of("mn", "mk"), torch.mm, lambda g, a: (a.T, g))
    yield row("linear", of("mk", "nk", "n"), functional.linear)
    yield row("linear_wrt_x", of("mn", "nk"), torch.mm)
    yield row("linear_wrt_weight", of("mn", "mk"), torch.mm, lambda g, x: (g.T, x))
    yield row("linear_wrt_bias", matrices(1), partial(torch.sum, dim=0))


def labelled(data: Data) -> Sequence[Any]:
    rows, classes = MATRICES[data.size]
    return data.normal(rows, classes), data.random.integers(classes, size=rows)


def losses() -> Iterator[Case]:
    one = torch.tensor(1.0)

    def cross_entropy_gradient(y: Any, labels: Any, count: Any) -> Any:
        gradient = aten.nll_loss_backward.default(one, y, labels, None, 1, -100, count)
        return torch._log_softmax_backward_data(gradient, y, 1, torch.float32)

    yield row("mse", matrices(2), functional.mse_loss)
    yield row("mse_wrt_prediction", matrices(2), partial(aten.mse_loss_backward, one, reduction=1))
    yield row("cross_entropy", labelled, functional.cross_entropy)
    yield row(
        "cross_entropy_wrt_logits",
        labelled,
        cross_entropy_gradient,
        lambda x, labels: (x.log_softmax(1), labels, one * len(x)),
    )
    yield row("binary_cross_entropy", with_divisor(1), functional.binary_cross_entropy_with_logits)
    yield row(
        "binary_cross_entropy_wrt_logits",
        with_divisor(1),
        lambda x, target: x.sigmoid().sub_(target).div_(x.numel()),
    )


def steps() -> Iterator[Case]:
    """PyTorch's fused operators, below `torch.optim`. It has none for RMSProp."""
    common = {"weight_decay": 0.0, "maximize": False}
    plain = {"lr": 1e-3, "dampening": 0.0, "nesterov": False, "is_first_step": False} | common
    count = [torch.tensor(1.0)]

    def sgd(weight: Any, gradient: Any) -> None:
        weight.add_(gradient, alpha=-1e-3)

    def momentum(weight: Any, gradient: Any, velocity: Any) -> None:
        torch._fused_sgd_([weight], [gradient], [velocity], momentum=0.9, **plain)

    def adagrad(weight: Any, gradient: Any, total: Any) -> None:
        settings = {"lr": 1e-2, "lr_decay": 0.0, "eps": 1e-10}
        torch._fused_adagrad_([weight], [gradient], [total], count, **settings, **common)

    def rms_prop(weight: Any, gradient: Any, square: Any) -> None:
        square.mul_(0.99).addcmul_(gradient, gradient, value=0.01)
        weight.addcdiv_(gradient, square.sqrt().add_(1e-8), value=-1e-2)

    def adam(weight: Any, gradient: Any, mean: Any, square: Any, step: int) -> None:
        settings = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False}
        torch._fused_adam_([weight], [gradient], [mean], [square], [], count, **settings, **common)

    def moving(step: Callable[..., Any]) -> Callable[..., Any]:
        return lambda weight, *rest: step(weight, *rest) or weight

    for peer, arguments in (
        (sgd, matrices(2)),
        (momentum, matrices(3)),
        (adagrad, with_divisor(2)),
        (rms_prop, with_divisor(2)),
        (adam, lambda data: (*with_divisor(3)(data), 1)),
    ):
        name = peer.__name__
        yield row(name, arguments, moving(peer), ours=moving(getattr(kernels, name)))


def copies() -> Iterator[Case]:
    def picks(data: Data) -> Sequence[Any]:
        rows = MATRICES[data.size][0]
        return *data.several(1), data.random.integers(rows, size=rows)

    yield row("copy", matrices(1), torch.clone)
    yield row("take_rows", picks, torch.index_select, lambda x, rows: (x, 0, rows))
    yield row("concatenate", lambda data: (data.several(2), 1), torch.cat)


def boltzmann() -> Iterator[Case]:
    def of(*shapes: str) -> Arguments:
        return lambda data: [
            data.fractions(*(PRODUCTS[data.size]["nvh".index(axis)] for axis in shape)) - 0.55
            for shape in shapes
        ]

    def draw(totals: Any) -> Any:
        return totals.sigmoid_(), torch.rand_like(totals).lt_(totals)

    def correction(v0: Any, h0: Any, v1: Any, h1: Any) -> Any:
        return (h1.T @ v1).addmm_(h0.T, v0, beta=1 / len(v1), alpha=-1 / len(v0))

    def free_energy(v: Any, weight: Any, a: Any, b: Any) -> Any:
        return -functional.softplus(functional.linear(v, weight, b)).sum(1).addmv_(v, a)

    def energy(v: Any, h: Any, weight: Any, a: Any, b: Any) -> Any:
        return -functional.linear(v, weight, b).mul_(h).sum(1).addmv_(v, a)

    def up(v: Any, weight: Any, bias: Any) -> Any:
        return draw(functional.linear(v, weight, bias))

    def down(h: Any, weight: Any, bias: Any) -> Any:
        return draw(torch.addmm(bias, h, weight))

    yield row("hidden_states", of("nv", "hv", "h"), up, random=True)
    yield row("visible_states", of("nh", "hv", "v"), down, random=True)
    yield row("weight_correction", of("nv", "nh", "nv", "nh"), correction)
    yield row("free_energy", of("nv", "hv", "v", "h"), free_energy)
    yield row("energy", of("nv", "nh", "hv", "v", "h"), energy)


def cases() -> Iterator[Case]:
    for group in (arithmetic, reductions, activations, products, losses, steps, copies, boltzmann):
        yield from group()
