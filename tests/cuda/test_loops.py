"""A long scan is a loop whose body is lowered and compiled once."""

import copy

import numpy as np
import pytest

import deeplayer as dl
from deeplayer.backend.threads import discard_plans
from deeplayer.compiler.cuda import executable, loops, program
from deeplayer.compiler.cuda.layout import LoopLaunch
from tests.cuda.support import assert_same, assert_same_state, on_device
from tests.derivatives.test_derived import make_derived
from tests.kernels.support import normal


@pytest.fixture
def short_iterations(monkeypatch):
    """Short scans become loops of a few steps in an iteration, which leave a remainder."""
    monkeypatch.setattr(loops, "_MOST_UNROLLED_STEPS", 0)
    monkeypatch.setattr(loops, "_ITERATION_NODES", 9)
    discard_plans()
    yield
    discard_plans()


def list_loops(executables):
    return [x for each in executables for x in each.launches if isinstance(x, LoopLaunch)]


def train_on_both_devices(model, x, slack=30):
    """Three steps, of which the later ones replay a CUDA graph."""
    twin, y = dl.to(copy.deepcopy(model), device="cuda"), np.cos(model(x))
    for layer in (twin, model):
        dl.seed(0)
        options = {"epochs": 3, "batch_size": len(x), "shuffle": False, "progress": False}
        dl.fit(layer, x, y, loss=dl.MSE, optimizer=dl.SGD(layer, lr=0.1), **options)
    assert_same_state(twin, model, slack)


def test_recurrences_in_both_directions(short_iterations, separate_temporaries, executables, rng):
    both = dl.Bidirectional(dl.LSTM(2, 3), dl.GRU(2, 3, reverse=True))
    train_on_both_devices(both, normal(rng, 2, 11, 2, dtype="f4"))
    assert max(len(list_loops([each])) for each in executables) == 4


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_library_calls_in_a_loop(precision, prefer, allow, executables, rng):
    prefer("cublas")
    allow(precision)
    model = dl.Repeat(dl.Dense(3, 3) >> dl.Dropout(0.2) >> dl.Tanh(), 15) >> dl.LSTM(3, 2)
    slack = 30 if precision == "float32" else 1000
    train_on_both_devices(model, normal(rng, 2, 5, 3, dtype="f4"), slack)
    assert list_loops(executables)


def test_a_loop_with_unaligned_steps_suits_cudnn(prefer, executables, rng):
    def forward(self, x):
        return dl.scan(lambda total, image: (total + self.conv(image), None), 0 * x[0], x + 1)[0]

    prefer("cudnn")
    model = make_derived(forward, conv=dl.Conv2d(3, 3, 3, padding=1))
    x = normal(rng, 3, 1, 3, 3, 3, dtype="f4")
    assert_same(dl.to(copy.deepcopy(model), device="cuda")(on_device(x)), model(x), slack=30)
    assert list_loops(executables)


def test_nested_loops_that_read_a_sequence_twice(short_iterations, executables, rng):
    def forward(self, x):
        def add_row(total, rows):
            def add_element(inner, pair):
                return np.tanh(inner * self.gain.value + pair[0] * pair[1]), None

            total = dl.scan(add_element, total, rows)[0] + x.sum() / 50
            return total, total

        grid = x.transpose(1, 2, 0, 3)
        return dl.scan(add_row, grid[0, 0], (grid, grid.swapaxes(0, 1)))[1].swapaxes(0, 1)

    model = make_derived(forward, gain=dl.Parameter((2,), dl.Normal()))
    train_on_both_devices(model, normal(rng, 2, 5, 5, 2, dtype="f4"))
    assert any(list_loops([outer.body]) for outer in list_loops(executables))


def test_a_product_in_a_loop_is_tuned_once(prefer, monkeypatch, standin, rng):
    prefer("cublas")
    tuned = []
    monkeypatch.setenv("DEEPLAYER_AUTOTUNE", "1")
    monkeypatch.setattr(program, "tune_nodes", tuned.extend)
    model, x = dl.to(dl.GRU(2, 3), device="cuda"), on_device(normal(rng, 2, 9, 2, dtype="f4"))
    assert_same(model(x), dl.to_device(model(x), "cpu"))
    assert len(tuned) == 2  # The inputs' projection, and the product with the hidden state.


@pytest.mark.parametrize("is_recurrent", [True, False])
def test_lowering_does_not_grow_with_the_length(is_recurrent, monkeypatch, executables):
    monkeypatch.setattr(executable.Executable, "run", lambda *_: None)
    monkeypatch.setattr(loops, "_ITERATION_NODES", 16)
    sizes = []
    for length in (121, 12_001):
        layer = dl.LSTM(2, 3) if is_recurrent else dl.Repeat(dl.Dense(2, 2) >> dl.Tanh(), length)
        model = dl.Dense(2, 2) >> layer
        x = on_device(np.zeros((1, length if is_recurrent else 1, 2), np.float32))
        executables.clear()
        y, aux = dl.to(model, device="cuda").inspectable_apply(x)
        model.adjustment(x, aux, y)
        sizes.append(sum(k.text.count("\n") for each in executables for k in each.kernels))
    assert sizes[1] < 1.5 * sizes[0]
