"""Time the workloads on a GPU beside the best peers, and an RBM epoch beside our CPU path.

It exits with 1 if there is no GPU, if results disagree, or if a "must" is missed.
"""

import argparse
import contextlib
import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.gpu_workloads import GPU_WORKLOADS
from benchmarks.jobs import Job, make_job
from benchmarks.measure import verdict
from benchmarks.race import US, Result, Track
from benchmarks.rbm_grid import HIDDEN, SAMPLES, cell
from deeplayer.backend.devices import DeviceError, cupy
from deeplayer.backend.threads import get_num_threads
from deeplayer.compiler.cuda.cudnn import load_frontend

PRECISIONS, GRID = ("float32", "tf32", "bfloat16"), "rbm-grid"
# For the grid's largest cell. The first is what Lopes, Ribeiro and Gonçalves (2012) report.
GRID_MUST, GRID_GOAL = 46, 150
HEADING = (
    f"{'':19}{'ours, µs':>10}{'peer, µs':>10}{'ratio':>8}{'ours, MB':>10}{'PyTorch':>9}  best peer"
)
_ENVIRONMENT = {"JAX_PLATFORMS": "cuda", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def list_contestants(job: Job) -> dict[str, str]:
    """Ours is last. Only JAX can run the derived models, and it has no automatic bfloat16."""
    candidates = [
        ("pytorch graph", "with_torch_cuda", True),
        ("pytorch channels-last graph", "with_torch_cuda", len(job.workload.shape) == 3),
        ("pytorch compiled graph", "with_torch_cuda", job.workload.stages[0].kind != "LSTM"),
    ]
    peers = {name: module for name, module, able in candidates if able and not job.is_derived}
    if job.precision != "bfloat16":
        peers["jax scan"] = "with_jax_cuda"
    return peers | {US: "ours_cuda"}


def judge_ratio(result: Result, must: float, goal: float | None) -> tuple[str, bool]:
    """The verdicts as text, and whether the "must" is met."""
    ratio = 0 if result.problems else result.ratio or 0
    verdicts = f"must {must:g}× {verdict(ratio >= must)}"
    return verdicts + (f"; goal {goal:g}× {verdict(ratio >= goal)}" if goal else ""), ratio >= must


def format_row(result: Result) -> tuple[str, bool]:
    """A line of the table, and whether its speed and its memory are as they must be."""
    workload, ours, peer = result.job.workload, result.ours, result.fastest_peer
    label = f"{workload.name:10}{result.job.precision:9}"
    if ours.failure or peer is None:
        return f"{label}failed", False
    verdicts, is_met = judge_ratio(result, workload.must or 0, workload.goal)
    sizes = [x.megabytes for x in result.entries if x.name.startswith("pytorch") and not x.failure]
    limit = min(sizes, default=math.nan)
    if ours.megabytes > limit:
        verdicts, is_met = f"{verdicts}; memory {verdict(False)}", False
    times = f"{ours.microseconds:10,.1f}{peer.microseconds:10,.1f}{result.ratio:7.2f}×"
    return f"{label}{times}{ours.megabytes:10,.0f}{limit:9,.0f}  {peer.name}; {verdicts}", is_met


def race_jobs(jobs: Iterator[Job], seconds: float, track_count: int) -> Iterator[Result]:
    """Compiling takes most of the time, so several jobs do it at once. Then each is timed alone."""
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(track_count))
        tracks = [
            stack.enter_context(contextlib.closing(Track(seconds, 3))) for _ in range(track_count)
        ]
        for track in tracks:
            track.environment |= _ENVIRONMENT
        for batch in itertools.batched(jobs, track_count):
            prepared = list(
                pool.map(Track.prepare_entries, tracks, batch, map(list_contestants, batch))
            )
            yield from map(Track.time_entries, tracks, batch, prepared)


def run_table(names: Sequence[str], options: argparse.Namespace) -> tuple[list[str], bool]:
    """Print it. Returns the problems, and whether every "must" is met."""
    jobs = (
        job._replace(precision=precision)
        for job in (make_job(GPU_WORKLOADS[name], folder=options.data) for name in names)
        for precision in options.precisions
        if not (job.is_derived and precision == "bfloat16")
    )
    problems, has_passed = [], True
    print(HEADING, flush=True)
    for result in race_jobs(jobs, options.seconds, options.jobs):
        line, is_met = format_row(result)
        print(line, flush=True)
        label = f"{result.job.workload.name} {result.job.precision}"
        problems += [f"{label}: {problem}" for problem in result.problems]
        has_passed &= is_met
    return problems, has_passed


def run_grid(options: argparse.Namespace) -> tuple[list[str], bool]:
    lines, problems = [f"{'RBM grid':10}{''.join(f'{n:10}' for n in HIDDEN)}  hidden units"], []
    with contextlib.closing(Track(options.seconds / 3, 1)) as track:
        track.environment["DEEPLAYER_NUM_THREADS"] = "2"
        for samples in SAMPLES:
            lines.append(f"{samples:<10,}")
            for hidden in HIDDEN:
                job = make_job(cell(samples, hidden), folder=options.data)
                result = track.race_among(job, {"our CPU path": "ours", US: "ours_cuda"})
                lines[-1] += f"{result.ratio or math.nan:9.1f}×"
                problems += [f"{job.workload.name}: {problem}" for problem in result.problems]
    verdicts, is_met = judge_ratio(result, GRID_MUST, GRID_GOAL)
    print(*lines[:-1], f"{lines[-1]}  {verdicts}", sep="\n")
    return problems, is_met


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"among {', '.join([*GPU_WORKLOADS, GRID])}; else all",
    )
    add("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    add("--data", type=Path, metavar="FOLDER", help="holds mnist/; else synthetic data")
    add("--seconds", type=float, default=0.3, help="to time each contestant, over all rounds")
    add(
        "--jobs",
        type=int,
        default=max(1, get_num_threads() * 3 // 8),
        help="rows that compile at once",
    )
    add("--card", action="store_true", help="only print the card's name")
    options = parser.parse_args(arguments)
    names = options.names or [*GPU_WORKLOADS, GRID]
    if unknown := set(names) - {*GPU_WORKLOADS, GRID}:
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    try:
        runtime = cupy().cuda.runtime
    except DeviceError as error:
        print(error, file=sys.stderr)
        return 1
    card = runtime.getDeviceProperties(runtime.getDevice())["name"].decode()
    cudnn = load_frontend() and load_frontend().backend_version()
    print(f"{card}, CuPy {cupy().__version__}, cuDNN {cudnn or 'not installed'}", flush=True)
    if options.card:
        return 0
    parts = [run_table([name for name in names if name != GRID], options)]
    parts += [run_grid(options)] if GRID in names else []
    problems = [problem for found, _ in parts for problem in found]
    for problem in problems:
        print(problem)
    return int(bool(problems) or not all(has_passed for _, has_passed in parts))


if __name__ == "__main__":
    sys.exit(main())
