"""Time `import deeplayer`, and a new process's way to its first training step, cold and warm."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import seconds, verdict
from benchmarks.report import positive

_IMPORT = "import deeplayer"
_FIRST_STEP = """
from benchmarks.frameworks.{module} import prepare
from benchmarks.jobs import make_job
from benchmarks.workloads import WORKLOADS
prepare(make_job(WORKLOADS["{workload}"]._replace(steps=1)), "{contestant}")(1)
"""
_LENET_STEP = _FIRST_STEP.format(module="ours", workload="lenet", contestant="deeplayer")


def process_seconds(program: str, cache: str) -> float:
    """From the start of a new interpreter to its exit."""
    command = [sys.executable, "-c", program]
    environment = os.environ | {"DEEPLAYER_CACHE_DIR": cache}
    root = Path(__file__).parents[1]
    return seconds(lambda: subprocess.run(command, env=environment, cwd=root, check=True))


def compare_cold_steps(workload: str) -> str:
    with tempfile.TemporaryDirectory() as cache:
        ours, jax = (
            process_seconds(
                _FIRST_STEP.format(module=module, workload=workload, contestant=contestant), cache
            )
            for module, contestant in [("ours", "deeplayer"), ("with_jax", "jax step")]
        )
    name = f"first {workload} step, empty compile cache"
    return f"{name:40}{ours:6.2f} s; at most JAX's {jax:.2f} s plus 1 s {verdict(ours <= jax + 1)}"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.startup", description=__doc__)
    parser.add_argument("--rounds", type=positive, default=3, help="warm runs; the median counts")
    parser.add_argument("--derived", action="store_true", help="Derived models, against JAX")
    options = parser.parse_args()
    rounds = options.rounds
    if options.derived:
        for workload in ("own", "pinn", "ode"):
            print(compare_cold_steps(workload), flush=True)
        return
    with tempfile.TemporaryDirectory() as cache:
        for name, program, runs, limit in [
            ("import deeplayer", _IMPORT, rounds, 0.5),
            ("first LeNet step, empty compile cache", _LENET_STEP, 1, 3),
            ("first LeNet step, warm compile cache", _LENET_STEP, rounds, 1),
        ]:
            time = statistics.median(process_seconds(program, cache) for _ in range(runs))
            print(
                f"{name:40}{time:6.2f} s; at most {limit:g} s {verdict(time <= limit)}", flush=True
            )


if __name__ == "__main__":
    main()
