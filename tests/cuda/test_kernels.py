"""Every kernel at odd sizes, against its reference."""

import inspect

import numpy as np
import pytest

import deeplayer as dl
from deeplayer import kernels
from deeplayer.backend.devices import to_host
from deeplayer.compiler.cuda import reductions, segments
from deeplayer.compiler.cuda.lowerings import LOWERINGS
from deeplayer.compiler.ir.primitive import PRIMITIVES
from deeplayer.compiler.traced import Traced
from deeplayer.kernels.sequences import rows
from tests.cuda.support import agree, on_device
from tests.kernels.support import assert_close, laid_out, normal

pytestmark = pytest.mark.usefixtures("separate_temporaries")

RNG = np.random.default_rng(0)


def draw(*shape):
    return normal(RNG, *shape, dtype=np.float32)


def fractions(*shape):
    return RNG.uniform(0.1, 1, shape).astype(np.float32)


X, IMAGES, LABELS = draw(19, 37), draw(3, 4, 9, 7), RNG.integers(37, size=19)
WORDS = dl.Ragged.from_lists([[3, 1, 3], [], [8, 0, 1, 1, 5]])
TOKENS, KEY = WORDS.with_values(draw(8, 5)), np.array(7, np.uint64)
MACHINE = draw(11, 37), draw(37), draw(11)

# A kernel's arguments, by its parameters' names, unless CALLS has them.
ARGUMENTS = {
    **dict.fromkeys(["x", "a", "logits", "prediction"], X),
    **{"gradient": draw(19, 37), "b": fractions(19, 37), "target": fractions(19, 37)},
    **{"labels": LABELS, "axis": 1, "rate": 0.3, "key": KEY, "words": WORDS, "mode": "max"},
    **{"visible": fractions(19, 37), "hidden": fractions(19, 11), "size": 3, "shape": X.shape},
    **dict(zip(["weight", "visible_bias", "hidden_bias"], MACHINE, strict=True)),
}
AXIS = {"b": fractions(37)}
POOL = {"x": IMAGES, "gradient": draw(3, 4, 4, 3), "kernel": 3, "stride": 2, "shape": IMAGES.shape}
CONVOLUTION = POOL | {"weight": draw(4, 4, 3, 3), "gradient": draw(3, 4, 7, 5)}
CALLS = {
    "attention": {name: draw(2, 3, 5, 8) for name in ("q", "k", "v", "gradient")},
    "axis_": AXIS,
    "avg_pool": POOL,
    "max_pool": POOL,
    "convolution": CONVOLUTION,
    "im2col": POOL | {"gradient": draw(36, 105)},
    "col2im": {"x": draw(4, 189), "shape": IMAGES.shape, "gradient": IMAGES},
    "local_response": {"x": IMAGES, "gradient": draw(*IMAGES.shape)},
    "concatenate": {"parts": [X, draw(3, 37)], "sizes": (4, 15)},
    "convert": {"dtype": np.dtype(np.float64)},
    "drop_words": {"unknown": 2},
    "hidden_states": {"bias": MACHINE[2]},
    "visible_states": {"bias": MACHINE[1]},
    "weight_correction": {"model_visible": fractions(5, 37), "model_hidden": fractions(5, 11)},
    "linear": {"gradient": draw(19, 11)},
    "matmul": {"b": draw(37, 11), "gradient": draw(19, 11)},
    "lookup": {"table": draw(9, 5), "gradient": TOKENS, "height": 9},
    "sequence_pool": {"x": TOKENS, "gradient": draw(3, 5)},
    "reduce_": {"gradient": np.array(2, np.float32)},
    "reshape": {"x": X.T, "shape": (19, 37)},
    "take_rows": {"rows": np.array([[18, 0, 3], [3, 7, 1]])},
}
STEPS = {"sgd": 0, "momentum": 1, "adagrad": 1, "rms_prop": 1, "adam": 2}
# These take a formula, or are for use inside one. Their own tests and the other kernels use them.
INDIRECT = """
    BMLSError kernel reference activate activate_wrt_x elementwise update reduce mean_loss assign
    logistic normal_cdf uniform_at next_key positions
"""


def test_every_primitive_has_a_lowering():
    assert {primitive for primitive in LOWERINGS if primitive.expansion is None} == PRIMITIVES


@pytest.mark.parametrize("name", sorted({*kernels.__all__} - {*INDIRECT.split(), *STEPS}))
def test_each_kernel(name):
    known = ARGUMENTS.copy()
    for prefix, arguments in CALLS.items():
        known |= arguments if name.startswith(prefix) else {}
    function = getattr(kernels, name)
    needed = [
        parameter.name
        for parameter in inspect.signature(function).parameters.values()
        if parameter.default is parameter.empty
        and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    ]
    agree(function, *(known[parameter] for parameter in needed))


