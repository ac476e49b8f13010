import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deeplayer import kernels
from deeplayer.kernels import BMLSError
from tests.kernels.support import (
    agree,
    arrays,
    assert_close,
    assert_gradient,
    floats,
    generators,
    normal,
    torch_gradients,
)


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@st.composite
def problems(draw):
    """The images' shape, and a kernel, stride, hpad, wpad and dilation that fit it."""
    kernel, dilation = draw(pairs(1, 3)), draw(pairs(1, 2))
    pads = draw(pairs(0, 3)), draw(pairs(0, 3))
    least = [
        max((k - 1) * d + 1 - sum(p), 1) for k, d, p in zip(kernel, dilation, pads, strict=True)
    ]
    sizes = least[0] + draw(st.integers(0, 3)), least[1] + draw(st.sampled_from([2, 0, 1, 17, 34]))
    return (*draw(pairs(0, 3)), *sizes), (kernel, draw(pairs(1, 3)), *pads, dilation)


def patch_by_patch(x, kernel, stride, hpad, wpad, dilation):
    canvas = np.pad(x, [(0, 0), (0, 0), hpad, wpad])
    height, width = ((k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True))
    columns = [
        image[:, top : top + height : dilation[0], left : left + width : dilation[1]].ravel()
        for image in canvas
        for top in range(0, canvas.shape[2] - height + 1, stride[0])
        for left in range(0, canvas.shape[3] - width + 1, stride[1])
    ]
    return np.reshape(columns, (len(columns), x.shape[1] * kernel[0] * kernel[1])).T


@given(st.data(), problems(), floats)
def test_each_column_is_a_patch(data, problem, dtype):
    shape, window = problem
    x = data.draw(arrays(shape, dtype))
    columns = agree(kernels.im2col, x, *window)
    np.testing.assert_array_equal(columns, patch_by_patch(x, *window))
    agree(kernels.im2col_wrt_x, data.draw(arrays(columns.shape, dtype)), shape, *window)


@given(problems(), generators)
def test_the_gradient_is_the_transpose(problem, rng):
    shape, window = problem
    assert_gradient(
        lambda x: patch_by_patch(x, *window),
        normal(rng, *shape),
        lambda w: kernels.im2col_wrt_x(w, shape, *window),
        rng,
        step=1,
    )


def test_a_batch_that_threads_share(rng):
    x = normal(rng, 21, 5, 19, 23, dtype=np.float32)
    agree(kernels.im2col_wrt_x, agree(kernels.im2col, x, 3, 1, 1, 1), x.shape, 3, 1, 1, 1)


@given(st.data(), pairs(0, 5), pairs(1, 9), floats)
def test_col2im_moves_the_batch_to_the_front(data, counts, sizes, dtype):
    (batch, channels), (height, width) = counts, sizes
    x = data.draw(arrays((channels, batch * height * width), dtype))
    images = agree(kernels.col2im, x, (*counts, *sizes))
    for n, c, h, w in np.ndindex(images.shape):
        assert images[n, c, h, w] == x[c, (n * height + h) * width + w]
    np.testing.assert_array_equal(agree(kernels.col2im_wrt_x, images), x)


def test_sizes_past_32_bits_are_counted_right():
    shape, three = tuple(np.int32([1, 64, 2050, 2050])), np.int32(3)
    with pytest.raises(BMLSError, match=r"\(576, 4194304\), got \(1, 1\)"):
        kernels.im2col_wrt_x(np.ones((1, 1)), shape, three)
    with pytest.raises(BMLSError, match=r"\(1, 2415919104\)"):
        kernels.col2im(np.ones((1, 1)), tuple(np.int32([576, 1, 2048, 2048])))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernels.im2col(np.ones((3, 3)), 2), "4 axes"),
        (lambda: kernels.im2col(np.ones((1, 1, 3, 3)), 4), "does not fit"),
        (lambda: kernels.im2col(np.ones((1, 1, 3, 3)), 2, 0), "stride must be at least 1"),
        (lambda: kernels.im2col(np.ones((1, 1, 3, 3)), 2, 1, -1), "padding must be at least 0"),
        (lambda: kernels.col2im(np.ones((4, 2)), (1, 2, 2, 2)), r"\(2, 4\), got \(4, 2\)"),
        (lambda: kernels.col2im(np.ones((2, 4)), 8), "4 axes"),
        (lambda: kernels.col2im_wrt_x(np.ones((2, 4))), "4 axes"),
    ],
)
def test_errors(call, message):
    with pytest.raises(BMLSError, match=message):
        call()


@pytest.mark.peer
def test_im2col_equals_pytorch(rng):
    from torch.nn.functional import unfold

    x, window = normal(rng, 3, 2, 7, 9), ((3, 2), (2, 1), 1, 2, (1, 2))
    ours = kernels.im2col(x, *window)
    gradient = normal(rng, *ours.shape)
    theirs = torch_gradients(
        lambda x: unfold(x, (3, 2), (1, 2), (1, 2), (2, 1)).swapaxes(0, 1).flatten(1), [x], gradient
    )
    assert_close((ours, [kernels.im2col_wrt_x(gradient, x.shape, *window)]), theirs)
