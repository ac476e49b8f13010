import copy

import numpy as np
import pytest

import deeplayer as dl
from deeplayer.testing import check_layer
from tests.rbm.enumeration import assert_drawn_from, bars, joint, sigmoid, states


def random_dbn(sizes, **options):
    dbn, rng = dl.to(dl.DBN(sizes, **options), dtype=np.float64), np.random.default_rng(0)
    for array in dl.parameters(dbn).values():
        array[...] = rng.normal(size=array.shape)
    return dbn


def test_features_at_each_depth(rng):
    dbn, x = random_dbn([5, 4, 3, 2]), rng.random((7, 5))
    expected = x
    for depth, rbm in enumerate(dbn):
        np.testing.assert_allclose(dbn.features(x, depth), expected)
        expected = sigmoid(expected @ rbm.weight.value.T + rbm.hidden_bias.value)
    np.testing.assert_allclose(dbn.features(x), expected)
    np.testing.assert_allclose(dbn(x), expected)


@pytest.mark.parametrize("sizes", [[3, 2], [3, 4, 2], [3, 2, 4, 3]])
@pytest.mark.parametrize("from_data", [False, True])
def test_generation_follows_the_top_rbm_and_the_directed_layers(sizes, from_data):
    dl.seed(0)
    dbn, count = random_dbn(sizes), 40_000
    p = joint(dbn[-1]).sum(1)
    for rbm in reversed(list(dbn)[:-1]):
        p = joint(rbm) / joint(rbm).sum(0) @ p
    start = np.ones((count, 3)) if from_data else None
    assert_drawn_from(dbn.generate(count, 30, start=start, means=False), p)
    np.testing.assert_allclose(dbn.generate(count, 30).mean(0), p @ states(3), atol=0.01)


@pytest.mark.parametrize("units", ["binary", "gaussian"])
def test_the_autoencoder_starts_as_the_stack_and_is_its_own(units, rng):
    dbn, x = random_dbn([5, 4, 2], visible_units=units), rng.random((7, 5))
    model, before = dbn.autoencoder(), dbn.reconstruct(x)
    np.testing.assert_allclose(model[0](x), dbn(x))
    np.testing.assert_allclose(sigmoid(model(x)) if units == "binary" else model(x), before)
    loss = dl.BinaryCrossEntropy(x) if units == "binary" else dl.MSE(x)
    assert model.learn(x, loss) > loss(model(x))
    assert np.array_equal(dbn.reconstruct(x), before)


def test_the_classifier_fine_tunes_the_stack_itself():
    dl.seed(0)
    x, dbn = bars(400), dl.DBN([16, 12, 12])
    y = x[:, 0] != x[:, 4]
    dl.pretrain(dbn, x, epochs=20, batch_size=20, progress=False)
    model, pretrained = dbn.classifier(2, dropout=0.05, input_dropout=0.05), dbn(x)
    adam = dl.Adam(model, 0.03)
    dl.fit(
        model, x, y, loss=dl.CrossEntropy, optimizer=adam, epochs=40, batch_size=20, progress=False
    )
    assert dl.evaluate(model, x, y, loss=dl.CrossEntropy).accuracy == 1
    assert not np.allclose(dbn(x), pretrained)


def test_it_obeys_the_laws_of_a_layer(rng):
    x = rng.random((7, 5))
    check_layer(dl.DBN([5, 4, 3]), x.astype(np.float32))
    assert random_dbn([5, 4]).classifier(3)(x).dtype == np.float64


@pytest.mark.parametrize(
    "make", [lambda: dl.RBM(16, 5), lambda: dl.DBN([16, 5, 3], visible_units="gaussian")]
)
def test_it_survives_a_file_and_a_copy(make, tmp_path):
    model, fresh, x = make(), make(), bars(20)
    dl.pretrain(model, x, epochs=2, persistent=True, centring=True, progress=False)
    dl.save(tmp_path / "model.safetensors", model)
    dl.load(tmp_path / "model.safetensors", fresh)
    for other in (fresh, copy.deepcopy(model)):
        assert np.array_equal(other.reconstruct(x), model.reconstruct(x))


def test_a_file_of_other_units_is_refused(tmp_path):
    dl.save(tmp_path / "model.safetensors", dl.RBM(3, 2, visible_units="gaussian"))
    with pytest.raises(ValueError, match="gaussian"):
        dl.load(tmp_path / "model.safetensors", dl.RBM(3, 2))


def test_it_shows_how_it_was_made():
    dbn = dl.DBN([3, 2, 4], visible_units="gaussian")
    assert repr(dbn) == "DBN([3, 2, 4], visible_units='gaussian')"
    assert [rbm.visible_units for rbm in dbn] == ["gaussian", "binary"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dl.DBN([3]), "a hidden one at least"),
        (lambda: dl.DBN(3), "a list of sizes"),
        (lambda: dl.DBN([3, 2.5]), "whole number"),
        (lambda: dl.DBN([3, 2]).features(np.ones((1, 3)), 2), "at most 1"),
        (lambda: dl.DBN([3, 2]).generate(2, start=np.ones((1, 3))), "2 rows"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_stack_is_built_from_trained_machines():
    lower, upper = dl.RBM(6, 4, visible_units="gaussian"), dl.RBM(4, 3)
    dbn = dl.DBN([lower, upper])
    assert (dbn[0], dbn[1], dbn.sizes, dbn.visible_units) == (lower, upper, [6, 4, 3], "gaussian")
    for parts, message in [
        ([upper, upper], "takes width 4"),
        ([dl.RBM(2, 6), lower], "binary visible units"),
        ([lower, 3], "must all be RBMs"),
    ]:
        with pytest.raises(dl.LayerError, match=message):
            dl.DBN(parts)
