"""Each check that stands in for a GPU catches the fault that it is there for."""

import ctypes
import dataclasses
import re
from pathlib import Path

import numpy as np
import pytest

import deeplayer as dl
from deeplayer import kernels
from deeplayer.compiler.cuda import capture, cublas, executable, kernel, scalar
from deeplayer.compiler.cuda.memory import Bases
from deeplayer.compiler.traced import Traced
from tests.cuda import nvrtc
from tests.cuda.standin.arrays import real_cupy
from tests.cuda.standin.host import Fault
from tests.cuda.support import assert_same, on_device
from tests.kernels.support import normal

X = normal(np.random.default_rng(0), 3, 301, dtype="f4")
SQUARE = normal(np.random.default_rng(0), 50, 50, dtype="f4")


@pytest.fixture(autouse=True)
def _apart(standin, monkeypatch, prefer):
    """Faulty kernels must reach neither other tests nor the file's own NVRTC check."""
    prefer("cublas")
    monkeypatch.setattr(kernel, "_compiled", {})
    monkeypatch.setattr(standin, "on_compile", [])


@pytest.fixture
def plant(standin, monkeypatch):
    """Change the CUDA text on its way to the compiler."""

    def planted(pattern, replacement):
        def module(code, compiled=standin.RawModule):
            assert re.search(pattern, code)
            return compiled(code=re.sub(pattern, replacement, code))

        monkeypatch.setattr(standin, "RawModule", module)

    return planted


def halve():
    assert_same(Traced(lambda x: kernels.elementwise(lambda x: x * 0.5, x))(on_device(X)), X / 2)


def add_up():
    assert_same(Traced(lambda x: kernels.reduce_sum(x, 1))(on_device(X)), X.sum(1))


def multiply(a=SQUARE[:, :47], b=SQUARE[:47, :45]):
    """Until it is replayed."""
    traced, there = Traced(lambda a, b: kernels.tanh(kernels.matmul(a, b))), on_device((a, b))
    for _ in range(4):
        assert_same(traced(*there), np.tanh(a @ b))


def test_with_nothing_planted_all_is_well(standin):
    texts = []
    standin.on_compile.append(texts.append)
    for check in (halve, add_up, multiply):
        check()
    nvrtc.check("\n".join(texts))


def test_nvrtc_finds_a_constant_that_widens(standin, monkeypatch):
    texts, literal = [], scalar.literal

    def widening(number, dtype):
        return "0.9" if number == 0.9 else literal(number, dtype)

    standin.on_compile.append(texts.append)
    monkeypatch.setattr("deeplayer.compiler.cuda.source.literal", widening)
    Traced(lambda x: kernels.elementwise(lambda x: x * 0.9, x))(on_device(X))
    with pytest.raises(AssertionError, match="has float64 instructions"):
        nvrtc.check(texts[0])


def test_nvrtc_finds_what_only_an_older_card_lacks():
    text = 'extern "C" __global__ void k(unsigned* p) { *p = __reduce_add_sync(~0u, *p); }'
    nvrtc.compiled(text, "sm_90")
    with pytest.raises(AssertionError, match="__reduce_add_sync"):
        nvrtc.check(text)


def test_the_sanitizer_finds_one_element_too_many(plant):
    plant(r"\b90[23]\b", lambda match: str(int(match[0]) + 1))
    with pytest.raises(Fault, match="heap-buffer-overflow"):
        halve()


def test_the_sanitizer_finds_an_overrun_of_shared_memory(plant):
    plant(r"shared\[1024\]", "shared[1000]")
    with pytest.raises(Fault, match="global-buffer-overflow"):
        add_up()


def test_nan_shows_an_element_that_is_not_written(plant):
    plant(" < 903", " < 902")
    with pytest.raises(AssertionError, match="nan"):
        halve()


def test_shuffling_shows_a_missing_barrier(plant):
    plant(r"__syncthreads\(\);", "")
    with pytest.raises(AssertionError, match="Not equal"):
        [add_up() for _ in range(10)]  # Some orders of the warps hide the race.


