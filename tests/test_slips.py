"""The usual slips of a first user get an error that names their cause."""

import sys

import numpy as np
import pytest

import deeplayer as dl
from tests.training.parts import examples, fit, network

X, Y = examples()
NO_GRADIENT = dl.Lambda(lambda x: x, lambda x, gradient: dl.NoAdjustment())


@pytest.mark.parametrize(
    "slip",
    [
        lambda model: fit(X, Y, model, optimizer=dl.SGD(model)),
        lambda model: dl.predict(X, model),
        lambda model: dl.evaluate(X, Y, model, loss=dl.MSE),
        lambda model: dl.summary(X, model),
    ],
)
def test_the_model_comes_first(slip):
    with pytest.raises(TypeError, match="expected a Layer, not ndarray"):
        slip(network())


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (lambda model: fit(model, validation=0.2), r"validation is \(x, y\)"),
        (lambda model: dl.Adam(model, lr=dl.CosineSchedule(9)), "lr must be a number"),
        (lambda model: model.adjustment(X, None, model(X)), "aux must be the second result"),
        (lambda model: model.backprop(X, model.inspectable_apply(X), model(X)), "aux must be"),
        (lambda model: dl.Dense(3, 2, dl.ReLU()), "bias is True or False, got ReLU"),
        (lambda model: fit(model >> NO_GRADIENT), r"stage 5: .* gave NoAdjustment\(\)"),
        (lambda model: model(None), "stage 0: x must hold real numbers, got NoneType"),
        (lambda model: (dl.Branches(model, model) >> dl.Dense(2, 1))(X), "1: .* 2 in a tuple"),
    ],
)
def test_a_slip_is_named(slip, message):
    with pytest.raises(ValueError, match=message):
        slip(network())


def test_sizes_and_axes_may_be_arrays(rng):
    images, kernel = rng.normal(size=(2, 3, 6, 6)), np.array([2, 3])
    for _ in range(2):
        expected = dl.MaxPool2d(tuple(kernel.tolist()))(images)
        np.testing.assert_array_equal(dl.kernels.max_pool(images, kernel, kernel), expected)
        np.testing.assert_array_equal(dl.Chain(dl.MaxPool2d(kernel))(images), expected)
        kernel -= 1
    assert dl.kernels.reduce_sum(images, np.array([0, 2])).shape == (3, 6)


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (dl.Sum(dl.Flatten(), dl.Flatten()), 400),
        (dl.Product(dl.Flatten(), dl.Flatten()), 40_000),
        (dl.Residual(dl.Flatten()), 400),
    ],
)
def test_raw_pixels_do_not_overflow_where_branches_meet(layer, expected):
    pixels = np.full((1, 2), 200, np.uint8)
    assert layer(pixels).tolist() == dl.Chain(layer)(pixels).tolist() == [[expected] * 2]


def test_learn_with_a_bad_label_leaves_the_running_statistics():
    model = dl.Dense(3, 4) >> dl.BatchNorm(4) >> dl.Dropout(0.5) >> dl.Dense(4, 2)
    before = {name: array.copy() for name, array in dl.state(model).items()}
    with pytest.raises(ValueError, match="label 2"):
        model.learn(np.eye(3), dl.CrossEntropy([0, 1, 2]))
    np.testing.assert_equal(dl.state(model), before)


@pytest.mark.parametrize(
    ("name", "value"), [("trainable", False), ("requires_grad", False), ("frozen", True)]
)
def test_another_library_s_way_to_freeze_is_refused(name, value):
    for layer in (dl.Dense(2, 2), dl.Dense(2, 2) >> dl.Tanh()):
        with pytest.raises(AttributeError, match=r"layer\.frozen\(\)"):
            setattr(layer, name, value)
    if name != "trainable":
        with pytest.raises(AttributeError, match="trainable"):
            setattr(dl.Dense(2, 2).weight, name, value)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
def test_an_annotation_may_name_what_is_not_imported(tmp_path):
    class Scaled(dl.Learner):
        note: Missing  # noqa: F821

        def __init__(self, size: Missing) -> None:  # noqa: F821
            self.size, self.body = size, dl.Dense(size, size)

    class Leaky(dl.LeakyReLU):
        def __init__(self, slope: Missing) -> None:  # noqa: F821
            super().__init__(slope)

    model = Scaled(2) >> Leaky(0.5)
    assert "Leaky(0.5)" in dl.summary(model, np.ones((1, 2)))
    dl.save(tmp_path / "model", model)
    dl.load(tmp_path / "model", model)
