"""Every layer and loss gives on the GPU what it gives on the CPU."""

import copy

import numpy as np
import pytest

import deeplayer as dl
from deeplayer.testing import check_layer, check_loss
from tests.cuda.support import Gain, assert_same, assert_same_state, on_device
from tests.kernels.support import normal
from tests.test_catalogues import LAYERS

RNG = np.random.default_rng(0)
ROWS, IMAGES, STEPS = (normal(RNG, *s, dtype="f4") for s in [(5, 6), (3, 2, 7, 6), (3, 4, 6)])
WORDS = dl.Ragged.from_lists([[3, 1, 3], [], [8, 0, 1, 1, 5]])


def chain(*layers):
    return dl.Chain(layers)


def models():
    """Pipelines, so that one compilation covers several layers."""
    dense = dl.Dense(6, 6)
    cube = dl.Lambda(lambda x: x**3, lambda x, gradient: 3 * x**2 * gradient)
    recurrent = dl.Bidirectional(dl.LSTM(5, 3), dl.GRU(5, 3, reverse=True))
    grouped = dl.SelfAttention(6, 3, True, key_value_heads=1, dropout=0.2)
    return {
        "activations": (
            chain(dl.Dense(6, 9), dl.LeakyReLU(0.1), dl.SELU(), dl.GELU(), dl.SiLU(), dl.Softplus())
            >> chain(dl.Sigmoid(), dl.Tanh(), dl.ReLU(), dl.Softmax(), dl.LogSoftmax()),
            ROWS,
        ),
        "normalisation": (chain(dl.BatchNorm(6), dl.Dropout(0.3), dl.LayerNorm(6)), ROWS),
        "images": (
            chain(dl.Conv2d(2, 4, 3, padding=1), dl.BatchNorm(4), dl.LocalResponseNorm(3))
            >> chain(dl.MaxPool2d(2), dl.ConvTranspose2d(4, 3, 3, 2), dl.AvgPool2d(3, 2, 1))
            >> dl.Concatenate(dl.Flatten(), dl.GlobalAvgPool2d()),
            IMAGES,
        ),
        "resizing": (
            chain(dl.Standardize.from_data(IMAGES), dl.RandomFlip(), dl.RandomCrop(5, 1))
            >> chain(dl.GroupNorm(1, 2), dl.Upsample(2), dl.AvgPool2d(3, ceil_mode=True))
            >> chain(dl.Reshape(2, -1), dl.MaxPool1d(2), dl.AvgPool1d(2), dl.RMSNorm(4)),
            IMAGES,
        ),
        "columns": (
            chain(dl.Im2Col(2), dl.Col2Im(6, 5), dl.Reshape((8, 30)), dl.Conv1d(8, 2, 3)),
            IMAGES,
        ),
        "branches": (
            chain(
                dl.Residual(dense),
                dl.Sum(dense, dl.Tanh()),
                dl.Product(dl.Dense(6, 6).frozen(), dense),
            )
            >> dl.Repeat(dl.Dense(6, 6), 2),
            ROWS,
        ),
        "pairs": (dl.MatMul() >> dl.Many([dl.Tanh(), dl.Dense(5, 5)]), (ROWS, ROWS.T)),
        "python": (chain(dense, cube, dl.Checkpointed(dl.Dropout(0.5) >> dense), Gain(6)), ROWS),
        "words": (
            chain(
                dl.WordDropout(0.3),
                dl.Embedding(9, 5),
                dl.Dropout(0.2),
                dl.PerToken(dl.Dense(5, 4)),
            )
            >> dl.SequencePool("mean"),
            WORDS,
        ),
        "recurrent": (chain(dl.Embedding(9, 5), recurrent, dl.LastStep()), WORDS),
        "attention": (dl.SelfAttention(6, 2, causal=True) >> dl.SequencePool("max"), STEPS),
        "decoder": (
            dl.StreamingModel(dl.PositionalEmbedding(4, 6) >> dl.RotaryEmbedding(2) >> grouped)
            >> dl.Branches(dl.Identity(), dl.GRU(6, 6, return_state=True) >> dl.Select(0))
            >> dl.CrossAttention(6, 2),
            STEPS,
        ),
        "wiring": (
            dl.Product(dl.Identity(), dl.GlobalAvgPool2d(), broadcast=True)
            >> dl.Branches(dl.Transpose(0, 2, 3, 1), dl.Flatten())
            >> chain(dl.Parallel(dl.add_lora(dl.Dense(2, 3), 2), dl.Tanh()), dl.Select(0)),
            IMAGES,
        ),
        "machines": (dl.DBN([6, 4, 3]), ROWS),
    }


LOSSES = {
    "MSE": (dl.MSE, ROWS[::-1], {"sample_weights": np.arange(5.0, dtype="f4")}),
    "L1": (dl.L1, ROWS[::-1], {}),
    "Huber": (dl.Huber, ROWS[::-1], {"delta": 0.5}),
    "BinaryCrossEntropy": (dl.BinaryCrossEntropy, ROWS > 0.5, {"positive_weight": 2.0}),
    "KLDivergence": (dl.KLDivergence, dl.Softmax()(ROWS[::-1]), {}),
    "FocalLoss": (dl.FocalLoss, np.array([0, 5, -1, 2, 2]), {"ignore": -1}),
    "CrossEntropy": (
        dl.CrossEntropy,
        np.array([0, 5, -1, 2, 2]),
        {"ignore": -1, "smoothing": 0.1, "class_weights": [1, 2, 3, 4, 5, 6]},
    ),
}


