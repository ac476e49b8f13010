"""One long sequence in a batch, and a `Repeat` of many steps."""

import copy
import functools
from contextlib import nullcontext

import numpy as np
import pytest

import deeplayer as dl
from deeplayer import kernels
from deeplayer.compiler.plan import trace
from deeplayer.compiler.traced import Traced
from deeplayer.kernels.sequences import ragged
from deeplayer.kernels.sequences.corpus import Corpus
from tests.kernels.support import assert_close, normal


def assert_same_parameters(actual, expected):
    for name, value in dl.parameters(expected).items():
        np.testing.assert_allclose(dl.parameters(actual)[name], value, rtol=1e-3, atol=1e-5)


@pytest.mark.slow
def test_outliers_are_padded_apart_with_equal_training(monkeypatch, rng):
    lengths = [3, 0, 40, 2, 1, 3, 35, *rng.integers(0, 4, 17)]
    tokens, labels = normal(rng, sum(lengths), 4), rng.integers(0, 4, len(lengths))
    whole = dl.Ragged(tokens, lengths)
    monkeypatch.setattr(ragged, "_LEAST_SPLIT_TOKENS", 0)
    split = dl.Ragged(tokens, lengths)
    assert (whole.outliers, split.outliers) == (None, (2, 3))
    model = (
        dl.PositionalEmbedding(40, 4)
        >> dl.SelfAttention(4, 2)
        >> dl.GRU(4, 4)
        >> dl.SequencePool("mean")
    )
    twin = copy.deepcopy(model)
    options = {
        "loss": dl.CrossEntropy,
        "batch_size": 8,
        "shuffle": False,
        "epochs": 1,
        "progress": False,
    }
    dl.fit(model, split, labels, optimizer=dl.SGD(model, lr=0.1), **options)
    monkeypatch.undo()
    with kernels.reference():
        dl.fit(twin, whole, labels, optimizer=dl.SGD(twin, lr=0.1), **options)
    assert_same_parameters(model, twin)


@pytest.mark.slow
def make_batches(rng, lengths):
    """The same sequences, with their outliers marked and not."""
    whole = dl.Ragged(normal(rng, sum(lengths), 4, dtype="f4"), lengths)
    return dl.Ragged.of(whole.buffer, whole.lengths, whole.longest, (4, 3)), whole


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["state", "ends", "cross", "stream"])
def test_outliers_are_never_padded_with_the_others(name, is_compiled, monkeypatch, rng):
    first, second = make_batches(rng, [9, 0, 2, 7, 3, 1]), make_batches(rng, [8, 6, 0, 1, 2, 9])
    state = tuple(normal(rng, 2, 6, 4, dtype="f4"))
    layer, inputs = {
        "state": (dl.LSTM(4, 4, return_state=True), [(x, state) for x in first]),
        "ends": (dl.RotaryEmbedding(2) >> dl.LastStep(), first),
        "cross": (dl.CrossAttention(4, 2), list(zip(first, second, strict=True))),
        "stream": (dl.GRU(4, 4), first),
    }[name]
    to_padded, shapes = ragged.to_padded, []

    def record_shape(buffer, lengths, steps):
        shapes.append((len(lengths), steps))
        return to_padded(buffer, lengths, steps)

    def run_both_passes(x):
        model = dl.StreamingModel(layer) if name == "stream" else layer
        model(x)
        y, aux = model.inspectable_apply(x)
        leaves = dl.flatten((y, model.adjustment(x, aux, y)))[0]
        return [leaf.values if isinstance(leaf, dl.Ragged) else leaf for leaf in leaves]

    with kernels.reference():
        expected = run_both_passes(inputs[1])
    monkeypatch.setattr(ragged, "to_padded", record_shape)
    with nullcontext() if is_compiled else kernels.reference():
        assert_close(run_both_passes(inputs[0]), expected, 10)
    assert set(shapes) == {(6, 3), (4, 10)}


def test_a_long_repeat_is_one_loop_with_the_gradients_of_python(rng):
    block = dl.Residual(dl.Dense(3, 3) >> dl.Dropout(0.2) >> dl.Tanh())
    model, x, y = dl.Repeat(block, 15), normal(rng, 4, 3), normal(rng, 4, 3)
    twin = copy.deepcopy(model)
    dl.seed(1)
    loss = model.learn(x, dl.MSE(y), 0.001)
    dl.seed(1)
    with kernels.reference():
        assert twin.learn(x, dl.MSE(y), 0.001) == pytest.approx(loss, rel=1e-4)
    assert_same_parameters(model, twin)

    def count_ops(layer):
        return len(trace(lambda x: layer.adjustment(x, layer.aux_data(x), x), [x])[0].graph.ops)

    assert count_ops(dl.Repeat(block, 1500)) == count_ops(model)


def test_attention_projects_only_the_tokens_of_an_uneven_batch(rng):
    lengths = [14, 0, 3, 1, 5, 2, 6, 1]
    x = dl.Ragged(normal(rng, sum(lengths), 4, dtype="f4"), lengths)
    layer = dl.SelfAttention(4, 2, causal=True, rotary=dl.RotaryEmbedding(2))
    with kernels.reference():
        y, attended = layer.inspectable_apply(x)
        adjustment, backprop = layer.adjustment(x, attended, y)
        assert len(attended.tokens) == len(x.buffer) < len(x) * x.longest
        adjustments = []
        for index in np.flatnonzero(lengths):
            alone, aux = layer.inspectable_apply(x[index][None])
            own, wrt_x = layer.adjustment(x[index][None], aux, alone)
            assert_close((y[index], backprop[index]), (alone[0], wrt_x[0]), 10)
            adjustments.append(own)
    assert_close(adjustment, functools.reduce(dl.add, adjustments), 10)


def test_an_epoch_has_room_only_for_its_largest_batch():
    lengths = np.tile([100, 10, 10, 10], 4)
    corpus, rows = Corpus(dl.Ragged(np.zeros(lengths.sum()), lengths)), np.arange(4)
    take_batch = Traced(lambda corpus, rows: corpus[rows].buffer)
    assert len(take_batch(corpus, rows)) == 448
    assert len(take_batch(corpus.fit_batches(np.arange(16), 4), rows)) == 160
