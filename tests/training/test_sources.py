"""Iterables of batches, and memory-mapped arrays."""

import tracemalloc

import numpy as np
import pytest

import deeplayer as dl
from deeplayer.training.data import deferred
from tests.training.parts import bits, examples, fit, network

X, Y = examples()
PAIRS = [(X[start : start + 5], Y[start : start + 5]) for start in range(0, 23, 5)]


def outcome(*data, **options):
    model = network()
    return fit(model, *data, **options), bits(model)


def pretrained(x, **options):
    dl.seed(0)
    model = dl.DBN([x.shape[1] if hasattr(x, "shape") else 3, 4, 2])
    return dl.pretrain(model, x, shuffle=False, progress=False, **options), bits(model)


def test_batches_train_like_the_arrays_that_they_come_from():
    expected = outcome(shuffle=False, validation=(X, Y))
    for batches in (PAIRS, [*PAIRS, (X[:0], Y[:0])], lambda epoch: iter(PAIRS)):
        assert outcome(batches, validation=batches) == expected
    assert outcome(iter(PAIRS), epochs=1) == outcome(shuffle=False, epochs=1)
    assert outcome(dl.Batches(X, Y, size=5)) == outcome()


def test_pretrain_takes_batches():
    expected = pretrained(X > 0, batch_size=5)
    plain, labelled = [x > 0 for x, _ in PAIRS], [(x > 0, y) for x, y in PAIRS]
    for batches in (plain, labelled, dl.Batches(X > 0, size=5, shuffle=False)):
        assert pretrained(batches) == expected


def test_a_function_gets_the_epochs_number():
    epochs = []
    outcome(lambda epoch: epochs.append(epoch) or PAIRS, epochs=3)
    assert epochs == [0, 1, 2]


def test_predict_and_evaluate_take_batches():
    model = network()
    assert (dl.predict(model, (x for x, _ in PAIRS)) == dl.predict(model, X, batch_size=5)).all()
    expected = dl.evaluate(model, X, Y, loss=dl.CrossEntropy, batch_size=5)
    assert dl.evaluate(model, iter(PAIRS), loss=dl.CrossEntropy) == expected


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        (iter(PAIRS), {}, "can be read once"),
        (PAIRS, {"validation": iter(PAIRS)}, "can be read once"),
        ([], {}, "no examples in epoch 1"),
        ([X], {}, r"pass y, or batches \(x, y\)"),
        ([(X, Y, Y, Y)], {}, r"must be \(x, y\)"),
        ([(X, Y[:3])], {}, "one row for each"),
        (PAIRS, {"batch_size": 5}, "takes none"),
    ],
)
def test_bad_iterables_are_named(batches, options, message):
    with pytest.raises(ValueError, match=message):
        outcome(batches, **options)


@pytest.mark.peer
def test_a_pytorch_data_loader():
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    loader = DataLoader(TensorDataset(torch.tensor(X), torch.tensor(Y)), batch_size=5)
    assert outcome(loader, validation=loader) == outcome(shuffle=False, validation=(X, Y))
    model = network()
    assert (dl.predict(model, loader) == dl.predict(model, X, batch_size=5)).all()
    states = DataLoader(TensorDataset(torch.tensor(X > 0)), batch_size=5)
    assert pretrained(states) == pretrained(X > 0, batch_size=5)
    nested = DataLoader([((x, x), y) for x, y in zip(X, Y, strict=True)], batch_size=5)
    add = dl.Lambda(lambda pair: pair[0] / 2 + pair[1] / 2, lambda pair, g: (g / 2, g / 2))
    assert fit(add >> network(), nested).loss == pytest.approx(outcome(shuffle=False)[0].loss, 1e-3)


@pytest.mark.parametrize("dtype", ["<f4", ">f4", "<f2", ">i2", "u1"])
@pytest.mark.slow
def test_a_memory_map_is_never_copied_whole(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(deferred, "MAX_PART_BYTES", 100_000)
    clean = np.random.default_rng(0).integers(0, 2, (40_001, 100)).astype(np.float32)
    clean.astype(dtype).tofile(tmp_path / "x")
    mapped = np.memmap(tmp_path / "x", dtype, "r", shape=clean.shape)
    labels = clean[:, 0].astype(int)

    def everything(x):
        dl.seed(0)
        model, y = dl.Dense(100, 2), labels[: len(x)]
        history = fit(model, x, y, epochs=1, batch_size=200, validation=(x, y))
        unsupervised = pretrained(x, epochs=1, batch_size=200)[0]
        return [*history.loss, *unsupervised.loss, *dl.predict(model, x)[::999, 0]]

    expected = everything(clean)
    everything(mapped[:2001])  # Compiling takes memory too.
    tracemalloc.start()
    try:
        found = everything(mapped)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert found == pytest.approx(expected, abs=1e-4)
    assert peak < clean.size  # a byte for each element
