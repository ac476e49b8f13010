"""These tests run on the stand-in, or on a real GPU if DEEPLAYER_TEST_GPU is set."""

import os
import sys
from pathlib import Path

import pytest

import deeplayer as dl
from deeplayer.backend.threads import discard_plans
from deeplayer.compiler.cuda import choices, cublas, cudnn, executable, products
from deeplayer.compiler.cuda.tunable import Tunable
from tests.cuda import nvrtc
from tests.cuda.standin import arrays, host, module, state
from tests.cuda.standin import cublas as standin_cublas
from tests.cuda.standin import cudnn as standin_cudnn

ON_HARDWARE = bool(os.environ.get("DEEPLAYER_TEST_GPU"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.cuda)


@pytest.fixture(scope="module")
def texts():
    """Whatever a file's tests compile for the stand-in also goes through NVRTC, in one piece."""
    compiled = []
    yield compiled
    if compiled:
        nvrtc.check("\n".join(compiled))


@pytest.fixture(autouse=True)
def cupy(monkeypatch, texts):
    """CuPy or its stand-in."""
    real = arrays.real_cupy()
    monkeypatch.setenv("DEEPLAYER_AUTOTUNE", "0")
    for table in ("_settled", "_provisional"):
        monkeypatch.setattr(choices, table, {})
    if ON_HARDWARE:
        if executable.SEPARATE_TEMPORARIES:  # In CuPy's pool, a sanitizer sees no array's end.
            real.cuda.set_allocator(None)
        return real
    host.seed_thread_order(1)  # Otherwise a test's order of threads depends on the tests before it.
    monkeypatch.setitem(sys.modules, "cupy", module)
    monkeypatch.setitem(sys.modules, "cupyx.scipy.special", module.special)
    monkeypatch.setattr(cublas, "load_library", standin_cublas.library)
    monkeypatch.setattr(cudnn, "load_frontend", lambda: standin_cudnn)
    monkeypatch.setattr(module, "on_compile", [texts.append])
    return module


@pytest.fixture
def standin():
    if ON_HARDWARE:
        pytest.skip("this looks inside the stand-in")
    return module


@pytest.fixture
def counts(standin):
    """What the stand-in has been asked to do."""
    state.counts.clear()
    return state.counts


@pytest.fixture
def separate_temporaries(monkeypatch):
    """So that the sanitizer sees the ends of each, and each starts as NaN."""
    monkeypatch.setattr(executable, "SEPARATE_TEMPORARIES", True)


@pytest.fixture
def prefer(monkeypatch):
    """`prefer(prefix)` makes every product tunable, and puts those candidates first."""
    list_candidates = Tunable.candidates.fget

    def put_first(prefix):
        def sort_candidates(node):
            candidates = list_candidates(node).items()
            return dict(sorted(candidates, key=lambda item: not item[0].startswith(prefix)))

        if prefix == "cudnn" and cudnn.load_frontend() is None:
            pytest.skip("cuDNN's frontend is not installed")
        monkeypatch.setattr(products, "SMALL_PRODUCT", 0)
        monkeypatch.setattr(Tunable, "candidates", property(sort_candidates))
        discard_plans()

    yield put_first
    discard_plans()


@pytest.fixture
def allow():
    """`allow(precision)` holds until the test ends."""

    def set_precision(precision):
        dl.allow_tf32(precision == "tf32")
        dl.allow_bfloat16(precision == "bfloat16")

    yield set_precision
    set_precision("float32")


@pytest.fixture
def executables(monkeypatch):
    """Those that have been built since the test began."""
    built, build = [], executable.Executable.__init__

    def build_and_note(self, *arguments, **options):
        build(self, *arguments, **options)
        built.append(self)

    monkeypatch.setattr(executable.Executable, "__init__", build_and_note)
    return built
