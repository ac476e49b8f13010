"""Does training keep its pace with more data, over a long run, and beside a busy process?"""

import argparse
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.frameworks.ours import prepare
from benchmarks.jobs import Job, Run, make_job
from benchmarks.measure import megabytes, reset_peak_memory, seconds, verdict
from benchmarks.report import positive
from benchmarks.workloads import WORKLOADS

_NOISE = 1.2  # how far two timings of the same work may lie apart
_SLACK_MEGABYTES = 10
_SPIN = "print(flush=True)\nwhile True: pass"


def epoch_seconds(run: Run, epochs: int = 1, rounds: int = 5) -> float:
    return statistics.median(seconds(lambda: run(epochs)) for _ in range(rounds)) / epochs


def more_data(small: Job, large: Job) -> None:
    run = prepare(small)
    run(1)
    reset_peak_memory()  # or the peak from making the data would hide a copy of it
    short, before = epoch_seconds(run), megabytes()
    run = prepare(large)
    run(1)
    ratio, grown = epoch_seconds(run) / short, megabytes() - before
    print(f"ten times the data: {ratio:.1f}× the time {verdict(ratio <= 10 * _NOISE)}")
    print(f"  peak memory beyond the data {grown:+.1f} MB {verdict(grown <= _SLACK_MEGABYTES)}")


def long_run(job: Job, steps: int) -> None:
    prepare(job)(1)  # compiles, on a model of its own
    run = prepare(job)
    run(1)
    early, before = epoch_seconds(run), megabytes("VmRSS")
    run(max(1, steps // job.workload.steps))
    ratio, grown = epoch_seconds(run) / early, megabytes("VmRSS") - before
    print(
        f"after step {steps:,}: {ratio:.2f}× the time of steps {job.workload.steps} to "
        f"{6 * job.workload.steps} {verdict(ratio <= _NOISE)}"
    )
    print(f"  resident memory {grown:+.1f} MB {verdict(grown <= _SLACK_MEGABYTES)}")


def beside_a_busy_process(job: Job) -> None:
    run = prepare(job)
    run(1)
    alone = epoch_seconds(run, epochs=10, rounds=3)
    with subprocess.Popen([sys.executable, "-c", _SPIN], stdout=subprocess.PIPE) as busy:
        try:
            assert busy.stdout is not None
            busy.stdout.readline()
            ratio = epoch_seconds(run, epochs=10, rounds=3) / alone
        finally:
            busy.kill()
    # One busy process can fairly take half of the machine, on one core or on two.
    print(f"beside one busy process: {ratio:.2f}× the time {verdict(ratio <= 2 * _NOISE)}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("workload", nargs="?", default="mlp", choices=["tiny", "mlp", "lenet"])
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="holds mnist/")
    parser.add_argument("--steps", type=positive, default=50_000, help="length of the long run")
    options = parser.parse_args()
    workload = WORKLOADS[options.workload]
    large = make_job(workload._replace(steps=460), folder=options.data)
    count = len(large.y) // 10
    small = large._replace(
        workload=workload._replace(steps=46), x=large.x[:count], y=large.y[:count]
    )
    print(f"{workload.name} through fit, {large.source}")
    more_data(small, large)
    long_run(small, options.steps)
    beside_a_busy_process(small)


if __name__ == "__main__":
    main()
