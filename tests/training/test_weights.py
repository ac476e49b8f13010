"""Sample weights, accumulation and the epoch's loss: each equals its value on the whole batch."""

import contextlib
from functools import partial

import numpy as np
import pytest

import deeplayer as dl
from deeplayer import kernels
from tests.training.parts import Scale, Spy, bits, examples, fit, network

X, Y = examples()
WEIGHTS = np.linspace(0, 2, len(X))
LABELS = Y + (X[:, 2] > 0.5)
CLASS_WEIGHTED = partial(dl.CrossEntropy, class_weights=[1.0, 3.0], ignore=2)
SENTENCES = dl.Ragged.from_lists([[(3 * i + j) % 7 for j in range(i % 5)] for i in range(23)])


def make_unit():
    return dl.Dense(1, 1, bias=False, initializer=dl.Constant(0))


def fit_unit(targets, accumulate=1, loss=dl.MSE, **options):
    """The weight after one epoch of SGD at 0.5, on inputs of 1."""
    model, y = make_unit(), np.array(targets, np.float32)[:, None]
    sgd = dl.SGD(model, 0.5, accumulate=accumulate)
    fit(model, np.ones_like(y), y, loss=loss, optimizer=sgd, epochs=1, **options)
    return model.weight.value.item()


def test_sample_weights_follow_their_rows():
    assert fit_unit([5, 7, 2], sample_weights=[0, 0, 1]) == 2
    assert fit_unit([5, 7, 1], sample_weights=[1, 0, 3]) == 2


@pytest.mark.parametrize(
    "loss",
    [partial(dl.MSE, sample_weights=[0, 0, 1]), lambda y: dl.MSE(y, sample_weights=[0, 0, 1])],
)
def test_weights_that_are_fixed_in_the_loss_are_refused(loss):
    with pytest.raises(dl.LayerError, match=r"fit\(sample_weights=\)"):
        fit_unit([5, 7, 2], loss=loss)
    assert fit_unit([5, 7, 2], loss=loss, shuffle=False) == 2  # One batch, in order.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_weights": [1, -1, 1]}, "-1 in row 1"),
        ({"sample_weights": [1, 1, np.nan]}, "nan in row 2"),
        ({"sample_weights": [0, 0, 0]}, "0 in every row"),
        ({"sample_weights": [1, 1]}, r"sample_weights has shape \(2,\)"),
        ({"sample_weights": [1, 1, 1], "loss": lambda y: dl.MSE(y)}, "no parameter sample_weights"),
    ],
)
def test_bad_sample_weights_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        fit_unit([5, 7, 2], **options)


def test_a_row_of_weight_zero_equals_no_row():
    x, y, weights = X.copy(), Y.copy(), WEIGHTS + 1
    x[4], y[4], weights[4] = np.nan, -1, 0
    results = []
    for data in ((x, y, weights), [np.delete(part, 4, 0) for part in (x, y, weights)]):
        model = network()
        history = fit(model, *data[:2], sample_weights=data[2], validation=tuple(data))
        results.append((history, bits(model)))
    assert results[0] == results[1]


@pytest.mark.parametrize("method", ["learn", "step", "interleaved", "iterable"])
def test_nan_in_a_row_of_weight_zero_reaches_no_gradient(method):
    unit, x, y = make_unit(), np.float32([[np.nan], [1]]), np.float32([[np.nan], [2]])
    model, weights = unit >> Spy() if method == "interleaved" else unit, np.array([0, 1])
    if method == "learn":
        model.learn(x, dl.MSE(y, sample_weights=weights), lr=0.5)
    elif method == "iterable":
        fit(model, [(x, y, weights)], loss=dl.MSE, optimizer=dl.SGD(model, 0.5), epochs=1)
    else:
        dl.TrainingStep(model, dl.MSE, dl.SGD(model, 0.5))(x, y, sample_weights=weights)
    assert unit.weight.value.item() == 2


def test_integer_weights_evaluate_as_repeated_rows():
    model, counts = network(), np.arange(len(X)) % 3
    weighted = dl.evaluate(model, X, Y, loss=dl.CrossEntropy, sample_weights=counts, batch_size=5)
    repeated = dl.evaluate(model, X.repeat(counts, 0), Y.repeat(counts), loss=dl.CrossEntropy)
    assert weighted == pytest.approx(repeated)


def test_accumulation_weighs_a_short_batch_and_applies_the_rest():
    assert fit_unit([0, 0, 0, 0, 10], 2, batch_size=4, shuffle=False) == 2
    assert fit_unit([1, 3], 3, batch_size=1) == 2


CASES = {
    "class weights": lambda: (dl.Dense(3, 2), X, LABELS, {"loss": CLASS_WEIGHTED}),
    "sample weights": lambda: (dl.Dense(3, 2), X, Y, {"sample_weights": WEIGHTS}),
    "own layer": lambda: (dl.Dense(3, 2) >> Scale(), X, LABELS, {"loss": CLASS_WEIGHTED}),
    "tokens": lambda: (
        dl.Embedding(7, 7),
        SENTENCES,
        SENTENCES,
        {"loss": partial(dl.TokenLoss, dl.CrossEntropy), "sample_weights": WEIGHTS},
    ),
}


@pytest.mark.parametrize("context", [contextlib.nullcontext, kernels.reference])
@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[pytest.mark.slow] * (c == "tokens")) for c in CASES]
)
def test_accumulated_batches_take_the_whole_batchs_step(case, context):
    results = []
    for batch_size, accumulate in ((23, 1), (5, 9)):
        dl.seed(0)
        model, x, y, options = CASES[case]()
        expected = dl.evaluate(model, x, y, **{"loss": dl.CrossEntropy} | options).loss
        sgd = dl.SGD(model, 0.5, accumulate=accumulate)
        with context():
            history = fit(model, x, y, optimizer=sgd, batch_size=batch_size, **options)
        assert history.loss[0] == pytest.approx(expected, rel=1e-5)
        assert (sgd.updates, sgd.pending) == (2, 0)
        results.append(np.concatenate([p.ravel() for p in dl.parameters(model).values()]))
    np.testing.assert_allclose(*results, atol=1e-6)


def test_padded_batches_of_different_lengths_are_weighed_by_their_tokens():
    batches = [(np.ones((1, n, 1)), np.full((1, n, 1), target)) for n, target in ((4, 0), (1, 10))]
    model = dl.PerToken(make_unit())
    history = fit(model, batches, loss=dl.MSE, optimizer=dl.SGD(model, 0.5, accumulate=2), epochs=1)
    assert (history.loss, model.inner.weight.value.item()) == ([20], 2)
