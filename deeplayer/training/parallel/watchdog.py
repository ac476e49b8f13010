"""Ends this process when another has not answered for too long, since MPI would wait for ever."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time

VARIABLE = "DEEPLAYER_MPI_TIMEOUT"
_DEFAULT_SECONDS = 1800.0


class Watchdog:
    """A context for each wait. `mpiexec` ends all the ranks when one exits with an error."""

    def __init__(self, rank: int) -> None:
        self._rank, self._seconds = rank, float(os.environ.get(VARIABLE, _DEFAULT_SECONDS))
        if not self._seconds > 0:
            raise ValueError(f"{VARIABLE} is a positive number of seconds, got {self._seconds}")
        self._since: float | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def __enter__(self) -> None:
        self._since = time.monotonic()

    def __exit__(self, *exception: object) -> None:
        self._since = None

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(min(self._seconds / 4, 10)):
            since = self._since
            if since is not None and time.monotonic() - since > self._seconds:
                message = (
                    f"deeplayer: rank {self._rank} has waited {self._seconds:g} s for another "
                    f"rank, and ends the job. {VARIABLE} sets this limit."
                )
                with contextlib.suppress(OSError, ValueError):  # A broken log must not stop this.
                    print(message, file=sys.stderr, flush=True)
                os._exit(1)
