"""What all programs on the GPU share: their order, their arena, and what the host must read back.

A few small arrays belong to the host: the random stream, an optimizer's counters, an epoch's
cursor. A program works on a `Mirror` of each, so a replayed graph advances them with no help. The
host reads them back, with the outcome of the checks, when it next waits for the GPU.
"""

from __future__ import annotations

import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Array
from deeplayer.backend.devices import DeviceError, cupy
from deeplayer.backend.precision import Precision, get_precision
from deeplayer.compiler.cuda.memory import bytes_of, raw

# Where a check leaves `(failed, value)`, and its error.
Check = tuple[Any, Callable[[float], Exception]]

_PER_THREAD_STREAM = 2  # cudaStreamPerThread, which names another stream in each thread.


class Mirror:
    """A copy on the GPU of the first `size` bytes of a host array."""

    def __init__(self, host: Array, size: int) -> None:
        self.host, self.device = host, raw(size)
        self._agreed: bytes | None = None

    def send(self) -> None:
        """Bring the copy up to date, if the host's array has changed since they last agreed."""
        now = bytes_of(self.host, self.device.size)
        if now != self._agreed:
            self.device.set(np.frombuffer(now, np.uint8))
            self._agreed = now

    def fetch(self) -> None:
        self._agreed = now = self.device.get().tobytes()
        ctypes.memmove(self.host.ctypes.data, now, len(now))


class Gpu:
    def __init__(self) -> None:
        self.cupy = cupy()
        self.number = self.cupy.cuda.runtime.getDevice()
        self.stopped = self.cupy.zeros((), np.int32)
        """Set by a failed check. Until the host clears it, nothing lasting is written."""
        self.capture_stream = self.cupy.cuda.Stream(non_blocking=True)
        self.side_streams = self.create_side_streams()
        properties = self.cupy.cuda.runtime.getDeviceProperties(self.number)
        self.name: str = properties["name"].decode()
        self._rounds_operands = properties["major"] >= 8
        self._lock = threading.RLock()
        self._stream = self._identify_stream()
        self._arena = raw(0)
        self._arena_sizes: dict[object, int] = {}  # What each live program needs.
        self._mirrors: weakref.WeakValueDictionary[int, Mirror] = weakref.WeakValueDictionary()
        self._ahead: dict[int, Mirror] = {}  # Those that the GPU has written since the host looked.
        self._checks: dict[int, Check] = {}
        self.depth = 0
        """How many turns are open."""

    def create_side_streams(self) -> list[Any]:
        """For the forked launches of a capture."""
        return [self.cupy.cuda.Stream(non_blocking=True) for _ in range(3)]

    def mirror(self, host: Array, size: int) -> Mirror:
        with self._lock:
            mirror = self._mirrors.get(id(host))
            if mirror is None:
                mirror = self._mirrors[id(host)] = Mirror(host, size)
            return mirror

    @property
    def precision(self) -> Precision:
        """The lowest that is allowed, and that this card's tensor cores have."""
        return get_precision() if self._rounds_operands else "float32"

    def get_arena(self, size: int) -> Any:
        """CuPy's pool hands a freed block to later work on the stream that allocated it. So the
        arena is used on that stream only, and can be dropped while work is pending."""
        arena = self._arena
        if arena.size < size:
            arena = self._arena = raw(0)  # Give the old one back first.
            arena = self._arena = raw(size)
        return arena

    def register_arena_user(self, program: object, size: int) -> None:
        """The arena is dropped once it is larger than any live program needs."""

        def release_arena() -> None:
            del self._arena_sizes[token]
            if size >= self._arena.size > max(self._arena_sizes.copy().values(), default=0):
                self._arena = empty

        token, empty = object(), raw(0)
        self._arena_sizes[token] = size
        weakref.finalize(program, release_arena).atexit = False

    def retry_after_freeing[T](self, action: Callable[[], T]) -> T:
        """Modules and the libraries' handles take memory outside CuPy's pool, which may be holding
        all that is free."""
        try:
            return action()
        except RuntimeError:
            self.cupy.get_default_memory_pool().free_all_blocks()
            return action()

    def _identify_stream(self) -> tuple[int, object, object]:
        """Holding the stream keeps its handle from being reused."""
        stream = self.cupy.cuda.get_current_stream()
        thread = threading.current_thread() if stream.ptr == _PER_THREAD_STREAM else None
        return stream.ptr, thread, stream

    def require_here(self, number: int) -> None:
        if number != self.number:
            raise DeviceError(
                f"this process works on GPU {self.number}, not {number}; run one process for each "
                "GPU, and choose it with CUDA_VISIBLE_DEVICES"
            )

    @contextmanager
    def turn(self) -> Iterator[None]:
        """The GPU for this thread alone. Only the outermost turn waits for it, as it ends, and
        only if checks or device-to-host copies are pending."""
        with self._lock:
            self.require_here(self.cupy.cuda.runtime.getDevice())
            stream = self._identify_stream()
            if stream[:2] != self._stream[:2]:  # The last stream may still be updating state.
                self.cupy.cuda.runtime.deviceSynchronize()
                self._stream, self._arena = stream, raw(0)
            self.depth += 1
            try:
                yield
            finally:
                self.depth -= 1
                if not self.depth:
                    self._fetch_pending()

    def expect(self, written: Sequence[Mirror], checks: Sequence[Check]) -> None:
        self._ahead.update((id(mirror.host), mirror) for mirror in written)
        self._checks.update((id(check), check) for check in checks)

    def current(self, host: Array) -> Array:
        """A host array, with what the GPU has written to it so far."""
        if id(host) in self._ahead:
            self._fetch_pending()
        return host

    def _fetch_pending(self) -> None:
        ahead, checks, self._ahead, self._checks = self._ahead, self._checks, {}, {}
        for mirror in ahead.values():
            mirror.fetch()
        if checks and self.stopped.get():
            self.stopped.fill(0)
            for report, error in checks.values():
                failed, value = report.get().tolist()
                if failed:
                    report.fill(0)
                    raise error(value)


@functools.cache
def gpu() -> Gpu:
    return Gpu()
