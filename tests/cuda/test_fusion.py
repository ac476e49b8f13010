"""Groups, prologues, and a small model's steps in one launch."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import deeplayer as dl
from deeplayer import kernels
from deeplayer.compiler.cuda import blocks, groups, inlining
from deeplayer.compiler.traced import Traced
from deeplayer.training import epoch
from tests.cuda.support import agree, assert_same, on_device
from tests.cuda.test_training import X, Y, assert_trains_alike, fit, perceptron
from tests.kernels.support import normal


def run_once(function, *arrays):
    """The layout of the function's program, whose result equals the reference's."""
    traced = Traced(function)
    agree(traced, *arrays, slack=10)
    return traced.plan(*on_device(arrays))[0]._program.executable.layout


@pytest.mark.parametrize("shape", [(7, 300), (3, 347, 9), (1, 5)])
def test_normalization_and_softmax_are_one_launch_with_no_temporaries(rng, shape):
    layout = run_once(
        lambda x: kernels.softmax(kernels.layer_norm(x)), normal(rng, *shape, dtype="f4")
    )
    assert (len(layout.launches), layout.arena_size) == (1, 0)


def test_rows_need_not_be_the_outermost_axis(rng):
    def compute(x):
        scaled = kernels.tanh(x)
        return kernels.elementwise(np.subtract, scaled, kernels.reduce_sum(scaled, (0, 2), True))

    [launch] = run_once(compute, normal(rng, 3, 40, 20, dtype="f4")).schedule
    assert launch.groups[0].partition.row_count == 40


def test_large_work_whose_rows_mix_takes_separate_launches(rng):
    def compute(x):
        scaled = kernels.softmax(x)
        return kernels.elementwise(np.add, scaled, scaled.T)

    assert len(run_once(compute, normal(rng, 150, 150, dtype="f4")).launches) == 2


def blend(a, b):
    return 0.25 * a + 0.5 * b


def halve_rows(a):
    return a.reshape(len(a) // 2, -1)


STATEMENTS = {
    "new": lambda a, b: kernels.elementwise(blend, a, b),
    "turned": lambda a, b: kernels.elementwise(blend, a, b.T),
    "columns": lambda a, b: kernels.elementwise(blend, a, kernels.reduce_mean(b, 0)),
    "rows": lambda a, b: kernels.elementwise(blend, a, kernels.reduce_mean(b, 1, True)),
    "pairs": lambda a, b: kernels.elementwise(
        blend, halve_rows(a), kernels.reduce_mean(halve_rows(b), 1, True)
    ).reshape(a.shape),
    "rolled": lambda a, b: kernels.concatenate([a[1:], b[:1]]),
    "sides": lambda a, b: kernels.concatenate([kernels.tanh(b[:, 7:]), a[:, :7]], axis=1),
    "product": lambda a, b: kernels.matmul(kernels.tanh(a), b),
    "update": lambda a, b: kernels.update(blend, [a], kernels.copy(b)) or a,
    "part": lambda a, b: kernels.assign(a[1:], kernels.copy(b[:-1])) or a,
}


@settings(max_examples=24)
@given(
    st.lists(
        st.tuples(st.sampled_from([*STATEMENTS]), *[st.integers(0, 9)] * 2), min_size=6, max_size=12
    ),
    st.sampled_from(["reduction", "tile", "cublas"]),
    st.booleans(),
)
def test_no_schedule_changes_what_a_program_means(
    prefer, monkeypatch, statements, lowering, resident
):
    def program(*arrays):
        known = list(arrays)
        for name, a, b in statements:
            known.append(STATEMENTS[name](known[-1 - a % len(known)], known[-1 - b % len(known)]))
        return kernels.copy(known[-1]), kernels.copy(known[-3])

    prefer(lowering)
    monkeypatch.setattr(
        "deeplayer.compiler.cuda.products.SMALL_PRODUCT", 10**6 * (lowering == "reduction")
    )
    monkeypatch.setattr(groups, "MOST_RESIDENT_COST", 10**6 * resident)
    monkeypatch.setattr(groups, "_LAUNCH_TIME", 0.2)
    monkeypatch.setattr(blocks, "_FEWEST_BLOCKS", 4)
    monkeypatch.setattr(inlining, "FEWEST_ELEMENTS", 2)
    rng = np.random.default_rng(0)
    arrays = [normal(rng, 22, 22) for _ in range(2)]
    there, traced = on_device(arrays), Traced(program)
    for _ in range(3):
        with kernels.reference():
            expected = program(*arrays)
        assert_same((traced(*there), there), (expected, arrays), slack=1e3)


def test_a_tile_takes_a_prologue_and_an_epilogue_and_shares_its_launch(rng, prefer, monkeypatch):
    prefer("tile")
    monkeypatch.setattr(inlining, "FEWEST_ELEMENTS", 2)

    def compute(x, weight):
        return kernels.tanh(kernels.matmul(kernels.relu(x), weight)), kernels.matmul(weight, x)

    layout = run_once(compute, *normal(rng, 2, 30, 30, dtype="f4"))
    assert (len(layout.launches), layout.arena_size) == (1, 0)


def test_a_formula_is_not_recomputed_after_its_operand_has_changed(rng, monkeypatch):
    monkeypatch.setattr(inlining, "FEWEST_ELEMENTS", 2)

    def compute(x):
        doubled = kernels.elementwise(lambda x: x * 2, x)
        kernels.update(np.negative, [x])
        return kernels.reduce(np.add, np.multiply, doubled, x, axis=0)

    x = normal(rng, 50, 30)
    assert_same(Traced(compute)(on_device(x)), (-2 * x * x).sum(0), slack=10)


def test_a_small_models_epoch_is_one_launch(counts, monkeypatch):
    monkeypatch.setattr(epoch, "_SECONDS_PER_GPU_CALL", 1e6)
    seen = []

    def note_counts(run):
        seen.append(counts["launch"] + counts["graph"])
        counts.clear()

    fit(dl.to(perceptron(), device="cuda"), X[:40], Y[:40], epochs=4, callbacks=[note_counts])
    assert seen[-1] == 1


@pytest.mark.parametrize("shared_bytes", [40 << 10, 2000])
def test_a_resident_models_state_is_padded_or_stays_in_global_memory(monkeypatch, shared_bytes):
    monkeypatch.setattr(blocks, "_RESIDENT_SHARED_BYTES", shared_bytes)
    assert_trains_alike(
        dl.Dense(6, 32) >> dl.Tanh() >> dl.Dense(32, 3), lambda m: fit(m, X[:40], Y[:40])
    )


def test_a_narrow_model_takes_both_passes_in_one_launch(monkeypatch, executables):
    monkeypatch.setattr(groups, "MOST_RESIDENT_COST", 0)
    model = dl.Dense(6, 50) >> dl.Tanh() >> dl.Dense(50, 50) >> dl.Tanh() >> dl.Dense(50, 3)
    assert_trains_alike(model, lambda m: fit(m, X[:40], Y[:40], dl.SGD, epochs=1, batch_size=40))
    schedule = max((executable.layout.schedule for executable in executables), key=len)
    both_passes = schedule[0].groups[0]
    assert (len(schedule), both_passes.partition.row_count) == (3, 40)
    assert sum(chain.works[0].term_count >= 50 for chain in both_passes.chains) >= 2
