"""PerToken, LSTM, GRU, LastStep, Bidirectional and SelfAttention."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import deeplayer as dl
from deeplayer.compiler.plan import trace
from deeplayer.testing import check_layer
from tests.kernels.support import (
    arrays,
    assert_close,
    generators,
    normal,
    threads,
    torch_gradients,
)

LAYERS = {
    "lstm": lambda size: dl.LSTM(size, size + 1),
    "reversed lstm": lambda size: dl.LSTM(size, size + 1, reverse=True),
    "gru": lambda size: dl.GRU(size, size + 1),
    "reversed gru": lambda size: dl.GRU(size, size + 1, reverse=True),
    "attention": lambda size: dl.SelfAttention(size, 2),
    "causal attention": lambda size: dl.SelfAttention(size, 3, causal=True),
    "per token": lambda size: dl.PerToken(dl.Dense(size, 5) >> dl.Tanh()),
    "bidirectional": lambda size: dl.Bidirectional(dl.GRU(size, 2), dl.LSTM(size, 3, reverse=True)),
    "block": lambda size: dl.Residual(dl.PerToken(dl.LayerNorm(size)) >> dl.SelfAttention(size, 1)),
    "last step": lambda size: dl.LastStep(),
    "first step": lambda size: dl.LastStep(reverse=True),
}
each_layer = pytest.mark.parametrize("name", LAYERS)


def made(name, size=6, dtype=np.float32):
    """A layer with no zero bias, which would hide a mistake."""
    dl.seed(0)
    layer, rng = dl.to(LAYERS[name](size), dtype=dtype), np.random.default_rng(1)
    for value in dl.parameters(layer).values():
        value += 0.3 * normal(rng, *value.shape) / np.sqrt(value.shape[-1])
    return layer


def ragged(rng, lengths, size, dtype=np.float32):
    """With NaN in the spare rows, where nothing may look."""
    x = dl.Ragged(normal(rng, sum(lengths), size, dtype=dtype), lengths)
    spare = np.arange(len(x.buffer))[:, None] >= sum(lengths)
    return x.with_buffer(np.where(spare, np.nan, x.buffer))


def passes(layer, x, gradient=None):
    y, aux = layer.inspectable_apply(x)
    if gradient is None:
        rng = np.random.default_rng(2)
        is_ragged = isinstance(y, dl.Ragged)
        gradient = ragged(rng, y.lengths, y.shape[2]) if is_ragged else normal(rng, *y.shape)
    return y, *layer.adjustment(x, aux, gradient), gradient


def exact(tree):
    return dl.map_leaves(lambda x: x.values if isinstance(x, dl.Ragged) else x, tree)


def assert_equals_reference(layer, x, slack=1):
    tuned = passes(layer, x)
    with dl.kernels.reference():
        assert_close(exact(tuned), exact(passes(layer, x)), slack)


@each_layer
def test_obeys_the_laws(rng, name):
    check_layer(made(name), normal(rng, 3, 4, 6, dtype=np.float32))
    check_layer(made(name), dl.Ragged(normal(rng, 7, 6, dtype=np.float32), [4, 0, 3]))


@pytest.mark.parametrize("name", ["lstm", "reversed gru", "causal attention", "last step"])
@settings(max_examples=8)
@given(st.data(), st.sampled_from([3, 1, 5, 0]), st.sampled_from([4, 1, 19, 0]))
def test_equals_its_reference_in_any_layout(name, data, batch, steps):
    assert_equals_reference(made(name), data.draw(arrays((batch, steps, 6), np.float32)))


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("lstm", (131, 5, 66)),  # Blocks of two sizes.
        ("reversed gru", (3, 4, 300)),  # Threads share each step.
        ("attention", (1, 150, 96)),
        ("causal attention", (5, 150, 18)),  # Blocks of queries.
    ],
)
def test_large_sizes_on_any_number_of_threads(rng, name, shape):
    layer, x = made(name, shape[2]), normal(rng, *shape, dtype=np.float32)
    for count in (1, 2, 8, 64):
        with threads(count):
            assert_equals_reference(layer, x)


@each_layer
@settings(max_examples=4)
@given(st.lists(st.sampled_from([3, 0, 1, 4]), min_size=3, max_size=3), generators)
def test_a_ragged_batch_is_its_sequences_one_by_one(name, lengths, rng):
    layer, x = made(name), ragged(rng, lengths, 6)
    y, adjustment, backprop, gradient = passes(layer, x)
    total = None
    for place, sequence in enumerate(x):
        with dl.kernels.reference():
            alone = passes(layer, sequence[None], gradient[place][None])
        assert_close((y[place], backprop[place]), (alone[0][0], alone[2][0]))
        total = dl.add(total, alone[1])
    assert_close(adjustment, total)


@each_layer
@pytest.mark.parametrize("lengths", [[], [0, 0]])
def test_no_tokens_give_a_zero_adjustment(rng, name, lengths):
    y, adjustment, backprop, _ = passes(made(name), ragged(rng, np.array(lengths, int), 6))
    assert len(y) == len(backprop) == len(lengths)
    assert not any(part.any() for part in dl.flatten(exact((y, adjustment)))[0])


@pytest.mark.peer
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_recurrent_layers_equal_pytorch_s_on_packed_sequences(rng, kind):
    import torch

    both = (getattr(dl, kind)(5, 19, reverse=reverse) for reverse in (False, True))
    layer, x = dl.to(dl.Bidirectional(*both), dtype=float), ragged(rng, [3, 7, 1], 5, float)
    peer, weights = (
        getattr(torch.nn, kind)(5, 19, bidirectional=True).double(),
        dl.parameters(layer),
    )
    y, adjustment, backprop, gradient = passes(layer, x)

    def run(values, *tensors):
        packed = torch.nn.utils.rnn.pack_sequence(values.split([3, 7, 1]), enforce_sorted=False)
        named = dict(zip(peer.state_dict(), tensors, strict=True))
        states = torch.func.functional_call(peer, named, (packed,))[0]
        return torch.cat(torch.nn.utils.rnn.unpack_sequence(states))

    expected = torch_gradients(run, [x.values, *weights.values()], gradient.values.astype(float))
    adjustment = dict(dl.named_leaves(adjustment))
    assert_close((y.values, backprop.values, [adjustment[name] for name in weights]), expected)


@pytest.mark.peer
@pytest.mark.parametrize("name", ["attention", "causal attention"])
def test_attention_equals_pytorch_s_with_a_padding_mask(rng, name):
    import torch

    layer, x = made(name, 12, float), ragged(rng, [70, 1, 9], 12, float)
    peer = torch.nn.MultiheadAttention(12, layer.heads, batch_first=True).double()
    y, adjustment, backprop, gradient = passes(layer, x)
    live, weights = torch.tensor(np.arange(70) < x.lengths[:, None]), dl.parameters(layer)
    masks = {"key_padding_mask": ~live}
    if layer.causal:
        masks["attn_mask"] = torch.ones(70, 70, dtype=bool).triu(1)

    def run(padded, *tensors):
        named = dict(zip(peer.state_dict(), tensors, strict=True))
        return torch.func.functional_call(peer, named, (padded,) * 3, masks)[0][live]

    inputs = [x.padded(70), *weights.values()]
    expected = torch_gradients(run, inputs, gradient.values.astype(float))
    assert_close((y.values, backprop.padded(70), [adjustment[name] for name in weights]), expected)


def test_a_causal_token_ignores_the_future_and_huge_scores_stay_finite(rng):
    layer, x = made("causal attention"), normal(rng, 2, 9, 6, dtype=np.float32)
    changed = np.concatenate([x[:, :4], 1e4 * x[:, 4:]], axis=1)
    np.testing.assert_array_equal(layer(changed)[:, :4], layer(x)[:, :4])
    assert all(np.isfinite(part).all() for part in dl.flatten(passes(layer, changed))[0])


@pytest.mark.parametrize("name", ["lstm", "gru", "attention"])
def test_nan_stays_visible_and_in_its_own_sequence(rng, name):
    x = normal(rng, 3, 4, 6, dtype=np.float32)
    x[1, 2, 0] = np.nan
    y, _, backprop, _ = passes(made(name), x)
    assert np.isnan(y[1, 2:]).all()
    assert np.isnan(backprop[1]).all()
    assert np.isfinite([y[::2, :, 0], backprop[::2, :, 0]]).all()


def test_a_longer_sequence_is_no_more_work_to_trace():
    layer = made("lstm")

    def nodes(steps):
        x = np.zeros((4, steps, 6), np.float32)
        return len(trace(lambda x: layer.inspectable_apply(x), [x])[0].graph.ops)

    assert nodes(5000) == nodes(500)


def test_a_user_s_layer_and_batch_statistics_see_exactly_the_tokens(rng):
    x, seen = ragged(rng, [2, 0, 3], 6), []
    dl.PerToken(dl.Lambda(lambda rows: seen.append(rows) or rows, None))(x)
    np.testing.assert_array_equal(seen[0], x.values)
    with dl.training():
        y = (dl.PerToken(dl.Dense(6, 4)) >> dl.PerToken(dl.BatchNorm(4)))(x)
    np.testing.assert_allclose([y.values.mean(0), y.values.std(0)], [[0] * 4, [1] * 4], atol=1e-3)


@pytest.mark.parametrize("name", ["lstm", "gru", "block"])
def test_fit_learns_what_only_the_order_of_words_tells(rng, name):
    sentences = [rng.integers(4, size=rng.integers(1, 7)) for _ in range(512)]
    x, labels = dl.Ragged.from_lists(sentences), np.array([words[-1] for words in sentences])
    body = made(name, 8)
    model = dl.Embedding(4, 8) >> body >> dl.LastStep() >> dl.Dense(body.output_width, 4)
    optimizer = dl.Adam(model, lr=0.03)
    dl.fit(model, x, labels, loss=dl.CrossEntropy, optimizer=optimizer, epochs=5, batch_size=32)
    assert (model(x).argmax(1) == labels).mean() > 0.98


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dl.LSTM(3, 0), "hidden.*0"),
        (lambda: dl.SelfAttention(8, 3), "8.*3 heads"),
        (lambda: dl.LSTM(3, 4)(np.ones((2, 3))), r"LSTM\(3, 4\).*steps, 3.*\(2, 3\)"),
        (lambda: dl.GRU(3, 4)(np.ones((2, 5, 4))), r"GRU\(3, 4\).*steps, 3.*\(2, 5, 4\)"),
        (lambda: dl.GRU(3, 4)(dl.Ragged.from_lists([[1, 2]])), r"steps, 3.*\(1, None\)"),
        (lambda: dl.SelfAttention(4, 2)(np.ones((2, 5, 3))), r"steps, 4.*\(2, 5, 3\)"),
        (lambda: dl.PerToken(dl.Dense(3, 4))(np.ones(3)), r"PerToken.*\(3,\)"),
        (lambda: dl.PerToken(dl.Dense(3, 4))(np.ones((2, 5, 4))), r"Dense\(3, 4\).*3.*4"),
        (lambda: dl.LSTM(3, 4) >> dl.LastStep() >> dl.Dense(5, 2), "width 5.*width 4"),
        (lambda: dl.Bidirectional(dl.GRU(3, 4), dl.GRU(3, 4)), "reverse=True"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("name", ["lstm", "attention", "per token"])
def test_a_gradient_with_other_steps_is_refused(rng, name):
    layer, x, array = made(name), ragged(rng, [2, 3], 6), normal(rng, 2, 3, 6)
    width = layer.output_width
    for given_x, gradient in [
        (x, ragged(rng, [3, 2], width)),
        (x, normal(rng, 2, 4, width)),
        (array, normal(rng, 3, 2, width)),
    ]:
        with pytest.raises(ValueError, match=r"gradient|lengths"):
            passes(layer, given_x, gradient)


@pytest.mark.parametrize("name", ["bidirectional", "block"])
def test_survives_a_checkpoint_and_compiling(rng, tmp_path, name):
    layer, x = made(name), normal(rng, 5, 7, 6, dtype=np.float32)
    dl.save(tmp_path / "model.safetensors", layer)
    dl.load(tmp_path / "model.safetensors", loaded := LAYERS[name](6))
    np.testing.assert_array_equal(loaded(x), layer(x))
    assert_close(dl.compile(layer)(x), layer(x))


def test_fit_on_ragged_features_follows_the_reference(rng):
    x, y = ragged(rng, rng.integers(9, size=21), 6), normal(rng, 21, 6)

    def trained():
        model = made("block") >> made("causal attention") >> dl.GRU(6, 6) >> dl.SequencePool("max")
        dl.fit(model, x, y, loss=dl.MSE, optimizer=dl.SGD(model, lr=0.1), epochs=2, batch_size=8)
        return dl.parameters(model)

    tuned = trained()
    with dl.kernels.reference():
        assert_close(tuned, trained())
