import contextlib
import tracemalloc

import numpy as np
import pytest

import deeplayer as dl
from deeplayer import kernels
from tests.kernels.support import assert_close, normal

RULES = [dl.SGD, dl.Momentum, dl.Adagrad, dl.RMSProp, dl.Adam, dl.AdamW, dl.AdaptiveStep]
OPTIONS = {"weight_decay": 0.1, "clip_norm": 2.0, "accumulate": 2, "schedule": dl.WarmUp(3)}
each_path = pytest.mark.parametrize("path", [contextlib.nullcontext, kernels.reference])


def table(height=6, width=5):
    dl.seed(0)
    return dl.to(dl.Embedding(height, width), dtype=np.float64)


def after(rule, gradients, **options):
    layer = table()
    optimizer = rule(layer, lr=0.1, **options)
    for gradient in gradients:
        optimizer.step({"weight": gradient})
    return layer.weight.value


@each_path
@pytest.mark.parametrize("options", [{}, OPTIONS], ids=["plain", "options"])
@pytest.mark.parametrize("rule", RULES)
def test_touched_rows_follow_the_dense_formula_and_the_others_stay(rng, path, rule, options):
    # With accumulation, each update sees the same rows, and no one step has them all.
    batches = [[4, 1, 4], [3, 1]] if options else [[4, 1, 3, 4]] * 2
    gradients = [dl.SparseRows(rows, normal(rng, len(rows), 5), 6) for rows in batches * 3]
    with path():
        sparse = after(rule, gradients, **options)
        dense = after(rule, [gradient.dense() for gradient in gradients], **options)
    assert_close(sparse[[1, 3, 4]], dense[[1, 3, 4]])
    assert np.array_equal(sparse[[0, 2, 5]], table().weight.value[[0, 2, 5]])


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("rule", RULES[1:])
def test_a_row_rests_once_its_word_is_gone(rng, rule, accumulate):
    first, second = ([dl.SparseRows([row], normal(rng, 1, 5), 6)] * accumulate for row in (1, 2))
    options = {"weight_decay": 0.1, "accumulate": accumulate}
    assert np.array_equal(
        after(rule, first + second, **options)[1], after(rule, first, **options)[1]
    )


@pytest.mark.parametrize("kinds", ["sds", "dss", "ssd", "sdssss"])
def test_sparse_and_dense_gradients_accumulate_together(rng, kinds):
    sparse = [dl.SparseRows(rng.integers(6, size=2), normal(rng, 2, 5), 6) for _ in kinds]
    dense = [gradient.dense() for gradient in sparse]
    mixed = [s if kind == "s" else d for kind, s, d in zip(kinds, sparse, dense, strict=True)]
    assert_close(after(dl.SGD, mixed, accumulate=3), after(dl.SGD, dense, accumulate=3))


@each_path
def test_adam_puts_epsilon_where_the_dense_one_does(path):
    layer = dl.Embedding(2, 1, initializer=dl.Constant(0))
    with path():
        dl.Adam(layer, lr=1, eps=1e-8).step({"weight": dl.SparseRows([1], [[1e-8]], 2)})
    assert layer.weight.value.ravel() == pytest.approx([0, -0.5])


@pytest.mark.parametrize("tie", ["layer", "parameter", "dense"])
def test_tied_embeddings_add_up_and_step_once(rng, tie):
    first, second = table(), dl.Dense(5, 6, bias=False) if tie == "dense" else table()
    second.weight = first.weight
    model = dl.Branches(first, first if tie == "layer" else second)
    a, b = (dl.SparseRows(rows, normal(rng, 2, 5), 6) for rows in ([0, 3], [3, 5]))
    dl.Adam(model, lr=0.1).step(({"weight": a}, {"weight": b.dense() if tie == "dense" else b}))
    assert_close(first.weight.value, after(dl.Adam, [a.dense() + b.dense()]))


def test_a_users_layer_gets_sparse_changes():
    class Table(dl.Embedding):
        def move(self, adjustment):
            self.seen = adjustment["weight"]

    layer = Table(100, 1)
    dl.SGD(layer, lr=0.5).step({"weight": dl.SparseRows([7], [[4.0]], 100)})
    assert (layer.seen.rows.tolist(), layer.seen.values.tolist()) == ([7], [[-2]])


def test_a_step_makes_nothing_as_large_as_the_vocabulary():
    layer = dl.Embedding(400_000, 8, initializer=dl.Constant(0))
    optimizer = dl.AdamW(layer, clip_norm=1.0)
    optimizer.step({"weight": dl.SparseRows([5], np.ones((1, 8)), 400_000)})
    tracemalloc.start()
    optimizer.step({"weight": dl.SparseRows(range(100), np.ones((100, 8)), 400_000)})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < layer.weight.value.nbytes / 10


def test_rows_of_another_table_are_refused_and_change_nothing():
    layer = table()
    optimizer = dl.Adam(layer)
    with pytest.raises(ValueError, match=r"Embedding.*\(6, 5\).*\(7, 5\)"):
        optimizer.step({"weight": dl.SparseRows([6], np.ones((1, 5)), 7)})
    assert optimizer.state == {}
