from dataclasses import dataclass, replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deeplayer import kernels
from deeplayer.compiler.ir.window import Window
from tests.kernels.support import (
    agree,
    arrays,
    assert_close,
    assert_gradient,
    floats,
    generators,
    normal,
    threads,
    torch_gradients,
)


@dataclass
class Case:
    x: tuple
    outputs: int
    kernel: tuple
    stride: tuple = (1, 1)
    hpad: tuple = (0, 0)
    wpad: tuple = (0, 0)
    dilation: tuple = (1, 1)
    groups: int = 1

    @property
    def geometry(self):
        return self.stride, self.hpad, self.wpad, self.dilation, self.groups

    @property
    def shapes(self):
        """Of x, the weight, the bias and the result."""
        sizes = Window.of(self.kernel, *self.geometry[:4]).outputs(self.x)
        weight = (self.outputs, self.x[1] // self.groups, *self.kernel)
        return self.x, weight, (self.outputs,), (self.x[0], self.outputs, *sizes)

    def passes(self, x, weight, bias, gradient):
        return (
            kernels.convolution(x, weight, bias, *self.geometry),
            kernels.convolution_wrt_x(gradient, weight, x.shape, *self.geometry),
            kernels.convolution_wrt_weight(gradient, x, self.kernel, *self.geometry),
            kernels.convolution_wrt_bias(gradient),
        )


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@st.composite
def cases(draw, batches=(2, 1, 5, 17, 33, 0), channels=(2, 1, 3, 17, 33)):
    kernel, stride, dilation = draw(pairs(1, 4)), draw(pairs(1, 3)), draw(pairs(1, 3))
    pads, groups = [draw(pairs(0, 3)) for _ in "hw"], draw(st.integers(1, 3))
    sizes = [
        max(1, (k - 1) * d + 1 - sum(pad)) + draw(st.integers(0, 7))
        for k, d, pad in zip(kernel, dilation, pads, strict=True)
    ]
    inputs, outputs = (groups * draw(st.sampled_from(channels)) for _ in "io")
    batch = draw(st.sampled_from(batches))
    return Case((batch, inputs, *sizes), outputs, kernel, stride, *pads, dilation, groups)


@given(st.data(), cases(), floats)
def test_each_pass_equals_its_reference(data, case, dtype):
    agree(case.passes, *(data.draw(arrays(shape, dtype)) for shape in case.shapes))


@settings(max_examples=10)
@given(st.data(), cases(batches=(1, 5)), floats, st.integers(1, 64))
def test_depthwise_passes_equal_their_references(data, case, dtype, thread_count):
    channels, extra_width = (data.draw(st.sampled_from(x)) for x in ([21, 48], [0, 150]))
    shape = (case.x[0], channels, case.x[2] + 9, case.x[3] + extra_width)
    case = replace(case, x=shape, outputs=channels, groups=channels)
    with threads(thread_count):
        agree(case.passes, *(data.draw(arrays(shape, dtype)) for shape in case.shapes))


@pytest.mark.parametrize(
    "shape", [(1, 21, 15, 10), (9, 21, 17, 1), (150, 21, 1, 1), (3, 21, 1, 50)]
)
@pytest.mark.parametrize("order", [(0, 2, 3, 1), (2, 3, 0, 1)])
def test_pointwise_passes_with_axes_of_size_one(rng, shape, order):
    case = Case(shape, 19, (1, 1))
    x, weight, bias, gradient = (normal(rng, *each, dtype=np.float32) for each in case.shapes)
    x, gradient = (a.transpose(order).copy().transpose(np.argsort(order)) for a in (x, gradient))
    with threads(2):
        agree(case.passes, x, weight, bias, gradient)


@pytest.mark.parametrize(
    "case",
    [
        Case((64, 1, 28, 28), 6, (5, 5), hpad=(2, 2), wpad=(2, 2)),
        Case((37, 6, 14, 14), 16, (5, 5)),
        Case((16, 64, 12, 12), 70, (3, 3), hpad=(1, 1), wpad=(1, 1)),
        Case((1, 130, 9, 31), 140, (3, 3), hpad=(1, 1), wpad=(1, 1)),
        Case((3, 40, 17, 23), 48, (3, 3), (2, 2), (1, 0), (0, 1)),
        Case((20, 32, 10, 10), 32, (3, 3), hpad=(1, 1), wpad=(1, 1), groups=32),
        Case((300, 48, 3, 3), 96, (1, 1)),
        Case((1, 75, 13, 9), 75, (5, 3), (2, 2), (2, 1), (0, 1), (1, 2), groups=75),
    ],
    ids=["first", "few", "many", "panels", "strided", "depthwise", "pointwise", "odd depthwise"],
)
def test_large_convolutions_on_any_number_of_threads(rng, case):
    operands = [normal(rng, *shape, dtype=np.float32) for shape in case.shapes]
    with kernels.reference():
        expected = case.passes(*operands)
    for count in (1, 2, 8, 64):
        with threads(count):
            assert_close(case.passes(*operands), expected)


@settings(max_examples=8)
@given(cases(batches=(2,), channels=(1, 3)), generators)
def test_gradients_are_the_transposes(case, rng):
    operands = [normal(rng, *shape) for shape in case.shapes[:3]]
    for index, operand in enumerate(operands):

        def forward(value, index=index):
            changed = [value if place == index else x for place, x in enumerate(operands)]
            return kernels.convolution(*changed, *case.geometry)

        def backward(w, index=index):
            return case.passes(*operands, w)[index + 1]

        assert_gradient(forward, operand, backward, rng, step=1)


@pytest.mark.peer
@given(cases(batches=(1, 3), channels=(1, 3)), generators)
def test_equals_pytorch(case, rng):
    from torch.nn import functional

    def peer(x, weight, bias):
        x = functional.pad(x, (*case.wpad, *case.hpad))
        return functional.conv2d(x, weight, bias, case.stride, 0, case.dilation, case.groups)

    *inputs, gradient = (normal(rng, *shape) for shape in case.shapes)
    assert_close(case.passes(*inputs, gradient), torch_gradients(peer, inputs, gradient))


def test_a_kernel_as_large_as_its_image_gives_one_output():
    image = np.arange(9.0).reshape(1, 1, 3, 3)
    assert agree(kernels.convolution, image, image).tolist() == [[[[204.0]]]]


def test_sizes_given_in_32_bits_are_multiplied_in_64():
    window = Window.of(np.int32(3), np.int32(1), np.int32(1), np.int32(1))
    height, width = window.outputs((1, 64, 2048, 2048))
    assert 64 * window.kernel[0] * window.kernel[1] * height * width == 2_415_919_104
