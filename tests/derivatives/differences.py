"""Checks of a function's values and derivatives against NumPy and finite differences."""

import numpy as np

import deeplayer as dl


def draw_like(tree, seed=0):
    rng = np.random.default_rng(seed)
    return dl.map_leaves(lambda x: np.asarray(rng.normal(size=np.shape(x))), tree)


def compute_inner_product(a, b):
    pairs = zip(dl.flatten(a)[0], dl.flatten(b)[0], strict=True)
    return sum(float(np.sum(x * y)) for x, y in pairs)


def assert_close(actual, expected, tolerance=1e-9):
    (leaves, structure), (expected_leaves, expected_structure) = map(dl.flatten, (actual, expected))
    assert structure == expected_structure
    for leaf, expected_leaf in zip(leaves, expected_leaves, strict=True):
        np.testing.assert_allclose(
            leaf, np.asarray(expected_leaf), tolerance, tolerance, strict=True
        )


def compute_difference(function, x, direction, step=1e-6):
    with np.errstate(all="ignore"):
        after, before = (
            function(dl.map_leaves(lambda a, d, h=h: a + h * d, x, direction))
            for h in (step, -step)
        )
    return dl.map_leaves(lambda a, b: (a - b) / (2 * step), after, before)


def check_derivatives(function, x, order=1, tolerance=1e-6):
    """Forward mode equals a central difference, and reverse mode is its transpose."""
    direction = draw_like(x)
    y, tangent = dl.jvp(function, x, direction)
    with np.errstate(all="ignore"):
        assert_close(y, function(x))
    assert_close(tangent, compute_difference(function, x, direction), tolerance)
    cotangent = draw_like(y, 1)
    gradient = dl.vjp(function, x)[1](cotangent)
    np.testing.assert_allclose(
        compute_inner_product(gradient, direction),
        compute_inner_product(cotangent, tangent),
        1e-9,
        1e-9,
    )
    if order > 1:
        for derivative in (
            lambda x: dl.jvp(function, x, direction)[1],
            lambda x: dl.vjp(function, x)[1](cotangent),
        ):
            check_derivatives(derivative, x, order - 1, tolerance)
