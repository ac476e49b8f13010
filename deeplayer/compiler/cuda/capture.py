"""Capturing launches in a CUDA graph, with forked ones on branches of their own."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from deeplayer.compiler.cuda.gpu import gpu
from deeplayer.compiler.cuda.layout import Layout, LoopLaunch
from deeplayer.compiler.cuda.memory import Bases


def capture_graph(layout: Layout, bases: Bases, step_count: int) -> Any:
    """A graph of so many steps, which can be launched on any stream. None if the capture was
    invalidated, as it is when another thread synchronizes the device meanwhile."""
    with contextlib.suppress(RuntimeError), gpu().capture_stream as main:
        main.begin_capture()
        try:
            for _ in range(step_count):
                _launch_step(layout, bases, gpu().side_streams)
        finally:
            graph = main.end_capture()
        return graph
    return None


def _launch_step(layout: Layout, bases: Bases, side_streams: Sequence[Any]) -> None:
    main, sides = gpu().cupy.cuda.get_current_stream(), itertools.cycle(side_streams)
    pending: list[tuple[int, Any]] = []  # The deadline of each forked launch, and its end.

    def join_launches(level: float) -> None:
        for entry in [entry for entry in pending if entry[0] <= level]:
            main.wait_event(entry[1])
            pending.remove(entry)

    try:
        for timing, launch in zip(layout.schedule, layout.launches, strict=True):
            join_launches(timing.level)
            if not timing.forked:
                _record_launch(launch, bases)
                continue
            with next(sides) as side:
                side.wait_event(main.record())
                try:
                    _record_launch(launch, bases)
                finally:
                    pending.append((timing.deadline, side.record()))
    finally:  # A capture cannot end with a branch open.
        join_launches(math.inf)


def _record_launch(launch: Callable[[Bases], None], bases: Bases) -> None:
    if isinstance(launch, LoopLaunch):
        for inner in launch.iterate_bases(bases):
            _launch_step(launch.body, inner, launch.side_streams)
    else:
        launch(bases)
