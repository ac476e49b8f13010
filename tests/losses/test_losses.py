import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import deeplayer as dl
from tests.kernels.support import (
    agree,
    arrays,
    assert_close,
    assert_gradient,
    floats,
    generators,
    normal,
    sizes,
    threads,
    torch_gradients,
)

rng = np.random.default_rng(0)
X, TARGET, CHANCES = 2 * normal(rng, 7, 5), normal(rng, 7, 5), rng.dirichlet(np.ones(5), 7)
LABELS, BY_CLASS, BY_SAMPLE = np.array([0, 4, 2, 2, 1, 3, 2]), rng.random(5), rng.random(7)


def weighted(losses):
    """PyTorch has no sample weights, so its unreduced losses are averaged here."""
    return losses.reshape(7, -1).mean(1) @ losses.new_tensor(BY_SAMPLE / BY_SAMPLE.sum())


# Each loss, and the same from PyTorch's functions `f` and its `tensor`, `t`.
LOSSES = {
    "labels": (dl.CrossEntropy(LABELS), lambda f, t, x: f.cross_entropy(x, t(LABELS))),
    "every option": (
        dl.CrossEntropy(LABELS, class_weights=BY_CLASS, smoothing=0.2, ignore=2),
        lambda f, t, x: f.cross_entropy(
            x, t(LABELS), t(BY_CLASS), ignore_index=2, label_smoothing=0.2
        ),
    ),
    "soft": (
        dl.CrossEntropy(CHANCES, class_weights=BY_CLASS, smoothing=0.1),
        lambda f, t, x: f.cross_entropy(x, t(CHANCES), t(BY_CLASS), label_smoothing=0.1),
    ),
    "weighted labels": (
        dl.CrossEntropy(LABELS, sample_weights=BY_SAMPLE),
        lambda f, t, x: weighted(f.cross_entropy(x, t(LABELS), reduction="none")),
    ),
    "mse": (dl.MSE(TARGET), lambda f, t, x: f.mse_loss(x, t(TARGET))),
    "weighted mse": (
        dl.MSE(TARGET, sample_weights=BY_SAMPLE),
        lambda f, t, x: weighted(f.mse_loss(x, t(TARGET), reduction="none")),
    ),
    "l1": (dl.L1(TARGET), lambda f, t, x: f.l1_loss(x, t(TARGET))),
    "huber": (dl.Huber(TARGET, 1.5), lambda f, t, x: f.huber_loss(x, t(TARGET), delta=1.5)),
    "binary": (
        dl.BinaryCrossEntropy(CHANCES, positive_weight=BY_CLASS, smoothing=0.2),
        lambda f, t, x: f.binary_cross_entropy_with_logits(
            x, t(0.8 * CHANCES + 0.1), pos_weight=t(BY_CLASS)
        ),
    ),
}
each_path = pytest.mark.parametrize("path", [contextlib.nullcontext, dl.kernels.reference])


def passes(loss, x):
    value, derivative = loss.inspectable_apply(x)
    return derivative.dtype.type(value), derivative


@pytest.mark.parametrize("name", LOSSES)
def test_equals_its_reference_and_has_the_true_derivative(rng, name):
    loss = LOSSES[name][0]
    derivative = agree(passes, loss, X)[1]
    assert_gradient(loss, X, lambda w: loss.backprop(X, derivative, float(w)), rng)


@pytest.mark.peer
@pytest.mark.parametrize("name", LOSSES)
def test_equals_pytorch(name):
    import torch

    loss, peer = LOSSES[name]
    expected = torch_gradients(lambda x: peer(torch.nn.functional, torch.tensor, x), [X], 1.0)
    assert_close(passes(loss, X), expected)


@settings(max_examples=12)
@given(st.data(), sizes, sizes.filter(lambda n: n > 1), floats, generators)
def test_cross_entropy_is_its_definition_in_any_layout(data, batch, classes, dtype, rng):
    x, labels = data.draw(arrays((batch, classes), dtype)), rng.integers(classes, size=batch)
    chances, hot = np.exp(x) / np.exp(x).sum(1, keepdims=True), np.eye(classes)[labels]
    expected = -(hot * np.log(chances)).sum() / max(batch, 1), (chances - hot) / max(batch, 1)
    assert_close(agree(passes, dl.CrossEntropy(labels), x), expected)


@pytest.mark.parametrize("shape", [(3, 40_001), (9001, 10)])
def test_large_logits_on_any_number_of_threads(rng, shape):
    x, labels = normal(rng, *shape, dtype=np.float32), rng.integers(shape[1], size=shape[0])
    for count in (1, 2, 64):
        with threads(count):
            agree(passes, dl.CrossEntropy(labels), x)


