import numpy as np
import pytest

from examples import damped_spring, rotation, scalar_layer


def test_the_scalar_layer_learns_to_triple():
    assert scalar_layer.main().factor == pytest.approx(3, abs=1e-4)


def test_the_constants_of_the_spring_are_found():
    found = damped_spring.main()
    assert (found.stiffness, found.damping) == pytest.approx((4.0, 0.5), abs=0.01)


def test_the_rotation_is_found_and_stays_one():
    found, truth = rotation.main()
    np.testing.assert_allclose(found, truth, atol=0.02)
    np.testing.assert_allclose(found @ found.T, np.eye(3), atol=1e-12)
    assert np.linalg.det(found) == pytest.approx(1)
