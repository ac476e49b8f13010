"""onnxruntime agrees with every built-in layer, and with generated pipelines."""

import inspect

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import deeplayer as dl
from deeplayer.interop.onnx import ExportError, check_export, feeds, open_session, to_onnx
from deeplayer.testing import layers, pipelines, windows
from deeplayer_protocols.ties import walk

RNG = np.random.default_rng(0)
PLANE = {0: "batch", 2: "height", 3: "width"}


def normal(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def ragged(lengths, *features):
    return dl.Ragged(normal(sum(lengths), *features), lengths)


def shaken(model):
    """Ones and zeros, with which weights start, would hide a wrong or missing operand."""
    rng = np.random.default_rng(1)
    for name, array in dl.state(model).items():
        array += rng.uniform(0 if name.endswith("var") else -0.3, 0.3, array.shape)
    return model


class Net(dl.Learner):
    body = dl.Dense(5, 3) >> dl.Tanh()


ROWS, IMAGES, STEPS = normal(3, 5), normal(2, 4, 7, 9), normal(3, 5, 4)
WORDS = RNG.integers(0, 11, (3, 5))
ON_ROWS = [
    *(kind() for kind in (dl.ReLU, dl.SELU, dl.GELU, dl.SiLU, dl.Sigmoid, dl.Tanh, dl.Softplus)),
    dl.LeakyReLU(0.3),
    dl.GELU(approximate=True),
    dl.RMSNorm(5, eps=0.1),
    dl.Standardize.from_data(ROWS),
    dl.Elementwise(lambda x, a: x + np.sin(a * x) ** 2 / a, lambda x, y, a: x, a=2.0),
    dl.Lambda(lambda x: x @ np.arange(10.0).reshape(5, 2) - 1, lambda x, g: g),
    dl.Dense(5, 3),
    dl.Dense(5, 1, bias=False),
    dl.Softmax(),
    dl.LogSoftmax(),
    dl.Dropout(0.5),
    dl.BatchNorm(5, eps=0.1),
    dl.BatchNorm(5, affine=False),
    dl.LayerNorm(5, eps=0.1),
    dl.LocalResponseNorm(2, alpha=0.5),
    dl.RBM(5, 3),
    dl.DBN([5, 4, 3]),
    Net(),
    dl.Chain(),
    dl.Stages([dl.Dense(5, 2), dl.Tanh()]),
    dl.Many(dl.Dense(5, 5) for _ in range(2)),
    dl.Repeat(dl.Dense(5, 5), 3),
    dl.Repeat(dl.Dense(5, 5), 0),
    dl.Dense(5, 2).frozen(),
    dl.Checkpointed(dl.Dense(5, 2)),
    dl.Residual(dl.Dense(5, 5)),
    dl.Sum(dl.Dense(5, 2), dl.Dense(5, 2), dl.Dense(5, 2)),
    dl.Product(dl.Dense(5, 2), dl.Dense(5, 2)),
    dl.Concatenate(dl.Dense(5, 2), dl.Dense(5, 3)),
    dl.Branches(dl.Identity(), dl.Tanh()) >> dl.Parallel(dl.Dense(5, 2), dl.Tanh()) >> dl.Select(0),
    dl.add_lora(dl.Dense(5, 4) >> dl.BatchNorm(4), 2),
    dl.reparametrize(dl.Dense(5, 4), "weight", dl.Tanh()),
    dl.Branches(dl.Dense(5, 2), dl.Chain(), dl.Chain()),
    dl.Sum(*(dl.Branches(dl.Dense(5, 2), dl.Dense(5, 3)) for _ in range(2))),
    dl.Combinator(dl.Dense(5, 2), dl.Dense(5, 2), dl.Lambda(lambda p: p[0] - p[1], None)),
]
ON_IMAGES = [
    dl.Conv2d(4, 6, (2, 3), (2, 1), ((0, 1), (2, 1)), (1, 2), groups=2),
    dl.ConvTranspose2d(4, 6, (3, 2), (2, 3), ((1, 0), (0, 1)), (1, 2), (2, 1), groups=2),
    dl.MaxPool2d(3, 2, 1),
    dl.AvgPool2d((2, 3), padding=1),
    dl.MaxPool2d(2, ceil_mode=True),
    dl.AvgPool2d(3, 2, ((1, 0), (0, 1)), ceil_mode=True),
    dl.GroupNorm(2, 4),
    dl.Upsample((2, 3)),
    dl.Upsample(3, "bilinear"),
    dl.RandomFlip() >> dl.RandomCrop((5, 6), 1),
    dl.GlobalAvgPool2d(),
    dl.BatchNorm(4),
    dl.Softmax(1),
    *(dl.LocalResponseNorm(size, 0.5, 0.6, 2.0) for size in (1, 3, 4, 9)),
    dl.Flatten(),
    dl.Reshape(2, -1, 2),
    dl.Transpose(0, 2, 3, 1) >> dl.Dense(4, 3) >> dl.Transpose(1, -1),
    dl.Product(dl.Identity(), dl.GlobalAvgPool2d() >> dl.Dense(4, 4), broadcast=True),
    dl.Im2Col((2, 3), (2, 1), ((0, 1), (2, 1)), (1, 2)),
    dl.Concatenate(dl.ReLU(), dl.Tanh(), axis=-1),
]
ON_SEQUENCES = [
    *(kind(4, 3, reverse=reverse) for kind in (dl.LSTM, dl.GRU) for reverse in (False, True)),
    dl.Bidirectional(dl.GRU(4, 3), dl.LSTM(4, 2, reverse=True)),
    dl.SelfAttention(4, 2),
    dl.SelfAttention(4, 1, causal=True),
    dl.PositionalEmbedding(16, 4) >> dl.RotaryEmbedding(4),
    dl.LastStep(),
    dl.LastStep(reverse=True),
    *(dl.SequencePool(mode) for mode in ("sum", "mean", "max")),
    dl.PerToken(dl.Dense(4, 3) >> dl.BatchNorm(3) >> dl.Softmax()),
    dl.Residual(dl.PerToken(dl.LayerNorm(4)) >> dl.SelfAttention(4, 2)) >> dl.Dropout(),
    # Padding turns infinite here, and must still reach no result.
    dl.Elementwise(lambda x: np.log(x * x), None) >> dl.SelfAttention(4, 2) >> dl.SequencePool(),
]
ON_WORDS = [dl.Embedding(11, 4), dl.WordDropout(0.5) >> dl.Embedding(11, 4) >> dl.SequencePool()]
OTHERS = [
    (dl.Conv1d(4, 6, 3, 2, (2, 1), 2, groups=2), normal(2, 4, 9)),
    (dl.MaxPool1d(3, 2, 1) >> dl.AvgPool1d(2, ceil_mode=True), normal(2, 4, 9)),
    (dl.LayerNorm((7, 9)), IMAGES),
    (dl.LayerNorm(9, affine=False), IMAGES),
    (dl.BatchNorm(5), STEPS),
    (dl.CrossAttention(4, 2), (normal(3, 2, 4), normal(3, 5, 4))),
    (dl.MatMul(), (normal(3, 2, 5), normal(3, 5, 4))),
    (dl.Im2Col(3) >> dl.Col2Im(5, 7), IMAGES),
    (dl.Flatten() >> dl.Dense(20, 2), RNG.integers(0, 9, (3, 5, 4)).astype(np.uint8)),
    (dl.Residual(dl.Dense(5, 5)), ROWS > 0),
    (dl.Dense(2, 2), [[1.0, 2.0]]),
    (dl.Dense(4, 2, bias=False), STEPS),
    (dl.Dense(5, 2), np.asfortranarray(ROWS).astype(">f8")),
    (dl.to(dl.Conv2d(4, 2, 3), dtype=np.float64), IMAGES),
]
REASONS = {
    "an abstract class has no forward pass to export": inspect.isabstract,
    "a loss holds one batch's targets": lambda kind: issubclass(kind, dl.Loss),
    "a stream keeps state between calls; its inner model exports": lambda kind: (
        kind is dl.StreamingModel
    ),
}


@pytest.mark.parametrize("layer", ON_ROWS, ids=repr)
def test_layers_on_rows(layer):
    check_export(shaken(layer), ROWS, ROWS[:1], 20 * ROWS)


@pytest.mark.parametrize("layer", ON_IMAGES, ids=repr)
def test_layers_on_images_of_fixed_and_free_size(layer):
    check_export(shaken(layer), IMAGES)
    check_export(layer, IMAGES, normal(3, 4, 6, 5), free=PLANE)


@pytest.mark.parametrize("layer", ON_SEQUENCES, ids=repr)
def test_layers_on_sequences(layer):
    check_export(shaken(layer), STEPS)
    check_export(layer, STEPS, normal(1, 9, 4), free={0: "batch", 1: "steps"})
    check_export(layer, ragged([3, 0, 5, 1], 4), ragged([9, 2], 4), ragged([0, 0], 4))


@pytest.mark.parametrize("layer", ON_WORDS, ids=repr)
def test_layers_on_words(layer):
    check_export(layer, WORDS)
    check_export(layer, dl.Ragged.from_lists([[3, 10, 3], [], [0]]))


@pytest.mark.parametrize(("layer", "x"), OTHERS, ids=[repr(layer) for layer, _ in OTHERS])
def test_other_layers_and_inputs(layer, x):
    check_export(shaken(layer), x)


def test_every_public_layer_is_checked_above_or_has_a_reason():
    models = [*ON_ROWS, *ON_IMAGES, *ON_SEQUENCES, *ON_WORDS, *(layer for layer, _ in OTHERS)]
    checked = {type(layer) for model in models for _, layer in walk(model)} | {dl.Learner}
    public = [getattr(dl, name) for name in dl.__all__]
    kinds = {kind for kind in public if inspect.isclass(kind) and issubclass(kind, dl.Layer)}
    excused = {kind for kind in kinds if any(applies(kind) for applies in REASONS.values())}
    assert kinds - checked - excused == set()


def test_a_loss_is_refused():
    with pytest.raises(ExportError, match=r"MSE.* at stage 1"):
        to_onnx(dl.Chain(dl.ReLU(), dl.MSE(ROWS)), ROWS)


@given(layers())
def test_generated_layers(case):
    check_export(shaken(case.layer), case.example)


@settings(max_examples=30)
@given(pipelines())
def test_generated_pipelines(case):
    check_export(shaken(case.layer), case.example, tolerance=1e-3)


@settings(max_examples=12)
@given(windows(), st.data())
def test_generated_windows(window, data):
    _, kernel, stride, padding, dilation = window
    extra = tuple(data.draw(st.integers(0, n - 1)) for n in stride)
    back = dl.ConvTranspose2d(2, 3, kernel, stride, padding, extra, dilation)
    check_export(dl.Im2Col(kernel, stride, padding, dilation), normal(2, 2, *window.size))
    check_export(back, normal(2, 2, *(n + 8 for n in window.output_size)))


def session(model, example):
    return open_session(to_onnx(model, example))


def test_padding_may_hold_anything_and_words_may_not():
    model, words = dl.Embedding(11, 4) >> dl.GRU(4, 3), dl.Ragged.from_lists([[3, 10], [7]])
    run = session(model, words).run
    lengths = {"input.lengths": np.array([2, 1])}
    states, same = run(None, {"input": np.array([[3, 10, -1], [7, 99, -100]])} | lengths)
    np.testing.assert_allclose(states, model(words).padded(3), atol=1e-6)
    assert same.tolist() == [2, 1]
    for word in (-1, 11):
        with pytest.raises(Exception, match=r"out of (data )?bounds"):
            run(None, {"input": np.array([[3, word], [7, 0]])} | lengths)


def test_an_empty_batch_gives_no_rows():
    model = dl.Conv2d(4, 2, 3) >> dl.ReLU() >> dl.Flatten() >> dl.Dense(70, 3)
    assert session(model, IMAGES).run(None, feeds(IMAGES[:0]))[0].shape == (0, 3)
