"""The compile cache, lesser processors, the bounds check, forks and Python threads."""

import errno
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import deeplayer as dl
from deeplayer.compiler.cpu.llvm import compiler
from tests.kernels.support import normal, run_python, threads

RELU = "from deeplayer import kernels; print(kernels.relu([-1.0, 2.0]))"


def test_works_with_no_writable_cache(tmp_path):
    (tmp_path / "file").touch()  # Not even the superuser can make a folder inside a file.
    assert run_python(RELU, DEEPLAYER_CACHE_DIR=tmp_path / "file" / "cache") == "[0. 2.]"


@pytest.mark.parametrize("failing", ["os.replace", "hashlib.sha256"])
def test_a_failed_write_to_the_cache_leaves_no_temporary_file(tmp_path, monkeypatch, failing):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(failing, fail)
        assert compiler._write(tmp_path / "routine.o", b"code") == b"code"
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_damaged_cache_is_rebuilt(tmp_path):
    run_python(RELU, DEEPLAYER_CACHE_DIR=tmp_path)
    sound = {path: path.read_bytes() for path in tmp_path.iterdir()}
    first, *others = sound
    first.write_bytes(sound[first][:100])
    assert others
    for path in others:
        path.write_bytes(sound[path][:200] + b"\xcc" * (len(sound[path]) - 200))
    assert run_python(RELU, DEEPLAYER_CACHE_DIR=tmp_path) == "[0. 2.]"
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == sound


@pytest.mark.parametrize("processor", ["generic", "avx2"])
@pytest.mark.slow
def test_a_lesser_processor_gives_the_reference_s_gradients_within_bounds(processor):
    from llvmlite import binding

    if processor == "avx2" and not binding.get_host_cpu_features().get("avx2"):
        pytest.skip("this processor has no AVX2")
    program = """
        import deeplayer as dl, numpy as np
        from tests.kernels.support import agree, normal
        rng = np.random.default_rng(0)
        model = dl.Conv2d(2, 5, 3, padding=1) >> dl.Tanh() >> dl.MaxPool2d(2) >> dl.Flatten()
        model >>= dl.Dense(45, 11)
        x = normal(rng, 9, 2, 7, 7, dtype=np.float32)
        agree(lambda: model.adjustment(x, model.aux_data(x), model(x)))
    """
    run_python(
        program,
        DEEPLAYER_CPU=processor,
        DEEPLAYER_CHECK_BOUNDS=1,
        PYTHONPATH=os.pathsep.join(sys.path),
    )


def test_the_bounds_check_catches_a_planted_overrun():
    program = """
        import numpy as np
        from deeplayer import kernels
        from deeplayer.compiler.ir import allocations, views
        from deeplayer.compiler.traced import Traced

        def stretched(x, extra):
            return views.strided(x, allocations.Layout((len(x) + extra,), (1,), x.dtype))

        memory = np.zeros(64, np.float32)
        for work in (kernels.relu, lambda x: kernels.assign(x, 1.0)):
            for size, extra in [(20, 0), (20, 1), (31, 1)]:
                try:
                    Traced(lambda x: work(stretched(x, extra)))(memory[:size])
                    print("passed")
                except AssertionError:
                    print("caught")
        print(memory[31])
    """
    expected = ["passed", "caught", "caught"] * 2 + ["0.0"]
    assert run_python(program, DEEPLAYER_CHECK_BOUNDS=1).split() == expected


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_predicts_and_trains_while_the_parent_is_busy():
    program = """
        import os, signal, threading, numpy as np, deeplayer as dl
        dl.set_num_threads(2)
        model, x = dl.Dense(256, 256) >> dl.ReLU(), np.ones((256, 256), np.float32)
        model.learn(x, dl.MSE(x))
        expected, done = model(x), threading.Event()

        def keep_busy():
            while not done.is_set():
                model(x)

        threading.Thread(target=keep_busy, daemon=True).start()
        for _ in range(5):
            if not (child := os.fork()):
                signal.alarm(120)
                right = np.array_equal(model(x), expected)
                os._exit(0 if right and model.learn(x, dl.MSE(x)) > dl.MSE(x)(model(x)) else 1)
            print(os.waitpid(child, 0)[1])
        done.set()
    """
    assert run_python(program).split() == ["0"] * 5


def test_four_python_threads_predict_at_once(rng):
    model = dl.Dense(200, 300) >> dl.Tanh() >> dl.Dense(300, 10)
    batches = [normal(rng, 64 + index % 3, 200, dtype=np.float32) for index in range(200)]
    with threads(2):
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(model, batches))
        np.testing.assert_equal(results, [model(x) for x in batches])
