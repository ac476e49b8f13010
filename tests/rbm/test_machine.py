import copy
import pickle

import numpy as np
import pytest
from hypothesis import given

import deeplayer as dl
from deeplayer.testing import check_layer
from tests.rbm.enumeration import (
    assert_drawn_from,
    energies,
    joint,
    random_rbm,
    small_rbms,
    states,
    transitions,
)

MANY = 40_000


@pytest.fixture(autouse=True)
def seeded():
    dl.seed(0)


@given(small_rbms)
def test_energies_match_enumeration(rbm):
    v, h, table = states(rbm.visible), states(rbm.hidden), energies(rbm)
    pairs = np.repeat(v, len(h), axis=0), np.tile(h, (len(v), 1))
    np.testing.assert_allclose(rbm.energy(*pairs), table.ravel(), atol=1e-12)
    np.testing.assert_allclose(rbm.free_energy(v), -np.log(np.exp(-table).sum(1)), atol=1e-12)


@given(small_rbms)
def test_conditionals_match_enumeration(rbm):
    v, h, p = states(rbm.visible), states(rbm.hidden), joint(rbm)
    np.testing.assert_allclose(rbm(v), p @ h / p.sum(1)[:, None])
    np.testing.assert_allclose(rbm.visible_means(h), p.T @ v / p.sum(0)[:, None])
    np.testing.assert_allclose(rbm.reconstruct(v), rbm.visible_means(rbm.hidden_probabilities(v)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_gibbs_frequencies_match_the_probabilities(dtype):
    rbm = random_rbm(4, 3, dtype=dtype)
    assert_drawn_from(rbm.sample(MANY, steps=30), joint(rbm).sum(1))


def test_one_step_follows_the_conditionals():
    rbm = random_rbm(4, 3)
    p, start = joint(rbm), np.tile(states(4)[5], (MANY, 1))
    assert_drawn_from(rbm.gibbs(start), transitions(rbm)[5])
    assert_drawn_from(rbm.sample_hidden(start), p[5] / p[5].sum())
    assert_drawn_from(rbm.sample_visible(np.tile(states(3)[2], (MANY, 1))), p[:, 2] / p[:, 2].sum())


def test_clamped_units_condition_the_others():
    rbm, start = random_rbm(4, 3), np.tile([1.0, 0.0, 0.0, 0.0], (MANY, 1))
    samples = rbm.gibbs(start, 30, clamped=[True, False, True, False], clamped_hidden={1: 1})
    allowed = (states(4)[:, 0] == 1) & (states(4)[:, 2] == 0)
    p = joint(rbm)[:, states(3)[:, 1] == 1].sum(1) * allowed
    assert_drawn_from(samples, p / p.sum())
    assert (start == [1, 0, 0, 0]).all()


def test_each_row_can_have_its_own_mask(rng):
    start, mask = rng.random((9, 5)), rng.random((9, 5)) < 0.5
    assert np.array_equal(random_rbm(5, 3).gibbs(start, 3, clamped=mask) == start, mask)


def test_gaussian_energies_match_enumeration(rng):
    rbm, v = random_rbm(3, 2, units="gaussian"), rng.normal(size=(4, 3))
    table = energies(rbm, v)
    np.testing.assert_allclose(rbm.energy(v, states(2)), np.diag(table))
    np.testing.assert_allclose(rbm.free_energy(v), -np.log(np.exp(-table).sum(1)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_gaussian_samples_are_independent_and_normal(dtype):
    rbm, hidden = random_rbm(3, 2, units="gaussian", dtype=dtype), np.ones((MANY, 2))
    noise = rbm.sample_visible(hidden) - (rbm.visible_bias.value + rbm.weight.value.sum(0))
    np.testing.assert_allclose(noise.mean(0), 0, atol=0.025)
    np.testing.assert_allclose(np.cov(noise.T), np.eye(3), atol=0.035)
    quantiles = np.quantile(noise, [0.001, 0.025, 0.25, 0.975])
    np.testing.assert_allclose(quantiles, [-3.09, -1.96, -0.674, 1.96], rtol=0.04)


def test_gaussian_chains_reach_the_mixture():
    rbm = random_rbm(2, 3, scale=0.5, units="gaussian")
    weight, a, b = rbm.arrays()
    centres = a + states(3) @ weight
    shares = np.exp(states(3) @ b + (centres**2).sum(1) / 2)
    mean = shares @ centres / shares.sum()
    np.testing.assert_allclose(rbm.sample(MANY, 30).mean(0), mean, atol=0.03)


@pytest.mark.parametrize("units", ["binary", "gaussian"])
def test_it_obeys_the_laws_of_a_layer(units, rng):
    check_layer(dl.RBM(5, 3, visible_units=units), rng.normal(size=(7, 5)).astype(np.float32))


def test_its_parameters_have_their_names_and_shapes():
    shapes = {name: array.shape for name, array in dl.parameters(dl.RBM(5, 3)).items()}
    assert list(shapes.items()) == [
        ("weight", (3, 5)),
        ("visible_bias", (5,)),
        ("hidden_bias", (3,)),
    ]


def test_huge_weights_do_not_overflow():
    rbm = dl.RBM(1, 1, initializer=dl.Constant(200))
    with np.errstate(all="raise"):
        assert rbm.free_energy([[1]]).tolist() == [-200]
        assert rbm.sample_hidden([[-1], [1]]).tolist() == [[0], [1]]


def test_nan_stays_visible_in_samples():
    rbm = dl.RBM(2, 2)
    assert np.isnan(rbm.gibbs([[np.nan, 0], [0, 1]])).tolist() == [[True, True], [False, False]]


def test_an_empty_batch_gives_no_rows():
    rbm = dl.RBM(3, 2)
    assert (rbm.sample(0, 2).shape, rbm.free_energy(np.zeros((0, 3))).shape) == ((0, 3), (0,))


def test_copies_leave_the_training_cache_behind():
    rbm = dl.RBM(3, 2)
    dl.pretrain(rbm, np.eye(3), epochs=1, progress=False)
    for other in (copy.deepcopy(rbm), pickle.loads(pickle.dumps(rbm))):
        assert np.array_equal(other.weight.value, rbm.weight.value)
        before = rbm.weight.value.copy()
        dl.pretrain(other, np.eye(3), epochs=1, progress=False)
        assert np.array_equal(rbm.weight.value, before)
        assert not np.array_equal(other.weight.value, before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda rbm: dl.RBM(0, 2), "visible must be at least 1"),
        (lambda rbm: dl.RBM(2, 2, visible_units="poisson"), "'binary' or 'gaussian'"),
        (lambda rbm: rbm.free_energy(np.ones((2, 4))), r"\(batch, 3\), got \(2, 4\)"),
        (lambda rbm: rbm.energy(np.ones((2, 3)), np.ones((1, 2))), r"\(2, 2\), got \(1, 2\)"),
        (lambda rbm: rbm.sample_visible(np.ones((2, 3))), r"hidden states.*\(batch, 2\)"),
        (lambda rbm: rbm.gibbs(np.ones(3), 0), r"\(batch, 3\), got \(3,\)"),
        (lambda rbm: rbm.gibbs(np.ones((2, 3)), -1), "steps must be at least 0"),
        (lambda rbm: rbm.gibbs(np.ones((2, 3)), clamped=[0, 1, 2]), "boolean mask"),
        (lambda rbm: rbm.gibbs(np.ones((2, 3)), clamped_hidden={2: 1}), "from 0 to 1"),
        (lambda rbm: rbm.gibbs(np.ones((2, 3)), clamped_hidden={0: 0.5}), "states 0 and 1"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(dl.RBM(3, 2))
