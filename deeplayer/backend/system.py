"""What differs between Linux, macOS and Windows."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

_REPLACE_TIMEOUT_SECONDS = 10
_UNSUPPORTED_ERRNOS = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)
_PROCESS_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def register_at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`. Windows has no fork."""
    if sys.platform != "win32":
        os.register_at_fork(**hooks)


def get_function_address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def get_yield_address() -> int:
    """The address of a C function with no arguments that yields the CPU to another thread."""
    if sys.platform == "win32":
        return get_function_address(ctypes.windll.kernel32.SwitchToThread)
    return get_function_address(ctypes.CDLL(None).sched_yield)


def get_clock_address() -> int:
    """The address of `clock(&nanoseconds, NULL)`, which needs no interpreter lock."""
    if sys.version_info < (3, 13):
        return get_function_address(ctypes.pythonapi._PyTime_GetPerfCounterWithInfo)
    return get_function_address(ctypes.pythonapi.PyTime_PerfCounterRaw)


def get_missing_c_functions() -> dict[str, int]:
    """The addresses of C99 functions that the C library exports only under another name."""
    if sys.platform == "win32":
        return {"hypotf": get_function_address(ctypes.CDLL("ucrtbase")._hypotf)}
    return {}


@functools.cache
def count_host_cpus() -> int:
    return os.cpu_count() or 1


def get_available_cpus() -> frozenset[int]:
    """The indices of the CPUs that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


@functools.cache
def get_cache_size(level: int) -> int:
    """The bytes of the first CPU's data cache at `level` 1 or 2. Outside Linux, a common size."""
    for directory in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with contextlib.suppress(OSError, ValueError):
            fields = [(directory / name).read_text().strip() for name in ("level", "type", "size")]
            if fields[0] == str(level) and fields[1] != "Instruction":
                return int(fields[2].removesuffix("K")) << 10
    return {1: 32 << 10, 2: 1 << 20}[level]


def get_cpu_quotas() -> dict[int, int]:
    """The quota, in CPUs, of each cgroup that limits this process, by the inode of its directory.
    Processes on one host that report the same inode share that quota."""
    quotas = {}
    for directory in _list_cpu_cgroups():
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # v2, and v1
            with contextlib.suppress(OSError, ValueError):  # No such file, or a quota of "max".
                fields = " ".join((directory / name).read_text() for name in names).split()
                quota, period = map(int, fields)
                if quota > 0:
                    quotas[directory.stat().st_ino] = math.ceil(quota / period)
    return quotas


def _list_cpu_cgroups() -> Iterator[Path]:
    """This process's cgroups and their ancestors. In a container only the root may be mounted."""
    with contextlib.suppress(OSError):
        for line in _PROCESS_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                mount, relative = _CGROUP_ROOT / ("cpu" if controllers else ""), Path(path[1:])
                yield from (mount / level for level in (relative, *relative.parents))


def sync_file(file: BinaryIO) -> None:
    """Make the contents of `file` durable, unless its mount does not support that."""
    file.flush()
    if sys.platform == "darwin":  # Its `fsync` leaves the data in the drive's volatile cache.
        import fcntl

        with contextlib.suppress(OSError):
            fcntl.fcntl(file.fileno(), fcntl.F_FULLFSYNC)
            return
    try:
        os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise


def sync_directory(directory: Path) -> None:
    """Make a rename in `directory` durable, where possible: Windows cannot open a directory, and
    network mounts refuse to sync one."""
    with contextlib.suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def replace_file(source: Path, target: Path) -> None:
    """`os.replace`. Windows refuses it while any process, such as a virus scanner or a reader of
    the checkpoint, has either file open, so there it is retried."""
    deadline = time.monotonic() + _REPLACE_TIMEOUT_SECONDS
    while sys.platform == "win32" and time.monotonic() < deadline:
        with contextlib.suppress(PermissionError):
            os.replace(source, target)
            return
        time.sleep(0.05)
    os.replace(source, target)


def remove_if_abandoned(path: Path, writer_pid: int) -> None:
    """Delete `path`, unless the process that writes it is still running."""
    with contextlib.suppress(OSError, OverflowError):
        if sys.platform == "win32":
            path.unlink()  # Windows refuses this while the writer has the file open.
        else:
            try:
                os.kill(writer_pid, 0)  # Signal 0 only tests whether the process exists.
            except ProcessLookupError:
                path.unlink()


@contextlib.contextmanager
def lock_file(path: Path) -> Iterator[None]:
    """Create `path` and hold an exclusive lock on it, or raise `BlockingIOError` if another process
    or thread holds it. The system releases the lock of a process that is killed."""
    while True:
        file = open(path, "ab")  # noqa: SIM115
        try:
            _acquire_lock(file.fileno())
            with contextlib.suppress(FileNotFoundError):  # The previous holder may have deleted it.
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    break
        except BaseException:
            file.close()
            raise
        file.close()
    _locked_files.add(file)
    try:
        yield
    finally:
        if not file.closed:  # It is closed in a forked child, which does not hold the lock.
            _locked_files.remove(file)
            with file, contextlib.suppress(OSError):
                if sys.platform == "win32":
                    file.close()  # Windows deletes a file only if no process has it open.
                path.unlink()


def _acquire_lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        except PermissionError as error:
            raise BlockingIOError(*error.args) from error
    else:
        import fcntl

        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if isinstance(error, BlockingIOError):  # Other errors mean a mount without locks.
                raise


def _close_inherited_locks() -> None:
    """A data loader's worker that outlives a killed parent must not keep the parent's locks."""
    while _locked_files:
        _locked_files.pop().close()


_locked_files: set[BinaryIO] = set()
register_at_fork(after_in_child=_close_inherited_locks)
