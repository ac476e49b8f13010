"""What the checks for NaN cost: `python -m benchmarks.checks [WORKLOAD ...]`.

Each figure is the median ratio of an epoch's time with the checks to the next one's without them.
"""

import contextlib
import operator
import statistics
import sys
from collections.abc import Iterator
from functools import partial
from unittest import mock

from benchmarks.frameworks import ours
from benchmarks.jobs import make_job
from benchmarks.measure import seconds
from benchmarks.workloads import WORKLOADS
from deeplayer.optimizers import divergence
from deeplayer.training import finiteness

ROUND_COUNT = 15


@contextlib.contextmanager
def disable_checks() -> Iterator[None]:
    with (
        mock.patch.object(divergence, "_require_finite"),
        mock.patch.object(finiteness, "require_finite_data"),
        mock.patch.object(finiteness, "Snapshot"),
    ):
        yield


def compare_times(name: str, interface: str) -> str:
    job = make_job(WORKLOADS[name], interface)
    checked, unchecked = (partial(ours.prepare(job), 1) for _ in range(2))
    with_checks, without_checks = [], []
    for _ in range(ROUND_COUNT):
        with_checks.append(seconds(checked))
        with disable_checks():
            without_checks.append(seconds(unchecked))
    step_time = 1e6 * min(without_checks) / job.workload.steps
    ratio = statistics.median(map(operator.truediv, with_checks, without_checks))
    return f"{interface} {ratio - 1:+.1%} of {step_time:.0f} µs"


if __name__ == "__main__":
    for workload in sys.argv[1:] or ["tiny", "mlp", "lenet", "cbow"]:
        print(
            workload, *(compare_times(workload, way) for way in ("fit", "loop", "learn")), sep="\t"
        )
