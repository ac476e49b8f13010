"""Replay is invisible: it equals the protocol's own loop in plain NumPy."""

import contextlib
import copy

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import deeplayer as dl
from deeplayer import kernels
from deeplayer.backend.models import state, walk
from deeplayer.testing import pipelines
from tests.training.parts import Scale, Spy

# A large epsilon keeps rounding noise in a zero gradient from becoming a whole step.
RULES = {
    "sgd": dl.SGD,
    "momentum": dl.Momentum,
    "adam": lambda model, **options: dl.Adam(model, eps=1e-3, **options),
    "adamw": lambda model, **options: dl.AdamW(model, eps=1e-3, **options),
    "rmsprop": lambda model, **options: dl.RMSProp(model, eps=1e-2, **options),
}
OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "schedule": st.just(dl.WarmUp(2, then=dl.CosineSchedule(9))),
        "accumulate": st.integers(2, 3),
        "clip_norm": st.just(0.1),
        "weight_decay": st.just(0.1),
    },
)
CHANGES = st.lists(st.sampled_from(["lr", "weights", "settings", "decay"]), unique=True)


def by_hand(model, optimizer):
    def step(x, y):
        with dl.training():
            output, aux = model.inspectable_apply(x)
            loss, derivative = dl.MSE(y).inspectable_apply(output)
            optimizer.weigh_next_step(len(y))
            optimizer.step(model.adjustment(x, aux, derivative)[0])
        return loss

    return step


def change(what, model, optimizer):
    if "lr" in what:
        optimizer.lr /= 2
    if "decay" in what:
        optimizer.weight_decay = 0.3
    for array in state(model).values() if "weights" in what else ():
        array *= 0.9
    for _, layer in walk(model) if "settings" in what else ():
        for name in {"rate", "slope", "momentum"} & set(vars(layer)):
            setattr(layer, name, 0.375)


def train(way, model, make, x, y, size, changes):
    """Two epochs, with the changes between them. Gives the losses and all of the state."""
    model = copy.deepcopy(model)
    optimizer = make(model)
    step = {
        "step": dl.TrainingStep(model, dl.MSE, optimizer),
        "learn": lambda x, y: model.learn(x, dl.MSE(y), lr=optimizer.lr),
    }.get(way, by_hand(model, optimizer))
    dl.seed(7)
    losses = []
    with kernels.reference() if way == "plain" else contextlib.nullcontext():
        for _ in range(2):
            if way == "fit":
                options = {"epochs": 1, "batch_size": size, "progress": False}
                losses += dl.fit(model, x, y, loss=dl.MSE, optimizer=optimizer, **options).loss
            else:
                order = dl.generator().permutation(len(y))
                batches = np.split(order, range(size, len(y), size))
                losses.append(sum(len(b) * step(x[b], y[b]) for b in batches) / len(y))
                optimizer.flush()
            change(changes, model, optimizer)
    floats = [layer.factor for _, layer in walk(model) if isinstance(layer, Scale)]
    return [losses, floats, *state(model).values()]


def agree(ways, *arguments):
    expected = train("plain", *arguments)
    for way in ways:
        for ours, plain in zip(train(way, *arguments), expected, strict=True):
            np.testing.assert_allclose(ours, plain, rtol=1e-6, atol=1e-8, err_msg=way)


def data_for(case, count):
    rng = np.random.default_rng(count)
    x = rng.normal(size=(count, *case.example.shape[1:]))
    return x, rng.normal(size=case.layer(x).shape)


@settings(max_examples=settings().max_examples // 3)
@given(pipelines(dtype="f8"), st.sampled_from(list(RULES)), OPTIONS, st.integers(8, 11), CHANGES)
def test_fit_and_steps_equal_the_plain_loop(case, rule, options, count, changes):
    def make(model):
        return RULES[rule](model, lr=0.02, **options)

    assume(dl.parameters(case.layer))  # `fit` refuses a model in which nothing can learn.
    agree(["fit", "step", "hand"], case.layer, make, *data_for(case, count), 4, changes)


@pytest.mark.slow
@settings(max_examples=settings().max_examples // 3)
@given(
    pipelines(dtype="f8"),
    st.lists(st.tuples(st.integers(0, 7), st.sampled_from("spt")), min_size=1, max_size=3),
    st.sampled_from(list(RULES)),
    OPTIONS,
    CHANGES,
)
def test_users_layers_among_the_stages_change_nothing(case, extras, rule, options, changes):
    stages, tied = list(case.layer), Scale(0.9)
    for place, kind in extras:
        stages.insert(place, {"s": Scale(1.1), "p": Spy(), "t": tied}[kind])
    options["weight_decay"] = 0  # It cannot find a bare float.

    def make(model):
        return RULES[rule](model, lr=0.02, **options)

    changes = set(changes) - {"decay"}
    assume(dl.parameters(case.layer) or any(kind != "p" for _, kind in extras))
    agree(["fit", "step"], dl.Chain(stages), make, *data_for(case, 10), 4, changes)


@settings(max_examples=settings().max_examples // 3)
@given(pipelines(dtype="f8"), st.integers(8, 11), CHANGES)
def test_learn_equals_the_plain_loop(case, count, changes):
    changes = set(changes) - {"decay"}
    agree(["learn"], case.layer, lambda m: dl.SGD(m, lr=0.02), *data_for(case, count), 4, changes)


@settings(max_examples=settings().max_examples // 8)
@given(
    st.lists(st.lists(st.integers(0, 10), max_size=40), min_size=5, max_size=11),
    st.sampled_from(["sum", "mean", "max"]),
    st.sampled_from(list(RULES)),
    OPTIONS,
    CHANGES,
)
def test_ragged_batches_equal_the_plain_loop(sentences, pool, rule, options, changes):
    dl.seed(0)
    model = dl.Embedding(11, 3) >> dl.SequencePool(pool) >> dl.Dropout(0.25) >> dl.Dense(3, 2)
    x, y = (
        dl.Ragged.from_lists(sentences),
        np.random.default_rng(0).normal(size=(len(sentences), 2)),
    )

    def make(model):
        return RULES[rule](model, lr=0.02, **options)

    agree(["fit", "step", "hand"], dl.to(model, dtype="f8"), make, x, y, 4, changes)


def test_a_schedule_holds_over_more_steps_than_one_native_run_takes():
    model, x = dl.to(dl.Dense(1, 1, bias=False), dtype="f8"), np.ones((9001, 1))
    model.weight.value = [[0]]
    sgd = dl.SGD(model, lr=1e-3, schedule=lambda t: 1 / (1 + t % 5000))
    dl.fit(model, x, 99 * x, loss=dl.L1, optimizer=sgd, epochs=1, batch_size=1, progress=False)
    assert model.weight[0, 0] == pytest.approx(sum(1e-3 / (1 + t % 5000) for t in range(9001)))
