"""A chain with a user's layers in it takes the same steps as the protocol's own loop."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import deeplayer as dl
from tests.training.parts import Affine, Scale, Spy
from tests.training.test_replay import CHANGES, OPTIONS, RULES, agree


class Gain(dl.Layer):
    def __init__(self):
        self.gain = dl.Parameter(np.linspace(0.5, 1.5, 3))

    def inspectable_apply(self, x):
        return x * self.gain.value, None

    def adjustment(self, x, aux, gradient):
        return (gradient * x).sum(0), gradient * self.gain.value

    def move(self, adjustment):
        self.gain.value += adjustment


STAGES = {
    "dense": lambda: dl.Dense(3, 3),
    "tanh": dl.Tanh,
    "dropout": lambda: dl.Dropout(0.25),
    "norm": lambda: dl.BatchNorm(3),
    "frozen": lambda: dl.Dense(3, 3).frozen(),
    "gain": Gain,
    "scale": lambda: Scale(0.9),
    "affine": lambda: Affine(3),
    "spy": Spy,
    "nested": lambda: dl.Residual(dl.Dense(3, 3) >> Gain()),
}


@pytest.mark.slow
@settings(max_examples=25)
@given(
    st.lists(st.sampled_from(list(STAGES)), min_size=1, max_size=5),
    st.integers(0, 5),
    st.sampled_from(["sgd", "adam"]),
    OPTIONS,
    CHANGES,
)
def test_equals_the_plain_loop(names, place, rule, options, changes):
    dl.seed(0)
    made = {name: STAGES[name]() for name in names}  # A name that repeats is a tied layer.
    stages = [made[name] for name in names]
    stages.insert(place, Gain())
    if {"scale", "affine"} & set(names):  # Decay cannot find the weights of these.
        options, changes = options | {"weight_decay": 0}, set(changes) - {"decay"}
    x, y = np.random.default_rng(0).normal(size=(2, 11, 3))

    def make(model):
        return RULES[rule](model, lr=0.02, **options)

    agree(["fit", "step"], dl.to(dl.Chain(stages), dtype="f8"), make, x, y, 4, changes)


def test_a_user_s_layer_may_change_its_output_s_shape_from_step_to_step():
    class Repeats(dl.Function):
        calls = 0

        def inspectable_apply(self, x):
            self.calls += 1
            return np.repeat(x[:, None], self.calls, axis=1)[..., None], None

        def backprop(self, x, aux, gradient):
            return gradient.sum((1, 3))

    def train(make_step):
        dl.seed(0)
        mean = dl.Lambda(
            lambda x: x.mean((1, 3)),
            lambda x, g: np.broadcast_to(g[:, None, :, None] / x.shape[1], x.shape),
        )
        model = dl.Dense(3, 2) >> Repeats() >> dl.Tanh() >> mean >> dl.Dense(2, 1)
        step = make_step(model)
        return [step(np.ones((4, 3)), np.ones((4, 1))) for _ in range(4)]

    replayed = train(lambda model: dl.TrainingStep(model, dl.MSE, dl.SGD(model, lr=0.1)))
    plain = train(lambda model: lambda x, y: model.learn(x, dl.MSE(y), lr=0.1))
    assert replayed == pytest.approx(plain, rel=1e-5)
    assert replayed[-1] < replayed[0]
