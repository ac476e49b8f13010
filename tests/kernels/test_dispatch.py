"""What every kernel promises: `out=`, errors before any write, and arrays as users have them."""

import contextlib

import numpy as np
import pytest

from deeplayer import BMLSError, kernels
from tests.kernels.support import assert_close, normal

rng = np.random.default_rng(0)
A, B, G = normal(rng, 3, 5), normal(rng, 5, 2), normal(rng, 3, 2)
IMAGES, FILTERS, MAPS = normal(rng, 2, 2, 4, 4), normal(rng, 2, 2, 3, 3), normal(rng, 2, 2, 2, 2)
LABELS = np.array([4, 0, 2])

CALLS = {
    "matmul": (A, B),
    "matmul_wrt_a": (G, B),
    "matmul_wrt_b": (G, A),
    "linear": (A, B.T, G[0]),
    "linear_wrt_x": (G, B.T),
    "linear_wrt_weight": (G, A),
    "linear_wrt_bias": (G,),
    "convolution": (IMAGES, FILTERS),
    "convolution_wrt_x": (MAPS, FILTERS, IMAGES.shape),
    "convolution_wrt_weight": (MAPS, IMAGES, 3),
    "convolution_wrt_bias": (MAPS,),
    "max_pool": (IMAGES, 2, 2),
    "max_pool_wrt_x": (MAPS, IMAGES, 2, 2),
    "avg_pool": (IMAGES, 2, 2),
    "avg_pool_wrt_x": (MAPS, IMAGES.shape, 2, 2),
    "reduce_sum": (A, 0),
    "reduce_mean": (A, 0),
    "reduce_sum_wrt_x": (A[0], A.shape, 0),
    "reduce_mean_wrt_x": (A[0], A.shape, 0),
    "take_rows": (B, LABELS),
    "concatenate": ([A, G], 1),
    "elementwise": (np.add, A, A),
    "mse": (A, A + 1),
    "mse_wrt_prediction": (A, A + 1),
    "binary_cross_entropy": (A, A > 0),
    "binary_cross_entropy_wrt_logits": (A, A > 0),
    "cross_entropy": (A, LABELS),
    "cross_entropy_wrt_logits": (A, LABELS),
}
for activation in ("relu", "leaky_relu", "selu", "sigmoid", "tanh", "gelu", "silu", "softplus"):
    CALLS |= {activation: (A,), f"{activation}_wrt_x": (A + 1, A)}

each_path = pytest.mark.parametrize("path", [contextlib.nullcontext, kernels.reference])


@each_path
@pytest.mark.parametrize("name", CALLS)
def test_out_receives_the_result_and_a_bad_one_is_left_alone(name, path):
    kernel, arguments = getattr(kernels, name), CALLS[name]
    with path():
        expected = kernel(*arguments)
        out = np.full(expected.shape, np.nan)
        assert kernel(*arguments, out=out) is out
        assert_close(out, expected)
        for bad in (
            np.zeros((*out.shape, 1)),
            np.zeros(out.shape, np.float32),
            np.broadcast_to(0.0, out.shape),
            np.zeros(out.shape, ">f8"),
            np.zeros(out.shape).tolist(),
        ):
            with pytest.raises(BMLSError):
                kernel(*arguments, out=bad)
            assert not np.any(bad)


@each_path
def test_an_out_that_overlaps_an_operand_is_refused_even_after_a_good_call(path):
    memory = np.arange(40.0)
    a = memory[:9].reshape(3, 3)
    with path():
        kernels.matmul(a, a, out=memory[9:18].reshape(3, 3))
        before = memory.copy()
        for out in (a, a.T, memory[8:17].reshape(3, 3)):
            with pytest.raises(BMLSError, match="overlaps"):
                kernels.matmul(a, a, out=out)
        with pytest.raises(BMLSError, match="overlaps"):
            kernels.concatenate([memory[:4], memory[4:8]], out=memory[2:10])
    np.testing.assert_array_equal(memory, before)


def test_an_out_interleaved_with_its_operand_is_no_overlap():
    memory = np.arange(-6.0, 6.0)
    kernels.relu(memory[::2], out=memory[1::2])
    assert memory.tolist() == [-6, 0, -4, 0, -2, 0, 0, 0, 2, 2, 4, 4]


