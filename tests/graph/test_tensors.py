import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import deeplayer as dl
import deeplayer.graph as mn
from tests.kernels.support import assert_close, assert_gradient, generators, normal


def rows_lost(x):
    return np.log(np.exp(x).sum(-1)) - x[[0, 1, 2], [4, 0, 4]]


# A function of tensors, the same of arrays, and the operands' shapes.
CASES = {
    "add": (lambda a, b: a + b + 2, None, [(3, 5), (5,)]),
    "subtract": (lambda a, b: 1 - a - b, None, [(3, 1), (1, 5)]),
    "multiply": (lambda a, b: -a * b * a * np.float64(3), None, [(3, 5), ()]),
    "divide": (lambda a, b: a / (b * b + 1) + 2 / (a * a + 1), None, [(3, 5), (3, 1)]),
    "index": (lambda a: a.T[[1, 1, 4]].reshape(-1)[2:], None, [(3, 5)]),
    "matrix vector": (mn.dot, np.dot, [(3, 5), (5,)]),
    "vector matrix": (mn.dot, np.dot, [(3,), (3, 5)]),
    "vectors": (mn.dot, np.dot, [(5,), (5,)]),
    "matrices": (lambda a, b: a @ b, None, [(3, 5), (5, 2)]),
    "sum": (lambda a: mn.sum(a, axis=0), lambda a: a.sum(0), [(3, 5)]),
    "sum of all": (mn.sum, np.sum, [(3, 5)]),
    "avg": (lambda a: mn.avg(a, 1), lambda a: a.mean(1), [(2, 3, 5)]),
    "max": (lambda a: mn.max(a, -1), lambda a: a.max(-1), [(3, 5)]),
    "max of a vector": (lambda a: mn.max(a, 0), np.max, [(5,)]),
    "tanh": (mn.tanh, np.tanh, [(3, 5)]),
    "relu": (mn.relu, lambda a: a.clip(0), [(5,)]),
    "sigmoid": (mn.sigmoid, lambda a: 1 / (1 + np.exp(-a)), [()]),
    "softmax": (mn.softmax, lambda a: np.exp(a) / np.exp(a).sum(), [(5,)]),
    "lookup": (lambda a: mn.lookup(a, [2, 0, 2]), lambda a: a[[2, 0, 2]], [(3, 5)]),
    "lookup of a result": (lambda a: mn.lookup(a * a, 1), lambda a: a[1] ** 2, [(3, 5)]),
    "lookup and more": (lambda a: mn.lookup(a, [1]) + a, lambda a: a[1] + a, [(3, 5)]),
    "more and lookup": (lambda a: a * 2 + mn.lookup(a, 1), lambda a: a[1] + 2 * a, [(3, 5)]),
    "log_loss": (lambda a: mn.log_loss(a, 3), lambda a: np.log(np.exp(a).sum()) - a[3], [(5,)]),
    "log_loss of rows": (lambda a: mn.log_loss(a, [4, 0, 4]), rows_lost, [(3, 5)]),
    "concatenate": (lambda *x: mn.concatenate(x, 1), lambda *x: np.hstack(x), [(3, 5), (3, 2)]),
    "stack": (lambda *x: mn.stack(x), lambda *x: np.stack(x), [(5,), (5,)]),
}


@pytest.mark.parametrize("case", CASES)
def test_values_are_numpys_and_gradients_are_true(rng, case):
    function, plain, shapes = CASES[case]
    arrays = [normal(rng, *shape) for shape in shapes]
    copies = [array.copy() for array in arrays]
    assert_close(mn.forward(function(*map(mn.Tensor, arrays))), (plain or function)(*arrays))
    for place, array in enumerate(arrays):

        def transposed(gradient, place=place):
            tensors = [mn.Tensor(array) for array in arrays]
            mn.backward(function(*tensors), gradient)
            return tensors[place].get_dense_grad()

        def varied(x, place=place):
            return (plain or function)(*arrays[:place], x, *arrays[place + 1 :])

        assert_gradient(varied, array, transposed, rng)
    np.testing.assert_equal(arrays, copies)


def test_float32_stays_float32():
    x = mn.astensor(np.ones((3, 2), np.float32))
    loss = mn.log_loss(mn.tanh(mn.avg(mn.dropout(x, 0.5, True), 0)) * 0.5, 1)
    mn.backward(loss)
    assert (loss.shape, loss.data.dtype, x.grad.dtype) == ((), np.float32, np.float32)


@given(st.lists(st.sampled_from(["dense", "rows", "lookup", "read"]), max_size=6), generators)
def test_dense_and_sparse_gradients_add_in_any_order(kinds, rng):
    tensor, total = mn.astensor(np.zeros((4, 2))), np.zeros((4, 2))
    for kind in kinds:
        rows, values = rng.integers(4, size=4), normal(rng, 4, 2)
        if kind == "read":
            assert_close(tensor.get_dense_grad(), total)
            assert (tensor.grad is not None) == total.any()
            if isinstance(tensor.grad, dict):
                assert set(tensor.grad) == set(np.flatnonzero(total.any(axis=1)))
                assert_close(np.array(list(tensor.grad.values())), total[list(tensor.grad)])
            elif total.any():
                assert_close(tensor.grad, total)
            continue
        np.add.at(total, np.arange(4) if kind == "dense" else rows, values)
        if kind == "dense":
            tensor.accumulate_grad(values)
        elif kind == "rows":
            tensor.accumulate_grad_sparse(list(zip(rows, values, strict=True)))
        else:
            mn.backward(mn.lookup(tensor, rows), values)
        values[:] = np.nan
    assert_close(tensor.get_dense_grad(), total)
    assert isinstance(tensor.grad, dict) == ("dense" not in kinds and total.any())


