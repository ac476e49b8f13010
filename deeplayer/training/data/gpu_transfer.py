"""Host data for a model on the GPU: all of it is sent once if it fits, or else a part at a time."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from deeplayer.backend.arrays import Array
from deeplayer.backend.devices import cupy, on_gpu, to_device
from deeplayer.kernels.sequences.corpus import Corpus
from deeplayer.kernels.sparse_matrix import SparseMatrix
from deeplayer.training.data.deferred import Deferred, gather_rows
from deeplayer.training.data.examples import Items, count_bytes, list_arrays
from deeplayer_protocols import map_leaves

# The data stays on the GPU if it takes no more than this share of the free memory. The rest is for
# the steps. A part takes an eighth of that.
SHARE = 0.5


def count_rows_to_send(data: Any, count: int) -> int | None:
    """How many rows to send at a time, or `None` for all."""
    library = cupy()
    free = library.cuda.runtime.memGetInfo()[0] + library.get_default_memory_pool().free_bytes()
    size = count_bytes([a for a in list_arrays(data) if not (on_gpu(a) or isinstance(a, Items))])
    return None if size <= SHARE * free else max(1, int(count * SHARE * free / 8 / size))


def send_rows(data: Any, rows: Array | None = None) -> Any:
    """The examples on the GPU: those at `rows`, or all."""

    def part(leaf: Any) -> Any:
        if rows is None:
            return leaf[:] if isinstance(leaf, Deferred) else leaf
        return (
            leaf.part(rows) if isinstance(leaf, Corpus | SparseMatrix) else gather_rows(leaf, rows)
        )

    return map_leaves(lambda leaf: to_device(part(leaf), "cuda"), data)


def defer_synchronization(array: Array) -> AbstractContextManager[None]:
    """If `array` is on the GPU, programs in the block queue up, and the host waits at its end."""
    if not on_gpu(array):
        return nullcontext()
    from deeplayer.compiler.cuda.gpu import gpu

    return gpu().turn()
