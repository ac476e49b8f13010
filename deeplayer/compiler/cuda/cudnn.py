"""cuDNN's plans as candidates, through NVIDIA's `nvidia-cudnn-frontend`.

Plans that are not deterministic are excluded, and so are tensor cores unless they are allowed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Shape
from deeplayer.compiler.buffers.copies import copied
from deeplayer.compiler.buffers.graph import graph
from deeplayer.compiler.buffers.symbol import Symbol
from deeplayer.compiler.cuda.gpu import gpu
from deeplayer.compiler.cuda.library import LibraryCall, UnsupportedError, create_workspace
from deeplayer.compiler.cuda.tunable import Candidates

_TIMED_PLANS = 4  # The first that build, in the order of cuDNN's heuristics.
_ALIGNMENT = 8  # In elements: 16 bytes of bfloat16.
# A plan's workspace may be this many bytes, or as large as its operands.
_SMALL_WORKSPACE = 16 << 20

# Plans stay alive for the life of the process, since captured graphs use their kernels.
_plans: dict[Hashable, _Plans] = {}


@functools.cache
def load_frontend() -> Any:
    """The module, or None where it is not installed. Our own kernels then serve."""
    try:
        import cudnn

        cudnn.backend_version()
    except (ImportError, OSError, RuntimeError):
        return None
    return cudnn


@functools.cache
def _get_handle() -> Any:
    return gpu().retry_after_freeing(load_frontend().create_handle)


def list_plans(
    define_graph: Callable[..., Sequence[Any]],
    settings: Hashable,
    inputs: Sequence[Symbol],
    outputs: Sequence[Symbol],
    order: Shape,
    exact: Sequence[int] = (),
) -> Candidates:
    """`define_graph(builder, *input tensors)` gives the output tensors, and depends only on
    `settings`. An axis of one element gets the stride that it has in `order`. The operands at the
    indices `exact` are never stored as bfloat16."""
    if load_frontend() is None or outputs[0].dtype != np.float32:
        return {}

    def record_plan(rank: int) -> None:
        operands = [x if _is_aligned(x) else copied(x) for x in inputs] + list(outputs)
        precision = gpu().precision
        rounded = [i for i in range(len(operands)) if precision == "bfloat16" and i not in exact]
        layouts = [
            (x.shape, _get_strides(x, order), "BFLOAT16" if i in rounded else _TYPES[x.dtype.kind])
            for i, x in enumerate(operands)
        ]
        key = settings, precision, *layouts
        if key not in _plans:
            limit = max(_SMALL_WORKSPACE, sum(x.size * x.dtype.itemsize for x in operands))
            _plans[key] = _Plans(define_graph, layouts, len(inputs), limit)
        index, size = _plans[key].build_plan(rank)
        launch, count = functools.partial(_plans[key].launch, index), len(inputs)
        graph().add(LibraryCall(launch, operands[:count], outputs, create_workspace(size), rounded))

    return {f"cudnn {rank}": functools.partial(record_plan, rank) for rank in range(_TIMED_PLANS)}


_TYPES = {"f": "FLOAT", "i": "INT32"}


def _is_aligned(x: Symbol) -> bool:
    """Nothing is known of an argument's alignment."""
    offsets = x.start, x.buffer.shift_unit // x.dtype.itemsize
    return x.buffer.argument is None and not any(offset % _ALIGNMENT for offset in offsets)


def _get_strides(x: Symbol, order: Shape) -> Shape:
    strides, extent = list(x.steps), 1
    for axis in reversed(order):
        strides[axis] = strides[axis] if x.shape[axis] > 1 else extent
        extent = max(extent, strides[axis] * x.shape[axis])
    return tuple(strides)


class _Plans:
    """The plans of one operation, built as they are asked for."""

    def __init__(
        self,
        define_graph: Callable[..., Sequence[Any]],
        layouts: Sequence[tuple[Shape, Shape, str]],
        input_count: int,
        workspace_limit: int,
    ) -> None:
        cudnn = load_frontend()
        types, notes = cudnn.data_type, cudnn.numerical_note
        # The frontend reports a plan that it cannot build with any of these.
        self._errors = cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError, ImportError
        self._built: list[tuple[int, int]] = []
        self._workspace_limit = workspace_limit
        self._graph = builder = cudnn.pygraph(
            io_data_type=getattr(types, layouts[0][2]),
            intermediate_data_type=types.FLOAT,
            compute_data_type=types.FLOAT,
            handle=_get_handle(),
        )
        self._tensors = [
            builder.tensor(dim=list(shape), stride=list(strides), data_type=getattr(types, name))
            for shape, strides, name in layouts[:input_count]
        ]
        excluded = [notes.NONDETERMINISTIC, notes.REDUCED_PRECISION_REDUCTION]
        if gpu().precision == "float32":
            excluded += [notes.TENSOR_CORE, notes.DOWN_CONVERT_INPUTS]
        try:
            results = define_graph(builder, *self._tensors)
            for tensor, (shape, strides, name) in zip(results, layouts[input_count:], strict=True):
                tensor.set_output(True).set_dim(list(shape)).set_stride(list(strides))
                tensor.set_data_type(getattr(types, name))
            self._tensors += results
            builder.validate()
            builder.build_operation_graph()
            builder.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
            builder.deselect_numeric_notes(excluded)
            self._untried = iter(range(builder.get_execution_plan_count()))
        except self._errors:
            self._untried = iter(())

    def build_plan(self, rank: int) -> tuple[int, int]:
        """The index of the plan with this rank among those that build, and its workspace's size."""
        while len(self._built) <= rank:
            if (index := next(self._untried, None)) is None:
                raise UnsupportedError(f"cuDNN has {len(self._built)} plans for these operands")
            try:
                self._graph.build_plan_at_index(index)
            except self._errors:
                continue
            if (
                size := self._graph.get_workspace_size_plan_at_index(index)
            ) <= self._workspace_limit:
                self._built.append((index, size))
        return self._built[rank]

    def launch(self, index: int, addresses: Sequence[int], workspace: int, _size: int) -> None:
        handle = _get_handle()
        load_frontend().set_stream(handle, gpu().cupy.cuda.get_current_stream().ptr)
        operands = dict(zip(self._tensors, addresses, strict=True))
        self._graph.execute_plan_at_index(operands, workspace, index, handle)