def test_many_lookups_add_up():
    table = mn.astensor(np.zeros((3, 1)))
    for word in range(700):
        mn.reset_computation_graph()
        mn.backward(mn.lookup(table, [word % 2]))
    assert {row: value.item() for row, value in table.grad.items()} == {0: 350, 1: 350}


def test_an_empty_sentence_pools_to_zeros():
    table = mn.astensor(np.ones((3, 2)))
    for pool in (mn.sum, mn.avg, mn.max):
        mn.backward(pooled := pool(mn.lookup(table, []), 0))
        assert (pooled.data.tolist(), table.grad) == ([0, 0], {})


def test_dropout_uses_one_mask_for_both_passes():
    x = mn.astensor(np.ones((50, 30)))
    assert np.array_equal(mn.dropout(x, 0.75, False).data, x.data)
    mn.backward(y := mn.dropout(x, 0.75, True))
    assert np.array_equal(y.data, x.grad)
    assert set(np.unique(y.data)) == {0, 4}
    assert y.data.mean() == pytest.approx(1, abs=0.2)


def test_two_losses_of_one_graph_each_count_once():
    x = mn.astensor(3.0)
    square = x * x
    first, second = square * 2, square * 5
    mn.backward(first)
    mn.backward(second, alpha=-1)
    assert x.grad == 6 * (2 - 5)


def test_one_operation_can_be_run_backward_by_hand():
    x = mn.astensor([0.0, 1.0])
    y = mn.tanh(x)
    y.accumulate_grad([2.0, 3.0])
    y.op.backward()
    assert_close(x.grad, [2, 3] / np.cosh(x.data) ** 2, slack=10)


class Halves(mn.Op):
    def forward(self, x):
        halves = [mn.Tensor(half.copy()) for half in np.split(x.data, 2)]
        self.store_ctx({"x": x}, halves=halves)
        return halves

    def backward(self):
        x, halves = self.get_ctx("x", "halves")
        x.accumulate_grad(np.concatenate([half.get_dense_grad() for half in halves]))


def test_a_users_operation_joins_the_graph_and_a_failed_one_does_not():
    x = mn.astensor([1.0, 2.0])
    with pytest.raises(ValueError, match="equal division"):
        Halves().full_forward(mn.astensor([1.0]))
    left, right = Halves().full_forward(x * 3)
    mn.backward(left * right)
    assert x.grad.tolist() == [18, 9]


@pytest.mark.slow
def test_a_hundred_thousand_operations():
    graph, x = mn.reset_computation_graph(), mn.astensor(1.0)
    y = x
    for _ in range(100_000):
        y = y + x
    mn.backward(y)
    assert (len(graph.ops), x.grad) == (100_000, 100_001)
    mn.reset_computation_graph()


def test_a_reset_frees_the_graph_without_the_garbage_collector():
    gc.disable()
    try:
        middle = dl.Tanh()(Halves().full_forward(mn.astensor([1.0, 2.0]))[0] * 2)
        mn.backward(mn.sum(middle))
        alive = [weakref.ref(op) for op in mn.ComputationGraph.get_cg().ops]
        del middle
        mn.reset_computation_graph()
        assert [op() for op in alive] == [None] * len(alive)
    finally:
        gc.enable()


def test_each_thread_has_its_own_graph():
    together = threading.Barrier(4, timeout=60)

    def slope(power):
        mn.reset_computation_graph()
        y = x = mn.astensor(2.0)
        for step in range(5):
            together.wait()
            y = y * (x if step < power else 1)
        mn.backward(y)
        return x.grad, len(mn.ComputationGraph.get_cg().ops)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(slope, range(4))) == [(1, 5), (4, 5), (12, 5), (32, 5)]


def after_a_reset():
    y = mn.tanh([1.0])
    mn.reset_computation_graph()
    mn.backward(y)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (after_a_reset, "reset"),
        (lambda: mn.lookup(np.ones((3, 2)), [0, -1]), "word -1 .* 0 to 2"),
        (lambda: mn.lookup(np.ones((3, 2)), [3]), "word 3 .* 0 to 2"),
        (lambda: mn.lookup(np.ones((3, 2)), [0.5]), "word 0.5"),
        (lambda: mn.log_loss([1.0, 2.0], 2), "label 2 .* 0 to 1"),
        (lambda: mn.log_loss([1.0, 2.0], [0, 1]), "one tag for each row"),
        (lambda: mn.dot(np.ones((3, 2)), np.ones(3)), r"\(3, 2\) and \(3,\)"),
        (lambda: mn.sum([1.0], 1), "axes"),
        (lambda: mn.dropout([1.0], 1.5, True), "1.5"),
        (lambda: mn.astensor([1.0, 2.0]).accumulate_grad([[1.0], [2.0]]), r"\(2,\).*\(2, 1\)"),
        (lambda: mn.astensor([[1.0]]).accumulate_grad_sparse([(1, [1.0])]), "row 1"),
        (lambda: mn.tanh(dl.Parameter([1.0])), "no gradient"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_tensor_does_not_become_a_plain_array():
    scores = mn.astensor([0.0, 2.0]) * 2
    with pytest.raises(ValueError, match="forward"):
        np.asarray(scores)
    assert np.argmax(scores) == np.argmax(mn.forward(scores)) == np.argmax(mn.asnumpy(scores)) == 1
    assert np.argmax(mn.Parameter([0.0, 2.0])) == 1