@pytest.mark.parametrize("name", STEPS)
def test_each_step_in_place(name):
    arrays = [X.copy(), draw(19, 37), *(fractions(19, 37) for _ in range(STEPS[name]))]
    there = on_device(arrays)
    for step, lr in enumerate([0.1, 0.1, 0.1, 0.5], 1):
        for each in (arrays, there):
            getattr(kernels, name)(*each, *[step][: name == "adam"], lr=lr)
    assert_close(to_host(there), arrays)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((1000,), None),
        ((40_001,), None),
        ((3, 700), 1),
        ((700, 3), 0),
        ((1030, 45), 0),
        ((301, 10), 1),
        ((5, 6, 7, 9), (0, 2, 3)),
        ((5, 6, 7, 9), (1, 2)),
        ((4, 0), 1),
        ((0, 4), 1),
        ((3, 1), 1),
    ],
)
def test_reductions_by_teams_and_in_chunks(rng, shape, axis):
    def both(x, y):
        return x * y, x

    def each(x, y):
        combines = np.add, np.maximum, np.minimum
        return [kernels.reduce(combine, both, x, y, axis=axis) for combine in combines]

    x = normal(rng, *shape, dtype=np.float32)
    agree(Traced(each), x, laid_out(x + 1, "permuted", rng), slack=10)


def test_three_rounds_of_chunks_and_a_nan(rng, monkeypatch):
    monkeypatch.setattr(reductions, "MOST_TERMS", 2)
    x = normal(rng, 601, 33)
    x[600, 2] = np.nan
    agree(kernels.reduce, np.maximum, np.negative, x, axis=0)


@pytest.mark.parametrize(
    "window", [((3, 2), (1, 2), (2, 1), (0, 1)), (2, 3, 0, 0), ((9, 7), 1, 0, 0)]
)
def test_pooling_with_ties_nan_and_minus_infinity(rng, window):
    def passes(x, gradient):
        largest = kernels.max_pool(x, *window), kernels.max_pool_wrt_x(gradient, x, *window)
        return (
            *largest,
            kernels.avg_pool(x, *window),
            kernels.avg_pool_wrt_x(gradient, x.shape, *window),
        )

    x = IMAGES.round()
    x[0, 0], x[1, 1, 3:5, 2] = -np.inf, np.nan
    gradient = draw(*kernels.max_pool(x, *window).shape)
    agree(Traced(passes), laid_out(x, "permuted", rng), gradient)


@pytest.mark.parametrize(("size", "count"), [(1, 1), (40, 0), (40, 33), (301, 290)])
def test_grouping_keys_and_laying_out_rows(rng, monkeypatch, size, count):
    monkeypatch.setattr(segments, "CHUNK", 5)
    monkeypatch.setattr(segments, "RUNS", 3)

    @kernels.kernel
    def both(keys, count):
        return *rows.group(keys, count, 50), *rows.lay_out(keys, 2000)

    def live(distinct, offsets, order, found, starts, owners):
        return distinct[:found], offsets[: found + 1], order[:count], starts, owners[: starts[-1]]

    arguments = rng.integers(17, size=size), np.array(count)
    with kernels.reference():
        expected, plain = both(*arguments), both(*on_device(arguments))
    for result in (both(*on_device(arguments)), plain):
        for ours, theirs in zip(live(*to_host(result)), live(*expected), strict=True):
            np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("features", [(), (3,), (70,)])
def test_long_segments_are_shared_by_teams(features):
    x = dl.Ragged(draw(700, *features), [1, 0, 599, 100])
    agree(Traced(lambda x: [kernels.sequence_pool(x, mode) for mode in ("sum", "max")]), x)


def test_ragged_and_sparse_values():
    there = dl.to_device(TOKENS, "cuda")
    assert (there[[2, 0]].tolist(), there[2].tolist()) == (
        TOKENS[[2, 0]].tolist(),
        TOKENS[2].tolist(),
    )
    assert dl.Ragged.from_padded(there.padded(), there.lengths).tolist() == TOKENS.tolist()
    agree(lambda x: (x + x * 2).unpadded(x.padded()), TOKENS)
    agree(lambda keys, x: (s := dl.SparseRows(keys, x, 37)) + s * 0.5, LABELS, X)


def test_out_is_written_in_its_own_layout_and_no_further(cupy):
    memory = cupy.full((37, 40), 7, np.float32)
    out = memory[:, 1:39:2].T
    assert kernels.relu(on_device(X), out=out) is out
    expected = np.full((37, 40), 7, np.float32)
    expected[:, 1:39:2] = np.maximum(X, 0).T
    np.testing.assert_array_equal(memory.get(), expected)
