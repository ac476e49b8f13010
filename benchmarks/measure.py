"""Clocks and memory gauges."""

import re
import time
from collections.abc import Callable
from pathlib import Path


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def megabytes(field: str = "VmHWM") -> float:
    """This process's peak resident memory, or with "VmRSS" its present one. NaN except on Linux.

    `getrusage` will not do: its peak starts from that of the parent process.
    """
    status = Path("/proc/self/status")
    found = status.exists() and re.search(rf"{field}:\s*(\d+) kB", status.read_text())
    return int(found[1]) * 1024 / 1e6 if found else float("nan")


def reset_peak_memory() -> None:
    """Make the peak start again from the present resident memory."""
    gauge = Path("/proc/self/clear_refs")
    if gauge.exists():
        gauge.write_text("5")


def settle() -> None:
    """Wait, for two seconds at most, until this process's thread pools have stopped spinning."""
    for _ in range(200):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.001:
            return


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"
