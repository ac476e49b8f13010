import contextlib
import copy
import pickle
from typing import ClassVar

import numpy as np
import pytest

import deeplayer as dl
from deeplayer import kernels
from tests.kernels.support import assert_close, normal

RULES = [dl.SGD, dl.Momentum, dl.Adagrad, dl.RMSProp, dl.Adam, dl.AdamW]
each_path = pytest.mark.parametrize("path", [contextlib.nullcontext, kernels.reference])


class Scale(dl.Layer):
    def __init__(self, factor):
        self.factor = factor

    def inspectable_apply(self, x):
        return self.factor * x, None

    def adjustment(self, x, aux, gradient):
        return gradient * x, gradient * self.factor

    def move(self, adjustment):
        self.factor += adjustment


def single(weight):
    return dl.Dense(1, 1, bias=False, initializer=dl.Constant(weight))


def push(optimizer, *gradients):
    for gradient in gradients:
        optimizer.step({"weight": np.array([[gradient]], np.float32)})
    return optimizer.model.weight.value.item()


@pytest.mark.parametrize("rule", RULES)
def test_the_tuned_update_equals_the_reference_with_every_option(rng, rule):
    gradients = [
        {"weight": normal(rng, 70, 131).T.astype(np.float32), "bias": normal(rng, 131)}
        for _ in range(8)
    ]

    def trained():
        dl.seed(0)
        options = {"weight_decay": 0.1, "clip_norm": 60, "accumulate": 2, "schedule": dl.WarmUp(3)}
        optimizer = rule(dl.Dense(70, 131), lr=0.01, **options)
        for gradient in gradients:
            optimizer.step(gradient)
        return dl.parameters(optimizer.model)

    tuned = trained()
    with kernels.reference():
        assert_close(tuned, trained())


@pytest.mark.parametrize(
    ("rule", "step", "arrays"),
    [
        (dl.SGD, kernels.sgd, 0),
        (dl.Momentum, kernels.momentum, 1),
        (dl.Adagrad, kernels.adagrad, 1),
        (dl.RMSProp, kernels.rms_prop, 1),
        (dl.Adam, kernels.adam, 2),
    ],
)
def test_a_step_kernel_and_a_user_s_layer_follow_the_optimizer(rng, rule, step, arrays):
    built_in, own = rule(dl.to(single(1), dtype=np.float64)), rule(Scale(1.0))
    weight, state = np.ones(1), [np.zeros(1) for _ in range(arrays)]
    for number, gradient in enumerate(normal(rng, 20), 1):
        built_in.step({"weight": [[gradient]]})
        own.step(float(gradient))
        step(weight, [gradient], *state, *([number] if rule is dl.Adam else []))
    assert type(own.model.factor) is float
    assert_close([built_in.model.weight.value.item(), own.model.factor], [weight.item()] * 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w, s: kernels.sgd(w, np.ones(2)), r"\(3,\).*\(2,\)"),
        (lambda w, s: kernels.sgd(w, np.ones(3), lr=-1), "lr.*-1"),
        (lambda w, s: kernels.sgd(w.tolist(), np.ones(3)), "writable"),
        (lambda w, s: kernels.momentum(w, np.ones(3), s, momentum=1), "momentum"),
        (lambda w, s: kernels.momentum(w, np.ones(3), w), "overlaps"),
        (lambda w, s: kernels.adagrad(w, np.ones(3), s[:2]), "state"),
        (lambda w, s: kernels.rms_prop(w, np.ones(3), s.astype(np.float32)), "float32"),
        (lambda w, s: kernels.adam(w, np.ones(3), s, s.copy(), 0), "step"),
        (lambda w, s: kernels.adam(w, np.ones(3), s, s, 1), "overlaps"),
    ],
)
def test_a_step_kernel_refuses_before_it_writes(call, message):
    weight, state = np.zeros(3), np.zeros(3)
    with pytest.raises(dl.BMLSError, match=message):
        call(weight, state)
    assert not weight.any()
    assert not state.any()


