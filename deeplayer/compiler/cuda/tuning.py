"""Choosing a tunable node's lowering by timing its candidates on the card."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from deeplayer.compiler.buffers.symbol import Buffer, Symbol
from deeplayer.compiler.cuda import choices
from deeplayer.compiler.cuda.executable import Executable
from deeplayer.compiler.cuda.gpu import gpu
from deeplayer.compiler.cuda.kernel import compile_kernels
from deeplayer.compiler.cuda.library import LibraryCall
from deeplayer.compiler.cuda.selection import compute_choice_key, record_nodes, select_lowerings
from deeplayer.compiler.cuda.tunable import Tunable

# A process starts no measurement once it has spent this many seconds on them, plus this share of
# its age. The fixed rule serves for the rest, and the next process goes on with them.
TUNING_SECONDS, _TUNING_SHARE = 30.0, 0.05
# The largest difference from the reference's result, as a share of its largest element.
_TOLERANCES = {"float32": 1e-4, "tf32": 5e-3, "bfloat16": 3e-2}
# A library's call takes no epilogue and shares no launch, which costs about this many seconds.
_LIBRARY_PENALTY = 1.5e-6
_TRIAL_SECONDS, _MOST_REPEATS = 1e-3, 128

_started, _spent = time.monotonic(), 0.0


def tune_nodes(nodes: Iterable[Tunable]) -> None:
    """Measure and store a choice for each node that has none, from the most costly."""
    global _spent
    for node in sorted(nodes, key=lambda node: -node.cost):
        key, start = compute_choice_key(node), time.monotonic()
        if _spent >= TUNING_SECONDS + _TUNING_SHARE * (start - _started):
            return
        if choices.find_choice(key) is None:
            with contextlib.suppress(MemoryError):  # CuPy's OutOfMemoryError is one.
                times = time_candidates(node)
                choices.store_choice(key, min(times, key=times.__getitem__))
            _spent += time.monotonic() - start


def time_candidates(node: Tunable) -> dict[str, float]:
    """The seconds of each candidate that is supported and agrees with the reference on random data.

    That is the fixed rule's choice where cuDNN is not installed.
    """
    device, real = gpu(), node.outputs[0].dtype
    may_round = device.precision == "bfloat16" and real == np.float32
    operands = [
        _create_operand(x, may_round and index not in node.exact, index)
        for index, x in enumerate((*node.inputs, *node.outputs))
    ]
    inputs, outputs = operands[: len(node.inputs)], operands[len(node.inputs) :]
    trial = replace(node, inputs=inputs, outputs=outputs)
    with record_nodes() as scratch:
        names, stopped = list(trial.candidates), scratch.capture(device.stopped)
    narrow = [x.buffer for x in operands if _get_memory(x).dtype != x.dtype]

    executables = {}
    for name in sorted(names, key=lambda name: name.startswith("cudnn")):
        nodes, selected = select_lowerings([trial], (), {trial: name}, {})
        if selected[trial] == name:
            executables[name] = Executable(nodes, {}, stopped, narrow=narrow, may_be_resident=False)
    compile_kernels(kernel for each in executables.values() for kernel in each.kernels)

    times, expected = {}, None
    for name, executable in executables.items():
        for x in outputs:
            _get_memory(x).fill(0xFFFF if x.buffer in narrow else np.nan)
        try:
            executable.run(())
        except RuntimeError:  # A library may refuse a plan only when it runs.
            if expected is None:
                raise
            continue
        found = [_read_values(x) for x in outputs]
        expected = found if expected is None else expected
        if found is expected or all(map(_is_close, found, expected)):
            calls = sum(isinstance(launch, LibraryCall) for launch in executable.launches)
            times[name] = measure_seconds(executable) + calls * _LIBRARY_PENALTY
    return times


def measure_seconds(executable: Executable) -> float:
    def time_run(repeats: int) -> float:
        gpu().cupy.cuda.get_current_stream().synchronize()
        start = time.perf_counter()
        executable.run((), repeats)
        gpu().cupy.cuda.get_current_stream().synchronize()
        return (time.perf_counter() - start) / repeats

    repeats = int(np.clip(_TRIAL_SECONDS / time_run(1) * 8, 2, _MOST_REPEATS))
    return min(time_run(repeats) for _ in range(3))


def _create_operand(x: Symbol, is_narrow: bool, seed: int) -> Symbol:
    """Memory with the layout of `x`. Floats are random, and integers are as large as can be."""
    cupy = gpu().cupy
    # A prime period keeps the pattern from lining up with any axis.
    values = np.random.default_rng(seed).standard_normal(min(x.span, 65_521))
    if x.dtype.kind != "f":
        values = np.full(len(values), np.iinfo(x.dtype).max)
    values = values.astype(x.dtype)
    values = (values.view(np.uint32) >> 16).astype(np.uint16) if is_narrow else values
    memory = cupy.tile(cupy.asarray(values), -(-x.span // len(values)))[: x.span]
    return replace(x, buffer=Buffer(x.span * x.dtype.itemsize, captured=memory), start=0)


def _get_memory(x: Symbol) -> Any:
    return x.buffer.captured


def _read_values(x: Symbol) -> Any:
    memory = _get_memory(x)
    return (
        (memory.astype(np.uint32) << 16).view(np.float32) if memory.itemsize == 2 else memory.copy()
    )


def _is_close(found: Any, expected: Any) -> bool:
    tolerance = _TOLERANCES[gpu().precision] if found.dtype == np.float32 else 1e-10
    return bool(abs(found - expected).max() <= tolerance * abs(expected).max())
