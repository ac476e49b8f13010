import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import deeplayer as dl
from deeplayer import kernels
from deeplayer.compiler.buffers.graph import Graph
from deeplayer.compiler.plan import Plan, trace
from deeplayer.testing import check_layer
from tests.kernels.support import assert_close, generators, normal, threads

PATHS = [contextlib.nullcontext, kernels.reference]
each_path = pytest.mark.parametrize("path", PATHS)
MODES = ["sum", "mean", "max"]
SENTENCES = dl.Ragged.from_lists([[3, 1, 3, 8], [], [0], [5, 6, 1]])


def by_hand(table, sentences, mode, gradient):
    """The pooled vectors and the table's gradient, one word at a time."""
    pooled, slope = np.zeros(gradient.shape), np.zeros(table.shape)
    for i, words in enumerate(sentences):
        if len(words):
            pooled[i] = getattr(np, mode)(table[words], axis=0)
        for place, word in enumerate(words):
            shares = {"sum": 1, "mean": 1 / len(words), "max": table[words].argmax(0) == place}
            slope[word] += gradient[i] * shares[mode]
    return pooled, slope


@pytest.mark.parametrize("mode", MODES)
@given(st.sampled_from(PATHS), st.sampled_from([1, 5, 83]), generators)
def test_lookup_and_pooling_equal_a_loop(mode, path, size, rng):
    sentences = [rng.integers(11, size=rng.choice([0, 1, 4, 15])) for _ in range(4)]
    model = dl.to(dl.Embedding(11, size) >> dl.SequencePool(mode), dtype=np.float64)
    x, gradient, table = dl.Ragged.from_lists(sentences), normal(rng, 4, size), model[0].weight
    pooled, slope = by_hand(table.value, sentences, mode, gradient)
    with path():
        result, aux = model.inspectable_apply(x)
        adjustment, for_words = model.adjustment(x, aux, gradient)
        assert_close([result, model(x), adjustment[0]["weight"].dense()], [pooled, pooled, slope])
    assert sorted(adjustment[0]["weight"].rows) == sorted(set(x.values))
    assert for_words is None


@pytest.mark.parametrize("mode", MODES)
def test_a_fused_step_gives_the_same_bits_on_any_number_of_threads(rng, mode):
    sentences = [rng.integers(500, size=rng.integers(60)) for _ in range(200)]
    x, target = dl.Ragged.from_lists(sentences), normal(rng, 200, 70)

    def learnt(count):
        dl.seed(0)
        model = dl.Embedding(500, 70) >> dl.SequencePool(mode)
        table = model[0].weight.value
        pooled, _ = by_hand(table, sentences, mode, target)
        slope = by_hand(table, sentences, mode, 2 * (pooled - target) / target.size)[1]
        expected = table - 1000 * slope
        with threads(count):
            model.learn(x, dl.MSE(target), lr=1000)
        assert_close(table, expected)
        return table

    assert np.array_equal(learnt(1), learnt(3))


@pytest.mark.parametrize("mode", MODES)
def test_lookup_and_pooling_make_no_vector_for_each_token(mode):
    model = dl.Embedding(9, 48) >> dl.SequencePool(mode)

    def step(words):
        x = SENTENCES.with_buffer(words)
        result, aux = model.inspectable_apply(x)
        return model.parameter_adjustment(x, aux, result)

    stages = Plan(trace(step, [SENTENCES.buffer]), [SENTENCES.buffer])._program.stages
    shapes = {access.symbol.shape for stage in stages for access in stage.accesses}
    assert (9, 48) in shapes
    assert (len(SENTENCES.buffer), 48) not in shapes


def test_batches_of_any_length_share_a_few_traces(monkeypatch):
    model, traces = dl.Embedding(9, 4) >> dl.SequencePool() >> dl.Dense(4, 2), []
    start = Graph.__init__
    monkeypatch.setattr(Graph, "__init__", lambda *a, **k: traces.append(start(*a, **k)))
    for length in range(65, 257):
        model.learn(dl.Ragged.from_lists([[1] * length, []]), dl.CrossEntropy([0, 1]))
    assert 1 <= len(traces) <= 8


@each_path
def test_repeated_words_and_empty_sentences(path):
    with path():
        rows = dl.Embedding(3, 1).adjustment([2, 0, 2], None, [[1], [10], [100]])[0]["weight"]
        assert rows.dense().ravel().tolist() == [10, 0, 101]
        x = dl.Ragged([2.0, 4.0, 9.0], [2, 0, 1])
        assert dl.SequencePool("mean")(x).tolist() == [3, 0, 9]
        assert dl.SequencePool("max")(-x).tolist() == [-2, 0, -9]


@each_path
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("x", [dl.Ragged.from_lists([]), np.zeros((0, 3), int), np.zeros((2, 0))])
def test_a_batch_with_no_words(path, mode, x):
    model = dl.Embedding(3, 2) >> dl.SequencePool(mode)
    with path():
        result, aux = model.inspectable_apply(x)
        assert result.tolist() == [[0, 0]] * len(x)
        assert len(model.adjustment(x, aux, result)[0][0]["weight"].rows) == 0


