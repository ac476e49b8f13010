"""Formulas as CUDA C."""

import numpy as np
import pytest

import deeplayer as dl
from deeplayer import kernels
from deeplayer.compiler.cuda import kernel
from deeplayer.compiler.ir.scalar import FUNCTIONS
from deeplayer.compiler.traced import Traced
from tests.cuda.support import agree, on_device
from tests.kernels.support import LAYOUTS, laid_out, normal

pytestmark = pytest.mark.usefixtures("separate_temporaries")

EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e-3, -37.25, 80.0, 1e20, np.inf, -np.inf, np.nan]
ON_BITS = {np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert, np.left_shift, np.right_shift}
WITH_MORE = {
    np.where: lambda x, y: np.where(x > y, x, 2.5),
    np.clip: lambda x, y: np.clip(x, -1, 2),
    np.full_like: lambda x, y: np.full_like(x, 3),
}


def applied(functions):
    def formula(x, y):
        calls = [WITH_MORE.get(f, f) for f in functions]
        return tuple(
            f(x, y) if getattr(f, "nin", 1 + (f in WITH_MORE.values())) == 2 else f(x)
            for f in calls
        )

    return formula


def assert_like_numpy(functions, x, y, **tolerance):
    formula = applied(functions)
    results = dl.to_device(kernels.elementwise(formula, *on_device((x, y)), dtype=x.dtype), "cpu")
    with np.errstate(all="ignore"):
        for function, ours, theirs in zip(functions, results, formula(x, y), strict=True):
            theirs = np.broadcast_to(theirs, ours.shape).astype(x.dtype)
            np.testing.assert_allclose(ours, theirs, err_msg=function.__name__, **tolerance)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_function_of_floats_is_numpys_at_the_edges(dtype):
    x = np.array(EDGES, dtype)
    functions = [function for function in FUNCTIONS if function not in ON_BITS]
    info = np.finfo(dtype)
    assert_like_numpy(functions, x[:, None], x, rtol=16 * info.eps, atol=info.tiny)


def test_angles_of_every_size_in_float32(rng):
    x = np.ldexp(rng.uniform(-1, 1, 3000), np.arange(3000) % 168 - 40).astype(np.float32)
    x[:8] = np.arange(8) * np.pi / 2
    results = kernels.elementwise(lambda x: (np.sin(x), np.cos(x)), on_device(x))
    for ours, function in zip(results, (np.sin, np.cos), strict=True):
        np.testing.assert_allclose(ours.get(), function(x.astype(float)), rtol=4e-7, atol=1e-11)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.int32, np.int64, np.uint64])
def test_integers_wrap_and_divide_as_numpys_do(dtype):
    info = np.iinfo(dtype)
    x = np.array([0, 1, 2, 7, info.max, info.min, *([-1, -7] if info.min else [])], dtype)
    functions = [np.add, np.subtract, np.multiply, np.floor_divide, np.remainder, np.negative]
    functions += [np.maximum, np.minimum, np.less, *ON_BITS - {np.left_shift, np.right_shift}]
    assert_like_numpy(sorted(functions, key=lambda f: f.__name__), x[:, None], x, rtol=0)


def test_constants_powers_and_views():
    def formula(x):
        constants = np.where(x > 0, np.inf, -np.inf), np.where(x > 1, np.nan, -1e-3)
        bits = (x.view(np.int32) & 0x7FFFFFFF).view(np.float32), (x.view(np.uint32) >> 23) << 1
        return x**3, x**-2, abs(x) ** 0.3, 2**x, 7, *constants, *bits

    agree(kernels.elementwise, formula, np.array([0.5, -2.0, 3.0], np.float32))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(257,), (3, 1, 87), (5, 2, 7, 9)])
def test_any_layout_broadcast_and_dtype(rng, layout, shape):
    x = laid_out(normal(rng, *shape, dtype=np.float32), layout, rng)
    agree(kernels.elementwise, np.multiply, x, rng.integers(9, size=shape[-1], dtype=np.uint8))


@pytest.mark.parametrize("shape", [(), (0,), (4, 0)])
def test_no_axes_or_no_elements(shape):
    agree(kernels.relu, np.full(shape, 2, np.float32))


def test_half_precision_and_booleans_are_converted():
    agree(kernels.elementwise, np.add, np.array([0.5, 3], np.float16), np.array([True, False]))


def test_offsets_of_64_bits(rng, monkeypatch):
    monkeypatch.setattr(kernel, "NARROW_OFFSETS", 0)

    def several(x, rows):
        pooled = kernels.max_pool_wrt_x(kernels.max_pool(x, 2, 1), x, 2, 1)
        return kernels.reduce_sum(pooled, (0, 2)), kernels.take_rows(x, rows)

    agree(Traced(several), normal(rng, 3, 2, 9, 5), np.array([2, 0]))


def test_an_update_of_some_rows_skips_those_out_of_range(rng):
    def formula(old, new):
        return old + new, old

    table, change = normal(rng, 9, 5), normal(rng, 4, 5)
    there, rows = on_device((table, np.array([7, -1, 0, 9])))
    [old] = kernels.update(formula, [there], on_device(change), rows=rows)
    np.testing.assert_array_equal(old.get()[[0, 2]], table[[7, 0]])
    table[[7, 0]] += change[[0, 2]]
    np.testing.assert_array_equal(there.get(), table)


def test_both_devices_draw_from_one_stream(rng):
    x = normal(rng, 33, 17, dtype=np.float32)

    def masks(*devices):
        dl.seed(5)
        drawn = [dl.to_device(kernels.dropout(dl.to_device(x, d), 0.3), "cpu") for d in devices]
        return drawn, dl.generator().random()

    mixed, plain = masks("cuda", "cpu", "cuda", "cuda", "cuda"), masks(*["cpu"] * 5)
    np.testing.assert_array_equal(mixed[0], plain[0])
    assert mixed[1] == plain[1]
    assert not np.array_equal(plain[0][3], plain[0][4])