def test_a_shuffle_that_some_threads_skip_is_found(plant):
    plant("__shfl_xor_sync", "threadIdx.x == 7 ? 0 : __shfl_xor_sync")
    with pytest.raises(Fault, match="one barrier or shuffle"):
        add_up()


def test_a_barrier_that_some_threads_skip_is_found(plant):
    plant(r"__syncthreads\(\);", "if (threadIdx.x < 200) __syncthreads();")
    with pytest.raises(Fault, match="one barrier"):
        add_up()


@pytest.mark.parametrize(
    ("method", "faulty", "message"),
    [
        ("setting", lambda *_: 0.5, "type float got builtins.float"),
        ("setting", lambda *_: np.float64(0.5), "type float got numpy.float64"),
        ("array", lambda *_: X, r"float\* got numpy.ndarray"),
        ("array", lambda *_: on_device(X.astype(float)), "ndarray float64"),
        ("array", lambda *_: on_device(X.T), "must be dense"),
    ],
)
def test_arguments_are_checked_against_the_signature(monkeypatch, method, faulty, message):
    monkeypatch.setattr(Bases, method, faulty)
    with pytest.raises(Fault, match=message):
        Traced(lambda x: kernels.elementwise(np.multiply, x, 0.5))(on_device(X))


def test_a_missing_argument_is_found(plant):
    plant(r"p1\) \{", "p1, int more) {")
    with pytest.raises(Fault, match="has 3 parameters, got 2"):
        halve()


def test_cublas_refuses_a_row_major_leading_dimension(monkeypatch):
    monkeypatch.setattr(cublas, "get_pitch", lambda x: x.shape[-1] - 1)
    with pytest.raises(Fault, match="leading dimension"):
        multiply()


def test_cublas_is_column_major(monkeypatch):
    call = cublas.Cublas.call

    def swap_operands(self, name, *given):
        swapped = (*given[:6], *given[10:14], *given[6:10], *given[14:])
        call(self, name, *swapped)

    monkeypatch.setattr(cublas.Cublas, "call", swap_operands)
    with pytest.raises(AssertionError, match="Not equal"):
        multiply(SQUARE, SQUARE[::-1].copy())


@pytest.mark.parametrize(
    ("forgotten", "message"),
    [("cublasSetStream_v2", "another stream"), ("cublasSetWorkspace_v2", "a workspace")],
)
def test_cublas_must_follow_the_capture(monkeypatch, forgotten, message):
    kernels.matmul(*on_device((SQUARE, SQUARE)))
    monkeypatch.setitem(cublas.get_cublas()._functions, forgotten, lambda *_: 0)
    with pytest.raises(Fault, match=message):
        multiply()


def multiply_on_two_branches():
    def compute(a, b):
        slow = kernels.matmul(kernels.tanh(b), a)
        for _ in range(2):
            a = kernels.tanh(kernels.matmul(a, b))
        return kernels.add(a, slow)

    traced, there = Traced(compute), on_device((SQUARE, SQUARE.T))
    for _ in range(4):
        assert_same(traced(*there), compute(SQUARE, SQUARE.T), slack=1e3)


def test_a_branch_that_is_joined_too_late_is_found(monkeypatch):
    multiply_on_two_branches()
    launch_step = capture._launch_step

    def join_at_the_end(plan, *arguments):
        late = [dataclasses.replace(timing, deadline=99) for timing in plan.schedule]
        launch_step(plan._replace(schedule=late), *arguments)

    monkeypatch.setattr(capture, "_launch_step", join_at_the_end)
    with pytest.raises(AssertionError, match="Not equal"):
        multiply_on_two_branches()


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda cupy, x: cupy.empty(3), "allocation during a capture"),
        (lambda cupy, x: float(x), "a read by the host during a capture"),
        (lambda cupy, x: x.set(np.ones(())), "a copy from the host during a capture"),
    ],
)
def test_a_capture_refuses_allocation_and_the_host(cupy, monkeypatch, action, message):
    launch, x = kernel.Kernel.__call__, cupy.zeros(())
    monkeypatch.setattr(kernel.Kernel, "__call__", lambda *a: (action(cupy, x), launch(*a)))
    with pytest.raises(Fault, match=message):
        multiply()


