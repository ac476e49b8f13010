"""Choosing lowerings by measurement, and keeping the choices."""

import numpy as np
import pytest

import deeplayer as dl
from deeplayer import kernels
from deeplayer.backend.threads import discard_plans
from deeplayer.compiler.cuda import choices, cudnn, products, tuning
from deeplayer.compiler.cuda.library import LibraryCall
from deeplayer.compiler.traced import Traced
from tests.cuda.support import assert_same, on_device
from tests.cuda.test_training import X, Y, fit
from tests.kernels.support import normal

A = normal(np.random.default_rng(0), 20, 20, dtype="f4")


@pytest.fixture(autouse=True)
def _tune(monkeypatch, tmp_path, prefer):
    prefer("tile")
    monkeypatch.delenv("DEEPLAYER_AUTOTUNE")
    monkeypatch.setattr(choices, "get_cache_directory", lambda: tmp_path)
    monkeypatch.setattr(products, "_TIMED_TILINGS", 1)
    monkeypatch.setattr(tuning, "_spent", 0)


@pytest.fixture
def measured(monkeypatch):
    """Whether each measured candidate calls a library. Those are reported to be the fastest."""
    seen = []

    def report_seconds(executable):
        seen.append(any(isinstance(launch, LibraryCall) for launch in executable.launches))
        return 1 if seen[-1] else 2

    monkeypatch.setattr(tuning, "measure_seconds", report_seconds)
    return seen


def start_new_process():
    choices._settled.clear()
    choices._provisional.clear()
    discard_plans()


def multiply(call_count, a=A):
    """The lowering that the last of so many calls had."""
    plan, values = Traced(kernels.matmul).plan(*on_device((a, a)))
    for _ in range(call_count):
        result = plan.run(values)
    assert_same(result, a @ a, slack=10)
    return next(iter(plan._program._selected.values())).split()[0]


def test_a_shape_is_tuned_at_its_second_call_and_a_later_process_reads_the_choice(measured):
    assert (multiply(1), measured) == ("tile", [])
    assert (multiply(2), measured) == ("cublas", [False, True])
    start_new_process()
    assert (multiply(1), multiply(3), len(measured)) == ("cublas", "cublas", 2)


def test_fixed_rules_ignore_the_cache(measured, monkeypatch):
    multiply(2)
    start_new_process()
    monkeypatch.setenv("DEEPLAYER_AUTOTUNE", "0")
    assert (multiply(3), multiply(3, A[:9, :9]), len(measured)) == ("tile", "tile", 2)


def test_tuning_stops_when_its_time_is_spent(measured, monkeypatch):
    monkeypatch.setattr(tuning, "_spent", 1e6)
    assert (multiply(3), measured) == ("tile", [])


@pytest.mark.parametrize("contents", [b"", b"cubl", b"\xff\n", b"retired\n"])
def test_a_damaged_cache_does_no_harm(measured, tmp_path, contents):
    multiply(2)
    [path] = (tmp_path / "tuning").iterdir()
    path.write_bytes(contents)
    start_new_process()
    assert multiply(1) == "tile"


def test_a_cache_that_cannot_be_written_does_no_harm(measured, tmp_path):
    (tmp_path / "tuning").touch()
    assert multiply(2) == "cublas"


def test_a_candidate_that_fails_to_run_is_not_chosen(measured, monkeypatch):
    def refuse_call(*_):
        raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")

    monkeypatch.setattr(LibraryCall, "__call__", refuse_call)
    assert (multiply(2), measured) == ("tile", [False])


def test_a_candidate_with_a_wrong_result_is_not_chosen(measured, monkeypatch):
    record = products.cublas.record_product
    monkeypatch.setattr(products.cublas, "record_product", lambda a, b, c: record(b, a, c))
    assert (multiply(2), measured) == ("tile", [False])


@pytest.mark.parametrize("precision", ["float32", "tf32", "bfloat16"])
def test_every_candidate_of_a_convolution_passes_the_check_and_is_timed(
    rng, monkeypatch, allow, precision
):
    allow(precision)
    monkeypatch.setattr(tuning, "_MOST_REPEATS", 2)
    times, time_candidates = [], tuning.time_candidates
    monkeypatch.setattr(
        tuning, "time_candidates", lambda node: times.append(time_candidates(node)) or times[-1]
    )
    there = on_device((normal(rng, 2, 8, 5, 5, dtype="f4"), normal(rng, 8, 8, 2, 2, dtype="f4")))
    for _ in range(2):
        kernels.convolution(*there)
    expected = {"tile", "direct", "cudnn" if cudnn.load_frontend() else "patches"}
    assert {name.split()[0] for name in times[0]} == expected
    assert min(times[0].values()) > 0


def test_a_resumed_run_keeps_its_bits_on_a_machine_that_would_choose_otherwise(
    measured, monkeypatch, tmp_path
):
    def train(**options):
        start_new_process()
        dl.seed(0)
        model = dl.to(dl.Dense(6, 50) >> dl.Tanh() >> dl.Dense(50, 3), device="cuda")
        fit(model, X[:16], Y[:16], **options)
        return b"".join(array.tobytes() for array in dl.parameters(model).values())

    whole = train()
    train(epochs=1, checkpoint=tmp_path / "run")
    monkeypatch.setenv("DEEPLAYER_AUTOTUNE", "0")
    assert train(checkpoint=tmp_path / "run") == whole != train()


def test_a_choice_that_a_checkpoint_holds_is_not_tuned_afterwards(measured):
    multiply(1)
    assert [name.split()[0] for name in choices.export_choices().values()] == ["tile"]
    assert (multiply(3), measured) == ("tile", [])
