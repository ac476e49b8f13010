"""Time named workloads for deeplayer and for each peer at its best, and compare the results.

The column "gap" is how far a contestant's losses lie from the first peer's. The exit status is 1
when a contestant fails or disagrees.
"""

import contextlib
import sys
from pathlib import Path

from benchmarks.jobs import make_job
from benchmarks.race import PEERS, Track
from benchmarks.report import comparison_parser, finish, record, table
from benchmarks.workloads import INTERFACES, WORKLOADS, adapted


def main(arguments: list[str] | None = None) -> int:
    parser = comparison_parser("benchmarks", __doc__, seconds=1.2)
    add = parser.add_argument
    add("workloads", nargs="+", choices=[*WORKLOADS, "all"])
    add("--data", type=Path, metavar="FOLDER", help="holds mnist/ and sst/; else synthetic data")
    add("--interface", choices=INTERFACES, default="fit", help="all but fit face PyTorch alone")
    add("--gflops", type=float, default=400, help="the rate of dense products that sets the floor")
    options = parser.parse_args(arguments)
    if options.peers is None:
        options.peers = PEERS if options.interface == "fit" else ["pytorch"]

    records = []
    for name in WORKLOADS if "all" in options.workloads else options.workloads:
        if name == "rbm" and options.interface != "fit":
            print("rbm: timed only through pretrain, with --interface fit\n")
            continue
        interface = "predict" if options.interface.startswith("predict") else options.interface
        workload = adapted(WORKLOADS[name], options.interface)
        if options.avx2:  # The targets are for the host's vectors. Here it must only be no slower.
            workload = workload._replace(must=1, goal=None)
        try:
            job = make_job(workload, interface, options.data)
        except (OSError, ValueError) as error:
            parser.error(str(error))
        # New processes for each workload, so that the peak memory is its own.
        with contextlib.closing(Track(options.seconds, options.rounds, options.avx2)) as track:
            result = track.race(job, options.peers)
        print(table(result, options.gflops), end="\n\n", flush=True)
        records.append(record(result))
    return finish(records, options)


if __name__ == "__main__":
    sys.exit(main())
