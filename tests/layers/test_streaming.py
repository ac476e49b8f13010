"""`StreamingModel` and `generate`."""

import gc
import weakref
from functools import partial

import numpy as np
import pytest

import deeplayer as dl
from deeplayer import kernels
from deeplayer.compiler import plan

RNG = np.random.default_rng(0)


def build_language_model():
    dl.seed(0)
    attention = dl.SelfAttention(8, 2, True, key_value_heads=1, rotary=dl.RotaryEmbedding(4))
    positions = dl.PositionalEmbedding(80, 8, initializer=dl.Normal(0, 1))
    body = dl.Residual(attention) >> dl.GRU(8, 8) >> attention
    return dl.Embedding(11, 8) >> positions >> body >> dl.PerToken(dl.Dense(8, 11))


def build_signal_model():
    swap, convolution = dl.Transpose(0, 2, 1), dl.Conv1d(3, 4, 3, padding=(4, 0), dilation=2)
    python_layer = dl.Lambda(lambda x: 2 * x, lambda x, gradient: 2 * gradient)
    tuned = dl.add_lora(dl.LSTM(4, 3), 2, select="weight_ih")
    return swap >> convolution >> swap >> python_layer >> tuned >> dl.Tanh()


@pytest.mark.parametrize(
    ("build", "x"),
    [
        (build_language_model, RNG.integers(11, size=(2, 70))),
        (build_signal_model, RNG.normal(size=(2, 70, 3))),
    ],
)
def test_chunks_give_the_whole(build, x):
    model = build()
    stream = dl.StreamingModel(model)
    with kernels.reference():
        expected = model(x)
    chunks = [stream(part.copy()) for part in np.split(x, 7, axis=1)]  # The cache grows at 64.
    np.testing.assert_allclose(np.concatenate(chunks, 1), expected, atol=1e-5)
    with pytest.raises(ValueError, match="has 2 sequences, but this chunk 1"):
        stream(x[:1])
    stream.reset()
    assert np.array_equal(stream(x[:, :10].copy()), chunks[0])


def test_ragged_chunks_advance_each_sequence_by_its_own_length():
    model, rows = build_language_model(), [[1, 2, 3, 4, 5], [6, 7], [8, 9, 10]]
    stream = dl.StreamingModel(model)
    with kernels.reference():
        stream(dl.Ragged.from_lists([[1, 2, 3], [], [8]]))
        actual = stream(dl.Ragged.from_lists([[4, 5], [6, 7], [9, 10]]))
        for row, result in zip(rows, actual, strict=True):
            np.testing.assert_allclose(result, model(np.array([row]))[0, -2:], atol=1e-5)


@pytest.mark.parametrize(
    "build",
    [build_signal_model, lambda: dl.Dense(3, 8) >> build_language_model()[1:]],
)
def test_gradients_stop_at_the_start_of_the_chunk(build):
    model, x = dl.to(build(), dtype=np.float64), RNG.normal(size=(2, 7, 3))
    stream = dl.StreamingModel(model)
    with kernels.reference():
        stream(x[:, :3])
        y, aux = stream.inspectable_apply(x[:, 3:])
        gradient = RNG.normal(size=y.shape)
        actual = stream.adjustment(x[:, 3:], aux, gradient)[1]
        whole = model.backprop(x, model.aux_data(x), np.pad(gradient, [(0, 0), (3, 0), (0, 0)]))
    np.testing.assert_allclose(actual, whole[:, 3:], atol=1e-10)


def test_fit_is_truncated_backpropagation(monkeypatch):
    x, y = RNG.normal(size=(2, 2, 12, 3)).astype(np.float32)
    chunks = [(x[:, t : t + 4].copy(), y[:, t : t + 4].copy()) for t in (0, 4, 8)]
    dl.seed(0)
    stream = dl.StreamingModel(dl.GRU(3, 3))
    dl.seed(0)
    plain = dl.GRU(3, 3, return_state=True)
    options = {"loss": dl.MSE, "optimizer": dl.SGD(stream, lr=0.5), "epochs": 2, "progress": False}
    history = dl.fit(stream, lambda _: chunks, validation=lambda _: chunks, **options)
    with kernels.reference():
        for index, (inputs, targets) in enumerate(chunks * 2):
            state = None if index % 3 == 0 else state  # noqa: F821
            (outputs, final), aux = plain.inspectable_apply((inputs, state))
            gradient = dl.MSE(targets).aux_data(outputs), None
            plain.move(dl.scale(plain.adjustment((inputs, state), aux, gradient)[0], -0.5))
            state = final
        assert history.validation_loss[-1] == pytest.approx(dl.MSE(y)(plain(x)[0]), rel=1e-5)
    np.testing.assert_allclose(stream.model.weight_hh.value, plain.weight_hh.value, atol=1e-6)
    monkeypatch.setattr(plan, "trace", None)  # Further steps need no trace.
    dl.fit(stream, lambda _: chunks, **options)
    with pytest.raises(ValueError, match="shuffle=False"):
        dl.fit(stream, x, y, batch_size=1, **options)