@each_path
def test_adam_s_epsilon(path):
    with path():
        assert push(dl.Adam(single(0), lr=1, eps=1e-8), 1e-8) == pytest.approx(-0.5)


def test_momentum_s_first_step_has_the_rate_and_the_sign():
    assert push(dl.Momentum(single(0), lr=0.1), 2) == pytest.approx(-0.2)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_cloned_optimizer_resumes_with_the_same_bits(clone):
    optimizer = dl.Adam(single(0), lr=0.1)
    push(optimizer, 1)
    assert push(clone(optimizer), -1) == push(optimizer, -1) == pytest.approx(-0.094737, abs=1e-6)


@each_path
@pytest.mark.parametrize(("rule", "expected"), [(dl.SGD, 0.8), (dl.Adam, 1.9)])
def test_a_tied_layer_moves_once_by_its_summed_gradient(path, rule, expected):
    built_in, own = single(2), Scale(2.0)
    for layer, x, one in ((built_in, np.array([[3.0]]), np.ones((1, 1))), (own, 3.0, 1.0)):
        model = layer >> layer
        with path():
            rule(model, lr=0.1).step(model.adjustment(x, model.aux_data(x), one)[0])
    assert [built_in.weight.value.item(), own.factor] == pytest.approx([expected] * 2)


def test_a_frozen_layer_does_not_even_decay():
    model, x = single(2).frozen() >> single(2), np.ones((1, 1))
    dl.SGD(model, lr=0.1, weight_decay=1).step(model.adjustment(x, model.aux_data(x), x)[0])
    assert model(x).item() == pytest.approx(2 * 1.6)


def test_settings_may_be_assigned_between_steps():
    optimizer = dl.Momentum(single(0), lr=1, momentum=0.5)
    assert push(optimizer, 1) == -1
    optimizer.lr = 2
    assert push(optimizer, 1) == -4
    optimizer.momentum = 0
    assert push(optimizer, 1) == -6


def test_accumulation_waits_then_steps_by_the_mean():
    optimizer = dl.SGD(single(0), lr=1, accumulate=3)
    assert [push(optimizer, g) for g in (1, 2, 6, 3, 3, 3)] == [0, 0, -3, -3, -3, -6]


def test_a_schedule_counts_updates_however_many_there_are():
    optimizer = dl.SGD(single(0), lr=1, schedule=lambda update: float(update in (0, 4100)))
    assert [push(optimizer, 1), push(optimizer, *[1] * 4099), push(optimizer, 1, 1)] == [-1, -1, -2]


def test_a_user_s_rule_starts_from_its_initial_state():
    class Halving(dl.Rule):
        initial_state: ClassVar = {"size": 8.0}

        @staticmethod
        def formula(size, gradient, lr):
            return size / 2, -lr * size * np.sign(gradient)

    assert push(Halving(single(0), lr=1), 5, 5, -5) == -8 - 4 + 2


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    "bad",
    [
        {"weight": np.ones((1, 2))},
        {"weight": np.ones(1)},
        {"wait": np.ones((1, 1))},
        (np.ones((1, 1)),),
    ],
)
@each_path
def test_a_bad_adjustment_is_refused_and_changes_nothing(path, rule, bad):
    optimizer = rule(single(1), lr=0.1)
    with path(), pytest.raises(ValueError, match=r"Dense|weight"):
        optimizer.step(bad)
    assert push(optimizer, 1, 2) == push(rule(single(1), lr=0.1), 1, 2)


def test_decay_names_a_layer_whose_weights_it_cannot_find():
    with pytest.raises(ValueError, match=r"Scale.*weight decay"):
        dl.SGD(Scale(1.0), weight_decay=0.1).step(1.0)


@pytest.mark.parametrize(
    "options",
    [
        {"lr": -1},
        {"lr": np.nan},
        {"eps": 0},
        {"weight_decay": -1},
        {"clip_norm": 0},
        {"accumulate": 0},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        dl.Adam(single(0), **options)
