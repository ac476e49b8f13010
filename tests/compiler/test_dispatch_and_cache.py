"""What reaches native code, and how long its plans are kept."""

import array
import sys
import weakref

import numpy as np
import pytest

import deeplayer as dl
from deeplayer import BMLSError, kernels
from deeplayer.compiler import cache
from deeplayer.compiler.ir.tracing import get_trace
from deeplayer.compiler.traced import Traced


class ForeignArray:
    """Like a torch tensor, it is mutable and hashes by identity."""

    def __init__(self, values):
        self.values = np.array(values, np.float16)

    def __array__(self, dtype=None, copy=None):
        return self.values

    def __setitem__(self, index, value):
        self.values[index] = value


@pytest.mark.parametrize("create", [ForeignArray, lambda values: array.array("d", values)])
@pytest.mark.parametrize("nest", [lambda x: x, lambda x: (x,), lambda x: {"x": x}])
def test_a_kernel_reads_a_foreign_array_on_every_call(create, nest):
    @kernels.kernel
    def double(tree):
        return kernels.elementwise(np.multiply, dl.flatten(tree)[0][0], 2.0)

    x = create([1, 2])
    assert double(nest(x)).tolist() == [2, 4]
    x[0] = 5
    assert double(nest(x)).tolist() == [10, 4]


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from 3.14")
def test_a_kernel_may_be_annotated_with_names_that_are_not_imported():
    @kernels.kernel
    def transpose(x: npt.ArrayLike) -> Missing:  # noqa: F821
        return x.T

    assert transpose([[1.0, 2.0]]).tolist() == [[1], [2]]


@pytest.mark.parametrize("is_locked_first", [True, False])
@pytest.mark.parametrize("locked", ["view", "base"])
def test_a_captured_array_is_not_written_while_it_is_read_only(is_locked_first, locked):
    base = np.zeros(6)
    view = base[2:]
    increment = Traced(lambda: kernels.update(np.add, [view.reshape(2, 2)], 1.0))
    count = 0 if is_locked_first else len([increment(), increment()])
    flags = (view if locked == "view" else base).flags
    flags.writeable = False
    with pytest.raises(BMLSError, match="writable"):
        increment()
    assert view.tolist() == [count] * 4
    flags.writeable = True
    increment()
    assert view.tolist() == [count + 1] * 4


def test_a_write_into_a_converted_copy_is_refused_in_a_trace_too():
    halves = np.zeros(3, np.float16)
    with pytest.raises(BMLSError, match="writable"):
        Traced(lambda: kernels.assign(halves, 1.0))()


def add_table(x):
    return kernels.elementwise(np.add, x, get_trace().constant(np.ones(1 << 14))[: len(x)])


def test_all_functions_share_one_budget_of_bytes(monkeypatch):
    monkeypatch.setattr(cache, "BUDGET_BYTES", 1 << 20)
    monkeypatch.setattr(cache, "PLAN_CACHE", cache.PlanCache())
    functions = [Traced(add_table) for _ in range(2)]
    first = weakref.ref(functions[0].plan(np.zeros(1))[0])
    for size in range(2, 12):
        for function in functions:
            assert function(np.zeros(size)).tolist() == [1] * size
            assert 0 < sum(len(each.plans) for each in functions) <= 8  # Each has 128 KiB.
    assert first() is None


def test_plans_larger_than_the_budget_do_not_evict_each_other(monkeypatch):
    monkeypatch.setattr(cache, "BUDGET_BYTES", 1)
    monkeypatch.setattr(cache, "PLAN_CACHE", cache.PlanCache())
    function = Traced(add_table)
    plans = [function.plan(np.zeros(size))[0] for size in (2, 3, 4, 2, 3, 4)]
    assert plans[:3] == plans[3:]


def test_the_cache_keeps_no_plan_of_a_deleted_function():
    function = Traced(add_table)
    plan = weakref.ref(function.plan(np.zeros(2))[0])
    del function
    assert plan() is None
