"""Winograd convolutions equal the reference, with a bounded rounding error."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import deeplayer as dl
from deeplayer import kernels
from deeplayer.compiler.cpu import winograd
from tests.kernels.support import agree, arrays, floats, normal, threads
from tests.kernels.test_convolutions import Case, pairs


@pytest.fixture
def force_patch_size(monkeypatch):
    """Makes every convolution take Winograd's patches of the given size, whatever they cost."""

    def force(size):
        def choose(source, shape, window, groups):
            return winograd.Tiling(size, window.height.kernel, 0)

        monkeypatch.setattr(winograd, "choose_tiling", choose)
        dl.set_num_threads(dl.get_num_threads())  # It discards the plans.

    yield force
    dl.set_num_threads(dl.get_num_threads())


@pytest.mark.slow
@pytest.mark.parametrize(("patch_size", "kernel_size"), [(4, 3), (6, 3), (6, 5)])
@settings(max_examples=6)
@given(data=st.data(), dtype=floats, thread_count=st.integers(1, 64))
def test_each_pass_equals_its_reference(
    force_patch_size, patch_size, kernel_size, data, dtype, thread_count
):
    force_patch_size(patch_size)
    pads = [data.draw(pairs(0, 5)) for _ in "hw"]
    sizes = [max(1, kernel_size - sum(pad)) + data.draw(st.integers(0, 11)) for pad in pads]
    batch, inputs, outputs = (data.draw(st.sampled_from([3, 1, 17, 70])) for _ in "nio")
    case = Case((batch, inputs, *sizes), outputs, (kernel_size,) * 2, (1, 1), *pads)
    with threads(thread_count):
        agree(case.passes, *(data.draw(arrays(shape, dtype)) for shape in case.shapes))


@pytest.mark.parametrize("offset", [0, 3])
def test_the_float32_error_is_bounded(force_patch_size, rng, offset):
    force_patch_size(6)
    case = Case((8, 64, 14, 14), 64, (3, 3), hpad=(1, 1), wpad=(1, 1))
    operands = [normal(rng, *shape, dtype=np.float32) + offset for shape in case.shapes]
    with kernels.reference():
        exact = case.passes(*(x.astype(np.float64) for x in operands))
    for result, expected in zip(case.passes(*operands), exact, strict=True):
        scale = np.sqrt(np.mean(expected**2))
        assert np.sqrt(np.mean((result - expected) ** 2)) < 2e-6 * scale
        assert np.abs(result - expected).max() < 3e-5 * scale


def test_a_nan_stays_in_its_image(force_patch_size, rng):
    force_patch_size(6)
    x = normal(rng, 3, 16, 9, 9, dtype=np.float32)
    x[1, 0, 8, 8] = np.nan
    y = kernels.convolution(x, normal(rng, 16, 16, 3, 3, dtype=np.float32), None, 1, 1, 1)
    assert np.isnan(y[1, :, 7:, 7:]).all()
    assert np.isfinite(y[[0, 2]]).all()


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((32, 64, 16, 16), True), ((32, 2, 16, 16), False), ((1, 256, 3, 3), False)],
)
def test_the_cost_model_takes_it_for_many_channels_and_pixels(monkeypatch, shape, expected):
    calls, correlate = [], winograd.correlate
    monkeypatch.setattr(winograd, "correlate", lambda *a: calls.append(a) or correlate(*a))
    weight = np.ones((shape[1], shape[1], 3, 3), np.float32)
    kernels.convolution(np.ones(shape, np.float32), weight, None, 1, 1, 1)
    assert bool(calls) == expected
