"""Time a step through `fit` on each thread count: microseconds, and the speed-up."""

import argparse
import contextlib
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial

import deeplayer as dl
from benchmarks.frameworks import ours
from benchmarks.jobs import Job, make_job
from benchmarks.measure import seconds
from benchmarks.report import positive
from benchmarks.workloads import WORKLOADS
from deeplayer.backend.system import get_available_cpus

_ROUND_COUNT = 5


def time_step(job: Job, thread_count: int, duration: float) -> float:
    """The median microseconds a step. The first epoch plans it, and the second sizes the rounds."""
    dl.set_num_threads(thread_count)
    run = ours.prepare(job)
    run(1)
    epochs = max(1, round(duration / _ROUND_COUNT / seconds(partial(run, 1))))
    rounds = [seconds(partial(run, epochs)) for _ in range(_ROUND_COUNT)]
    return 1e6 * statistics.median(rounds) / epochs / job.workload.steps


@contextlib.contextmanager
def run_busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.threads", description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--threads", nargs="+", type=positive, default=[1, 2, 4, 8, 16])
    add("--seconds", type=float, default=0.2, help="to time each workload on each thread count")
    add("--limit", type=float, default=32, help="seconds after which no workload is started")
    add("--busy", action="store_true", help="beside a process that keeps one CPU busy")
    options = parser.parse_args(arguments)
    deadline = time.monotonic() + options.limit
    print(f"{f'{len(get_available_cpus())} CPUs':10}", *(f"{n:16}" for n in options.threads))
    jobs = [make_job(WORKLOADS[name]) for name in options.workloads]
    with run_busy_process() if options.busy else contextlib.nullcontext():
        for job in sorted(jobs, key=lambda job: job.flops):
            if time.monotonic() > deadline:
                print(f"{job.workload.name:10} not run, for lack of time")
                continue
            if job.flops > 1e9:  # One step is long enough to time.
                job = make_job(job.workload._replace(steps=1 if job.flops > 5e9 else 3))
            times = [time_step(job, count, options.seconds) for count in options.threads]
            cells = (f"{each:10,.1f}{times[0] / each:5.1f}×" for each in times)
            print(f"{job.workload.name:10}", *cells, flush=True)


if __name__ == "__main__":
    main()
