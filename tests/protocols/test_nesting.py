"""Work on a model is linear in its depth and length. Python calls are counted, not seconds."""

import copy
import pickle
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import deeplayer as dl

X = np.random.default_rng(0).normal(size=(3, 4))


class Named(dl.Learner):
    def __init__(self, body):
        self.body = body


class Plain(dl.Wrapper):
    """A user's wrapper that states its widths by reading its child's."""

    def __init__(self, inner):
        self.inner = inner

    input_width = property(lambda self: self.inner.input_width)
    output_width = property(lambda self: self.inner.output_width)

    def inspectable_apply(self, x):
        return self.inner.inspectable_apply(x)

    def adjustment(self, x, aux, gradient):
        return self.inner.adjustment(x, aux, gradient)


# Each nests a model one level deeper, and does the same to a plain function.
LEVELS = {
    "residual": (lambda m: dl.Residual(m >> dl.Tanh()), lambda f, x: x + np.tanh(f(x))),
    "sum": (lambda m: dl.Sum(m, dl.Tanh()), lambda f, x: f(x) + np.tanh(x)),
    "product": (lambda m: dl.Product(m, dl.Tanh()), lambda f, x: f(x) * np.tanh(x)),
    "concatenate": (
        lambda m: dl.Concatenate(m, dl.Tanh()) >> dl.Reshape(2, 4) >> dl.SequencePool(),
        lambda f, x: (f(x) + np.tanh(x)) / 2,
    ),
    "combinator": (lambda m: dl.Combinator(m, dl.Tanh(), dl.Select(0)), lambda f, x: f(x)),
    "repeat": (lambda m: dl.Repeat(m, 1), lambda f, x: f(x)),
    "learner": (lambda m: Named(m >> dl.Tanh()), lambda f, x: np.tanh(f(x))),
    "wrapper": (lambda m: Plain(m >> dl.Tanh()), lambda f, x: np.tanh(f(x))),
}


def build(names):
    model = dl.to(dl.Dense(4, 4), dtype=np.float64)
    for name in names:
        model = LEVELS[name][0](model)
    return model


def count_calls(function, *arguments):
    count = 0

    def increment(*_):
        nonlocal count
        count += 1

    sys.setprofile(increment)
    try:
        function(*arguments)
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.slow
@settings(max_examples=3)
@given(st.lists(st.sampled_from(list(LEVELS)), min_size=1, max_size=4))
def test_work_is_linear_in_depth(tmp_path, pattern):
    operations = {
        "call": lambda model: model(X),
        "learn": lambda model: model.learn(X, dl.MSE(X), lr=0.0),
        "repr": repr,
        "copy": copy.deepcopy,
        "save": lambda model: dl.save(tmp_path / "model", model),
        "edit": lambda model: dl.add_lora(model, 1),
    }

    def measure(depth):
        names = (pattern * depth)[:depth]
        with dl.kernels.reference():
            counts = {name: count_calls(run, build(names)) for name, run in operations.items()}
        return counts | {"build": count_calls(build, names)}

    shallow, deep = measure(8), measure(24)
    assert {name for name in deep if deep[name] > 4.5 * shallow[name]} == set()


@settings(max_examples=6)
@given(st.lists(st.sampled_from(list(LEVELS)), min_size=1, max_size=30))
def test_any_nesting_computes_and_trains_as_the_reference_does(names):
    model = build(names)
    twin, [weight, bias] = pickle.loads(pickle.dumps(model)), dl.parameters(model).values()

    def compute(depth, x):
        if not depth:
            return x @ weight.T + bias
        return LEVELS[names[depth - 1]][1](lambda x: compute(depth - 1, x), x)

    np.testing.assert_allclose(model(X), compute(len(names), X), atol=1e-9)
    model.learn(X, dl.MSE(X))
    with dl.kernels.reference():
        twin.learn(X, dl.MSE(X))
    for actual, expected in zip((weight, bias), dl.parameters(twin).values(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-9)


def test_repeats_of_repeats_are_built_in_linear_time():
    def nest(depth):
        model = dl.Dense(4, 4)
        for _ in range(depth):
            model = dl.Repeat(model, 2)

    assert count_calls(nest, 40) < 5 * count_calls(nest, 10)


def test_a_long_chain_is_built_and_summarised_in_linear_time():
    def summarise(length):
        model = dl.Identity()
        for _ in range(length):
            model = model >> dl.Residual(dl.Identity())
        dl.summary(model, X)

    summarise(1)
    assert count_calls(summarise, 200) < 11 * count_calls(summarise, 20)


def test_widths_follow_a_change_deep_inside():
    inner = Named(dl.Dense(4, 4))
    model = dl.Checkpointed(dl.Tanh() >> inner)
    model >> dl.Dense(4, 2)
    inner.body = dl.Dense(4, 3)
    with pytest.raises(dl.ShapeError, match="gives width 3"):
        model >> dl.Dense(4, 2)
