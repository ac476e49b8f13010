"""Formulas that a convolution applies as it packs its operands, and the stages that do so."""

import copy

import numpy as np
import pytest

import deeplayer as dl
from deeplayer import kernels
from deeplayer.compiler.cpu import program
from tests.kernels.support import agree, assert_close, normal, threads


def build_separable_model(channels, stride=2, bias=False):
    model = dl.Conv2d(3, channels, 3, padding=1, bias=bias) >> dl.BatchNorm(channels) >> dl.Tanh()
    model >>= dl.Conv2d(channels, channels, 3, stride, 1, groups=channels, bias=bias)
    model >>= dl.BatchNorm(channels) >> dl.ReLU() >> dl.Conv2d(channels, 19, 1) >> dl.BatchNorm(19)
    return model >> dl.GlobalAvgPool2d() >> dl.Dense(19, 5)


def train_copy(model, x, labels):
    trained = copy.deepcopy(model)
    with dl.training():
        losses = [trained.learn(x, dl.CrossEntropy(labels), lr=0.1) for _ in range(2)]
    return np.float32(losses), dl.parameters(trained)


@pytest.mark.parametrize(
    ("shape", "thread_count"),
    [
        ((1, 3, 45, 70), 2),
        pytest.param((2, 3, 45, 70), 3, marks=pytest.mark.slow),
        pytest.param((40, 3, 21, 21), 64, marks=pytest.mark.slow),
    ],
)
def test_separable_models_equal_the_reference(rng, shape, thread_count):
    dl.seed(0)
    model, x = (
        build_separable_model(21, bias=thread_count == 3),
        normal(rng, *shape, dtype=np.float32),
    )
    labels = rng.integers(5, size=len(x))
    model(x)  # Initializes the weights, so that the copies share their values.
    with kernels.reference():
        expected = train_copy(model, x, labels)
    with threads(thread_count):
        actual = train_copy(model, x, labels)
        np.testing.assert_equal(train_copy(model, x, labels), actual)
    assert_close(actual, expected, slack=20)


def test_normalized_activations_and_their_gradients_are_not_stored(rng, monkeypatch):
    stages, fuse = [], program.fused

    def record_stages(*arguments):
        stages[:] = fuse(*arguments)
        return list(stages)

    monkeypatch.setattr(program, "fused", record_stages)
    x = normal(rng, 8, 3, 20, 20, dtype=np.float32)
    with threads(1):
        train_copy(build_separable_model(21, stride=1), x, rng.integers(5, size=8))
    written, passed = set(), set()
    for stage in stages:
        images = [access for access in stage.accesses if access.symbol.shape == (8, 21, 20, 20)]
        passed |= written & {access.symbol.buffer for access in images}
        written |= {access.symbol.buffer for access in images if access.writes}
    assert len(passed) == 4  # The results of two convolutions, and the gradients that reach them.


@pytest.mark.parametrize("use", ["overwritten", "returned", "transposed"])
def test_a_formula_that_cannot_be_inlined_is_stored(rng, use):
    @kernels.kernel
    def convolve(x, weight):
        x = kernels.copy(x)
        images = kernels.batch_norm(x)
        if use == "overwritten":
            kernels.assign(x, kernels.relu(x))
        y = kernels.convolution(images, weight, None, 1, 1, 1, 1, 21)
        if use == "transposed":
            return y, kernels.convolution(images.mT, weight, None, 1, 1, 1, 1, 21)
        return y, images if use == "returned" else x

    x = normal(rng, 3, 9, 9, 21, dtype=np.float32).transpose(0, 3, 1, 2)
    agree(convolve, x, normal(rng, 21, 1, 3, 3, dtype=np.float32))
