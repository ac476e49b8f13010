import contextlib
import json
import math

import numpy as np
import pytest

from benchmarks.__main__ import main
from benchmarks.agreement import evidence, gap, reconstruction_error, tolerance
from benchmarks.generated import generate
from benchmarks.jobs import make_job
from benchmarks.race import Entry, Result, Track
from benchmarks.report import table
from benchmarks.stages import Stage, leaves, output_shape, parameter_shapes
from benchmarks.sweep import summary
from benchmarks.workloads import WORKLOADS, adapted


def small_job(name, interface="fit"):
    return make_job(WORKLOADS[name]._replace(batch=8, steps=3), interface)


def test_lenet_has_its_known_size():
    stages = WORKLOADS["lenet"].stages
    assert sum(math.prod(shape) for leaf in stages for shape in parameter_shapes(leaf)) == 61_706
    assert output_shape(stages[:6], (1, 28, 28)) == (16, 5, 5)


def test_resnet20_has_its_known_size():
    shapes = [
        shape for leaf in leaves(WORKLOADS["resnet20"].stages) for shape in parameter_shapes(leaf)
    ]
    assert sum(map(math.prod, shapes)) == 272_474
    assert small_job("resnet20", "predict").flops == 8 * 2 * 40_813_184


def test_flops_leave_out_the_first_input_gradient():
    first, rest = 784 * 256, 256 * 128 + 128 * 10
    assert small_job("mlp").flops == 8 * 2 * (2 * first + 3 * rest)
    assert small_job("mlp", "predict").flops == 8 * 2 * (first + rest)


@pytest.mark.parametrize("name", WORKLOADS)
def test_jobs_are_repeatable_and_come_in_whole_batches(name):
    job = small_job(name)
    assert [len(batch) for batch in job.batches(job.x)] == [8, 8, 8]
    assert job.source == "synthetic data"
    np.testing.assert_equal(job[2:], small_job(name)[2:])


def test_synthetic_images_are_as_sparse_as_mnist():
    assert np.mean(small_job("mlp").x > 0) == pytest.approx(0.19, abs=0.02)


def test_prediction_has_its_own_batch_and_target():
    one, many = (adapted(WORKLOADS["lenet"], name) for name in ("predict1", "predict256"))
    assert (one.batch, one.must, many.batch, many.must) == (1, 2, 256, 1)


def test_a_seed_gives_the_same_models_and_covers_the_kinds():
    models = generate(0)
    assert models[:7] == generate(0, 7) != generate(1, 7)
    kinds = {leaf.kind for model in models for leaf in (*model.stages, *leaves(model.stages))}
    assert kinds >= {"Conv2d", "BatchNorm", "Residual", "LSTM", "SelfAttention"}
    assert {model.inputs for model in models} == {"dense", "sparse"}


def test_reconstruction_error_of_a_blank_machine():
    blank = np.zeros((2, 3)), np.zeros(3), np.zeros(2)
    assert reconstruction_error(np.eye(3), *blank) == 0.25


@pytest.mark.parametrize(("loss", "sound"), [(2.001, True), (2.1, False), (math.nan, False)])
def test_a_ratio_counts_only_when_the_losses_agree(loss, sound):
    peers = [Entry("slow", [90.0]), Entry("quick", [29.0, 30.0, 99.0])]
    result = Result(small_job("tiny"), [*peers, Entry("us", [10.0], gap=gap([loss], [2.0]))])
    assert result.ratio == 3
    assert (result.problems == []) == sound
    assert ("must 2.2× met" in table(result, 400)) == sound


def test_the_sweep_target_needs_every_model():
    assert "mean 4.00× over 2 of 2 models, worst 2.00× (model a)" in summary(
        "fit", {"a": 2, "b": 8}, 2
    )
    assert summary("fit", {"a": 2, "b": 8}, 2).endswith("met")
    assert summary("fit", {"a": 2, "b": 8}, 3).endswith("MISSED")
    assert summary("fit", {"a": 0.8, "b": 80}, 2).endswith("MISSED")


def test_a_failing_contestant_is_reported():
    job = small_job("tiny")
    job = job._replace(workload=job.workload._replace(stages=[Stage("NoSuchLayer")]))
    with contextlib.closing(Track(seconds=0.01, rounds=1)) as track:
        result = track.race(job, peers=[])
    assert result.ratio is None
    assert "NoSuchLayer" in result.problems[0]


def test_the_command_times_us_and_writes_json(tmp_path, capsys):
    assert main(["tiny", "--peers", "--seconds", "0.01", "--json", str(tmp_path / "out.json")]) == 0
    assert "synthetic" in capsys.readouterr().out
    (entry,) = json.loads((tmp_path / "out.json").read_text())["results"][0]["entries"]
    assert len(entry["rounds"]) == 3
    assert entry["evidence"][1] < entry["evidence"][0] < math.log(4)


@pytest.mark.peer
@pytest.mark.parametrize("interface", ["fit", "loop", "learn", "predict"])
@pytest.mark.parametrize("name", ["tiny", "lenet", "cbow", "gpt"])
def test_both_sides_are_given_the_same_work(name, interface, monkeypatch):
    from benchmarks.frameworks import ours, with_torch

    # Flushing denormals would outlast this test, and change the arithmetic of all that follow.
    monkeypatch.setattr("torch.set_flush_denormal", lambda flush: None)
    job = small_job(name, interface)
    results = [evidence(job, side.prepare(job, "pytorch")(3)) for side in (ours, with_torch)]
    assert gap(*results) < tolerance(job) / 10