REFUSALS = [
    ("matmul", (A, G), r"\(3, 5\) and \(3, 2\)"),
    ("matmul", (A[0], B), r"\(5,\)"),
    ("matmul", (np.ones((2, 3, 5)), np.ones((3, 5, 2))), "broadcast"),
    ("matmul", ([[1], [2, 3]], B), "rectangular"),
    ("matmul", (A * 1j, B), "complex"),
    ("matmul", ([["a"]], B), "real numbers"),
    ("matmul", (np.ma.masked_less(A, 0), B), "masked"),
    ("linear", (A, B), r"\(batch, 2\).*\(3, 5\)"),
    ("linear", (A, B.T, A[0]), r"\(2,\).*\(5,\)"),
    ("linear_wrt_weight", (G, B), r"\(5, 2\)"),
    ("convolution", (A, FILTERS), "4 axes"),
    ("convolution", (IMAGES, A), "weight"),
    ("convolution", (IMAGES[:, :1], FILTERS), "2 channels, got 1"),
    ("convolution", (MAPS, FILTERS), "does not fit"),
    ("convolution", (IMAGES, FILTERS, A[0]), "bias"),
    ("convolution", (IMAGES, FILTERS, None, 0), "stride.*0"),
    ("convolution", (IMAGES, FILTERS, None, 1.5), "stride.*1.5"),
    ("convolution", (IMAGES, FILTERS, None, (1, 1, 1)), "stride"),
    ("convolution", (IMAGES, FILTERS, None, 1, -1), "padding.*-1"),
    ("convolution", (IMAGES, FILTERS, None, 1, 0, 0, 0), "dilation.*0"),
    ("convolution", (IMAGES, FILTERS, None, 1, 0, 0, 1, 3), "3 groups"),
    ("convolution_wrt_x", (IMAGES, FILTERS, IMAGES.shape), "gradient"),
    ("convolution_wrt_weight", (MAPS, IMAGES, 2), "gradient"),
    ("max_pool", (IMAGES, 0, 1), "kernel.*0"),
    ("max_pool", (IMAGES, 5, 1), "does not fit"),
    ("max_pool", (IMAGES, 2, 1, (0, 2)), "padding"),
    ("max_pool_wrt_x", (FILTERS, IMAGES, 2, 2), "gradient"),
    ("avg_pool", (IMAGES, 2, 1, 0, 2), "padding"),
    ("avg_pool_wrt_x", (FILTERS, IMAGES.shape, 2, 2), "gradient"),
    ("reduce_sum", (A, 2), r"2.*\(3, 5\)"),
    ("reduce_mean", (A, (0, 0)), "distinct"),
    ("reduce_sum_wrt_x", (A[0], A.shape, 1), "gradient"),
    ("reduce", (np.multiply, np.square, A), "combine"),
    ("take_rows", (A, [0, 3]), "row 3 .* 0 to 2"),
    ("take_rows", (A, [-1]), "row -1"),
    ("take_rows", (A, [0.5]), "row 0.5"),
    ("take_rows", (A, [np.nan]), "row nan"),
    ("concatenate", ([A, B], 0), r"\(3, 5\), \(5, 2\)"),
    ("concatenate", ([],), "nothing"),
    ("concatenate_wrt_parts", (A, (1, 1), 0), "add up"),
    ("reshape", (A, (4, 4)), r"\(3, 5\).*\(4, 4\)"),
    ("elementwise", (np.add, A, B), "broadcast"),
    ("assign", (A, B), "broadcast"),
    ("update", (np.add, [A[0]], A), "cannot update"),
    ("update", (np.add, [A[0]], A[0, ::1]), "overlaps"),
    ("relu_wrt_x", (A[0], A), "gradient"),
    ("mse", (G[:, :1], G[:, 0]), r"\(3, 1\).*\(3,\)"),
    ("binary_cross_entropy", (A, A * 0 + 2), "target 2"),
    ("cross_entropy", (A, [0, 1]), r"\(3, 5\).*\(2,\)"),
]


@each_path
@pytest.mark.parametrize(("name", "arguments", "message"), REFUSALS)
def test_a_bad_argument_is_named_with_its_value(path, name, arguments, message):
    with path(), pytest.raises(BMLSError, match=message):
        getattr(kernels, name)(*arguments)


@each_path
def test_a_bad_value_is_found_before_out_is_written(path):
    out = np.zeros_like(A)
    with path(), pytest.raises(BMLSError, match="label 5"):
        kernels.cross_entropy_wrt_logits(A, np.array([0, 1, 5]), out=out)
    assert not out.any()


def test_settings_that_compare_equal_each_give_their_own_result():
    kernels.max_pool(IMAGES, 2, 2)
    assert_close(kernels.max_pool(IMAGES, np.int32(2), [2, 2]), kernels.max_pool(IMAGES, 2, 2))
    assert kernels.elementwise(np.copysign, np.ones(1), 0.0) == 1
    assert kernels.elementwise(np.copysign, np.ones(1), -0.0) == -1


@pytest.mark.parametrize("size", [7, 100_000])
def test_a_result_or_a_view_of_it_outlives_later_calls(size):
    x = np.ones(size, np.float32)
    whole = kernels.relu(x)
    view = kernels.relu(2 * x)[1:]
    for _ in range(4):
        kernels.relu(5 * x)
    assert (whole == 1).all()
    assert (view == 2).all()
