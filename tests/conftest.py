import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from deeplayer.backend import system

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("quick")
# Work is planned for no more threads than the host has CPUs. Tests ask for up to 64 on any host.
system.count_host_cpus = lambda: 64


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def data_folder():
    """The folder that holds `mnist/` and `sst/`, for tests marked `data`."""
    return Path(os.environ["DEEPLAYER_TEST_DATA"])
