"""`scan` equals a Python loop, in values and in derivatives of any order."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import deeplayer as dl
from deeplayer.compiler.ir.graph import ArrayType
from deeplayer.compiler.ir.tracing import trace_graph
from deeplayer.compiler.passes.dead_code import eliminate_dead_code
from tests.derivatives.differences import assert_close, check_derivatives, draw_like
from tests.derivatives.test_derived import make_derived
from tests.derivatives.test_through_layers import check_weight_gradients
from tests.kernels.support import threads

ARRAYS = draw_like({"xs": np.zeros((4, 2, 3)), "h": np.zeros((2, 3)), "w": np.zeros((3, 3))})


def run_cell(arrays, scan=dl.scan, reverse=False):
    def step(state, x):
        h, old, count = state
        new = np.tanh(h @ np.sin(arrays["w"]) + x * old + arrays["w"][0]) @ arrays["w"].T
        return (new, h, count + 1), {"y": new * count, "x": x}

    state, ys = scan(step, (arrays["h"], np.ones((2, 3)), 0), arrays["xs"], reverse=reverse)
    return state[:2], ys


def loop_in_python(step, state, xs, reverse):
    ys = [None] * len(xs)
    for index in range(len(xs))[:: -1 if reverse else 1]:
        state, ys[index] = step(state, xs[index])
    return state, dl.map_leaves(lambda *parts: np.stack(parts), *ys)


@pytest.mark.parametrize("reverse", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_values_and_first_derivatives(reverse):
    assert_close(run_cell(ARRAYS, reverse=reverse), run_cell(ARRAYS, loop_in_python, reverse))
    check_derivatives(lambda arrays: run_cell(arrays, reverse=reverse), ARRAYS)


@pytest.mark.slow
def test_second_derivatives():
    check_derivatives(run_cell, ARRAYS, order=2, tolerance=1e-5)


@pytest.mark.slow
def test_nested_scans():
    def function(xs):
        def step(total, row):
            total, partial = dl.scan(lambda total, x: (np.sin(total) * x, total), total, row)
            return total, partial.sum()

        return dl.scan(step, 1.0, xs)

    check_derivatives(function, ARRAYS["w"])


def test_the_graph_does_not_grow_with_the_length():
    def count_ops(length):
        def total(xs):
            return dl.scan(lambda h, x: (np.tanh(h + x), h), 0.0, xs)[1].sum()

        types = [ArrayType((length,), np.dtype(float))]
        return len(str(trace_graph(lambda xs: [dl.grad(total)(xs)], types).graph).splitlines())

    assert count_ops(10_000) == count_ops(3)
    total, _ = dl.scan(lambda total, x: (total + x, None), 0, np.ones(10_000))
    assert total == 10_000


def list_scan_outputs(function):
    """For each scan that is left after dead-code elimination, the shapes of its outputs."""
    types = [ArrayType(ARRAYS["xs"].shape, np.dtype(float))]
    graph = eliminate_dead_code(trace_graph(lambda xs: [function(xs)], types).graph)
    return [[x.shape for x in op.outputs] for op in graph.ops if op.primitive.name == "scan"]


def test_unused_state_and_outputs_are_not_computed():
    def function(xs):
        def step(state, x):
            used, indirect, unused = state
            return (used + indirect, indirect * x, unused + x.sum()), np.exp(x)

        return dl.scan(step, (xs[0], xs[1], 0.0), xs)[0][0]

    assert list_scan_outputs(function) == [[(2, 3), (2, 3)]]


def test_a_sigmoid_stacks_one_residual():
    def total(xs):
        return dl.scan(lambda h, x: (1 / (1 + np.exp(x - h)), None), xs[0], xs)[0].sum()

    assert list_scan_outputs(dl.grad(total))[0] == [(2, 3), (4, 2, 3)]


STEP_OPERATIONS = [
    lambda a, b, w: 1 / (1 + np.exp(-a)),
    lambda a, b, w: 1 - a * a,
    lambda a, b, w: a * b,
    lambda a, b, w: np.tanh(a @ w + b @ w.T),
    lambda a, b, w: a * w[0] + 0.5,
    lambda a, b, w: b - (0.3 * a + 1).max(1, keepdims=True),
]
INDICES = st.integers(0, 5)


@pytest.mark.slow
@settings(max_examples=12)
@given(st.lists(st.tuples(INDICES, INDICES, INDICES), min_size=3, max_size=7), INDICES, INDICES)
def test_a_generated_step_has_the_gradient_of_its_python_loop(program, result_index, unused_index):
    def compute_total(scan, arrays):
        def step(state, x):
            pool = [*state, x]
            for operation, first, second in program:
                a, b = (pool[-1 - index % len(pool)] for index in (first, second))
                pool.append(STEP_OPERATIONS[operation](a, b, arrays["w"]))
            return (pool[-1], pool[-2]), pool[-1 - unused_index % len(pool)]

        state, ys = scan(step, (arrays["h"], arrays["h"]), arrays["xs"], reverse=False)
        return np.sin([*state, ys][result_index % 3]).sum()

    actual, expected = (
        dl.grad(partial(compute_total, scan))(ARRAYS) for scan in (dl.scan, loop_in_python)
    )
    assert_close(actual, expected)


@pytest.mark.parametrize(("row_count", "thread_count"), [(45, 1), (45, 2), (45, 7), (301, 3)])
def test_a_weight_gradient_is_the_same_stacked_or_carried(row_count, thread_count):
    arrays = draw_like({"xs": np.zeros((4, row_count, 9)), "w": np.zeros((9, 9))})

    def compute_total(scan, arrays):
        def step(h, x):
            return np.tanh(np.tanh(h @ arrays["w"]) @ arrays["w"] + x @ arrays["w"].T), h

        return scan(step, arrays["xs"][0], arrays["xs"], reverse=False)[0].sum()

    with threads(thread_count):
        actual = dl.grad(partial(compute_total, dl.scan))(arrays)
    assert_close(actual, dl.grad(partial(compute_total, loop_in_python))(arrays))


def test_layers_in_a_step_train_and_draw_afresh():
    def forward(self, words):
        def step(h, word):
            h = self.cell(h + self.words(word)) * self.gain.value
            return h, dl.jvp(self.cell, h, h)[1]

        return dl.scan(step, np.zeros((2, 3)), words)

    cell = dl.Dense(3, 3) >> dl.Dropout(0.3) >> dl.Tanh()
    gain = dl.Parameter((3,), dl.Normal())
    model = dl.to(make_derived(forward, cell=cell, words=dl.Embedding(4, 3), gain=gain), dtype="f8")
    words = np.array([[0, 1], [3, 3], [1, 2]])
    with dl.training():
        check_weight_gradients(model, words)
        dl.seed(0)
        compiled = model(words)
        dl.seed(0)
        with dl.kernels.reference():
            assert_close(compiled, model(words))
    with pytest.raises(ValueError, match="7"):
        model(words + np.array([[0], [4], [0]]))


def test_a_length_and_an_empty_sequence():
    assert_close(dl.scan(lambda x, _: (2 * x, x), 1.0, length=3), (8.0, np.array([1.0, 2, 4])))
    state, ys = dl.scan(lambda h, x: (h + x, h), np.ones(2), np.zeros((0, 2)))
    assert_close((state, ys), (np.ones(2), np.zeros((0, 2))))


@pytest.mark.parametrize(
    ("step", "xs", "message"),
    [
        (lambda h, x: (h + x, None), np.ones((3, 2)), r"state float64\[\] into float64\[2\]"),
        (lambda h, x: h + x, np.ones(3), r"pair \(state, y\)"),
        (lambda h, x: (h, x), (np.ones(3), np.ones(2)), "one first axis"),
    ],
)
def test_errors(step, xs, message):
    with pytest.raises(dl.LayerError, match=message):
        dl.scan(step, 0.0, xs)


def test_a_transform_sees_what_its_function_closes_over():
    data, scale = np.ones((300, 300)), [1.0]
    slope = dl.grad(lambda w: (data @ w).mean() * scale[0] + (w * dl.stop_gradient(w)).sum())
    assert slope(np.ones(300))[0] == pytest.approx(2)
    data *= 2
    scale[0] = 3.0
    assert slope(np.ones(300))[0] == pytest.approx(7)


def test_nested_transforms_keep_their_variables_apart():
    assert dl.grad(lambda x: x * dl.grad(lambda y: x + y)(x))(1.0) == 1
    assert dl.jvp(lambda x: x * dl.jvp(lambda y: x * y, x, 1.0)[1], 3.0, 1.0)[1] == 6
