"""Each pass does its rewrite, and no sequence of them changes a result."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deeplayer import kernels
from deeplayer.compiler.ir.formula import trace_formula
from deeplayer.compiler.ir.graph import ArrayType
from deeplayer.compiler.ir.primitive import primitive
from deeplayer.compiler.ir.recording import is_tracing
from deeplayer.compiler.ir.tracing import get_trace
from deeplayer.compiler.passes.pipeline import run_passes
from deeplayer.compiler.plan import trace
from deeplayer.compiler.traced import Traced
from tests.kernels.support import assert_close, normal, threads

X = np.arange(6.0).reshape(2, 3)


def list_primitives(function, *arrays):
    return [op.primitive.name for op in run_passes(trace(function, arrays)[0].graph).ops]


def apply_fusible(formula, *operands, dtype=None):
    function = trace_formula(formula, [x.dtype for x in operands], np.dtype(float))
    return kernels.elementwise(function, *operands, dtype=dtype)


def take_snapshot(x):
    return get_trace().wrap(x.value) if is_tracing() else x.copy()


def test_dead_ops_go_but_writes_and_checks_stay():
    def function(x, rows):
        kernels.matmul(x, x.T)
        kernels.assign(kernels.copy(x), x)
        kernels.take_rows(x, rows)
        kernels.update(np.negative, [x])

    names = list_primitives(function, X, np.array([0]))
    assert [name for name in names if name != "reshape"] == ["reduce", "stop_if", "update"]


def test_equal_ops_are_computed_once_even_from_different_python_functions():
    def function(x):
        first, second = (kernels.elementwise(lambda x: np.exp(x) * 2, x) for _ in range(2))
        return kernels.matmul(first, second.T)

    assert list_primitives(function, X) == ["evaluate", "transpose", "product"]


def test_equal_ops_stay_apart_across_a_write_and_as_outputs():
    def function(x):
        before, written = kernels.tanh(x), kernels.tanh(x)
        kernels.assign(written[0], 0.0)
        twin = kernels.tanh(x)
        kernels.update(np.negative, [x])
        return before, twin, written, kernels.tanh(x)

    before, twin, written, after = Traced(function)(X.copy())
    assert not np.shares_memory(before, twin)
    assert_close((before, twin, written, after), [np.tanh(x) for x in (X, X, X * [[0], [1]], -X)])


def test_an_old_version_is_copied_only_if_it_is_read_after_the_write():
    def function(x, reads_old):
        old = take_snapshot(x[0])
        kernels.update(np.negative, [x.T])
        return kernels.tanh(old if reads_old else x[0])

    assert "copy" not in list_primitives(function, X, False)
    x = X.copy()
    assert_close((Traced(function)(x, True), x), (np.tanh(X[0]), -X))


def test_a_chain_is_fused_into_a_reduction_and_a_shared_result_is_an_output():
    def function(x):
        shared = apply_fusible(np.tanh, x)
        scaled = apply_fusible(np.multiply, shared, apply_fusible(np.sin, x))
        positive = apply_fusible(lambda x: x > 0.9, shared, dtype=bool)
        return scaled, kernels.reduce_sum(apply_fusible(np.multiply, positive, x), 1, True)

    assert list_primitives(function, X) == ["evaluate", "reduce"]
    expected = np.tanh(X) * np.sin(X), ((np.tanh(X) > 0.9) * X).sum(1, keepdims=True)
    assert_close(Traced(function)(X), expected)


@pytest.mark.parametrize(
    ("formula", "reduction", "is_stored"),
    [
        (np.subtract, np.sum, False),
        (np.hypot, np.sum, True),
        (np.subtract, np.max, True),
    ],
)
def test_a_cheap_result_is_recomputed_unless_its_extreme_is_taken(formula, reduction, is_stored):
    def function(x, row):
        shared = apply_fusible(formula, x, row)
        return reduction(shared, 0, keepdims=True), np.sum(shared, 1, keepdims=True)

    assert ("evaluate" in list_primitives(function, X, X[0])) == is_stored
    with kernels.reference():
        expected = function(X, X[0])
    assert_close(Traced(function)(X, X[0]), expected)


def test_work_on_constants_is_done_once_but_not_work_on_captured_arrays():
    def function(x, capture):
        table = getattr(get_trace(), capture)(X)
        return kernels.matmul(kernels.matmul(table, table.T), x)

    assert list_primitives(function, X, "constant") == ["product"]
    assert list_primitives(function, X, "capture").count("product") == 2
    assert_close(Traced(function)(X, "constant"), X @ X.T @ X)


def test_a_write_to_a_folded_array_stays_after_its_earlier_reader():
    def function(x):
        table = get_trace().capture(X) * 2
        first = kernels.matmul(x, table.T)
        table[0] += 1
        return kernels.matmul(first, table)

    changed = 2 * X + (np.arange(len(X)) == 0)[:, None]
    assert_close(Traced(function, constant=True)(X), X @ (2 * X).T @ changed.astype(X.dtype))


@primitive(lambda x: ArrayType(x.shape[::-1], x.dtype), ["x"], expansion=lambda x: x.T)
def flip_axes(x):
    return x.T.copy()


def test_a_composite_needs_no_lowering_and_its_result_is_its_own():
    def function(x):
        result = flip_axes(x)
        kernels.update(np.negative, [result])
        return result

    x = X.copy()
    assert_close((Traced(function)(x), x), (-X.T, X))


def test_the_debug_variable_prints_the_graph_after_each_pass(monkeypatch, capsys):
    monkeypatch.setenv("DEEPLAYER_DEBUG", "graph")
    Traced(lambda x: [kernels.matmul(x, x.T), kernels.elementwise(np.exp, x)][1])(X)
    traced, *_, last = capsys.readouterr().err.split("# after ")
    assert "float64[2, 2] = product(%0, %1" in traced
    assert "product" not in last
    assert "%1: float64[2, 3] = evaluate(%0, formula={exp(r0,); return r1}" in last


@pytest.mark.parametrize("read", [lambda x: x, take_snapshot])
def test_a_write_reads_an_overlapping_operand_as_it_was(read):
    def function(x):
        kernels.assign(x[1:], read(x)[:-1])
        kernels.update(np.add, [x[1:]], read(x)[:-1])

    x, expected = np.arange(99.0), np.arange(99.0)
    Traced(function)(x)
    expected[1:] = expected[:-1]
    expected[1:] += expected[:-1]
    assert x.tolist() == expected.tolist()


def test_writing_through_a_broadcast_is_refused():
    with pytest.raises(ValueError, match="read-only"):
        Traced(lambda x: kernels.assign(x[0].broadcast_to((2, 3)), 1.0))(X.copy())


def execute(program, captured, argument):
    """Each instruction picks square matrices from a pool, and adds to it or writes into it."""
    pool = [kernels.reshape(captured, captured.shape), argument]
    for operation, first, second in program:
        a, b = pool[-1 - first % len(pool)], pool[-1 - second % len(pool)]
        match operation:
            case "subtract":
                pool.append(apply_fusible(np.subtract, a, b))
            case "select":
                pool.append(apply_fusible(lambda a, b: np.maximum(a, 0.5 * b), a, b))
            case "scale":
                pool.append(apply_fusible(lambda a: 0.5 * a, a))
            case "center":
                pool.append(apply_fusible(np.subtract, b, kernels.reduce_mean(a, 0, True)))
            case "transpose":
                pool.append(a.T)
            case "snapshot":
                pool.append(take_snapshot(a))
            case "update":
                kernels.update(np.add, [a], kernels.copy(b))
            case "shift":
                kernels.assign(a[1:], take_snapshot(a)[:-1])
    return [kernels.copy(x) for x in pool[-3:]]


OPERATIONS = ["subtract", "select", "scale", "center", "transpose", "snapshot", "update", "shift"]
INSTRUCTIONS = st.tuples(st.sampled_from(OPERATIONS), st.integers(0, 3), st.integers(0, 3))


@settings(max_examples=40)
@given(st.lists(INSTRUCTIONS, min_size=5, max_size=14), st.integers(1, 64))
def test_the_passes_preserve_what_a_program_computes_and_writes(program, thread_count):
    ours, theirs = (list(normal(np.random.default_rng(0), 2, 5, 5)) for _ in range(2))
    with threads(thread_count):
        results = Traced(partial(execute, program, ours[0]))(ours[1])
    with kernels.reference():
        expected = execute(program, *theirs)
    assert_close((results, ours), (expected, theirs), slack=1e3)
