"""Derived layers and transforms give on the GPU what they give on the CPU."""

import copy

import numpy as np
import pytest

import deeplayer as dl
import deeplayer.graph as mn
from tests.cuda.support import Gain, assert_same, assert_same_state, on_device
from tests.derivatives.test_derived import Block, make_derived
from tests.derivatives.test_export import attend, differentiate, recur, write


def hold_python_layer(self, x):
    return self.python(x.reshape(-1, 4) * self.gain.value + np.arange(4)).cumsum(0)


def solve(self, x):
    return np.linalg.solve(x @ x.mT + np.eye(3), self.block(x))


@pytest.mark.parametrize("forward", [attend, differentiate, recur, write, solve, hold_python_layer])
def test_both_passes_and_the_move(forward, rng):
    model = make_derived(
        forward,
        dense=dl.Dense(4, 4),
        block=Block(4),
        python=Gain(4),
        softmax=dl.Softmax(-1),
        gain=dl.Parameter((4,), dl.Normal()),
        positions=rng.normal(size=(3, 4)).astype(np.float32),
    )
    twin, x = dl.to(copy.deepcopy(model), device="cuda"), rng.normal(size=(2, 3, 4))
    results = []
    for layer, given in ((twin, on_device(x)), (model, x)):
        y, aux = layer.inspectable_apply(given)
        adjustment, backprop = layer.adjustment(given, aux, y)
        layer.move(adjustment)
        results.append((y, backprop, adjustment))
    assert_same(*results, slack=30)
    assert_same_state(twin, model, slack=30)


def test_fit_with_an_objective(rng):
    @dl.objective
    def loss(prediction, target):
        return {"squared": ((prediction - target) ** 2).mean()}

    model, x = Block(4), rng.normal(size=(8, 4))
    twin = dl.to(copy.deepcopy(model), device="cuda")
    for layer in (twin, model):
        options = {"epochs": 2, "batch_size": 4, "shuffle": False, "progress": False}
        dl.fit(layer, x, 0 * x, loss=loss, optimizer=dl.SGD(layer, lr=0.1), **options)
    assert_same_state(twin, model)


def test_numpy_on_tensors(rng):
    x, results = rng.normal(size=(3, 4)), []
    for given in (on_device(x), x):
        tensor = mn.astensor(given)
        mn.backward(y := np.tril(tensor @ tensor.T).std(0) * tensor[[0, 0, 2], 1] + tensor.max(1))
        results.append((y.data, tensor.grad))
    assert_same(*results, slack=10)
