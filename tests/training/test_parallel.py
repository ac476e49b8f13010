"""Several ranks on this machine equal one process, and fail together."""

import os
import pickle
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import deeplayer as dl
from benchmarks.ranks import mpiexec
from tests.training import ranks

pytestmark = pytest.mark.mpi


def launch(size, job, folder, *arguments, program=ranks, **variables):
    folder.mkdir(exist_ok=True)
    command, environment = mpiexec(size, "-m", program.__name__, job, str(folder), *arguments)
    return subprocess.run(
        command,
        env=os.environ | environment | {"MPIEXEC_TIMEOUT": "240"} | variables,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )


def results(run, folder, size):
    assert run.returncode == 0, run.stderr
    return [pickle.loads((folder / f"rank{rank}").read_bytes()) for rank in range(size)]


@pytest.fixture(scope="module", params=[2, 3])
def matched(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run = launch(request.param, "match", folder)
    return results(run, folder, request.param), run, folder


@pytest.mark.parametrize("job", [job.__name__ for job in ranks.MATCHING])
def test_ranks_match_one_process_and_each_other(matched, job):
    (alone, first), *others = (result[job] for result in matched[0])
    np.testing.assert_allclose(first, alone, rtol=1e-7, atol=1e-9)
    assert all(first.tobytes() == other.tobytes() for _, other in others)


def test_running_statistics_are_shared(matched):
    assert len({result["statistics"].tobytes() for result in matched[0]}) == 1
    assert (matched[0][0]["statistics"][-22:-17] != 0).all()


def test_a_step_is_one_all_reduce(matched):
    assert {name: n for name, n in matched[0][0]["calls"].items() if n} == {"Allreduce": 6}


def test_only_the_first_rank_prints(matched):
    _, run, folder = matched
    assert re.findall(r"epoch \d/2", run.stderr) == ["epoch 1/2", "epoch 2/2"]
    assert [path.name for path in folder.iterdir() if "rank" not in path.name] == ["run"]


def test_one_ranks_error_is_raised_on_all(matched):
    causes = ["nan in epoch 1, step 2", "label", "different arrays", "does not fit", "no batch"]
    for result in matched[0]:
        for cause, error in zip([*causes, "one callback"], result["errors"], strict=True):
            assert cause in error


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return results(launch(2, "die", folder, "never"), folder, 2)[0]


@pytest.mark.parametrize("how", ["fit:SIGKILL", "pretrain:exit", "fit:SIGSTOP"])
def test_a_dead_rank_ends_the_job_and_it_resumes(tmp_path, unbroken, how):
    frozen = how.endswith("STOP")
    run = launch(2, "die", tmp_path, how, **{"DEEPLAYER_MPI_TIMEOUT": "5"} if frozen else {})
    assert run.returncode != 0
    assert "TIMED OUT" not in run.stdout + run.stderr
    assert ("has waited 5 s" in run.stderr) == frozen
    assert (tmp_path / how.partition(":")[0]).exists()
    for result in results(launch(2, "die", tmp_path, "never"), tmp_path, 2):
        assert result.tobytes() == unbroken.tobytes()


def test_a_run_resumes_on_another_number_of_ranks(tmp_path):
    for epochs, size in enumerate((2, 1, 3), 1):
        found = results(launch(size, "extend", tmp_path, str(epochs)), tmp_path, size)
    dl.seed(0)
    np.testing.assert_allclose(found[-1], ranks.batch_norm(epochs=3), rtol=1e-7, atol=1e-9)


def test_ranks_share_a_cpu_quota(tmp_path):
    (tmp_path / "count.py").write_text("""
import pathlib, numpy as np, deeplayer as dl
from mpi4py import MPI
from deeplayer.backend import system
system.get_available_cpus, system.get_cpu_quotas = lambda: frozenset(range(64)), lambda: {1: 4}
model, x = dl.Dense(1, 1), np.ones((4, 1))
dl.fit(model, x, x, loss=dl.MSE, optimizer=dl.SGD(model, 0.1), epochs=1, batch_size=4,
       communicator=MPI.COMM_WORLD)
pathlib.Path(f"rank{MPI.COMM_WORLD.rank}").write_text(str(dl.get_num_threads()))
""")
    command, variables = mpiexec(2, "-m", "mpi4py", "count.py")
    environment = {k: v for k, v in (os.environ | variables).items() if "NUM_THREADS" not in k}
    subprocess.run(command, env=environment, cwd=tmp_path, check=True)
    assert [(tmp_path / f"rank{rank}").read_text() for rank in range(2)] == ["2", "2"]


def test_the_manuals_program_runs(tmp_path, rng):
    page = (Path(__file__).parents[2] / "docs" / "several-machines.md").read_text("utf-8")
    (tmp_path / "train.py").write_text(page.split("```py\n")[1].split("```")[0])
    np.save(tmp_path / "x.npy", rng.random((600, 784)))
    np.save(tmp_path / "y.npy", rng.integers(0, 10, 600))
    command, variables = mpiexec(2, "-m", "mpi4py", "train.py")
    subprocess.run(command, env=os.environ | variables, cwd=tmp_path, check=True)
    dl.load(tmp_path / "run.safetensors", dl.Dense(784, 256) >> dl.ReLU() >> dl.Dense(256, 10))
