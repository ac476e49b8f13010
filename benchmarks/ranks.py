"""How much faster one-thread MPI ranks train a workload than one does, on the same batches."""

import argparse
import os
import statistics
import subprocess
import sys
from pathlib import Path

import deeplayer as dl
from benchmarks.frameworks.ours import load
from benchmarks.jobs import ADAM_RATE, make_job
from benchmarks.measure import verdict
from benchmarks.workloads import WORKLOADS


def mpiexec(ranks: int, *arguments: str) -> tuple[list[str], dict[str, str]]:
    """The command and variables that start Python on ranks of this machine, off the network."""
    launcher = Path(sys.executable).with_name("mpiexec")
    local = ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1", "-iface", "lo"]
    variables = {"UCX_TLS": "self,sm", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
    return [str(launcher), *local, "-n", str(ranks), sys.executable, *arguments], variables


def work(options: argparse.Namespace) -> None:
    from mpi4py import MPI

    dl.set_num_threads(1)
    workload = WORKLOADS[options.workload]
    job = make_job(workload._replace(batch=options.batch or workload.batch), folder=options.data)
    model = load(job)
    history = dl.fit(
        model,
        job.x,
        job.y,
        loss=dl.CrossEntropy,
        optimizer=dl.Adam(model, lr=ADAM_RATE),
        epochs=8,
        batch_size=job.workload.batch,
        shuffle=False,
        progress=False,
        communicator=MPI.COMM_WORLD,
    )
    if MPI.COMM_WORLD.rank == 0:  # The first epoch compiles.
        print(1e6 * statistics.median(history.seconds[1:]) / workload.steps, history.loss[0])


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.ranks", description=__doc__)
    parser.add_argument("workload", nargs="?", default="lenet", choices=["lenet", "mlp", "vgg"])
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="holds mnist/")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--batch", type=int, help="the global batch size")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(options)
    times: dict[int, list[float]] = {1: [], options.ranks: []}
    losses = {}
    for ranks in list(times) * options.rounds:
        command, variables = mpiexec(ranks, "-m", "benchmarks.ranks", *sys.argv[1:], "--worker")
        output = subprocess.check_output(command, env=os.environ | variables, text=True)
        time, losses[ranks] = map(float, output.split())
        times[ranks].append(time)
    for ranks, seen in times.items():
        spread = f"{min(seen):.0f} to {max(seen):.0f}"
        print(
            f"{ranks} x 1 thread: {statistics.median(seen):6.0f} µs a step ({spread}), "
            f"first epoch's loss {losses[ranks]:.5f}"
        )
    ratio = statistics.median(times[1]) / statistics.median(times[options.ranks])
    target = 0.8 * options.ranks
    print(f"{ratio:.2f}× as fast; at least {target:.1f}× {verdict(ratio >= target)}")


if __name__ == "__main__":
    main()
