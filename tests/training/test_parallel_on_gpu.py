"""Several ranks, each on a stand-in for a GPU, equal one process on the CPU."""

import numpy as np
import pytest

import deeplayer as dl
from tests.cuda import nvrtc
from tests.training import ranks_on_gpu
from tests.training.test_parallel import launch, results

pytestmark = pytest.mark.mpi


@pytest.fixture(scope="module", params=[2, 3])
def found(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    return results(
        launch(request.param, "match", folder, program=ranks_on_gpu), folder, request.param
    )


@pytest.mark.parametrize("job", ranks_on_gpu.MATCHING)
def test_ranks_match_one_cpu_process_and_each_other(found, job):
    dl.seed(0)
    np.testing.assert_allclose(found[0][job.__name__], job(), rtol=1e-5, atol=1e-6)
    assert len({result[job.__name__].tobytes() for result in found}) == 1


def test_a_resumed_run_ends_on_the_bits_of_an_unbroken_one(found):
    assert all(result["resumed"].tobytes() == result["dropout"].tobytes() for result in found)


def test_ranks_on_different_devices_are_refused(found):
    assert all("ranks [0] is on the CPU" in result["mixed"] for result in found)


def test_steps_replay_as_cuda_graphs(found):
    assert all(result["counts"]["graph"] >= 15 for result in found)


def test_nvidia_compiles_the_kernels(found):
    source = "\n".join(found[0]["texts"])
    assert source.count("__global__") >= len(ranks_on_gpu.MATCHING)
    nvrtc.check(source)