def test_predict_and_evaluate_take_all_rows_as_one_chunk_by_default():
    model, x = dl.GRU(2, 2), RNG.normal(size=(512, 3, 2))
    with kernels.reference():
        np.testing.assert_allclose(dl.predict(dl.StreamingModel(model), x), model(x), atol=1e-6)
        assert dl.evaluate(dl.StreamingModel(model), x, model(x), loss=dl.MSE).loss < 1e-12


@pytest.mark.parametrize("build", [build_language_model, build_signal_model])
def test_a_run_that_resumes_inside_an_epoch_continues_its_sequences(build, tmp_path):
    x = np.arange(24).reshape(2, 12) % 11
    x = x if build is build_language_model else np.sin(x[..., None] + np.arange(3))
    chunks = [(x[:, t : t + 4], np.zeros((2, 4), int)) for t in (0, 4, 8)]

    def train(step_count, checkpoint):
        dl.seed(0)
        stream = dl.StreamingModel(build())
        options = {"steps": step_count, "checkpoint": checkpoint, "progress": False}
        loss, optimizer = partial(dl.CrossEntropy, axis=-1), dl.SGD(stream, lr=0.5)
        dl.fit(stream, lambda _: chunks, loss=loss, optimizer=optimizer, **options)
        return dl.ravel_parameters(stream)

    with kernels.reference():
        train(1, tmp_path / "run")
        np.testing.assert_array_equal(train(5, tmp_path / "run"), train(5, None))


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (dl.SelfAttention(4, 2), "SelfAttention.*causal=True"),
        (dl.Bidirectional(dl.GRU(4, 2), dl.GRU(4, 2, reverse=True)), "Bidirectional.*looks ahead"),
        (dl.Transpose(0, 2, 1) >> dl.Conv1d(4, 4, 3, padding=1), r"Conv1d.*padding=\(2, 0\)"),
        (dl.SequencePool(), "SequencePool.*looks ahead"),
        (dl.Checkpointed(dl.GRU(4, 4)), "Checkpointed.*has a state"),
    ],
)
def test_a_layer_that_looks_ahead_is_refused_by_name(layer, message):
    with pytest.raises(ValueError, match=f"(?s){message}"):
        dl.StreamingModel(dl.GRU(4, 4) >> layer)


class OwnAttention(dl.Derived):
    def forward(self, x):
        return kernels.attention(*[x[:, None]] * 3, causal=True)[:, 0]


@pytest.mark.parametrize(
    "layer",
    [
        OwnAttention(),
        dl.Lambda(lambda x: x + np.arange(x.shape[1])[:, None]),
        dl.Lambda(lambda x: x[:, ::-1], lambda x, gradient: gradient[:, ::-1]),
    ],
)
def test_a_users_layer_that_combines_steps_is_refused_by_name(layer):
    dl.seed(0)
    model = dl.Embedding(5, 4) >> layer >> dl.Dense(4, 5)
    with pytest.raises(ValueError, match=r"cannot be streamed: (OwnAttention|Lambda)"):
        dl.generate(model, [3], 2)
    with pytest.raises(ValueError, match="cannot be streamed"):
        dl.StreamingModel(model)(dl.Ragged.from_lists([[1], [2, 3]]))


def test_a_users_stepwise_layer_may_come_before_a_convolution():
    model = dl.Lambda(np.sin) >> dl.Conv1d(4, 2, 2, padding=(1, 0))
    x = RNG.normal(size=(1, 4, 3))
    with kernels.reference():
        np.testing.assert_allclose(dl.StreamingModel(model)(x), model(x), atol=1e-6)


def test_greedy_tokens_are_those_of_the_whole_model_and_need_no_new_trace(monkeypatch):
    model, prompts = build_language_model(), [[1, 2, 3, 4], [5, 6]]
    result = dl.generate(model, prompts, 3)
    with kernels.reference():
        for prompt, tokens in zip(prompts, result.tolist(), strict=True):
            assert tokens == prompt + model(np.array([tokens]))[0, -4:-1].argmax(1).tolist()
    monkeypatch.setattr(plan, "trace", None)
    longer = dl.generate(model, prompts, 40)
    assert longer[1][:5].tolist() == result[1].tolist()
    stopped = dl.generate(model, prompts, 40, stop_token=int(result[1][2]))
    assert stopped[1].tolist() == result[1][:3].tolist()
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 1}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 1, "top_k": 2}, [0, 4, 0, 3]),
        ({"temperature": 1, "top_p": 0.75}, [0, 4, 2, 3]),
        ({}, [0, 1, 0, 0]),
    ],
)
def test_sampling_follows_the_distribution(options, expected):
    model = dl.Embedding(4, 4)
    model.weight.value = np.log([[1, 4, 2, 3]] * 4)
    dl.seed(0)
    tokens = dl.generate(model, np.zeros((4000, 1), int), 1, **options)[:, 1]
    shares = np.bincount(tokens, minlength=4) / 4000
    np.testing.assert_allclose(shares, np.divide(expected, sum(expected)), atol=0.025)


@pytest.mark.parametrize("prompt", ["text", [], [[1], []], [0.5], 3])
def test_a_bad_prompt_is_refused(prompt):
    with pytest.raises(ValueError, match="prompt"):
        dl.generate(dl.Embedding(4, 4), prompt, 1)
