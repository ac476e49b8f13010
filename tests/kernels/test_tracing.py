"""Fusion, dropped work and the reuse of memory must never change a result."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deeplayer import BMLSError, kernels
from deeplayer.backend.parameter import Parameter
from deeplayer.compiler.traced import Traced
from tests.kernels.support import assert_close, normal, threads


def mix(a, b):
    return np.clip(0.5 * a - b, -2, 2)


def moved(target, x):
    return 0.5 * target + x, target


def execute(program, captured, *arguments):
    """Each instruction picks square matrices from a pool, and adds to it or writes into it."""
    pool = [captured, *arguments]
    half = len(captured) // 2
    for operation, first, second in program:
        a, b = pool[-1 - first % len(pool)], pool[-1 - second % len(pool)]
        match operation:
            case "formula":
                pool.append(kernels.elementwise(mix, a, b))
            case "product":
                pool.append(kernels.elementwise(mix, kernels.matmul(a, b), a))
            case "sum":
                pool.append(kernels.elementwise(mix, b, kernels.reduce_mean(a, second % 2, True)))
            case "transpose":
                pool.append(a.T)
            case "join":
                pool.append(kernels.concatenate([a[half:], b[:half]]))
            case "rows":
                pool.append(kernels.take_rows(a, np.arange(len(a))[::-1]))
            case "update":
                pool.extend(kernels.update(moved, [a], kernels.copy(b)))
            case "update a part":
                kernels.update(moved, [a[1:]], kernels.copy(b[:-1]))
            case "assign":
                kernels.assign(a[:, :half], kernels.copy(b[:, -half:]))
    return [kernels.copy(x) for x in pool[-2:]]


OPERATIONS = ["formula", "product", "sum", "transpose", "join", "rows"]
OPERATIONS += ["update", "update a part", "assign"]
places = st.integers(0, 5)
programs = st.lists(st.tuples(st.sampled_from(OPERATIONS), places, places), min_size=4, max_size=14)


@settings(max_examples=120)
@given(programs, st.sampled_from([5, 150]), st.sampled_from([1, 2, 8]))
def test_a_traced_chain_of_kernels_equals_the_reference(program, size, count):
    ours, theirs = (list(normal(np.random.default_rng(0), 3, size, size) / 4) for _ in range(2))
    traced = Traced(partial(execute, program, ours[0]))
    with threads(count):
        results = [traced(*ours[1:]) for _ in range(2)]
    with kernels.reference():
        expected = [execute(program, *theirs) for _ in range(2)]
    assert_close((results, ours), (expected, theirs), slack=1e5)


def test_a_function_is_traced_once_for_each_shape_and_reads_parameters_anew():
    weight = Parameter(np.ones(3))
    traced = Traced(lambda x: kernels.elementwise(np.multiply, x, weight.value))
    plan, _ = traced.plan(np.ones(3))
    weight[:] = 2
    assert traced(np.full(3, 4.0)).tolist() == [8, 8, 8]
    assert traced.plan(np.ones((2, 3)))[0] is not plan is traced.plan(np.ones(3))[0]


def test_a_result_is_never_a_view_of_weights_that_will_move():
    weight = np.ones((2, 3))
    result = Traced(lambda: kernels.reshape(weight, (6,)))()
    weight[...] = 5
    assert (result == 1).all()


def test_a_failed_check_stops_later_writes_and_the_next_run_is_sound():
    total = np.zeros(3)

    def gather(table, rows):
        doubled = kernels.elementwise(np.add, table, table)
        kernels.take_rows(table, rows)
        kernels.update(np.add, [total], doubled)

    traced = Traced(gather)
    with pytest.raises(BMLSError, match="row 9"):
        traced(np.ones(3), np.array([9]))
    assert not total.any()
    traced(np.ones(3), np.array([2]))
    assert total.tolist() == [2, 2, 2]


@pytest.mark.parametrize("misuse", [np.asarray, np.fft.fft, bool, float])
def test_reading_a_traced_array_is_refused_rather_than_baked_in(misuse):
    with pytest.raises(TypeError, match="traced"):
        Traced(misuse)(np.ones(1))
