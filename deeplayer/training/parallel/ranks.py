"""A group of MPI ranks, where a failure of one never leaves the others waiting."""

from __future__ import annotations

import contextlib
import pickle
import socket
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Self

from mpi4py import MPI
from mpi4py.run import set_abort_status
from mpi4py.util import pkl5

from deeplayer.backend import threads
from deeplayer.backend.arrays import Array
from deeplayer.checkpoints.loading import plan_restore
from deeplayer.checkpoints.saving import describe
from deeplayer.training.data.fingerprint import compute_data_fingerprint, is_same_fingerprint
from deeplayer.training.data.sources import Arrays
from deeplayer.training.parallel.process_group import ProcessGroup
from deeplayer.training.parallel.watchdog import Watchdog
from deeplayer_protocols import ShapeError


class Ranks(ProcessGroup):
    def __init__(self, communicator: Any) -> None:
        self.rank, self.size = communicator.Get_rank(), communicator.Get_size()
        self._communicator = communicator
        self._objects = pkl5.Intracomm(communicator)  # It sends more than 2 GiB.
        self._shared_error: BaseException | None = None
        self.cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._waiting = Watchdog(self.rank)
        self.cleanup.callback(self._waiting.close)
        # Threads that wait for a core while their rank's step waits for them cost the most.
        host = socket.gethostname()
        limits = {(host, key): count for key, count in threads.describe_cpu_limits().items()}
        sharers = Counter(key for keys in self.gather(list(limits)) for key in keys)
        share = max(1, min(count // sharers[key] for key, count in limits.items()))
        if share < threads.get_num_threads():
            threads.set_num_threads(share)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.cleanup.close()
        if error is not None and error is not self._shared_error:
            set_abort_status(1)  # The others are waiting, so this process's exit must end them.

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            self.share(error)
        self.share(None)

    def share(self, error: BaseException | None) -> None:
        """If any rank has an error, raise one on each: its own, or else a copy of the first."""
        for rank, sent in enumerate(self.gather(None if error is None else _make_picklable(error))):
            if error is None and sent is not None:
                error = sent
                error.add_note(f"This happened on rank {rank}.")
        if error is not None:
            self._shared_error = error
            raise error

    def broadcast(self, value: Any) -> Any:
        with self._waiting:
            return self._objects.bcast(value)

    def gather(self, value: Any) -> list[Any]:
        with self._waiting:
            return list(self._communicator.allgather(value))

    def add(self, numbers: Array) -> None:
        """Replace `numbers` by their sum over the ranks."""
        with self._waiting:
            self._communicator.Allreduce(MPI.IN_PLACE, numbers, MPI.SUM)

    def copy_first(self, model: Any, optimizer: Any, local: Callable[[], Any]) -> None:
        first, own = None, dict(local() or {})
        with self.together():
            if self.rank == 0:
                first = describe(model, optimizer, lenient=True)
        first = self.broadcast(first)
        with self.together():
            if self.rank:
                source = "the model of rank 0"
                plan_restore(source, first, model, optimizer).commit(source)
        if self.rank and own and any(local().get(name) is not own[name] for name in own):
            local().update(own)

    def require_same(self, source: Any) -> None:
        settings, data = (
            source.settings if isinstance(source, Arrays) else None,
            compute_data_fingerprint(source),
        )
        samples = self.gather((settings, data))
        with self.together():
            if not all(
                theirs == settings and is_same_fingerprint(other, data) for theirs, other in samples
            ):
                raise ShapeError(
                    "the ranks were given different arrays or batch sizes. Give each all the "
                    "examples (a memory map will do), or an iterable of its own batches, such as "
                    "dl.Batches(x, y, size=...)"
                )


def _make_picklable(error: BaseException) -> Any:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
