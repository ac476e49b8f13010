"""Running ops on shards of the batch never changes a result, whatever the costs choose."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import deeplayer as dl
from deeplayer import kernels
from deeplayer.compiler.cpu.sharding import costs
from deeplayer.compiler.ir.primitives.elementwise import empty
from deeplayer.compiler.ir.primitives.loops import scan
from deeplayer.compiler.plan import Plan, trace
from deeplayer.compiler.traced import Traced
from tests.kernels.support import assert_close, normal, threads
from tests.kernels.test_tracing import execute, programs


@pytest.fixture
def _shard_everything(monkeypatch):
    monkeypatch.setattr(costs, "is_worth_sharding", lambda ops: True)
    monkeypatch.setattr(costs, "is_worth_a_region", lambda *_: True)
    monkeypatch.setattr(costs, "_prefers_shards", lambda *_: True)
    monkeypatch.setattr(costs, "_count_shards", lambda _, unit_count, __: min(3, unit_count))


def count_tasks(function, *arguments):
    """The task count of each stage that runs subprograms."""
    program = Plan(trace(function, arguments), arguments)._program
    return [stage.tasks for stage in program.stages if hasattr(stage, "programs")]


@pytest.mark.usefixtures("_shard_everything")
@pytest.mark.slow
@settings(max_examples=15)
@given(programs, st.sampled_from([6, 5]), st.sampled_from([2, 4]))
def test_generated_programs_equal_the_reference(program, size, thread_count):
    program = [("product", 0, 2), *program]
    ours, theirs = (list(normal(np.random.default_rng(0), 3, size, size) / 4) for _ in range(2))
    traced = Traced(partial(execute, program, ours[0]))
    with threads(thread_count):
        results = [traced(*ours[1:]) for _ in range(2)]
    with kernels.reference():
        expected = [execute(program, *theirs) for _ in range(2)]
    assert_close((results, ours), (expected, theirs), slack=1e5)


@pytest.mark.usefixtures("_shard_everything")
@pytest.mark.parametrize("batch_size", [6, 7])
def test_dropout_draws_the_same_mask_on_shards(rng, batch_size):
    model = dl.Dense(5, 9) >> dl.Dropout(0.5) >> dl.Dense(9, 4)
    x = normal(rng, batch_size, 5, dtype=np.float32)
    model(x)

    def apply_in_training():
        dl.seed(1)
        with dl.training():
            return model(x)

    with kernels.reference():
        expected = apply_in_training()
    with threads(3):
        assert_close(apply_in_training(), expected)


@pytest.mark.usefixtures("_shard_everything")
@pytest.mark.parametrize("mixes_rows", [False, True])
def test_a_loop_is_split_along_an_axis_that_its_body_keeps_apart(rng, mixes_rows):
    weight, x = normal(rng, 4, 4) / 2, normal(rng, 7, 4)

    def step(output, state, total):
        mixed = kernels.reduce_mean(state[0], 0, True) if mixes_rows else 0.5
        kernels.assign(
            state[0], kernels.elementwise(np.add, kernels.matmul(state[0], weight), mixed)
        )
        kernels.assign(output, state)
        kernels.assign(total[0], kernels.add(total[0], kernels.reduce_sum(state[0], 0)))

    @kernels.kernel
    def iterate(x: dl.Array):
        state, total = kernels.matmul(x, weight), kernels.copy(weight[0])
        outputs = empty((3, 7, 4), x.dtype)
        scan(step, [outputs[:, None]], [state[None], total[None]], [], 1)
        rows = outputs.reshape(21, 4)
        return outputs, total, kernels.matmul(rows.T, rows)

    with kernels.reference():
        expected = iterate(x)
    with threads(3):
        assert_close(iterate(x), expected)
        assert (count_tasks(iterate, x) == [3]) != mixes_rows


def test_a_small_training_step_is_one_region(rng):
    model = dl.Dense(32, 48)
    for _ in range(3):
        model >>= dl.Residual(dl.LayerNorm(48) >> dl.Dense(48, 96) >> dl.Tanh() >> dl.Dense(96, 48))
    x = normal(rng, 64, 32, dtype=np.float32)
    step = dl.TrainingStep(model, dl.MSE, dl.Adam(model))
    with threads(2):
        step(x, y := model(x))
        assert count_tasks(step.run, x, y) == [2]