class Forgetful(dict):
    """Keeps one graph, whatever the addresses and numbers that it was captured with."""

    def get(self, _):
        return super().get(0)

    def __getitem__(self, _):
        return super().__getitem__(0)

    def __contains__(self, _):
        return super().__contains__(0)

    def __setitem__(self, _, graph):
        super().__setitem__(0, graph)


@pytest.fixture
def one_graph(monkeypatch):
    build = executable.Executable.__init__

    def forgetful(self, *arguments, **options):
        build(self, *arguments, **options)
        self._graphs = Forgetful()

    monkeypatch.setattr(executable.Executable, "__init__", forgetful)


@pytest.mark.usefixtures("one_graph")
def test_a_graph_freezes_its_numbers():
    total = on_device(np.zeros((), np.float32))

    def add_number(total, x, by):
        kernels.update(lambda t, s, by: t + by + 0 * s, [total], kernels.matmul(x, x.T)[0, 0], by)

    traced, x = Traced(add_number), on_device(X)
    for by in (1.0, 1.0, 100.0):
        traced(total, x, np.array(by))
    assert float(total) == 3  # And not 102.


@pytest.mark.usefixtures("one_graph")
def test_a_graph_freezes_its_pointers_and_keeps_no_array_alive(monkeypatch):
    monkeypatch.setattr("deeplayer.compiler.cuda.groups._MOST_CHAINS", 0)
    traced, x = Traced(lambda x: kernels.softmax(x)), on_device(X.astype(np.int8))
    for _ in range(2):
        traced(x)
    other, x = on_device(X.astype(np.int8)), None
    with pytest.raises(Fault, match="not inside a live allocation"):
        traced(other)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x + X,
        lambda x: np.where(X > 0, x, 0),
        lambda x: x.__setitem__(..., X),
        lambda x: np.asarray(x),
        lambda x: x.take(x[0].astype(int), mode="clip"),
        lambda x: np.add.reduce(x, initial=0),
        lambda x: np.sum(x, where=True),
    ],
)
def test_numpy_operands_and_options_that_cupy_lacks_are_refused(call):
    with pytest.raises(TypeError):
        call(dl.to_device(X, "cuda"))


def test_our_prototypes_and_constants_are_those_that_nvmath_declares():
    declared = (Path(real_cupy().__file__).parents[1] / "nvmath/bindings/cycublas.pxd").read_text()
    sizes = {"int": ctypes.c_int, "long long int": ctypes.c_longlong, "size_t": ctypes.c_size_t}
    enums = "cublasOperation_t cublasMath_t cudaDataType cublasComputeType_t cublasGemmAlgo_t"
    sizes |= dict.fromkeys(enums.split(), ctypes.c_int)
    sizes |= {"cublasHandle_t": ctypes.c_void_p, "cudaStream_t": ctypes.c_void_p}
    for name, ours in cublas.SIGNATURES.items():
        listed = re.search(rf"cublasStatus_t {name.removesuffix('_v2')}\((.*?)\)", declared)[1]
        types = [parameter.rpartition(" ")[0] for parameter in listed.split(", ")]
        assert list(ours) == [ctypes.c_void_p if "*" in kind else sizes[kind] for kind in types]
    constants = {"OP_N": cublas.PLAIN, "OP_T": cublas.TRANSPOSED}
    constants["MATH_DISALLOW_REDUCED_PRECISION_REDUCTION"] = cublas.FULL_PRECISION_SUMS
    constants["GEMM_DEFAULT"] = f"-({-cublas.DEFAULT_ALGORITHM})"
    for precision, name in {"float64": "64F", "float32": "32F", "tf32": "32F_FAST_TF32"}.items():
        constants[f"COMPUTE_{name}"] = cublas.TYPES[precision][1]
    assert all(f'"CUBLAS_{name}" = {value}\n' in declared for name, value in constants.items())
    from cuda.bindings.runtime import cudaDataType

    for precision, name in {"float64": "64F", "float32": "32F", "bfloat16": "16BF"}.items():
        assert cublas.TYPES[precision][0] == getattr(cudaDataType, f"CUDA_R_{name}")
