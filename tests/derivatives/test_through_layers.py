"""`jvp` and `vjp` nest through every built-in layer, and agree with its own `adjustment`."""

import copy

import numpy as np
import pytest

import deeplayer as dl
from deeplayer import kernels
from deeplayer.testing import check_layer
from tests.derivatives.differences import assert_close, check_derivatives, draw_like

ROWS, IMAGES, SEQUENCES = (3, 4), (2, 4, 5, 4), (2, 3, 4)
LAYERS = {
    "Dense": (lambda: dl.Dense(4, 2), ROWS),
    **{
        name: (getattr(dl, name), ROWS) for name in ("ReLU", "LeakyReLU", "SELU", "Sigmoid", "Tanh")
    },
    **{name: (getattr(dl, name), ROWS) for name in ("GELU", "SiLU", "Softplus", "Softmax")},
    "LogSoftmax": (dl.LogSoftmax, ROWS),
    "Elementwise": (lambda: dl.Elementwise(lambda x, a: np.sin(a * x) ** 2, a=2.0), ROWS),
    "Conv2d": (lambda: dl.Conv2d(4, 2, 3, 2, 1, groups=2), IMAGES),
    "Conv1d": (lambda: dl.Conv1d(3, 2, 2), SEQUENCES),
    "ConvTranspose2d": (lambda: dl.ConvTranspose2d(4, 2, 2, 2), IMAGES),
    "MaxPool2d": (lambda: dl.MaxPool2d(3, 2, 1), IMAGES),
    "AvgPool2d": (lambda: dl.AvgPool2d(2), IMAGES),
    "GlobalAvgPool2d": (dl.GlobalAvgPool2d, IMAGES),
    "Im2Col": (lambda: dl.Im2Col(2), IMAGES),
    "BatchNorm": (lambda: dl.BatchNorm(4), IMAGES),
    "LayerNorm": (lambda: dl.LayerNorm(4), ROWS),
    "LocalResponseNorm": (lambda: dl.LocalResponseNorm(3, 0.5), IMAGES),
    "Dropout": (lambda: dl.Dropout(0.5), ROWS),
    "LSTM": (lambda: dl.LSTM(4, 2), SEQUENCES),
    "GRU": (lambda: dl.GRU(4, 2, reverse=True), SEQUENCES),
    "SelfAttention": (lambda: dl.SelfAttention(4, 2, causal=True), SEQUENCES),
    "SequencePool": (lambda: dl.SequencePool("max"), SEQUENCES),
    "Residual": (lambda: dl.Residual(dl.Dense(4, 4) >> dl.Tanh()), ROWS),
    "Checkpointed": (lambda: dl.Checkpointed(dl.Dense(4, 4) >> dl.Dropout(0.3)), ROWS),
    "Frozen": (lambda: (dl.Dense(4, 4) >> dl.Tanh()).frozen(), ROWS),
    "RBM": (lambda: dl.RBM(4, 2), ROWS),
    "MSE": (lambda: dl.MSE(np.ones(ROWS)), ROWS),
    "CrossEntropy": (lambda: dl.CrossEntropy([0, 3, 1]), ROWS),
}


class Penalized(dl.Derived):
    """A first derivative of `inner` in each mode, so that training takes second ones."""

    def __init__(self, inner):
        self.inner = inner

    def forward(self, x):
        slope = dl.grad(lambda x: np.sin(self.inner(x)).sum())(x)
        return slope, dl.jvp(self.inner, x, np.cos(x))[1]


def check_weight_gradients(model, x):
    """The adjustment against a central difference along one direction in the parameters."""

    @dl.objective
    def loss(prediction, target):
        return sum(np.sin(part).sum() for part in dl.flatten(prediction)[0])

    def evaluate(vector):
        dl.seed(1)
        dl.unravel_parameters(model, vector)
        return dl.compute_gradients(model, x, loss(None))

    start = dl.ravel_parameters(model)
    direction = draw_like(start)
    after, before = (evaluate(start + step * direction)[0] for step in (1e-6, -1e-6))
    slope = dl.ravel_parameters(evaluate(start)[1]) @ direction
    assert slope == pytest.approx((after - before) / 2e-6, rel=1e-5, abs=1e-7)