def test_classes_may_lie_along_axis_one_or_the_last(rng):
    x, labels = normal(rng, 2, 3, 5), rng.integers(5, size=(2, 3))
    flat = dl.CrossEntropy(labels.ravel())(x.reshape(6, 5))
    assert dl.CrossEntropy(labels)(x) == pytest.approx(flat)
    assert dl.CrossEntropy(labels)(x.transpose(0, 2, 1)) == pytest.approx(flat)
    with pytest.raises(ValueError, match="axis="):
        dl.CrossEntropy(labels)(x[..., :3])


@each_path
@pytest.mark.parametrize(
    ("loss", "x", "value", "derivative"),
    [
        (dl.CrossEntropy([0]), [[0, 0, -np.inf]], 0.693147, [[-0.5, 0.5, 0]]),
        (dl.CrossEntropy([1]), [[1e4, -1e4]], 20000, [[1, -1]]),
        (dl.CrossEntropy([-1, -1], ignore=-1), [[1, 2], [3, 4]], 0, [[0, 0], [0, 0]]),
        (
            dl.CrossEntropy([0, 9], ignore=9),
            [[0, 0], [-np.inf] * 2],
            0.693147,
            [[-0.5, 0.5], [0, 0]],
        ),
        (dl.CrossEntropy([0]), [[np.nan, 0]], np.nan, [[np.nan, np.nan]]),
        (dl.CrossEntropy([]), np.zeros((0, 3)), 0, np.zeros((0, 3))),
        (dl.BinaryCrossEntropy([0, 1]), [1e4, -1e4], 1e4, [0.5, -0.5]),
        (dl.BinaryCrossEntropy([1, 0]), [np.inf, -np.inf], 0, [0, 0]),
        (dl.MSE([0, np.nan], sample_weights=[1, 0]), [3, 0], 9, [6, 0]),
        (dl.MSE([]), [], 0, []),
        (dl.L1([1]), [1], 0, [0]),
    ],
)
def test_masked_huge_ignored_and_empty(path, loss, x, value, derivative):
    with path():
        actual = passes(loss, np.array(x, np.float32))
    assert_close(actual, (value, np.array(derivative, float)))


@each_path
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dl.CrossEntropy([0, -2]), "label -2 .* 0 to 2"),
        (lambda: dl.CrossEntropy([3, 0]), "label 3 .* 0 to 2"),
        (lambda: dl.CrossEntropy([1.5, 0]), "label 1.5 .* 0 to 2"),
        (lambda: dl.CrossEntropy([2**32, 0]), "label 4294967296"),
        (lambda: dl.CrossEntropy(np.array([0, 156], np.uint8), ignore=-100), "label 156"),
        (lambda: dl.CrossEntropy([[0], [1]]), r"\(2, 3\).*\(2, 1\)"),
        (lambda: dl.CrossEntropy(["cat", "dog"]), "labels"),
        (lambda: dl.CrossEntropy([0, 1], smoothing=1.5), "1.5"),
        (lambda: dl.CrossEntropy([0, 1], class_weights=[1, 1]), r"\(3,\).*\(2,\)"),
        (lambda: dl.CrossEntropy([0, 1], sample_weights=[1, -1]), "weight -1"),
        (lambda: dl.CrossEntropy(np.full((2, 3), 2.0)), "target 2"),
        (lambda: dl.MSE(np.ones(3)), r"\(2, 3\).*\(3,\)"),
        (lambda: dl.L1(np.ones((2, 1))), r"\(2, 3\).*\(2, 1\)"),
        (lambda: dl.MSE(np.ones((2, 3)), sample_weights=np.ones(3)), r"\(3,\)"),
        (lambda: dl.Huber(np.ones((2, 3)), 0), "delta"),
        (lambda: dl.BinaryCrossEntropy(-np.ones((2, 3))), "target -1"),
    ],
)
def test_a_bad_target_is_named(path, make, message):
    with path(), pytest.raises(ValueError, match=message):
        make()(np.zeros((2, 3), np.float32))


@pytest.mark.parametrize("labels", [[0], [[1.0, 0.0, 0.0]]])
def test_smoothing_covers_the_unmasked_classes(labels):
    loss = dl.CrossEntropy(labels, smoothing=0.1)
    value, derivative = agree(passes, loss, np.array([[0, 0, -np.inf]]))
    assert value == pytest.approx(np.log(2))
    assert derivative[0] == pytest.approx([-0.45, 0.45, 0])


@pytest.mark.parametrize("kind", [dl.CrossEntropy, dl.BinaryCrossEntropy])
@pytest.mark.parametrize("filler", [0.0, np.nan])
def test_a_target_of_weight_zero_need_not_be_probabilities(kind, filler):
    loss = kind([[1.0, 0.0], [filler, filler]], sample_weights=[1, 0])
    value, derivative = agree(passes, loss, np.zeros((2, 2)))
    assert value == pytest.approx(np.log(2))
    assert derivative[1].tolist() == [0, 0]
