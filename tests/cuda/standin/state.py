"""The stand-in's memory, streams and graphs, and a count of what it was asked to do."""

import bisect
import ctypes
import itertools
import threading
from collections import Counter, defaultdict

from tests.cuda.standin.host import Fault, runtime

counts = Counter()  # "launch", "product", "cudnn", "graph", "capture", "wait" and "upload".
_sizes, _starts, _live = {}, [], set()
_pool = defaultdict(list)
_pending = {}  # For each allocation, the stream whose work on it has not been waited for.
_captures = []
pool_is_full = threading.Event()  # While it is set, the pool holds all free memory.


class Memory:
    """Every bit starts as one, which is NaN. As in CuPy's pool, a freed block is the next to be
    handed out on the stream that allocated it, whatever work is pending on others."""

    def __init__(self, size):
        self.size, self.ptr, self.device_id = size, 0, 0
        if size:
            refuse_under_capture("allocation")
            self._free_list = _pool[size, get_current_stream().identity]
            if not self._free_list:
                start = runtime().allocate(256, size)
                _sizes[start] = size
                bisect.insort(_starts, start)
                self._free_list.append(start)
            self.ptr = self._free_list.pop()
            _live.add(self.ptr)
            _require_ordered(self.ptr, "a new allocation")
            ctypes.memset(self.ptr, 0xFF, size)

    def __del__(self, live=_live):
        if self.ptr:
            live.remove(self.ptr)
            self._free_list.append(self.ptr)


class MemoryPointer:
    def __init__(self, mem, offset):
        assert mem.ptr or not offset, "as in CuPy, a null pointer takes no offset"
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)


def require_memory(address, size, what):
    """Work on the current stream uses this memory."""
    start = _starts[bisect.bisect(_starts, address) - 1] if _starts else 0
    if size and (start not in _live or not start <= address <= start + _sizes[start] - size):
        raise Fault(f"{what} is not inside a live allocation on the device")
    _require_ordered(start, what)
    _pending[start] = get_current_stream().identity


def _require_ordered(start, what):
    if _pending.get(start) not in (None, get_current_stream().identity):
        raise Fault(f"{what} races with work that is pending on another stream")


def allocate_outside_pool():
    if pool_is_full.is_set():
        raise RuntimeError("CUDA_ERROR_OUT_OF_MEMORY")


def used_bytes():
    return sum(_sizes[start] for start in _live)


class Graph:
    """It holds numbers and addresses, and no array. Each branch runs as late as it can."""

    def __init__(self, steps):
        self._steps = steps

    def launch(self):
        refuse_under_capture("a graph's launch")
        counts["graph"] += 1
        for step in self._steps:
            step()


class Capture:
    def __init__(self, origin):
        self.thread, self.streams, self.is_valid = threading.current_thread(), {origin}, True


class Stream:
    """While it is captured, `steps` holds all the work that its next launch would wait for."""

    _numbers = itertools.count(16)

    def __init__(self, null=False, non_blocking=False, ptds=False):
        self.ptr = 0 if null else 2 if ptds else next(self._numbers)
        self.capture, self.steps = None, {}

    @property
    def identity(self):
        return threading.current_thread() if self.ptr == 2 else self.ptr

    def __enter__(self):
        _local.streams.append(self)
        return self

    def __exit__(self, *_):
        _local.streams.pop()

    def synchronize(self):
        with self:
            wait()

    def record(self):
        return self.capture, dict(self.steps)

    def wait_event(self, event):
        capture, steps = event
        if capture is None:
            raise Fault("events are used only to fork and join a capture")
        self.capture = capture
        capture.streams.add(self)
        self.steps |= steps

    def begin_capture(self):
        if not self.ptr:
            raise Fault("the default stream cannot be captured")
        refuse_under_capture("a second capture")
        counts["capture"] += 1
        self.capture = Capture(self)
        _captures.append(self.capture)

    def end_capture(self):
        capture, steps = self.capture, self.steps
        is_joined = all(stream.steps.keys() <= steps.keys() for stream in capture.streams)
        _captures.remove(capture)
        for stream in capture.streams:
            stream.capture, stream.steps = None, {}
        if not capture.is_valid:
            raise RuntimeError("cudaErrorStreamCaptureInvalidated")
        if not is_joined:
            raise Fault("a capture ended with a branch that was not joined")
        return Graph(list(steps))


Stream.null, Stream.ptds = Stream(null=True), Stream(ptds=True)


class _Local(threading.local):
    def __init__(self):
        self.streams = [Stream.null]


_local = _Local()


def get_current_stream():
    return _local.streams[-1]


def submit(kind, step):
    """Do `step` now, or record it if the current stream is being captured."""
    stream = get_current_stream()
    if stream.capture is None:
        refuse_under_capture("work on another stream")
        counts[kind] += 1
        step()
    elif stream.capture.is_valid:
        stream.steps[step] = None
    else:
        raise RuntimeError("cudaErrorStreamCaptureInvalidated")


def refuse_under_capture(what):
    if any(capture.thread is threading.current_thread() for capture in _captures):
        raise Fault(f"{what} during a capture")


def wait():
    """The host waits for the current stream."""
    refuse_under_capture("a read by the host")
    counts["wait"] += 1
    identity = get_current_stream().identity
    for start in [start for start, stream in _pending.copy().items() if stream == identity]:
        _pending.pop(start, None)


def synchronize_device():
    wait()
    _pending.clear()
    for capture in _captures:
        capture.is_valid = False
