"""Batch, layer and local response normalisation, softmax and dropout."""

import numpy as np
import pytest

import deeplayer as dl
from deeplayer.testing import check_layer
from tests.kernels.support import assert_close, normal, torch_gradients


def randomised(layer, rng):
    for array in dl.parameters(layer).values():
        array[...] = normal(rng, *array.shape)
    return layer


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (dl.BatchNorm(3), (5, 3)),
        (dl.BatchNorm(3), (2, 3, 5, 3)),
        (dl.BatchNorm(3, affine=False), (2, 3, 5)),
        (dl.LayerNorm(7), (2, 3, 7)),
        (dl.LayerNorm((3, 7), affine=False), (2, 3, 7)),
        (dl.LocalResponseNorm(4, alpha=0.5), (2, 5, 3, 3)),
        (dl.Softmax(), (3, 7)),
        (dl.LogSoftmax(1), (3, 7, 2)),
        (dl.Dropout(0.3), (3, 7)),
    ],
    ids=str,
)
def test_the_laws(layer, shape, rng):
    check_layer(randomised(layer, rng), normal(rng, *shape, dtype=np.float32))


def running(layer):
    return layer.running_mean.value.tolist(), layer.running_var.value.tolist()


def test_running_statistics_move_once_and_only_in_training():
    layer, x = dl.BatchNorm(1, momentum=0.25), np.array([[2.0], [6.0]])
    layer(x)
    with dl.training():
        layer.frozen()(x)
        with dl.recomputing():
            layer(x)
        assert running(layer) == ([0], [1])
        layer.adjustment(x, layer.aux_data(x), x)
    assert running(layer) == ([0.25 * 4], [0.75 + 0.25 * 8])
    assert_close(layer(x), (x - 1) / np.sqrt(2.75 + 1e-5))
    assert list(dl.parameters(layer)) == ["weight", "bias"]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("layer", [dl.BatchNorm(3), dl.Dropout(0.5)], ids=str)
def test_the_backward_pass_goes_by_its_auxiliary_data(layer, training, rng):
    x, gradient = normal(rng, 2, 9, 3)
    with dl.training(training):
        aux = layer.aux_data(x)
        expected = layer.adjustment(x, aux, gradient)
    with dl.training():
        layer(5 * x)
    with dl.training(not training):
        assert_close(layer.adjustment(x, aux, gradient), expected)


@pytest.mark.parametrize("rows", [0, 1])
def test_a_batch_with_no_spread_uses_the_running_statistics(rows):
    layer, x = dl.BatchNorm(1), np.full((rows, 1), 7.0)
    with dl.training():
        assert_close(layer(x), x / np.sqrt(1 + 1e-5))
    assert running(layer) == ([0], [1])


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_value_shows_in_the_result_and_spares_the_running_statistics(bad):
    layer = dl.BatchNorm(2, momentum=1)
    with dl.training():
        y = layer([[bad, 2], [1, 6]])
    assert np.isnan(y[:, 0]).all()
    assert running(layer) == ([0, 4], [1, 8])


def test_fit_finishes_with_a_last_batch_of_one(rng):
    model, x = dl.BatchNorm(2) >> dl.Dense(2, 2), normal(rng, 5, 2)
    options = {"epochs": 3, "batch_size": 4, "shuffle": False, "progress": False}
    history = dl.fit(model, x, x, loss=dl.MSE, optimizer=dl.SGD(model, lr=0.1), **options)
    assert np.isfinite(history.loss).all()
    kept = 0.9**3
    assert_close(model[0].running_mean.value, (1 - kept) * x[:4].mean(0))
    assert_close(model[0].running_var.value, kept + (1 - kept) * x[:4].var(0, ddof=1))


def test_dropout_draws_a_new_mask_for_each_replayed_pass():
    model, x = dl.Dropout(0.5) >> dl.ReLU(), np.ones((4, 50), np.float32)
    np.testing.assert_array_equal(model(x), x)
    with dl.training():
        (first, aux), second = model.inspectable_apply(x), model(x)
    assert (first != second).any()
    np.testing.assert_array_equal(model.backprop(x, aux, x), first)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: dl.BatchNorm(3)(np.ones((2, 4))),
            r"BatchNorm\(3\).*\(batch, 3, ...\), got \(2, 4\)",
        ),
        (lambda: dl.BatchNorm(3)(np.ones(3)), r"got \(3,\)"),
        (lambda: dl.Dense(2, 4) >> dl.BatchNorm(3), "4"),
        (lambda: dl.BatchNorm(3, momentum=2), "momentum lies between 0 and 1, got 2"),
        (lambda: dl.LayerNorm(3, affine=False)(np.ones((3, 4))), r"end in \(3,\), got \(3, 4\)"),
        (lambda: dl.LayerNorm(0), "size must be at least 1"),
        (lambda: dl.Dropout(1.5), "got 1.5"),
        (lambda: dl.Dropout(0.5).backprop(np.ones(3), None, np.ones(2)), "the gradient"),
        (lambda: dl.LocalResponseNorm(3, beta=-1), "beta"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.peer
@pytest.mark.parametrize("shape", [(7, 3), (2, 3, 17), (3, 3, 5, 7)])
def test_batch_norm_follows_pytorch(shape, rng):
    import torch

    layer = randomised(dl.to(dl.BatchNorm(3), dtype=np.float64), rng)
    state = torch.zeros(3).double(), torch.ones(3).double()
    for training in (True, True, False):
        x, gradient = 3 + normal(rng, 2, *shape)
        with dl.training(training):
            y, aux = layer.inspectable_apply(x)
        adjustment, backprop = layer.adjustment(x, aux, gradient)
        theirs = torch_gradients(
            lambda x, w, b, mode=training: torch.nn.functional.batch_norm(x, *state, w, b, mode),
            [x, layer.weight.value, layer.bias.value],
            gradient,
        )
        assert_close((y, [backprop, *adjustment.values()]), theirs)
        assert_close(running(layer), [part.tolist() for part in state])


@pytest.mark.peer
@pytest.mark.parametrize(
    ("layer", "name", "setting"),
    [
        (dl.LayerNorm((3, 7)), "layer_norm", (3, 7)),
        (dl.LocalResponseNorm(4), "local_response_norm", 4),
        (dl.LocalResponseNorm(3), "local_response_norm", 3),
    ],
    ids=str,
)
def test_equal_to_pytorch(layer, name, setting, rng):
    from torch.nn import functional

    layer = randomised(dl.to(layer, dtype=np.float64), rng)
    x, gradient = 30 * normal(rng, 2, 2, 5, 3, 7)
    adjustment, backprop = layer.adjustment(x, None, gradient)
    weights = dl.parameters(layer)
    theirs = torch_gradients(
        lambda x, *weights: getattr(functional, name)(x, setting, *weights),
        [x, *weights.values()],
        gradient,
    )
    assert_close((layer(x), [backprop, *(adjustment[key] for key in weights)]), theirs)
