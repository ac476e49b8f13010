"""`Conv1d`, `ConvTranspose2d`, and a convolution composed from BMLS's parts."""

import numpy as np
import pytest

import deeplayer as dl
from deeplayer.testing import check_layer
from tests.kernels.support import assert_close, normal, torch_gradients


@pytest.mark.parametrize(
    ("layer", "shapes"),
    [
        (dl.MatMul(), [(3, 5), (5, 7)]),
        (dl.MatMul(), [(2, 1, 3, 5), (3, 5, 2)]),
        (dl.Im2Col((2, 3), (1, 2), ((1, 0), (0, 2))), [(2, 3, 5, 7)]),
        (dl.Col2Im(3, 5), [(2, 30)]),
        (dl.Conv1d(4, 6, 3, 2, (2, 0), 2, groups=2), [(3, 4, 17)]),
        (dl.Conv1d(1, 3, 1, bias=False), [(1, 1, 1)]),
        (dl.ConvTranspose2d(4, 6, 3, 2, 1, (1, 0), groups=2), [(3, 4, 3, 5)]),
        (dl.ConvTranspose2d(2, 1, (1, 2), 3, ((0, 1), (2, 0)), 2, 2, bias=False), [(1, 2, 2, 3)]),
    ],
    ids=str,
)
def test_the_laws(layer, shapes, rng):
    arrays = tuple(normal(rng, *shape, dtype=np.float32) for shape in shapes)
    check_layer(layer, arrays if len(arrays) > 1 else arrays[0])


class WithWeight(dl.Layer):
    def __init__(self, weight):
        self.weight = weight

    def inspectable_apply(self, x):
        return (self.weight, x), None

    def adjustment(self, x, aux, gradient):
        return gradient

    def move(self, adjustment):
        self.weight = self.weight + adjustment


def test_a_convolution_from_its_parts(rng):
    window = (3, 2), (2, 1), ((1, 0), (0, 1))
    whole = dl.to(dl.Conv2d(3, 5, *window, bias=False), dtype=np.float64)
    weight = WithWeight(whole.weight.value.reshape(5, -1))
    parts = dl.Im2Col(*window) >> weight >> dl.MatMul() >> dl.Col2Im(3, 9)
    x, gradient = normal(rng, 2, 3, 7, 9), normal(rng, 2, 5, 3, 9)
    y, aux = parts.inspectable_apply(x)
    adjustments, backprop = parts.adjustment(x, aux, gradient)
    expected, expected_backprop = whole.adjustment(x, None, gradient)
    assert_close((y, backprop), (whole(x), expected_backprop))
    assert_close(adjustments[1], expected["weight"].reshape(5, -1))


def test_conv1d_with_padding_in_front_is_causal():
    layer = dl.Conv1d(1, 1, 2, padding=(2, 0), dilation=2, bias=False)
    layer.weight.value = [[[10, 1]]]
    assert layer([[[1, 2, 3, 4]]]).tolist() == [[[1, 2, 13, 24]]]


def test_each_pixel_adds_a_patch():
    layer = dl.ConvTranspose2d(1, 1, (1, 3), (1, 2), output_padding=(0, 1))
    layer.weight.value, layer.bias.value = [[[[1, 2, 3]]]], [0.5]
    assert layer([[[[1, 10]]]]).ravel().tolist() == [1.5, 2.5, 13.5, 20.5, 30.5, 0.5]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dl.MatMul()(np.ones((2, 2, 2))), "a pair of matrices"),
        (lambda: dl.MatMul()((np.ones((2, 3)), np.ones((2, 3)))), r"\(2, 3\) and \(2, 3\)"),
        (lambda: dl.Im2Col(0), "kernel must be at least 1"),
        (lambda: dl.Col2Im(2, 2)(np.ones((3, 6))), r"batch · 4\), got \(3, 6\)"),
        (lambda: dl.Conv1d(2, 2, 3)(np.ones((2, 5))), r"3 axes .* got shape \(2, 5\)"),
        (lambda: dl.Conv1d(2, 2, 3)(np.ones((1, 3, 5))), "2 channels, got 3"),
        (lambda: dl.Conv1d(3, 2, 3, groups=2), "do not divide into 2 groups"),
        (lambda: dl.ConvTranspose2d(1, 1, 3, 2, output_padding=2), "under the stride 2"),
        (lambda: dl.ConvTranspose2d(2, 1, 3)(np.ones((1, 3, 4, 4))), r"got \(1, 3, 4, 4\)"),
        (lambda: dl.ConvTranspose2d(1, 1, 1, padding=1)(np.ones((1, 1, 2, 2))), "leaves nothing"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.peer
@pytest.mark.parametrize(
    ("name", "settings", "shape"),
    [
        ("Conv1d", {"stride": 2, "padding": 3, "dilation": 2, "groups": 2}, (3, 4, 19)),
        ("ConvTranspose2d", {}, (3, 4, 5, 7)),
        (
            "ConvTranspose2d",
            {"stride": (2, 4), "padding": 1, "output_padding": (1, 3)},
            (3, 4, 5, 7),
        ),
        ("ConvTranspose2d", {"stride": 2, "padding": 3, "dilation": 2, "groups": 2}, (3, 4, 5, 7)),
    ],
)
def test_equal_to_pytorch(name, settings, shape, rng):
    import torch

    layer = dl.to(getattr(dl, name)(4, 6, 3, **settings), dtype=np.float64)
    function = {"Conv1d": torch.conv1d, "ConvTranspose2d": torch.conv_transpose2d}[name]
    x = normal(rng, *shape)
    gradient = normal(rng, *layer(x).shape)
    adjustment, backprop = layer.adjustment(x, None, gradient)
    theirs = torch_gradients(
        lambda *arrays: function(*arrays, **settings), [x, *dl.parameters(layer).values()], gradient
    )
    assert_close((layer(x), [backprop, *adjustment.values()]), theirs)