def test_no_layer_is_left_out():
    from deeplayer.backend.models import walk

    used = {
        kind.__name__ for m, _ in models().values() for _, p in walk(m) for kind in type(p).__mro__
    }
    layers = {name for name in LAYERS if issubclass(getattr(dl, name), dl.Layer)}
    # The two others only pass values on, and the losses have their own tests.
    assert layers - used - set(LOSSES) <= {"Branches", "Combinator", "TokenLoss", "CTCLoss"}


@pytest.mark.usefixtures("separate_temporaries")
@pytest.mark.parametrize("name", models())
def test_both_passes_and_the_move(name):
    model, x = models()[name]
    twin, results = dl.to(copy.deepcopy(model), device="cuda"), []
    for layer, given in ((twin, on_device(x)), (model, x)):
        dl.seed(3)
        with dl.training():
            y, aux = layer.inspectable_apply(given)
            gradient = normal(np.random.default_rng(1), *y.shape, dtype="f4")
            adjustment, backward = layer.adjustment(
                given, aux, dl.array_module(y).asarray(gradient)
            )
        layer.move(adjustment)
        results.append((y, backward, adjustment))
    assert_same(*results, slack=10)
    assert_same_state(twin, model)


def test_generation_gives_the_same_tokens():
    attention = dl.SelfAttention(4, 2, causal=True, rotary=dl.RotaryEmbedding(2))
    model = dl.Embedding(9, 4) >> dl.PositionalEmbedding(8, 4) >> attention >> dl.Dense(4, 9)
    twin = dl.to(copy.deepcopy(model), device="cuda")
    assert dl.generate(twin, [1, 2], 3).tolist() == dl.generate(model, [1, 2], 3).tolist()


@pytest.mark.parametrize("name", LOSSES)
def test_losses(name):
    kind, target, options = LOSSES[name]
    there, here = kind(on_device(target), **on_device(options)), kind(target, **options)
    value, derivative = there.inspectable_apply(on_device(ROWS))
    assert value == pytest.approx(here(ROWS), rel=1e-5)
    assert_same(derivative, here.aux_data(ROWS))
    if hasattr(here, "correct"):
        assert there.correct(on_device(ROWS)) == here.correct(ROWS)


def test_ctc_loss():
    labels = np.array([[1, 1], [5, -1], [2, 3]])
    assert_same(
        dl.CTCLoss(on_device(labels)).aux_data(on_device(STEPS)),
        dl.CTCLoss(labels).aux_data(STEPS),
        slack=10,
    )


@pytest.mark.parametrize("kind", [dl.Adam, dl.LBFGS])
def test_groups_lbfgs_and_a_moving_average(kind):
    options = {"groups": {"bias": {"lr": 0.5}}} if kind is dl.Adam else {"max_iterations": 2}
    averages = []
    for device in ("cuda", "cpu"):
        dl.seed(0)
        model = dl.Dense(6, 6)
        ema, optimizer = dl.EMA(model, 0.5), kind(model, 0.1, **options)
        arguments = {"epochs": 2, "batch_size": 5, "callbacks": [ema], "progress": False}
        dl.fit(
            dl.to(model, device=device), ROWS, ROWS, loss=dl.MSE, optimizer=optimizer, **arguments
        )
        averages.append(ema.average)
    assert_same_state(*averages)


def test_a_loss_for_each_token():
    x = WORDS.with_values(normal(RNG, 8, 9))
    there, here = (dl.TokenLoss(dl.CrossEntropy, dl.to_device(WORDS, d)) for d in ("cuda", "cpu"))
    assert_same(there.aux_data(dl.to_device(x, "cuda")), here.aux_data(x))


def test_check_layer_passes_right_layers_and_finds_a_wrong_one():
    class Wrong(Gain):
        def adjustment(self, x, aux, gradient):
            adjustment, backward = super().adjustment(x, aux, gradient)
            return adjustment, 1.1 * backward

    check_layer(dl.to(dl.Dense(6, 3) >> Gain(3), device="cuda"), ROWS)
    check_loss(dl.MSE(on_device(ROWS[::-1])), on_device(ROWS))
    with pytest.raises(AssertionError, match=r"Wrong.*finite differences"):
        check_layer(dl.to(Wrong(6), device="cuda"), ROWS)


def test_summary_compile_and_profile():
    model = dl.Dense(6, 3) >> dl.Tanh() >> Gain(3)
    twin, x = dl.to(copy.deepcopy(model), device="cuda"), on_device(ROWS)
    assert str(dl.summary(twin, ROWS)) == str(dl.summary(model, ROWS))
    assert_same(dl.compile(twin[:2])(x), model[:2](ROWS))
    timed = dl.profile(twin, x, x[:, :3], loss=dl.MSE, optimizer=dl.SGD(twin), seconds=0.01)
    assert any("Dense" in row.name and row.seconds > 0 for row in timed.rows)


def test_a_long_sum_is_accurate():
    lengths = [30_000] + [0] * 30_000  # So many sequences that each has one thread.
    tokens = dl.to_device(dl.Ragged(np.full(30_000, 0.3, np.float32), lengths), "cuda")
    assert float(dl.SequencePool("mean")(tokens)[0]) == pytest.approx(0.3, rel=1e-5)
