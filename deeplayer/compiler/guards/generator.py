"""`generator()` in a trace: NumPy draws before each run, into arrays that the plan reads.

So a replay gets the very numbers that plain Python would, from any of the generator's methods.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from deeplayer.backend import random
from deeplayer.backend.arrays import Array
from deeplayer.backend.devices import overwrite, to_device
from deeplayer.compiler.ir.primitives.elementwise import update
from deeplayer.compiler.ir.structure import flatten_tree
from deeplayer.compiler.ir.tracer import Tracer
from deeplayer.compiler.ir.tracing import get_trace

type Refuse = Callable[[str, str], NoReturn]

_METHODS = {name for name in dir(np.random.Generator) if name[0] != "_"}
_METHODS -= {"bit_generator", "bytes", "shuffle", "spawn"}
_REMEDY = "compute it from `random`, `standard_normal` or `permutation(count)`"


class _Draw(NamedTuple):
    draw: Callable[[np.random.Generator], Any]
    target: Array


class Draws:
    """The generators that one trace made, each with its offset in the random stream."""

    def __init__(self, refuse: Refuse) -> None:
        self.generators: list[tuple[int, list[_Draw]]] = []
        self._refuse, self._offset = refuse, 0

    def count_key(self) -> None:
        self._offset += 1

    def create_generator(self) -> Any:
        self.count_key()
        counter = random.get_stream()[1, ...]
        update(_increment, [counter], [], np.dtype(np.float32), None, 0)
        self.generators.append((self._offset, []))
        return _TracedGenerator(self.generators[-1][1], self._refuse)

    def refuse_seed(self) -> NoReturn:
        self._refuse("creates a Parameter", "create layers in __init__")


class DrawingPlan:
    """A plan that makes new draws before each repeat."""

    guard: Callable[[], bool]
    runs_python = True

    def __init__(self, plan: Any, generators: Sequence[tuple[int, list[_Draw]]]) -> None:
        self._plan, self._generators = plan, generators
        self.nbytes = plan.nbytes + sum(x.nbytes for _, draws in generators for _, x in draws)
        self._lock = threading.RLock()  # All threads share the target arrays.

    def run(self, values: Sequence[Any], repeats: int = 1) -> Any:
        result = None
        with self._lock:
            for _ in range(repeats):
                for offset, draws in self._generators:
                    generator = random.peek_generator(offset)
                    for draw, target in draws:
                        overwrite(target, np.asarray(draw(generator)))
                result = self._plan.run(values)
        return result


def _increment(counter: Any) -> Any:
    return counter + 1


class _TracedGenerator:
    def __init__(self, draws: list[_Draw], refuse: Refuse) -> None:
        self._draws, self._refuse = draws, refuse

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        if not _has_tracer(loc, scale):
            return self._record("normal", loc, scale, size)
        return loc + scale * self._record("standard_normal", _get_shape(size, loc, scale))

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        if not _has_tracer(low, high):
            return self._record("uniform", low, high, size)
        return low + (high - low) * self._record("random", _get_shape(size, low, high))

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return functools.partial(self._record, name)
        if name[0] != "_" and hasattr(np.random.Generator, name):
            self._refuse(f"uses `{name}` of a generator", _REMEDY)
        raise AttributeError(f"'Generator' object has no attribute {name!r}")

    def _record(self, method: str, /, *arguments: Any, **options: Any) -> Any:
        if _has_tracer(arguments, options) or options.get("out") is not None:
            problem = f"passes a traced array or `out` to a generator's `{method}`"
            self._refuse(problem, _REMEDY)

        def draw(generator: np.random.Generator) -> Any:
            return getattr(generator, method)(*arguments, **options)

        example = np.array(draw(np.random.default_rng(0)), order="C")
        if example.dtype.kind not in "biuf":
            self._refuse(f"draws values of dtype {example.dtype}", _REMEDY)
        trace = get_trace()
        self._draws.append(_Draw(draw, to_device(example, trace.device)))
        return trace.capture(self._draws[-1].target)


def _has_tracer(*values: Any) -> bool:
    return any(isinstance(leaf, Tracer) for leaf in flatten_tree(values)[0])


def _get_shape(size: Any, *parameters: Any) -> Any:
    return np.broadcast_shapes(*map(np.shape, parameters)) if size is None else size