def check_second_derivatives(name):
    make_layer, shape = LAYERS[name]
    model, x = dl.to(Penalized(make_layer()), dtype="float64"), draw_like(np.zeros(shape), 2)
    with dl.training():
        check_weight_gradients(model, x)

        def run(transform, *arguments):
            dl.seed(1)
            return transform(*arguments)

        direction = draw_like(x)
        y, tangent = run(dl.jvp, model, x, direction)
        after, before = (run(model, x + step * direction) for step in (1e-6, -1e-6))
        assert_close(tangent, dl.map_leaves(lambda a, b: (a - b) / 2e-6, after, before), 1e-5)
        gradient = run(dl.vjp, model, x)[1](y)
        expected = sum(np.sum(a * b) for a, b in zip(y, tangent, strict=True))
        assert np.sum(gradient * direction) == pytest.approx(expected)


@pytest.mark.parametrize("name", [name for name in LAYERS if name not in ("LSTM", "GRU")])
def test_second_derivatives_by_reference(name):
    with kernels.reference():
        check_second_derivatives(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Conv2d", "MaxPool2d", "BatchNorm", "LSTM", "GRU"])
def test_compiled_second_derivatives(name):
    check_second_derivatives(name)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["max"])
def test_second_derivatives_through_ragged_words(mode):
    class Sensitivity(dl.Derived):
        def __init__(self):
            self.words = dl.Embedding(6, 4)
            self.rest = dl.GRU(4, 3) >> dl.Tanh() >> dl.SequencePool(mode)

        def forward(self, words):
            vectors = self.words(words)
            slope = dl.grad(lambda vectors: np.sin(self.rest(vectors)).sum())(vectors)
            return dl.jvp(self.rest, vectors, slope)

    words = dl.Ragged.from_lists([[1, 5, 1], [0], [2, 3]])
    check_weight_gradients(dl.to(Sensitivity(), dtype="float64"), words)


def test_third_derivatives_of_a_network():
    network = dl.to(dl.Dense(2, 3) >> dl.Tanh() >> dl.Dense(3, 1), dtype="float64")
    with kernels.reference():
        check_derivatives(network, draw_like(np.zeros((2, 2))), order=3)


@pytest.mark.slow
def test_a_gradient_penalty_passes_the_layer_laws(rng):
    check_layer(Penalized(dl.Dense(4, 3) >> dl.Softplus()), rng.normal(size=ROWS))


def test_forward_mode_keeps_an_activations_own_derivative():
    x = np.array([-200, 0, 200], np.float32)
    for layer in (dl.ReLU(), dl.Sigmoid(), dl.SiLU()):
        assert_close(dl.jvp(layer, x, np.ones(3))[1], dl.vjp(layer, x)[1](np.ones(3)), 1e-6)


def test_a_frozen_view_adds_nothing_to_the_live_layers_gradient(rng):
    class Both(dl.Derived):
        def __init__(self, live, view):
            self.live, self.penalty = live, Penalized(view.frozen())

        def forward(self, x):
            return self.live(x) + sum(self.penalty(x))

    shared, x = dl.Dense(4, 4), rng.normal(size=ROWS)
    with kernels.reference():
        tied, apart = (
            dl.compute_gradients(Both(shared, view), x, dl.MSE(x))
            for view in (shared, copy.deepcopy(shared))
        )
    assert_close(tied, apart, 1e-6)


def test_a_layer_that_runs_in_python_may_be_nested_at_any_depth(rng):
    class Sine(dl.Function):
        def inspectable_apply(self, x):
            return np.sin(x), None

        def backprop(self, x, aux, gradient):
            return gradient * np.cos(x)

    class Doubled(dl.Derived):
        def __init__(self, inner):
            self.inner = inner

        def forward(self, x):
            return 2 * self.inner(x)

    model, x = Doubled(Doubled(Doubled(Sine()))), rng.normal(size=(2, 3))
    y, aux = model.inspectable_apply(x)
    np.testing.assert_allclose(y, 8 * np.sin(x))
    np.testing.assert_allclose(model.backprop(x, aux, np.ones_like(y)), 8 * np.cos(x))
