"""From the same weights and batches, 100 steps follow PyTorch's."""

from typing import ClassVar

import numpy as np
import pytest

import deeplayer as dl
from tests.kernels.support import assert_close, normal

pytestmark = pytest.mark.peer

PEERS = {"Momentum": "SGD", "RMSProp": "RMSprop"}


@pytest.fixture
def torch():
    import torch

    return torch


def mlp(nn):
    ours = dl.Dense(11, 19) >> dl.Tanh() >> dl.Dense(19, 10)
    return ours, nn.Sequential(nn.Linear(11, 19), nn.Tanh(), nn.Linear(19, 10)), (11,)


def tied(nn):
    ours, theirs = dl.Dense(10, 10), nn.Linear(10, 10)
    return ours >> dl.Tanh() >> ours, nn.Sequential(theirs, nn.Tanh(), theirs), (10,)


def shared_parameter(nn):
    ours = dl.Dense(10, 10) >> dl.Tanh() >> dl.Dense(10, 10)
    theirs = nn.Sequential(nn.Linear(10, 10), nn.Tanh(), nn.Linear(10, 10))
    ours[2].weight, theirs[2].weight = ours[0].weight, theirs[0].weight
    return ours, theirs, (10,)


def lenet(nn):
    def layers(library, dense):
        return [
            *(library.Conv2d(1, 6, 5, padding=2), library.ReLU(), library.MaxPool2d(2)),
            *(library.Conv2d(6, 16, 5), library.ReLU(), library.MaxPool2d(2), library.Flatten()),
            *(dense(400, 120), library.ReLU(), dense(120, 84), library.ReLU(), dense(84, 10)),
        ]

    first, *rest = layers(dl, dl.Dense)
    for layer in rest:
        first >>= layer
    return first, nn.Sequential(*layers(nn, nn.Linear)), (1, 28, 28)


def follow(torch, build, ours, theirs, schedule=None, dtype=np.float64, slack=1e3):
    """`ours` and `theirs` make the optimizers. PyTorch's loop clips and accumulates by hand."""
    dl.seed(0)
    rng, (model, peer, shape) = np.random.default_rng(0), build(torch.nn)
    weights = dl.parameters(dl.to(model, dtype=dtype))
    for name, tensor in peer.named_parameters():
        tensor.data = torch.tensor(weights[name])
    optimizer, other = ours(model), theirs(peer.parameters())
    scheduler = schedule and schedule(other)
    for step in range(1, 101):
        labels = rng.integers(10, size=16)
        x = (normal(rng, *shape, 16) + labels / 5).T.reshape(16, *shape).astype(dtype)
        logits, aux = model.inspectable_apply(x)
        loss, derivative = dl.CrossEntropy(labels).inspectable_apply(logits)
        optimizer.step(model.parameter_adjustment(x, aux, derivative))
        expected = torch.nn.functional.cross_entropy(peer(torch.tensor(x)), torch.tensor(labels))
        (expected / optimizer.accumulate).backward()
        assert_close(dtype(loss), expected.item(), slack)
        if step % optimizer.accumulate == 0:
            if optimizer.clip_norm:
                torch.nn.utils.clip_grad_norm_(peer.parameters(), optimizer.clip_norm)
            other.step()
            other.zero_grad()
            if scheduler:
                scheduler.step()
    assert_close(weights, {n: p.detach().numpy() for n, p in peer.named_parameters()}, slack)


def pair(torch, name, options, **ours_alone):
    peer = getattr(torch.optim, PEERS.get(name, name))
    defaults = {"momentum": 0.9} if name == "Momentum" else {}
    return (
        lambda model: getattr(dl, name)(model, **options, **ours_alone),
        lambda parameters: peer(parameters, **defaults | options),
    )


@pytest.mark.parametrize("name", ["SGD", "Momentum", "Adagrad", "RMSProp", "Adam", "AdamW"])
@pytest.mark.parametrize("build", [mlp, tied, shared_parameter])
@pytest.mark.parametrize(
    ("options", "ours_alone"),
    [({}, {}), ({"lr": 0.02, "weight_decay": 0.1}, {"clip_norm": 0.6, "accumulate": 2})],
    ids=["defaults", "options"],
)
def test_each_optimizer(torch, name, build, options, ours_alone):
    follow(torch, build, *pair(torch, name, options, **ours_alone))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Momentum", {"lr": 0.05, "momentum": 0.7, "nesterov": True}),
        ("Adagrad", {"eps": 1e-2}),
        ("RMSProp", {"alpha": 0.8, "eps": 1e-2}),
        ("Adam", {"betas": (0.0, 0.9), "eps": 1e-2}),
    ],
)
def test_each_rule_s_own_settings(torch, name, options):
    follow(torch, mlp, *pair(torch, name, options))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (dl.StepSchedule(30, 0.5), lambda s, o: s.StepLR(o, 30, 0.5)),
        (dl.CosineSchedule(100, 0.1), lambda s, o: s.CosineAnnealingLR(o, 100, 0.001)),
        (dl.WarmUp(20), lambda s, o: s.LinearLR(o, 1 / 20, total_iters=19)),
    ],
)
def test_each_schedule(torch, ours, theirs):
    optimizers = pair(torch, "AdamW", {"lr": 0.01}, schedule=ours)
    follow(torch, mlp, *optimizers, lambda other: theirs(torch.optim.lr_scheduler, other))


class Adadelta(dl.Rule):
    initial_state: ClassVar = {"square": 0.0, "travel": 0.0}

    @staticmethod
    def formula(square, travel, gradient, lr):
        square = 0.9 * square + 0.1 * gradient**2
        change = np.sqrt((travel + 1e-6) / (square + 1e-6)) * gradient
        return square, 0.9 * travel + 0.1 * change**2, -lr * change


def test_a_user_s_rule(torch):
    follow(
        torch,
        mlp,
        lambda model: Adadelta(model, lr=1, weight_decay=0.01),
        lambda parameters: torch.optim.Adadelta(parameters, weight_decay=0.01),
    )


def test_lenet(torch):
    follow(torch, lenet, *pair(torch, "Adam", {}), slack=1e4)


def test_an_mlp_in_float32(torch):
    follow(torch, mlp, *pair(torch, "Adam", {}), dtype=np.float32, slack=1)
