"""A file lock has one holder, and ends with it."""

import multiprocessing
import subprocess
import sys

import pytest

from deeplayer.backend.system import lock_file

HOLDER = """
import pathlib, sys
from deeplayer.backend.system import lock_file
with lock_file(pathlib.Path(sys.argv[1])):
    print("locked", flush=True)
    sys.stdin.read()
"""


def test_a_killed_holder_releases_the_lock(tmp_path):
    path, pipes = tmp_path / "lock", {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, path], **pipes) as holder:
        assert holder.stdout.readline().strip() == b"locked"
        with pytest.raises(BlockingIOError), lock_file(path):
            pass
        holder.kill()
    with lock_file(path), pytest.raises(BlockingIOError), lock_file(path):
        pass
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_inherit_the_lock(tmp_path):
    context, path, alias = multiprocessing.get_context("fork"), tmp_path / "lock", tmp_path / "link"
    barrier = context.Barrier(2, timeout=60)
    child = context.Process(target=lambda: (barrier.wait(), barrier.wait()))
    with lock_file(path):
        alias.hardlink_to(path)
        child.start()
        barrier.wait()
    with lock_file(alias):
        barrier.wait()
    child.join()
    assert child.exitcode == 0
