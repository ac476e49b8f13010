"""The manual's page and the benchmark's side, on the device."""

import pytest

import deeplayer as dl
from benchmarks import gpu
from benchmarks.agreement import evidence, gap
from benchmarks.frameworks import ours, ours_cuda
from benchmarks.jobs import make_job
from benchmarks.race import Entry, Result
from benchmarks.stages import stage
from benchmarks.workloads import WORKLOADS, build_gpt
from tests.cuda.conftest import ON_HARDWARE
from tests.test_docs import ROOT, blocks

_RESNET, _MOBILE = WORKLOADS["resnet20"].stages, WORKLOADS["mobile"].stages
SHORTENED = {
    "vgg": {"batch": 1},
    "gpt": {"stages": build_gpt(8, 16, 2, 1), "shape": (8,)},
    "resnet20": {
        "stages": [*_RESNET[:3], *_RESNET[9:11], *_RESNET[15:17], *_RESNET[-2:]],
        "shape": (3, 8, 8),
        "batch": 4,
    },
    "mobile": {
        "stages": [*_MOBILE[:12], _MOBILE[-2], stage("Dense", 64, 10)],
        "shape": (3, 4, 4),
        "batch": 4,
    },
    "ode": {"batch": 2},
}


def test_the_page_runs_on_the_gpu():
    namespace = {}
    for block in blocks((ROOT / "docs" / "gpu.md").read_text(encoding="utf-8")):
        exec(block, namespace)
    assert namespace["device"] == "cuda"


@pytest.mark.parametrize("name", WORKLOADS)
def test_each_workload_gives_what_it_gives_on_the_cpu(name, monkeypatch):
    """Emulation is slow, so it takes two small batches, and a part of the deepest models."""
    workload = WORKLOADS[name]._replace(batch=8, steps=2)
    if not ON_HARDWARE:
        monkeypatch.setattr("benchmarks.cells.STEP_COUNT", 3)
        workload = workload._replace(**SHORTENED.get(name, {}))
    job = make_job(workload)
    results = []
    for side in (ours_cuda, ours):
        dl.seed(0)
        results.append(evidence(job, side.prepare(job)(2)))
    assert gap(*results) < 1e-3


def test_the_benchmark_prints_one_table_and_fails_on_a_miss(monkeypatch, standin, capsys):
    """With one small cell and workload, our CPU path in each peer's place, and made-up times."""

    def prepare_entries(self, job, modules):
        assert list(modules.values())[-1] == "ours_cuda"
        sides = [ours_cuda if module == "ours_cuda" else ours for module in modules.values()]
        assert all(side.prepare(job)(1) for side in sides)
        return [Entry(name, [1.0 if name == gpu.US else 3.0]) for name in modules]

    monkeypatch.setattr(gpu.Track, "prepare_entries", prepare_entries)
    monkeypatch.setattr(gpu.Track, "time_entries", lambda self, job, entries: Result(job, entries))
    monkeypatch.setitem(
        gpu.GPU_WORKLOADS, "tiny", gpu.GPU_WORKLOADS["tiny"]._replace(batch=8, steps=2)
    )
    monkeypatch.setattr(gpu, "SAMPLES", [4])
    monkeypatch.setattr(gpu, "HIDDEN", [3])
    assert gpu.main(["tiny", "rbm-grid", "--precisions", "float32"]) == 1
    card, heading, tiny, _, cell = capsys.readouterr().out.splitlines()
    assert card.startswith("stand-in")
    assert heading == gpu.HEADING
    assert (
        " ".join(tiny.split())
        == "tiny float32 1.0 3.0 3.00× 0 0 pytorch graph; must 2× met; goal 5× MISSED"
    )
    assert " ".join(cell.split()) == "4 3.0× must 46× MISSED; goal 150× MISSED"
