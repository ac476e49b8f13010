"""A derived layer exports to ONNX, with free axes."""

import numpy as np
import pytest

import deeplayer as dl
from deeplayer.interop.onnx import ExportError, check_export, to_onnx
from tests.derivatives.test_derived import Block, make_derived
from tests.derivatives.test_numpy import ARRAYS, DIFFERENTIABLE, make_function

FREE = {0: "batch", 1: "steps"}


def attend(self, x):
    batch, steps, _ = x.shape
    heads = self.dense(x + self.positions[:steps]).reshape(batch, steps, 2, 2)
    scores = np.einsum("bqhd,bkhd->bhqk", heads, heads) / np.sqrt(steps)
    weights = self.softmax(np.where(np.tril(np.ones_like(scores)) > 0, scores, -1e9))
    return np.einsum("bhqk,bkhd->bqhd", weights, heads).reshape(len(x), -1) / len(x)


def recur(self, x):
    def step(h, x):
        h = np.tanh(self.dense(h) + x * self.gain.value)
        return h, h.sum(1)

    return dl.scan(step, np.zeros((len(x), 4)), x.swapaxes(0, 1), reverse=True)


def differentiate(self, x):
    def potential(x):
        return np.tanh(self.dense(x)).sum()

    return dl.jvp(dl.grad(potential), x, x)


def write(self, x):
    y = x.copy()
    y[:, 1:] += x[:, :-1].cumsum(1)
    y[np.arange(len(x)), x[..., 0].argmax(1)] = x.mean((0, 1))
    return y[:, ::-1], x[:, ::2].var(1)


@pytest.mark.slow
@pytest.mark.parametrize("forward", [attend, recur, differentiate, write])
def test_free_batch_and_length(forward, rng):
    model = make_derived(
        forward,
        dense=dl.Dense(4, 4),
        softmax=dl.Softmax(-1),
        gain=dl.Parameter((4,), dl.Normal()),
        positions=rng.normal(size=(20, 4)),
    )
    inputs = (rng.normal(size=(*sizes, 4)) for sizes in [(2, 3), (1, 2), (6, 17)])
    check_export(model, *inputs, free=FREE)


def test_weights_keep_their_names_and_layers_their_operators(rng):
    model, x = dl.Dense(4, 4) >> Block(4), rng.normal(size=(1, 4))
    check_export(model, x)
    exported = to_onnx(model, x).graph
    assert {x.name for x in exported.initializer} >= set(dl.parameters(model))
    assert [node.op_type for node in exported.node].count("Gemm") == 3


@pytest.mark.slow
@pytest.mark.parametrize("body", [body for body in DIFFERENTIABLE[1::3] if "[:0]" not in body])
def test_each_function(body):
    with dl.kernels.reference():
        check_export(dl.Lambda(make_function(body)), ARRAYS, free={}, tolerance=1e-3)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda x: sum(row for row in x), "sequence of operations.*free="),
        (lambda x: x[: len(x) // 2], "size or number.*free="),
        (lambda x: x + dl.generator().normal(size=x.shape), "random numbers"),
    ],
)
def test_what_cannot_be_exported_is_refused(forward, message):
    with pytest.raises(ExportError, match=message):
        to_onnx(dl.Lambda(forward), np.ones((4, 2)))
