import numpy as np
import pytest
from hypothesis import given

import deeplayer as dl
from tests.rbm.enumeration import joint, log_z, random_rbm, small_rbms, states


@given(small_rbms)
def test_probabilities_match_enumeration_and_sum_to_one(rbm):
    assert dl.log_partition(rbm) == pytest.approx(log_z(rbm))
    probabilities = np.exp(dl.log_likelihood(rbm, states(rbm.visible)))
    np.testing.assert_allclose(probabilities, joint(rbm).sum(1))
    assert probabilities.sum() == pytest.approx(1)


def test_the_sum_in_blocks_is_the_whole_sum():
    rbm = random_rbm(1100, 11, scale=0.1)
    weight, a, b = rbm.arrays()
    terms = states(11) @ b + np.logaddexp(states(11) @ weight + a, 0).sum(1)
    assert dl.log_partition(rbm) == pytest.approx(np.logaddexp.reduce(terms), abs=1e-9)


def test_a_gaussian_density_integrates_to_one():
    rbm, axis = random_rbm(2, 3, units="gaussian"), np.linspace(-12, 12, 121)
    points = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    assert np.exp(dl.log_likelihood(rbm, points)).sum() * 0.2**2 == pytest.approx(1)


@given(small_rbms)
def test_pseudo_likelihood_matches_enumeration(rbm):
    p, numbers = joint(rbm).sum(1), np.arange(2**rbm.visible)
    expected = sum(np.log(p / (p + p[numbers ^ (1 << unit)])) for unit in range(rbm.visible))
    np.testing.assert_allclose(dl.pseudo_likelihood(rbm, states(rbm.visible)), expected)


def test_states_of_any_type_give_the_same_values():
    rbm, v = random_rbm(3, 2, dtype=np.float32), states(3)
    for function in (dl.log_likelihood, dl.pseudo_likelihood):
        for dtype in (bool, np.uint8, ">f4"):
            np.testing.assert_allclose(function(rbm, v.astype(dtype)), function(rbm, v), rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("units", "visible", "hidden", "scale"),
    [("binary", 50, 12, 0.7), ("binary", 9, 70, 0.5), ("gaussian", 17, 9, 0.3)],
)
@pytest.mark.parametrize("with_data", [False, True])
def test_annealing_is_within_a_tenth_of_the_exact_value(units, visible, hidden, scale, with_data):
    dl.seed(0)
    rbm = random_rbm(visible, hidden, 1, scale, units, np.float32)
    estimate = dl.estimate_log_partition(rbm, rbm.sample(50, 20) if with_data else None)
    assert abs(estimate.value - dl.log_partition(rbm)) < min(0.1, 5 * estimate.error)
    v = rbm.sample(3, 1)
    np.testing.assert_allclose(
        dl.log_likelihood(rbm, v, estimate), dl.log_likelihood(rbm, v), atol=0.1
    )
    assert 50 < estimate.effective_chains <= 100


@pytest.mark.slow
def test_the_error_bar_is_the_spread_of_the_estimates():
    dl.seed(0)
    rbm, data = random_rbm(9, 5), states(9)
    runs = [dl.estimate_log_partition(rbm, data, temperatures=30) for _ in range(200)]
    values, errors, _ = np.transpose(runs)
    assert values.std() == pytest.approx(errors.mean(), rel=0.2)
    assert np.exp(values - log_z(rbm)).mean() == pytest.approx(1, abs=4 * values.std() / 200**0.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dl.log_partition(dl.RBM(784, 500)), r"2\^500 terms.*estimate_log_partition"),
        (lambda: dl.log_partition(dl.RBM(2, 26, visible_units="gaussian")), r"2\^26 terms"),
        (lambda: dl.log_likelihood(dl.RBM(2, 2), [[0, 0.5]]), "got 0.5; binarise"),
        (lambda: dl.pseudo_likelihood(dl.RBM(2, 2), [[0, 2]]), "got 2; binarise"),
        (lambda: dl.pseudo_likelihood(dl.RBM(1, 1, visible_units="gaussian"), [[0]]), "binary"),
        (lambda: dl.log_likelihood(dl.RBM(4, 2), np.ones((1, 2, 2))), "one row"),
        (lambda: dl.estimate_log_partition(dl.RBM(2, 2), [[0, 9]]), "got 9; scale"),
        (lambda: dl.estimate_log_partition(dl.RBM(2, 2), chains=1), "at least 2"),
        (lambda: dl.log_partition(dl.DBN([2, 2, 2])), "of one RBM"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
