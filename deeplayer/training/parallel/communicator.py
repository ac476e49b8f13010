"""From `communicator=` to a process group. mpi4py is imported only for several ranks."""

from __future__ import annotations

from typing import Any

from deeplayer.training.parallel.process_group import ProcessGroup


def make_process_group(communicator: Any) -> ProcessGroup:
    if communicator is None:
        return ProcessGroup()
    if not hasattr(communicator, "Allreduce"):
        raise ValueError(
            f"communicator is one of mpi4py, like MPI.COMM_WORLD; got {communicator!r}"
        )
    if communicator.Get_size() == 1:
        return ProcessGroup()
    from deeplayer.training.parallel.ranks import Ranks

    return Ranks(communicator)
