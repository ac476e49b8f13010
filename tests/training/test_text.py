import contextlib

import numpy as np
import pytest

import deeplayer as dl
from deeplayer import kernels
from tests.kernels.support import assert_close, normal


def cbow(mode="mean"):
    dl.seed(0)
    words = dl.WordDropout(0.2) >> dl.Embedding(30, 7) >> dl.Dropout(0.2)
    return words >> dl.SequencePool(mode) >> dl.Dense(7, 3)


def text(rng, count=23):
    sentences = [rng.integers(30, size=rng.integers(12)).tolist() for _ in range(count)]
    sentences[4] = rng.integers(30, size=300).tolist()
    return sentences, rng.integers(3, size=count)


def fit(model, x, y, **options):
    optimizer = dl.Adam(model, lr=0.01, clip_norm=1.0)
    settings = {"epochs": 2, "batch_size": 5, "progress": False} | options
    return dl.fit(model, x, y, loss=dl.CrossEntropy, optimizer=optimizer, **settings)


@pytest.mark.parametrize("mode", ["mean", "max"])
def test_a_replayed_epoch_equals_the_reference(rng, mode):
    sentences, labels = text(rng)

    def trained(path):
        model = cbow(mode)
        with path():
            losses = fit(model, dl.Ragged.from_lists(sentences), labels).loss
        return np.float32(losses), dl.parameters(model)

    assert_close(trained(contextlib.nullcontext), trained(kernels.reference), slack=10)


def test_fit_equals_a_loop_over_slices(rng):
    sentences, labels = text(rng)
    fitted = cbow()
    fit(fitted, dl.Ragged.from_lists(sentences), labels, epochs=1, shuffle=False)
    model = cbow()
    step = dl.TrainingStep(model, dl.CrossEntropy, dl.Adam(model, lr=0.01, clip_norm=1.0))
    for start in range(0, 23, 5):
        step(dl.Ragged.from_lists(sentences[start : start + 5]), labels[start : start + 5])
    assert_close(dl.parameters(fitted), dl.parameters(model))


def test_shuffling_keeps_each_sequence_with_its_label(rng):
    labels = rng.integers(3, size=60)
    x = dl.Ragged.from_lists([np.tile(np.eye(3)[y], (rng.integers(1, 9), 1)) for y in labels])
    model = dl.SequencePool("mean") >> dl.Dense(3, 3)
    model[1].weight.value = 30 * np.eye(3)
    assert max(fit(model, x, labels).loss) < 1e-6


class Plain(dl.Function):
    def inspectable_apply(self, x):
        return x, None

    def backprop(self, x, aux, gradient):
        return gradient


@pytest.mark.parametrize("word", [30, -1, 2.5])
@pytest.mark.parametrize("where", ["training", "validation"])
@pytest.mark.parametrize("form", [dl.Ragged.from_lists, np.array])
@pytest.mark.parametrize("last", [dl.Tanh, Plain])
def test_a_word_out_of_range_is_found_before_the_first_update(word, where, form, last):
    good, labels = [[1, 29]] * 40, np.zeros(40, int)
    bad = [*good[:38], [3, word], good[0]]
    model = cbow() >> last()
    before = {name: array.copy() for name, array in dl.parameters(model).items()}
    x, held = (bad, good) if where == "training" else (good, bad)
    with pytest.raises(ValueError, match=f"Embedding.*word {word} .* 0 to 29"):
        fit(model, form(x), labels, shuffle=False, validation=(form(held), labels))
    np.testing.assert_equal(dl.parameters(model), before)


def test_predictions_may_be_ragged(rng):
    x = dl.Ragged(normal(rng, 9, 2), [2, 0, 3, 1, 3])
    assert dl.predict(dl.Tanh(), x, batch_size=2).tolist() == dl.Tanh()(x).tolist()


def test_plain_lists_of_unequal_length_get_a_hint():
    with pytest.raises(ValueError, match=r"Ragged\.from_lists"):
        fit(cbow(), [[1, 2], [3]], [0, 1])
