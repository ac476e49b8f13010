"""Threads, streams, the arena's lifetime, and other libraries' arrays."""

import contextlib
import threading

import numpy as np
import pytest

import deeplayer as dl
from deeplayer import kernels
from deeplayer.backend.devices import on_gpu
from deeplayer.compiler.cuda import cublas, cudnn, kernel
from deeplayer.compiler.cuda.gpu import gpu
from deeplayer.compiler.traced import Traced
from tests.cuda.standin import state
from tests.cuda.support import assert_same, on_device
from tests.kernels.support import normal

A = normal(np.random.default_rng(0), 30, 30)


@pytest.fixture(autouse=True)
def _use_the_arena(prefer, cupy):
    prefer("cublas")
    yield
    cupy.cuda.runtime.deviceSynchronize()


def square(a):
    return kernels.tanh(kernels.matmul(a, a))


def run_threads(*functions):
    errors = []

    def run_function(function):
        try:
            function()
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=run_function, args=(each,)) for each in functions]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert not errors


@pytest.mark.parametrize("stream", ["null", "ptds"])
def test_threads_get_their_own_results(cupy, stream):
    traced, results = Traced(square), {}
    parts = on_device([A * index for index in range(4)])
    traced(parts[0])
    cupy.cuda.runtime.deviceSynchronize()

    def compute(index):
        with getattr(cupy.cuda.Stream, stream):
            results[index] = [traced(parts[index]) for _ in range(5)]

    run_threads(*(lambda index=index: compute(index) for index in range(4)))
    cupy.cuda.runtime.deviceSynchronize()
    for index in range(4):
        assert_same(results[index], [square(A * index)] * 5, slack=100)


def test_an_outgrown_arena_is_not_handed_out_while_work_on_it_is_pending(cupy):
    small = on_device(A)
    traced = Traced(square)
    traced(small)
    size = gpu().get_arena(0).size
    with cupy.cuda.Stream(non_blocking=True):
        result = traced(small)
        gpu().get_arena(size + 1)
    filled = cupy.ones(size, np.uint8)
    cupy.cuda.runtime.deviceSynchronize()
    assert filled.all()
    assert_same(result, square(A), slack=100)


def test_the_arena_is_released_with_the_model(cupy):
    def get_used_bytes():
        return cupy.get_default_memory_pool().used_bytes()

    x = on_device(np.ones((2000, 3), np.float32))
    small = Traced(square)
    small(on_device(A))
    before = get_used_bytes()
    model = dl.to(dl.Dense(3, 1500, bias=False) >> dl.Dense(1500, 1), device="cuda")
    model(x)
    assert get_used_bytes() > before + 2000 * 1500 * 2
    del model
    assert get_used_bytes() <= before
    assert_same(small(on_device(A)), square(A), slack=100)


def test_a_capture_that_another_thread_invalidates_is_run_without_a_graph(cupy, monkeypatch):
    traced, there, launch = Traced(square), on_device(A), kernel.Kernel.__call__

    def synchronize_device():
        with contextlib.suppress(RuntimeError):  # The driver refuses it during a capture.
            cupy.cuda.runtime.deviceSynchronize()

    def launch_after_synchronizing(*arguments):
        run_threads(synchronize_device)
        launch(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(kernel.Kernel, "__call__", launch_after_synchronizing)
        for _ in range(4):
            assert_same(traced(there), square(A), slack=100)
    graphs = traced.plan(there)[0]._program.executable._graphs.values()
    assert not any(graph.get(1) for graph in graphs)
    for _ in range(4):
        assert_same(traced(there), square(A), slack=100)
    assert any(graph.get(1) for graph in graphs)


@pytest.mark.parametrize(
    "create",
    [
        lambda: cublas.get_cublas.__wrapped__(),
        lambda: cudnn._get_handle.__wrapped__(),
        lambda: kernels.elementwise(lambda x: x * 0.12345, on_device(A)),
    ],
)
def test_handles_and_modules_take_the_pools_free_blocks(standin, create):
    state.pool_is_full.set()
    assert create() is not None
    assert not state.pool_is_full.is_set()


class Foreign:
    """Another library's array, which only has DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return (2 if on_gpu(self.array) else 1), 0

    def __dlpack__(self, **options):
        export = getattr(type(self.array), "__dlpack__", None)
        return self.array if export is None else export(self.array, **options)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("can't convert a tensor on the GPU")


@pytest.mark.parametrize(("source", "target"), [("cpu", "cuda"), ("cuda", "cuda"), ("cuda", "cpu")])
def test_another_librarys_array_is_moved_through_dlpack(source, target):
    [moved] = dl.to_device([Foreign(dl.to_device(A, source))], target)
    assert on_gpu(moved) == (target == "cuda")
    np.testing.assert_array_equal(dl.to_device(moved, "cpu"), A)


def test_another_librarys_array_that_cannot_be_used_is_named():
    with pytest.raises(dl.DeviceError, match="Foreign cannot be taken through DLPack"):
        dl.to_device(Foreign(np.array(["text"])), "cuda")
    with pytest.raises(dl.DeviceError, match=r"Foreign on the GPU.*dl\.to_device"):
        kernels.relu(Foreign(on_device(A)))
