import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import deeplayer as dl
from deeplayer import kernels
from deeplayer.kernels.activations import activate_wrt_x
from deeplayer.kernels.nonlinearities import RELU
from tests.kernels.support import (
    agree,
    arrays,
    assert_close,
    assert_gradient,
    floats,
    generators,
    laid_out,
    normal,
    threads,
    torch_gradients,
)

each_path = pytest.mark.parametrize("path", [contextlib.nullcontext, kernels.reference])


@st.composite
def cases(draw, leading=(2, 1, 3, 17, 0)):
    """The images' shape, and the kernel, stride and paddings."""
    kernel, stride = (tuple(draw(st.integers(1, most)) for _ in "hw") for most in (3, 4))
    pads = [tuple(draw(st.integers(0, k - 1)) for _ in "ba") for k in kernel]
    sizes = [
        max(1, k - sum(pad)) + draw(st.integers(0, 9)) for k, pad in zip(kernel, pads, strict=True)
    ]
    return (*(draw(st.sampled_from(leading)) for _ in "nc"), *sizes), (kernel, stride, *pads)


def passes(x, gradient, geometry):
    return (
        kernels.max_pool(x, *geometry),
        kernels.max_pool_wrt_x(gradient, x, *geometry),
        kernels.avg_pool(x, *geometry),
        kernels.avg_pool_wrt_x(gradient, x.shape, *geometry),
    )


def pooled_shape(x, geometry):
    with kernels.reference():
        return kernels.max_pool(x, *geometry).shape


@settings(max_examples=20)
@given(st.data(), cases(), floats)
def test_each_pass_equals_its_reference(data, case, dtype):
    x = data.draw(arrays(case[0], dtype))
    agree(passes, x, data.draw(arrays(pooled_shape(x, case[1]), dtype)), case[1])


@settings(max_examples=10)
@given(cases(leading=(1, 5)), generators)
def test_ties_infinities_and_nan_go_the_reference_s_way(case, rng):
    values = rng.choice([-np.inf, -1, 0, np.inf, np.nan], case[0], p=[0.4, 0.2, 0.2, 0.1, 0.1])
    x = laid_out(values.astype(np.float32), "permuted", rng)
    agree(passes, x, normal(rng, *pooled_shape(x, case[1]), dtype=np.float32), case[1])


@pytest.mark.parametrize("geometry", [(2, 2, 0, 0), (3, 2, 1, (0, 2))])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (1, 2, 3, 0), (2, 3, 0, 1)])
def test_large_images_in_each_layout_on_any_number_of_threads(rng, geometry, order):
    x = normal(rng, 19, 21, 23, 26, dtype=np.float32)
    x = x.transpose(order).copy().transpose(np.argsort(order))
    gradient = normal(rng, *pooled_shape(x, geometry), dtype=np.float32)
    for count in (1, 2, 8, 64):
        with threads(count):
            agree(passes, x, gradient, geometry)


@settings(max_examples=5)
@given(cases(leading=(2,)), generators)
def test_gradients_are_the_transposes(case, rng):
    x, geometry = normal(rng, *case[0]), case[1]
    for pool, place in ((kernels.max_pool, 1), (kernels.avg_pool, 3)):
        assert_gradient(
            lambda x, pool=pool: pool(x, *geometry),
            x,
            lambda w, place=place: passes(x, w, geometry)[place],
            rng,
        )


@pytest.mark.peer
@settings(max_examples=20)
@given(cases(leading=(1, 3)), generators)
def test_equals_pytorch(case, rng):
    from torch.nn import functional

    x, (kernel, stride, hpad, wpad) = normal(rng, *case[0]).round(), case[1]
    gradient = normal(rng, *pooled_shape(x, case[1]))
    expected = [
        torch_gradients(
            lambda x, pool=pool, fill=fill: pool(
                functional.pad(x, (*wpad, *hpad), value=fill), kernel, stride
            ),
            [x],
            gradient,
        )
        for pool, fill in ((functional.max_pool2d, -np.inf), (functional.avg_pool2d, 0))
    ]
    assert_close(passes(x, gradient, case[1]), expected)


@each_path
def test_padding_never_wins(path):
    x, geometry = [[[[-3.0, -5.0, -4.0]]]], ((1, 2), 1, 0, 1)
    with path():
        assert kernels.max_pool(x, *geometry).ravel().tolist() == [-3, -3, -4, -4]
        backprop = kernels.max_pool_wrt_x(np.ones((1, 1, 1, 4)), x, *geometry)
    assert backprop.ravel().tolist() == [2, 0, 2]


@each_path
@pytest.mark.parametrize("place", range(4))
def test_nan_wins_from_any_place(path, place):
    x = np.where(np.arange(4) == place, np.nan, np.inf).reshape(1, 1, 2, 2)
    with path():
        assert np.isnan(kernels.max_pool(x, 2, 2)).all()


@each_path
def test_the_first_of_equal_values_takes_the_gradient(path):
    with path():
        backprop = kernels.max_pool_wrt_x([[[[5.0]]]], np.full((1, 1, 2, 2), 7.0), 2, 2)
    assert backprop.ravel().tolist() == [5, 0, 0, 0]


@pytest.mark.parametrize(
    ("shape", "outputs", "kernel"),
    [((20, 1, 12, 18), 6, (2, 3)), ((3, 2, 9, 40), 19, (3, 2)), ((8, 32, 12, 12), 32, 2)],
)
def test_pooling_inside_a_convolution(rng, shape, outputs, kernel):
    model = dl.Conv2d(shape[1], outputs, 3, padding=1) >> dl.ReLU() >> dl.MaxPool2d(kernel)
    agree(model, normal(rng, *shape, dtype=np.float32))


@pytest.mark.parametrize("geometry", [(2, 2, 0), (3, 2, 1), (4, 3, 1)])
@pytest.mark.parametrize("variant", ["plain", "straight-through", "overwritten"])
def test_relu_before_max_pooling_keeps_its_gradients(rng, geometry, variant):
    """The compiler pools first where it can. Small integers give ties, also at zero."""
    kernel, stride, padding = geometry

    @kernels.kernel
    def compute_passes(x):
        x = kernels.copy(x)
        y = kernels.relu(x)
        if variant == "overwritten":
            kernels.assign(x, -x)
        pooled = kernels.max_pool(y, kernel, stride, padding, padding)
        gradient = kernels.max_pool_wrt_x(pooled + 1, y, kernel, stride, padding, padding)
        derivative = (lambda x, y: y + 1) if variant == "straight-through" else RELU.derivative
        gradient = activate_wrt_x(derivative, gradient, x, y)
        return pooled, gradient, kernels.convolution_wrt_bias(gradient)

    agree(compute_passes, rng.integers(-4, 2, (9, 5, 8, 8)).astype(np.float32))
