"""Large products skip zeros, and nothing shows it but the time."""

from unittest.mock import patch

import numpy as np
import pytest

from deeplayer import kernels
from deeplayer.compiler.cpu import product as lowering
from deeplayer.compiler.cpu import skipping
from deeplayer.compiler.cpu.lowerings import LOWERINGS
from deeplayer.compiler.ir.primitives.products import product
from deeplayer.compiler.traced import Traced
from tests.kernels.support import assert_close, normal, threads


def sparse(rng, density, *shape, dtype):
    """Some rows are full and some empty, so that both ways are taken in one product."""
    shares = np.where(rng.random((shape[0], 1)) < 0.8, density, rng.integers(2, size=(shape[0], 1)))
    return normal(rng, *shape, dtype=dtype) * (rng.random(shape) < shares)


def skipped(a, b, start, turned):
    def lower_product(a, b, start, *_):
        start = start.broadcast_to((len(a), b.shape[1]))
        result = skipping.skipping_product(a, b, start, turned)
        return result.T if turned else result

    with patch.dict(LOWERINGS, {product: lower_product}):
        return Traced(lambda *operands: product(*operands, None))(a, b, start)


@pytest.mark.parametrize("count", [1, 8])
@pytest.mark.parametrize(
    ("m", "k", "n", "orders", "turned", "dtype"),
    [
        (67, 130, 75, "CF", False, np.float32),
        (300, 64, 257, "FC", True, np.float32),
        (49, 201, 50, "CC", False, np.float64),
        (259, 49, 131, "FF", True, np.float64),
    ],
)
def test_equals_the_dense_product_at_any_density(rng, count, m, k, n, orders, turned, dtype):
    b, start = normal(rng, k, n, dtype=dtype).copy(orders[1]), normal(rng, n, dtype=dtype)
    for density in (0, 0.1, 0.6, 1):
        a = sparse(rng, density, m, k, dtype=dtype).copy(orders[0])
        with threads(count):
            result = skipped(a, b, start, turned)
        assert_close(result, a @ b + start)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_zero_does_not_hide_nan_or_infinity(rng, bad):
    a, b = sparse(rng, 0.05, 67, 130, dtype=np.float32), normal(rng, 130, 75, dtype=np.float32)
    a[:, 70], a[3, 9], b[70, 11] = 0, bad, bad
    result = skipped(a, np.asfortranarray(b), np.zeros(75, np.float32), False)
    assert np.isnan(result[:, 11]).all()
    assert not np.isfinite(result[3]).any()
    assert np.isfinite(np.delete(np.delete(result, 3, 0), 11, 1)).all()


@pytest.mark.parametrize("kernel", [kernels.linear, kernels.linear_wrt_weight])
def test_the_dense_fallback_gives_the_same_bits(rng, kernel):
    operands = [normal(rng, 301, 531, dtype=np.float32) for _ in range(2)]
    with threads(2):
        with patch.object(lowering, "add_dense_fallback") as omitted:
            expected = Traced(lambda *xs: kernel(*xs))(*operands)
        if not omitted.called:
            pytest.skip("this target's cost model does not skip zeros here")
        np.testing.assert_array_equal(Traced(lambda *xs: kernel(*xs))(*operands), expected)


@pytest.mark.parametrize(("activation", "skips"), [(kernels.relu, True), (kernels.tanh, False)])
def test_it_is_chosen_where_zeros_are_likely(rng, activation, skips):
    layer = Traced(lambda x, weight: kernels.linear(activation(x), weight))

    x, weight = (normal(rng, *shape, dtype=np.float32) for shape in ((512, 1024), (1024, 1024)))
    with threads(2):
        assert_close(layer(x, weight), activation(x) @ weight.T)
        stages = layer.plan(x, weight)[0]._program.stages
    routines = [call.write for stage in stages for call in stage.calls]
    assert (skipping._skipping in routines) == skips
