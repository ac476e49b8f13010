"""Every kind of lowering, and whole models, equal the reference on 1 to 64 threads."""

import copy
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import deeplayer as dl
from deeplayer import kernels
from deeplayer.backend import system
from tests.kernels.support import agree, assert_close, generators, normal, run_python, threads

thread_counts = st.sampled_from([16, 1, 2, 3, 5, 8, 24, 64])
batch_sizes = st.sampled_from([256, 1, 3, 37, 130])
widths = st.sampled_from([48, 1, 10, 67, 200])
channel_counts = st.sampled_from([10, 1, 3, 32])
image_sides = st.sampled_from([8, 2, 3, 13])
EXAMPLE_COUNT = int(os.environ.get("DEEPLAYER_TEST_EXAMPLES", 4))


@pytest.fixture(autouse=True)
def _pretend_to_have_many_cpus(monkeypatch):
    """Programs run on no more threads than there are CPUs."""
    monkeypatch.setattr(system, "get_available_cpus", lambda: frozenset(range(64)))


@st.composite
def dense_models(draw):
    inputs, hidden = draw(widths | st.just(1700)), draw(widths)
    block = dl.LayerNorm(hidden) >> dl.Dense(hidden, hidden) >> dl.Tanh()
    model = dl.Dense(inputs, hidden) >> dl.ReLU() >> dl.Residual(block)
    return model >> dl.Dense(hidden, 5), (inputs,)


@st.composite
def convolutional_models(draw):
    inputs, channels, stride = draw(channel_counts), draw(channel_counts), draw(st.integers(1, 2))
    model = dl.Conv2d(inputs, channels, 3, padding=1) >> dl.BatchNorm(channels) >> dl.Tanh()
    model >>= draw(st.sampled_from([dl.AvgPool2d, dl.MaxPool2d]))(2, stride)
    model >>= dl.Conv2d(
        channels, channels, 3, stride, 1, groups=draw(st.sampled_from([1, channels]))
    )
    shape = (inputs, draw(image_sides), draw(image_sides))
    return model >> dl.GlobalAvgPool2d() >> dl.Dense(channels, 5), shape


@st.composite
def sequence_models(draw):
    size = 2 * draw(channel_counts)
    mixers = [dl.LSTM(size, size), dl.GRU(size, size), dl.SelfAttention(size, 2, causal=True)]
    model = dl.Embedding(50, size) >> draw(st.sampled_from(mixers)) >> dl.SequencePool("mean")
    return model >> dl.Dense(size, 5), None


@pytest.mark.parametrize("models", [dense_models, convolutional_models, sequence_models])
@settings(max_examples=EXAMPLE_COUNT)
@given(data=st.data(), thread_count=thread_counts, batch_size=batch_sizes, rng=generators)
def test_training_equals_the_reference(models, data, thread_count, batch_size, rng):
    dl.seed(0)
    model, shape = data.draw(models())
    labels = rng.integers(5, size=batch_size)
    if shape is None:
        x = dl.Ragged.from_lists([rng.integers(50, size=rng.integers(1, 9)) for _ in labels])
    else:
        x = normal(rng, batch_size, *shape, dtype=np.float32)
    model(x)  # Initializes the weights, so that the copies share their values.

    def train_copy():
        trained = copy.deepcopy(model)
        with dl.training():
            losses = [trained.learn(x, dl.CrossEntropy(labels), lr=0.01) for _ in range(2)]
        return np.float32(losses), dl.parameters(trained)

    with kernels.reference():
        expected = train_copy()
    with threads(thread_count):
        actual = train_copy()
        np.testing.assert_equal(train_copy(), actual)
    assert_close(actual, expected, slack=20)


@settings(max_examples=5 * EXAMPLE_COUNT)
@given(
    shape=st.tuples(batch_sizes, channel_counts, image_sides, image_sides),
    order=st.just([1, 2, 3, 0]) | st.permutations(range(4)),
    axes=st.just({2, 3}) | st.sets(st.integers(0, 3), min_size=1),
    thread_count=thread_counts,
    rng=generators,
)
def test_reductions_terminate_in_every_layout(shape, order, axes, thread_count, rng):
    x = normal(rng, *np.take(shape, order), dtype=np.float32).transpose(np.argsort(order))
    with threads(thread_count):
        agree(kernels.reduce, np.add, np.positive, x, axis=tuple(axes))


@settings(max_examples=EXAMPLE_COUNT)
@given(
    sizes=st.tuples(st.integers(96, 300), st.integers(130, 300), st.integers(65, 300)),
    orders=st.tuples(*[st.sampled_from("CF")] * 2),
    thread_count=thread_counts,
    rng=generators,
)
def test_packed_products_in_every_layout(sizes, orders, thread_count, rng):
    a = normal(rng, *sizes[:2], dtype=np.float32).copy(orders[0])
    b = normal(rng, *sizes[1:], dtype=np.float32).copy(orders[1])
    with threads(thread_count):
        assert_close(kernels.matmul(a, b), a @ b)


def test_global_pooling_with_more_threads_than_pixels_in_a_chunk(rng):
    model = dl.Conv2d(1, 10, 3, padding=1) >> dl.ReLU() >> dl.GlobalAvgPool2d()
    with threads(16):
        agree(model, normal(rng, 256, 1, 8, 8, dtype=np.float32))


@pytest.mark.slow
@pytest.mark.parametrize("vector_bytes", [16, 64])
def test_other_vector_widths_stay_within_bounds(vector_bytes):
    """LLVM splits vectors that the host lacks, so any host runs the code of NEON and AVX-512."""
    program = f"""
        import sys, pytest
        from deeplayer.compiler.cpu.llvm.target import target
        vars(target()).update(vector_bytes={vector_bytes}, registers=32)
        sys.exit(pytest.main(["-xq", {__file__!r}]))
    """
    run_python(program, DEEPLAYER_CHECK_BOUNDS=1, DEEPLAYER_TEST_EXAMPLES=1)
