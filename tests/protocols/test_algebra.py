"""The algebra of pipelines, on generated ones."""

import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import deeplayer as dl
from deeplayer import kernels
from deeplayer.testing import pipelines
from deeplayer_protocols.ties import leaf_adjustments

few = settings(max_examples=10)
CLOSED = pipelines((3, 5), np.float64, max_stages=3, keep_shape=True)


def behaviour(layer, x):
    """A training pass's result, input gradient and adjustments, whatever their nesting."""
    layer = copy.deepcopy(layer)
    dl.seed(0)
    with dl.training():
        result, aux = layer.inspectable_apply(x)
    gradient = np.random.default_rng(0).normal(size=result.shape)
    adjustment, input_gradient = layer.adjustment(x, aux, gradient)
    parts = [part for _, part in leaf_adjustments(layer, adjustment)]
    return dl.flatten((result, input_gradient, parts, list(dl.state(layer).values())))[0]


def assert_alike(first, second):
    for one, other in zip(first, second, strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-7, atol=1e-9)


@few
@given(pipelines(dtype=np.float64, min_stages=3, max_stages=4), st.data())
def test_composition_is_associative(case, data):
    model, x = case
    i, j = sorted(data.draw(st.integers(0, len(model))) for _ in range(2))
    a, b, c = model[:i], model[i:j], model[j:]
    assert list((a >> b) >> c) == list(a >> (b >> c)) == list(model)
    left, right = dl.Chain(dl.Chain(a, b), c), dl.Chain(a, dl.Chain(b, c))
    assert_alike(behaviour(left, x), behaviour(right, x))


@pytest.mark.slow
@few
@given(CLOSED)
def test_many_equals_the_chain(case):
    model, x = case
    assert_alike(behaviour(dl.Many(model), x), behaviour(model, x))


@few
@given(CLOSED, st.integers(0, 3))
def test_repeat_equals_the_tied_chain(case, times):
    model, x = case
    repeated, tied = behaviour(dl.Repeat(model, times), x), behaviour(dl.Chain([model] * times), x)
    assert_alike(repeated[: len(tied)], tied)  # with no steps, the chain holds no weights


@few
@given(pipelines(dtype=np.float64, max_stages=4))
def test_fused_equals_unfused(case):
    model, x = case
    with kernels.reference():
        plain = behaviour(dl.Stages(model.layers), x)
    assert_alike(behaviour(model, x), plain)


@pytest.mark.slow
@few
@given(CLOSED)
def test_checkpointed_equals_plain(case):
    model, x = case
    assert_alike(behaviour(dl.Checkpointed(model), x), behaviour(model, x))


@pytest.mark.slow
@few
@given(CLOSED)
def test_a_frozen_layer_keeps_its_bits(case):
    body, x = case
    last = dl.to(dl.Dense(5, 5), dtype=np.float64)
    model = dl.to(dl.Dense(5, 5), dtype=np.float64) >> body.frozen() >> last
    before, bias = copy.deepcopy(dl.state(body)), last.bias.value.copy()
    model.learn(x, dl.MSE(x + 10))
    optimizer = dl.AdamW(model, lr=0.1, weight_decay=0.1)
    optimizer.step(model.adjustment(x, model.aux_data(x), x)[0])
    np.testing.assert_equal(dl.state(body), before)
    assert not np.array_equal(last.bias.value, bias)
