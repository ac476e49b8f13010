"""A bucket's plan gives the results of each shape's own."""

import copy

import numpy as np
import pytest

import deeplayer as dl
from deeplayer import kernels
from deeplayer.compiler.padding import history, plans
from deeplayer.compiler.traced import Traced

RANDOM = np.random.default_rng(0)


@pytest.fixture
def padded_calls(monkeypatch):
    """Pads from the second shape on, and lists whether each new shape could be padded."""
    monkeypatch.setattr(history, "EXACT_SHAPE_COUNT", 1)
    outcomes, bind = [], plans.BucketPlan.bind

    def record(*arguments):
        call = bind(*arguments)
        outcomes.append(call is not None)
        return call

    monkeypatch.setattr(plans.BucketPlan, "bind", record)
    return outcomes


def draw(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def draw_ids(*shape):
    return RANDOM.integers(0, 5, shape)


def draw_ragged(count):
    return dl.Ragged.from_lists([draw_ids(n) for n in [3, *RANDOM.integers(0, 4, count - 1)]])


class Centered(dl.Derived):
    def __init__(self):
        self.dense = dl.Dense(3, 5)

    def forward(self, x):
        y = self.dense(x)
        return np.concatenate([y[1:] - y[:-1], y[-1:] * y.max(0) - y.mean(0)])


def make_transformer():
    attention = dl.SelfAttention(8, 2, causal=True) >> dl.SelfAttention(8, 2, dropout=0.1)
    return dl.Embedding(500, 8) >> dl.PositionalEmbedding(40, 8) >> attention >> dl.Dense(8, 5)


CASES = {
    "batch norm and dropout": (
        lambda: dl.Dense(3, 7) >> dl.BatchNorm(7) >> dl.Dropout(0.3) >> dl.Dense(7, 5),
        lambda n: (draw(n, 3), draw_ids(n)),
    ),
    "images": (
        lambda: dl.Conv2d(1, 5, 3) >> dl.MaxPool2d(2) >> dl.Flatten(),
        lambda n: (draw(n, 1, 4, 4), draw_ids(n)),
    ),
    "rows that interact": (Centered, lambda n: (draw(n, 3), draw_ids(n))),
    "recurrence": (
        lambda: dl.Bidirectional(dl.GRU(3, 4), dl.GRU(3, 4, reverse=True)) >> dl.Dense(8, 5),
        lambda n: (draw(2, n, 3), draw_ids(2, n)),
    ),
    "batch and length": (make_transformer, lambda n: (draw_ids(n - 5, n), draw_ids(n - 5, n))),
    "repeat": (
        lambda: dl.Repeat(dl.Dense(5, 5) >> dl.BatchNorm(5) >> dl.Tanh(), 14),
        lambda n: (draw(n, 5), draw_ids(n)),
    ),
    "recurrence over a varying batch": (
        lambda: dl.LSTM(3, 5),
        lambda n: (draw(n, 3, 3), draw_ids(n, 3)),
    ),
    "ragged": (
        lambda: dl.Embedding(5, 5) >> dl.SequencePool("mean"),
        lambda n: (draw_ragged(n), draw_ids(n)),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_padded_step_equals_the_reference(name, padded_calls):
    make_model, draw_batch = CASES[name]
    model = make_model()
    twin = copy.deepcopy(model)
    step, reference = (
        dl.TrainingStep(m, dl.CrossEntropy, dl.SGD(m, lr=0.01)) for m in (model, twin)
    )
    for size in (15, 19, 17, 20):
        x, y = draw_batch(size)
        dl.seed(size)
        with kernels.reference():
            expected = reference(x, y)
        dl.seed(size)
        assert step(x, y) == pytest.approx(expected, rel=1e-4)
    assert padded_calls[-3:] == [True] * 3
    for actual, expected in zip(*(dl.parameters(m).values() for m in (model, twin)), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-5)


def test_results_have_the_callers_sizes_for_strided_arguments(padded_calls):
    def function(x):
        rows = x.reshape(-1, 3)
        return kernels.relu(rows), kernels.reduce_sum(rows, 0), len(rows)

    traced, data = Traced(function), draw(2, 30, 3)
    for length in (5, 18, 19):
        rows = data[:, :length].reshape(-1, 3)
        rectified, total, count = traced(data[:, :length])
        np.testing.assert_array_equal(rectified, np.maximum(rows, 0))
        np.testing.assert_allclose(total, rows.sum(0), rtol=1e-4, atol=1e-5)
        assert count == 2 * length
    assert padded_calls == [True, True]


def test_a_branch_on_one_size_is_followed(padded_calls):
    traced = Traced(lambda x: kernels.tanh(x) if len(x) == 19 else kernels.relu(x))
    for size in (5, 18, 19):
        x = draw(size)
        expected = np.tanh(x) if size == 19 else np.maximum(x, 0)
        np.testing.assert_allclose(traced(x), expected, rtol=1e-5)
    assert padded_calls == [True, False]


def test_many_sizes_share_few_plans_and_keep_their_bits():
    weight, data = draw(3, 3), draw(200, 3)
    traced = Traced(lambda x: kernels.matmul(x, weight))
    results = [traced(data[:size]) for size in range(129, 200)]
    assert len(traced.plans) <= history.EXACT_SHAPE_COUNT + 5
    traced.clear_plans()
    for result in results[::-9]:
        np.testing.assert_array_equal(traced(data[: len(result)]), result)
        np.testing.assert_allclose(result, data[: len(result)] @ weight, rtol=1e-4, atol=1e-5)


FIT_OPTIONS = {"loss": dl.CrossEntropy, "epochs": 1, "batch_size": 32, "progress": False}
INTERFACES = {
    "predict": lambda model, _, x, y: dl.predict(model, x, batch_size=32),
    "evaluate": lambda model, _, x, y: dl.evaluate(model, x, y, loss=dl.CrossEntropy),
    "learn": lambda model, _, x, y: model.learn(x, dl.CrossEntropy(y), lr=0.1),
    "fit": lambda model, rule, x, y: dl.fit(model, x, y, optimizer=rule, **FIT_OPTIONS).loss,
}


@pytest.mark.parametrize("name", INTERFACES)
def test_a_new_size_in_a_known_bucket_needs_no_plan(name, padded_calls, monkeypatch):
    def run_sizes(model, optimizer, sizes):
        dl.seed(0)
        return [INTERFACES[name](model, optimizer, x[:size], y[:size]) for size in sizes]

    x, y, model = draw(52, 3), draw_ids(52), dl.Dense(3, 5) >> dl.Tanh()
    twin = copy.deepcopy(model)
    optimizer, twin_optimizer = dl.SGD(model, lr=0.1), dl.SGD(twin, lr=0.1)
    with kernels.reference():
        run_sizes(twin, twin_optimizer, [37, 41, 52])
        expected = run_sizes(twin, twin_optimizer, [49, 50, 51])
    run_sizes(model, optimizer, [37, 41, 52])
    monkeypatch.setattr(plans.Plan, "__init__", None)
    for actual, value in zip(run_sizes(model, optimizer, [49, 50, 51]), expected, strict=True):
        np.testing.assert_allclose(actual, value, rtol=1e-4, atol=1e-6)


def test_a_shape_that_keeps_coming_gets_its_plan(monkeypatch):
    monkeypatch.setattr(history, "EXACT_SHAPE_COUNT", 1)
    policy = history.PlanningPolicy(2)
    assert list(map(policy.should_plan, "abbba")) == [True, False, False, True, True]
    with history.use_exact_plans():
        assert policy.should_plan("c")
