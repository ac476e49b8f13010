"""`out=` on the arithmetic, softmax, dropout, column and normalisation kernels."""

import re

import numpy as np
import pytest

from deeplayer import kernels
from deeplayer.kernels import BMLSError
from tests.kernels.support import assert_close

SHAPE = (3, 3, 3, 3)
A, B, C = np.random.default_rng(0).uniform(1, 2, (3, *SHAPE))
V = C[0, 0, 0]
CALLS = {
    "add sub mul div mul_wrt_a mul_wrt_b div_wrt_a softmax_wrt_x log_softmax_wrt_x": (A, B),
    "batch_norm_wrt_x batch_norm_wrt_weight layer_norm_wrt_x layer_norm_wrt_weight": (A, B),
    "add_wrt_a add_wrt_b sub_wrt_a sub_wrt_b axis_add_wrt_a axis_sub_wrt_a col2im_wrt_x": (A,),
    "softmax log_softmax batch_norm layer_norm batch_norm_wrt_bias layer_norm_wrt_bias": (A,),
    "axis_add axis_sub axis_mul axis_div axis_mul_wrt_a axis_div_wrt_a": (A, V, 1),
    "axis_add_wrt_b axis_sub_wrt_b im2col local_response_norm": (A, 2),
    "axis_mul_wrt_b local_response_norm_wrt_x": (A, B, 2),
    "div_wrt_b": (A, B, C),
    "axis_div_wrt_b": (A, B, V, 1),
    "dropout dropout_wrt_x": (A, 0.5, 7),
    "col2im": (A.reshape(3, 27), SHAPE),
    "im2col_wrt_x": (A.reshape(27, 3), SHAPE, 3),
}


@pytest.mark.parametrize(
    ("name", "arguments"),
    [pytest.param(name, rest, id=name) for names, rest in CALLS.items() for name in names.split()],
)
def test_out_gets_the_result_or_is_left_alone(name, arguments):
    kernel = getattr(kernels, name)
    expected = kernel(*arguments)
    out = np.full(expected.shape, np.nan)
    assert kernel(*arguments, out=out) is out
    assert_close(out, expected)

    wrong = np.zeros((1, *expected.shape))
    with pytest.raises(BMLSError, match=re.escape(str(wrong.shape))):
        kernel(*arguments, out=wrong)
    assert not wrong.any()

    first, memory = arguments[0], np.ones(max(out.size, A.size))
    shared = memory[: first.size].reshape(first.shape), memory[: out.size].reshape(out.shape)
    with pytest.raises(BMLSError, match="overlaps"):
        kernel(shared[0], *arguments[1:], out=shared[1])
    assert (memory == 1).all()