@each_path
def test_the_first_maximum_or_nan_takes_the_gradient(path):
    x, pool = dl.Ragged([7.0, 7.0, 1.0, np.nan, 9.0, -np.inf], [2, 3, 1]), dl.SequencePool("max")
    with path():
        np.testing.assert_array_equal(pool(x), [7, np.nan, -np.inf])
        assert pool.backprop(x, None, [1.0, 2.0, 3.0]).values.tolist() == [1, 0, 0, 2, 0, 3]


@each_path
@pytest.mark.parametrize("word", [3, -2, 1.5, np.nan, np.inf, 2**40])
@pytest.mark.parametrize("form", [dl.Ragged.from_lists, np.array])
def test_a_word_out_of_range_is_named(path, word, form):
    with path(), pytest.raises(ValueError, match=f"Embedding.*word {word} .* 0 to 2"):
        dl.Embedding(3, 2)(form([[0, 1], [word, 2]]))


@pytest.mark.parametrize("dtype", ["u1", ">i4", "f8", "?", "u8"])
def test_words_may_have_any_dtype(dtype):
    layer, words = dl.Embedding(3, 2), np.array([[1, 0, 1], [0, 0, 1]])
    assert np.array_equal(layer(words.astype(dtype).T), layer.weight.value[words.T])
    assert np.array_equal(layer(dl.Ragged.from_lists(words, dtype))[1], layer(words[1]))


@pytest.mark.parametrize("layer", [dl.Tanh(), dl.LeakyReLU(0.3), dl.GELU(), dl.Dropout(0.4)])
def test_element_wise_layers_act_on_the_values(rng, layer):
    x, gradient = (dl.Ragged(normal(rng, 7, 19), [3, 0, 4]) for _ in range(2))

    def passes(x, gradient):
        dl.seed(1)
        with dl.training():
            y, aux = layer.inspectable_apply(x)
        return y, layer.backprop(x, aux, gradient)

    assert_close([part.values for part in passes(x, gradient)], passes(x.values, gradient.values))


@each_path
def test_word_dropout_replaces_its_share_in_training_only(path):
    words, layer = dl.Ragged(np.arange(10, 4010), [1500, 2500]), dl.WordDropout(0.25, unknown=7)
    np.testing.assert_array_equal(layer(words).values, words.values)
    with path(), dl.training():
        dl.seed(0)
        first, second = layer(words).values, layer(words).values
        dl.seed(0)
        assert np.array_equal(layer(words.values), first)
    assert ((first == words.values) | (first == 7)).all()
    assert np.mean(first == 7) == pytest.approx(0.25, abs=0.03)
    assert np.mean((first == 7) & (second == 7)) == pytest.approx(0.25**2, abs=0.02)


def test_an_embedding_starts_with_vectors_of_about_unit_length():
    assert dl.Embedding(500, 25).weight.value.std() == pytest.approx(0.2, rel=0.05)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "x", [SENTENCES, np.array([[1, 2, 2], [0, 8, 3]])], ids=["ragged", "array"]
)
def test_a_text_pipeline_keeps_the_laws(mode, x):
    dl.seed(0)
    words = dl.WordDropout(0.2) >> dl.Embedding(9, 3) >> dl.Dropout(0.1) >> dl.Tanh()
    check_layer(words >> dl.SequencePool(mode) >> dl.Dense(3, 2), x)


def test_each_layer_keeps_the_laws(rng):
    check_layer(dl.Embedding(9, 3), SENTENCES)
    vectors = SENTENCES.with_values(normal(rng, 8, 3))
    check_layer(dl.SequencePool("max"), vectors)
    check_layer(dl.Residual(dl.Tanh()), vectors)


def test_a_users_layer_computes_on_the_values():
    square = dl.Lambda(
        lambda x: x.with_values(x.values**2),
        lambda x, gradient: x.with_values(2 * x.values * gradient.values),
    )
    check_layer(dl.Embedding(9, 3) >> square >> dl.SequencePool(), SENTENCES)


def test_known_widths_are_checked_across_the_pooling():
    with pytest.raises(ValueError, match="takes width 5"):
        dl.Embedding(9, 4) >> dl.SequencePool() >> dl.Dense(5, 2)
    with pytest.raises(ValueError, match="'avg'"):
        dl.SequencePool("avg")


@pytest.mark.parametrize(
    ("dtype", "unknown"),
    [
        ("u1", 300),
        ("i1", 200),
        ("u2", 70_000),
        ("?", 2),
        ("f2", 2049),
        ("f4", 2**24 + 1),
        ("u1", 7),
    ],
)
def test_the_unknown_word_need_not_fit_the_words_type(dtype, unknown):
    words, layer = np.ones((1, 2), dtype), dl.WordDropout(1.0, unknown)
    with dl.training():
        assert layer(words).tolist() == [[unknown] * 2]
        with dl.kernels.reference():
            assert (
                layer(words).tolist() == layer(dl.Ragged(words[0], [2])).tolist() == [[unknown] * 2]
            )
