"""RMSNorm, GroupNorm, Upsample, the pools' options, augmentation and Standardize."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import deeplayer as dl
from deeplayer.testing import check_layer

RNG = np.random.default_rng(0)
IMAGES, SIGNALS = RNG.normal(size=(3, 4, 5, 6)), RNG.normal(size=(3, 4, 7))
CASES = [
    (dl.RMSNorm(7), SIGNALS),
    (dl.GELU(approximate=True), SIGNALS),
    (dl.GroupNorm(2, 4), IMAGES),
    (dl.Upsample((2, 3)), IMAGES),
    (dl.Upsample(2, "linear"), SIGNALS),
    (dl.MaxPool1d(2, ceil_mode=True), SIGNALS),
    (dl.AvgPool1d(3, 2, (1, 0), ceil_mode=True), SIGNALS),
    (dl.RandomFlip(), IMAGES),
    (dl.RandomCrop(4, 1), IMAGES),
    (dl.Standardize.from_data(IMAGES), IMAGES),
]


@pytest.mark.slow
@pytest.mark.parametrize(("layer", "x"), CASES, ids=[type(layer).__name__ for layer, _ in CASES])
def test_check_layer_passes(layer, x):
    check_layer(layer, x)


def test_each_image_gets_its_own_crop_and_flip():
    image = np.arange(1, 7, dtype=np.float32).reshape(1, 1, 2, 3)
    layer, padded = dl.RandomCrop((2, 3), 1) >> dl.RandomFlip(), np.pad(image[0, 0], 1)
    crops = [padded[i : i + 2, j : j + 3] for i in range(3) for j in range(3)]
    expected = {crop[:, ::step].tobytes() for crop in crops for step in (1, -1)}
    dl.seed(0)
    with dl.training():
        first, second = (layer(image.repeat(400, 0)) for _ in range(2))
    assert {y.tobytes() for y in first} == expected
    assert not np.array_equal(first, second)
    assert np.array_equal(layer(image), image)


@pytest.mark.parametrize("size", [5, 131])
def test_linear_upsampling_interpolates_between_centres(size):
    x = RNG.normal(size=size)
    expected = np.interp((np.arange(3 * size) + 0.5) / 3 - 0.5, np.arange(size), x)
    assert np.allclose(dl.Upsample(3, "linear")(x[None, None]), expected)


@pytest.mark.parametrize(("scale", "bad"), [(2, np.nan), (3, np.inf)])
def test_linear_upsampling_keeps_a_nonfinite_value_between_its_neighbours(scale, bad):
    x = np.ones((1, 1, 9, 12), np.float32)
    x[0, 0, 4, 7] = bad
    rows, columns = (
        abs((np.arange(n * scale) + 0.5) / scale - 0.5 - i) for n, i in [(9, 4), (12, 7)]
    )
    expected = np.where((rows[:, None] < 1) & (columns < 1), bad, 1)
    np.testing.assert_allclose(dl.Upsample(scale, "bilinear")(x)[0, 0], expected, 1e-6)


def test_standardize_measures_channels_and_keeps_constant_features_finite(tmp_path):
    x = (IMAGES * [[[10]], [[1]], [[0]], [[3]]] + 0.1).astype(np.float32)
    layer = dl.Standardize.from_data(x)
    assert np.allclose(layer(x).mean((0, 2, 3)), 0, atol=1e-6)
    assert np.allclose(layer(x).std((0, 2, 3)), [1, 1, 0, 1], atol=1e-6)
    assert dl.parameters(layer) == {}
    dl.save(tmp_path / "file", layer)
    dl.load(tmp_path / "file", other := dl.Standardize(np.zeros((4, 1, 1)), 1))
    assert np.array_equal(other(x), layer(x))


def test_a_file_without_an_option_loads_only_where_the_option_is_off(tmp_path):
    pool = dl.MaxPool2d(2)
    del pool.ceil_mode
    dl.save(tmp_path / "file", pool)
    dl.load(tmp_path / "file", dl.MaxPool2d(2))
    with pytest.raises(dl.CheckpointError, match=r"ceil_mode.*False.*True"):
        dl.load(tmp_path / "file", dl.MaxPool2d(2, ceil_mode=True))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: dl.RMSNorm(5)(SIGNALS), r"\(5,\).*\(3, 4, 7\)"),
        (lambda: dl.GELU("tanh"), "True or False, got 'tanh'"),
        (lambda: dl.GroupNorm(3, 4), "4 channels.*3 groups"),
        (lambda: dl.GroupNorm(2, 6)(IMAGES), r"6.*\(3, 4, 5, 6\)"),
        (lambda: dl.Conv2d(3, 8, 3) >> dl.GroupNorm(2, 6), "width 6.*width 8"),
        (lambda: dl.Upsample(1.5), "whole number, got 1.5"),
        (lambda: dl.Upsample(2, "cubic"), "nearest.*'cubic'"),
        (lambda: dl.Upsample((2, 2))(SIGNALS), r"\(2, 2\).*\(3, 4, 7\)"),
        (lambda: dl.MaxPool1d(2)(IMAGES), r"3 axes.*\(3, 4, 5, 6\)"),
        (lambda: dl.Conv2d(1, 1, 3, 2, "same"), "stride=1, got stride=2"),
        (lambda: dl.Conv1d(1, 1, 3, padding="full"), "'same'.*'full'"),
        (lambda: dl.RandomCrop(8, 1)(IMAGES), r"size=8.*\(5, 6\)"),
        (lambda: dl.RandomFlip(axis=0)(IMAGES), "axis=0.*batch"),
        (lambda: dl.Standardize.from_data([[1, 2], [3, np.nan]]), "index 1 of axis 1"),
        (lambda: dl.Standardize([0, 0], [1, 0]), "std positive"),
        (lambda: dl.Standardize([0, 0], 1)(SIGNALS), r"\(2,\).*\(3, 4, 7\)"),
    ],
)
def test_errors_name_both_values(action, message):
    with pytest.raises(ValueError, match=message):
        action()


@st.composite
def draw_peers(draw, kind):
    """A layer, PyTorch's equivalent module, and an input shape."""
    from torch import nn

    sizes, small, rank = st.integers(1, 9), st.integers(1, 3), draw(st.integers(1, 2))
    groups, kernel, stride = draw(small), draw(st.integers(1, 4)), draw(small)
    shape = draw(small), groups * draw(small), *(draw(sizes) for _ in range(rank))
    if kind == "Upsample":
        mode = draw(st.sampled_from(["nearest", ["linear", "bilinear"][rank - 1]]))
        return dl.Upsample(stride, mode), nn.Upsample(None, stride, mode), shape
    if kind == "GELU":
        return dl.GELU(approximate=True), nn.GELU("tanh"), shape
    padding, is_enabled = draw(st.integers(0, kernel // 2)), draw(st.booleans())
    if kind.endswith("Pool"):
        assume(min(shape[2:]) + 2 * padding >= kernel)
        name, arguments, options = (
            f"{kind}{rank}d",
            (kernel, stride, padding),
            {"ceil_mode": not is_enabled},
        )
    elif kind == "Conv":
        name, arguments, options = f"Conv{rank}d", (shape[1], 2, kernel, 1, "same", stride), {}
    else:
        assume(np.prod(shape[1:]) > groups)
        leading = (groups, shape[1]) if kind == "GroupNorm" else (shape[2:],)
        name, arguments, options = kind, (*leading, 0.01, not is_enabled), {}
    return *(getattr(library, name)(*arguments, **options) for library in (dl, nn)), shape


@pytest.mark.peer
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "kind", ["RMSNorm", "GroupNorm", "Upsample", "GELU", "MaxPool", "AvgPool", "Conv"]
)
@settings(max_examples=12)
@given(data=st.data())
def test_both_passes_equal_pytorch(kind, data):
    import torch

    from deeplayer.interop.pytorch import load_state_dict

    layer, module, shape = data.draw(draw_peers(kind))
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter)
    load_state_dict(module.state_dict(), layer)
    x = torch.randn(shape, requires_grad=True)
    expected = module(x)
    expected.backward(gradient := torch.randn(expected.shape))
    y, aux = layer.inspectable_apply(x.detach().numpy())
    adjustment, backward = layer.adjustment(x.detach().numpy(), aux, gradient.numpy())
    pairs = [(y, expected.detach()), (backward, x.grad)]
    pairs += [(adjustment[name], parameter.grad) for name, parameter in module.named_parameters()]
    for actual, reference in pairs:
        np.testing.assert_allclose(actual, reference, rtol=1e-4, atol=1e-4, strict=True)
