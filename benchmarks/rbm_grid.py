"""Time a full-batch epoch of CD-1 on binarised MNIST beside PyTorch, over the grid of sizes in
Lopes, Ribeiro and Gonçalves (2012)."""

import contextlib
import sys
from pathlib import Path

from benchmarks.jobs import make_job
from benchmarks.measure import verdict
from benchmarks.race import Result, Track
from benchmarks.report import comparison_parser, finish, positive, record
from benchmarks.stages import stage
from benchmarks.workloads import Workload

SAMPLES = (1_000, 10_000, 60_000)
HIDDEN = (100, 300, 500, 700, 900)


def cell(samples: int, hidden: int) -> Workload:
    name, stages = f"{samples:6,} × {hidden:3}", [stage("RBM", 784, hidden)]
    return Workload(name, stages, (784,), "binary mnist", samples, 1, must=1)


def line(result: Result) -> str:
    times = [
        f"{entry.name} {entry.microseconds / 1e3:7,.1f} ms"
        for entry in result.entries
        if not entry.failure
    ]
    ratio = [] if result.ratio is None else [f"{result.ratio:5.2f}×"]
    return "  ".join([result.job.workload.name, *times, *ratio, *result.problems])


def main(arguments: list[str] | None = None) -> int:
    parser = comparison_parser("benchmarks.rbm_grid", __doc__, seconds=0.45)
    parser.set_defaults(peers=["pytorch"])
    add = parser.add_argument
    add("--data", type=Path, metavar="FOLDER", help="holds mnist/; else synthetic data")
    add("--samples", type=positive, nargs="+", default=SAMPLES)
    add("--hidden", type=positive, nargs="+", default=HIDDEN)
    options = parser.parse_args(arguments)

    results = []
    with contextlib.closing(Track(options.seconds, options.rounds, options.avx2)) as track:
        for samples in options.samples:
            for hidden in options.hidden:
                try:
                    job = make_job(cell(samples, hidden), folder=options.data)
                except (OSError, ValueError) as error:
                    parser.error(str(error))
                result = track.race(job, options.peers)
                print(line(result), flush=True)
                # Without the data, which would add up over the grid.
                results.append(Result(job._replace(x=None), result.entries))
    if options.peers:
        met = all((result.ratio or 0) >= 1 and not result.problems for result in results)
        print(f"no cell slower than the fastest peer: {verdict(met)}")
    return finish([record(result) for result in results], options)


if __name__ == "__main__":
    sys.exit(main())
