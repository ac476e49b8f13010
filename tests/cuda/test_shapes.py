"""Padded plans and uneven sequences on the GPU."""

import copy

import numpy as np

import deeplayer as dl
from deeplayer.backend.devices import to_host
from deeplayer.compiler.padding import history
from tests.cuda.support import assert_same_state, on_device
from tests.kernels.support import normal


def test_padded_steps_equal_those_of_the_cpu(monkeypatch, rng):
    monkeypatch.setattr(history, "EXACT_SHAPE_COUNT", 1)
    batches = [(normal(rng, size, 3), normal(rng, size, 2)) for size in (5, 18, 19)]
    losses = []
    for device, move in (("cpu", np.asarray), ("cuda", on_device)):
        dl.seed(0)
        model = dl.Dense(3, 2) >> dl.Tanh()
        dl.to(model, device=device)
        step = dl.TrainingStep(model, dl.MSE, dl.SGD(model, lr=0.1))
        losses.append([step(move(x), move(y)) for x, y in batches])
        losses[-1] += [to_host(model(move(x))).sum() for x, _ in batches]
    np.testing.assert_allclose(*losses, rtol=1e-4)


def test_uneven_sequences_train_as_on_the_cpu(rng):
    lengths = [30, 0, 3, 1, 2, 2, 1, 3]
    x, y = dl.Ragged(normal(rng, sum(lengths), 2, dtype="f4"), lengths), normal(rng, 8, 2)
    model = dl.SelfAttention(2, 1) >> dl.LastStep()
    twin = dl.to(copy.deepcopy(model), device="cuda")
    for layer in (twin, model):
        options = {"epochs": 1, "batch_size": 8, "shuffle": False, "progress": False}
        dl.fit(layer, x, y, loss=dl.MSE, optimizer=dl.SGD(layer, lr=0.1), **options)
    assert_same_state(twin, model)
