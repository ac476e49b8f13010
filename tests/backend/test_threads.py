import os

import pytest

import deeplayer as dl
from deeplayer.backend import system, threads


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """12 CPUs, no variables, and a function that sets up the cgroup files."""
    monkeypatch.setattr(system, "_PROCESS_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(system, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(12)), raising=False)
    for name in threads._VARIABLES:
        monkeypatch.delenv(name, raising=False)

    def write_files(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    return write_files


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, 12),
        ({"OMP_NUM_THREADS": "4,2"}, 4),
        ({"OMP_NUM_THREADS": "64"}, 12),
        ({"OMP_NUM_THREADS": "0", "NUMBA_NUM_THREADS": "many"}, 12),
        ({"OMP_NUM_THREADS": "1", "DEEPLAYER_NUM_THREADS": "6"}, 6),
    ],
)
def test_the_default_follows_affinity_and_variables(machine, monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert threads.compute_default_thread_count() == expected


def make_v1_files(directory, quota):
    return {f"{directory}/cpu.cfs_quota_us": quota, f"{directory}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 12),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/a/b", {"a/b/cpu.max": "400000 100000"}, 4),
        ("0::/a/b", {"a/cpu.max": "400000 100000", "a/b/cpu.max": "800000 100000"}, 4),
        ("0::/a/b", {"a/c/cpu.max": "100000 100000"}, 12),
        ("3:cpuset:/\n2:cpu,cpuacct:/a", make_v1_files("cpu/a", "400000"), 4),
        ("2:cpu,cpuacct:/docker/1f", make_v1_files("cpu", "400000"), 4),
        ("2:cpu:/", make_v1_files("cpu", "-1"), 12),
    ],
)
def test_the_default_follows_the_lowest_quota(machine, membership, files, expected):
    machine({"cgroup": membership} | files)
    assert threads.compute_default_thread_count() == expected


@pytest.mark.parametrize("count", [0, -1, 10**6])
def test_an_impossible_count_is_refused(count):
    before = dl.get_num_threads()
    with pytest.raises(ValueError, match=str(count)):
        dl.set_num_threads(count)
    assert dl.get_num_threads() == before
