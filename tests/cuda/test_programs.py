"""Fusion, replay, checks, and what is refused."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import deeplayer as dl
from deeplayer import kernels
from deeplayer.backend.devices import on_gpu, to_host
from deeplayer.compiler.cuda import chains
from deeplayer.compiler.traced import Traced
from tests.cuda.standin import state
from tests.cuda.support import Gain, assert_same, on_device
from tests.kernels.support import assert_close, normal


def test_a_chain_of_formulas_is_one_launch_and_takes_no_memory(counts, rng):
    traced = Traced(lambda x: kernels.relu(kernels.tanh(kernels.reduce_sum(x, 1))))
    plan, values = traced.plan(on_device(normal(rng, 70, 9)))
    plan.run(values)
    assert (counts["launch"], counts["wait"], plan._program.executable.layout.arena_size) == (
        1,
        0,
        0,
    )


def test_all_parameters_are_updated_in_one_launch(standin, executables):
    model = dl.Chain([dl.Dense(40, 40) >> dl.Tanh() for _ in range(5)])
    dl.to(model, device="cuda")
    optimizer, x = dl.Adam(model), on_device(np.ones((50, 40), np.float32))
    dl.fit(model, x, x, loss=dl.MSE, optimizer=optimizer, epochs=1, batch_size=50, progress=False)
    last = max(executables, key=lambda executable: len(executable.launches)).launches[-1]
    written = {id(slot.symbol.buffer.captured) for slot in last.slots if slot.written}
    moments = [kept[name] for kept in optimizer.state.values() for name in kept if name != "born"]
    assert len(moments) == 20
    assert {id(array) for array in [*dl.parameters(model).values(), *moments]} <= written


def test_a_launch_is_cut_before_it_has_too_many_parameters(counts):
    arrays = on_device([np.full(2, float(n)) for n in range(chains.MOST_PARAMETERS // 2 + 9)])
    results = Traced(lambda arrays: [kernels.copy(x) for x in arrays])(arrays)
    assert counts["launch"] == 2
    assert_same(results, to_host(arrays))


def test_results_outlive_later_calls_and_graphs_follow_their_arguments(rng):
    model = dl.Dense(50, 60) >> dl.Tanh() >> dl.Dense(60, 70)
    inputs = [normal(rng, 30, 50, dtype="f4") for _ in range(3)] * 4
    expected = [model(x) for x in inputs]
    dl.to(model, device="cuda")
    assert_same([model(on_device(x)) for x in inputs], expected)
    for x, y in zip(inputs, expected, strict=True):  # Now the pool repeats its addresses.
        assert_same(model(on_device(x)), y)
    model[2].bias.value += 1
    assert_same(model(on_device(inputs[0])), expected[0] + 1)


def test_memory_is_flat_over_many_steps(standin, counts, prefer):
    prefer("cublas")
    model = dl.to(dl.Dense(4, 3), device="cuda")
    step, sizes = dl.TrainingStep(model, dl.MSE, dl.Adam(model)), []
    for _ in range(40):
        step(*on_device((np.ones((2, 4)), np.ones((2, 3)))))
        sizes.append(state.used_bytes())
    assert max(sizes[5:]) <= sizes[4]
    assert counts["capture"] <= 4 < 30 < counts["graph"]


def test_a_failed_check_names_its_value_stops_later_writes_and_is_then_forgotten(cupy):
    before, after = cupy.zeros(3), cupy.zeros(3)

    def program(table, rows):
        kernels.update(np.add, [before], 1)
        kernels.take_rows(table, rows[0])
        kernels.take_rows(table, rows[1])
        kernels.update(np.add, [after], 1)

    traced, rows = Traced(program), cupy.zeros((2, 1), np.int64)
    for first, second, message in [(0, 0, ""), (9, 8, "row 9"), (0, 7, "row 7"), (1, 2, "")] * 2:
        rows.set(np.array([[first], [second]]))
        if message:
            with pytest.raises(dl.BMLSError, match=message):
                traced(cupy.ones(3), rows)
        else:
            traced(cupy.ones(3), rows)
    assert (before.tolist(), after.tolist()) == ([8] * 3, [4] * 3)


@pytest.mark.parametrize("word", [-1, 9, 2**40])
def test_a_bad_word_reads_nothing_outside_the_table(word):
    model = dl.to(dl.Embedding(9, 3) >> dl.SequencePool("sum"), device="cuda")
    words = dl.to_device(dl.Ragged.from_lists([[1, word]]), "cuda")
    before = np.array(model[0].weight)
    with pytest.raises(dl.BMLSError, match="is not a whole number from 0 to 8"):
        model.learn(words, dl.MSE(on_device(np.ones((1, 3), np.float32))))
    np.testing.assert_array_equal(model[0].weight, before)


def test_arrays_on_two_devices_are_refused_with_the_cure():
    x = np.ones((2, 3), np.float32)
    there, on_cpu = on_device(x), dl.Dense(3, 3) >> dl.ReLU()
    moved = dl.to(dl.Dense(3, 3) >> dl.ReLU(), device="cuda")
    kernels.add(there, x.tolist())
    for call in (
        lambda: moved(x),
        lambda: moved[0](x),
        lambda: on_cpu(there),
        lambda: on_cpu[0](there),
        lambda: (moved >> on_cpu)(there),
        lambda: kernels.add(there, np.ones((2, 3))),
        lambda: kernels.relu(there, out=x),
        lambda: kernels.reduce_sum(there, out=np.zeros((), np.float32)),
        lambda: dl.MSE(x)(there),
        lambda: dl.fit(
            on_cpu, there, there, loss=dl.MSE, optimizer=dl.SGD(on_cpu), epochs=1, batch_size=1
        ),
    ):
        with pytest.raises(dl.DeviceError, match=r"dl\.to_device\(x"):
            call()


def test_an_out_that_overlaps_repeats_or_runs_backwards_is_refused(cupy):
    memory = cupy.arange(8.0)
    for out in (memory[1:5], cupy.broadcast_to(memory[7], (4,)), memory[:3:-1]):
        with pytest.raises(dl.BMLSError, match=r"overlaps|cannot write"):
            kernels.relu(memory[:4], out=out)
    kernels.elementwise(np.negative, memory[::2], out=memory[1::2])
    assert memory.tolist() == [0, 0, 2, -2, 4, -4, 6, -6]


def test_an_unknown_device_or_dtype_moves_nothing():
    model = dl.Dense(2, 2)
    with pytest.raises(dl.DeviceError, match="CUDA_VISIBLE_DEVICES"):
        dl.to(model, device="cuda:1")
    with pytest.raises(ValueError, match="float32 or float64"):
        dl.to(model, device="cuda", dtype=np.float16)
    with pytest.raises(dl.DeviceError, match="real numbers"):
        dl.to_device(np.array(["text"]), "cuda")
    assert model.weight.device == "cpu"


def test_a_second_gpu_is_refused(standin, monkeypatch):
    x = on_device(np.ones(3))
    kernels.relu(x)
    monkeypatch.setattr(standin.cuda.runtime, "getDevice", lambda: 1)
    with pytest.raises(dl.DeviceError, match="works on GPU 0, not 1"):
        kernels.relu(x)


def test_a_model_goes_there_and_back_and_can_be_pickled():
    model = dl.Dense(3, 2) >> dl.BatchNorm(2) >> Gain(2)
    before = dl.map_leaves(np.copy, dl.state(model))
    assert dl.to(model, device="cuda", dtype="float64") is model
    twin = pickle.loads(pickle.dumps(model))
    assert all(
        on_gpu(x) and x.dtype == np.float64 for x in [*dl.state(twin).values(), twin[2].gain]
    )
    twin[0].bias.value = [1.0, 2.0]
    assert np.asarray(twin[0].bias).tolist() == [1, 2]
    assert_close(dl.state(dl.to(model, device="cpu", dtype="float32")), before, slack=0)


@pytest.mark.parametrize(
    ("setup", "advice"),
    [
        ("sys.modules['cupy'] = None", "pip install '.[cuda13]'"),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = ''", "nvidia-smi lists one"),
    ],
)
def test_with_no_cupy_or_no_gpu_the_error_says_what_to_do(setup, advice):
    program = (
        f"import os, sys; {setup}; import deeplayer as dl; dl.to(dl.Dense(1, 1), device='cuda')"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "DeviceError" in done.stderr
    assert advice in done.stderr
