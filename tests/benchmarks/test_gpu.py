"""What can be checked of the GPU's benchmark without one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import gpu
from benchmarks.agreement import evidence, gap, tolerance
from benchmarks.frameworks import ours
from benchmarks.gpu_workloads import GPU_WORKLOADS
from benchmarks.jobs import make_job
from benchmarks.race import Entry, Result


def create_result(name, captured, scanned, **ours):
    entries = [Entry("pytorch graph", [captured], megabytes=100), Entry("jax scan", [scanned])]
    job = make_job(GPU_WORKLOADS[name]._replace(steps=1))
    return Result(job, [*entries, Entry("deeplayer", **{"rounds": [10.0]} | ours)])


@pytest.mark.parametrize(
    ("result", "ending", "is_met"),
    [
        (create_result("tiny", 90, 60), "jax scan; must 2× met; goal 5× met", True),
        (create_result("tiny", 19, 60), "pytorch graph; must 2× MISSED; goal 5× MISSED", False),
        (create_result("wide", 12, 14), "must 1× met; goal 1.3× MISSED", True),
        (create_result("tiny", 90, 60, gap=0.5), "must 2× MISSED; goal 5× MISSED", False),
        (create_result("tiny", 90, 60, megabytes=101), "goal 5× met; memory MISSED", False),
        (create_result("tiny", 9, 6, failure="no"), "failed", False),
    ],
)
def test_a_row_is_judged_against_the_fastest_peer_and_pytorchs_memory(result, ending, is_met):
    line, verdict = gpu.format_row(result)
    assert line.endswith(ending)
    assert verdict is is_met


def test_the_check_fails_where_there_is_no_gpu():
    done = subprocess.run(
        ["make", "gpu-check", f"PYTHON={sys.executable}"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode
    assert "CuPy" in done.stderr


@pytest.mark.peer
@pytest.mark.parametrize(
    ("name", "precision"), [("tiny", "bfloat16"), ("lenet", "float32"), ("lstm", "float32")]
)
def test_pytorchs_steps_are_ours_when_both_run_on_the_cpu(name, precision):
    from benchmarks.frameworks import with_torch_cuda

    job = make_job(GPU_WORKLOADS[name]._replace(batch=8, steps=2))._replace(precision=precision)
    theirs = with_torch_cuda.prepare(job, "pytorch channels-last graph", device="cpu")(1)
    assert gap(evidence(job, ours.prepare(job)(1)), evidence(job, theirs)) <= tolerance(job)
