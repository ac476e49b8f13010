"""Nodes and constants, each checked and given its type as it is added."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from deeplayer.backend.devices import to_host
from deeplayer.backend.parameter import Parameter
from deeplayer.interop.onnx.errors import ExportError
from deeplayer.interop.onnx.tensor import Dimensions, Tensor
from deeplayer_protocols.trees import dotted

OPSET = 18
MOST_BYTES = 2**31 - 2**26  # A protobuf message holds 2 GiB, and the nodes need space too.

type Operand = Tensor | Parameter | ArrayLike
type Size = int | Tensor


class Builder:
    """Floats are of the type `real`. A `Parameter` is stored under its name in `names`, by id."""

    def __init__(self, real: DTypeLike, names: dict[int, str]) -> None:
        self.real: np.dtype[Any] = np.dtype(real)
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, onnx.TensorProto] = {}
        self.path = ""
        self._names, self._uses, self._bytes = names, Counter[str](), 0
        self._stored: dict[Any, tuple[Tensor, Parameter | None]] = {}
        self._labels: dict[str, int | str | None] = {}

    def node(
        self,
        operator: str,
        /,
        *inputs: Operand | None,
        shape: Dimensions | None = None,
        **attributes: Any,
    ) -> Tensor:
        """Add an operator of ONNX's opset 18, and return its first output.

        An input may be a `Parameter`, an array, a number, or `None` where it is optional. Give
        `shape` where ONNX cannot infer it.
        """
        return self.outputs(1, operator, *inputs, shape=shape, **attributes)[0]

    def outputs(
        self,
        count: int,
        operator: str,
        /,
        *inputs: Operand | None,
        shape: Dimensions | None = None,
        **attributes: Any,
    ) -> list[Tensor]:
        """Like `node`, for an operator with `count` outputs."""
        given = [None if x is None else self.tensor(x) for x in inputs]
        while given and given[-1] is None:  # onnxruntime can crash on an empty last name
            given.pop()
        names = [self.fresh(dotted(self.path, operator)) for _ in range(count)]
        sources = ["" if x is None else x.name for x in given]
        node = helper.make_node(operator, sources, names, names[0], **attributes)
        types = self._infer(node, [x for x in given if x is not None])
        results = []
        for name in names:
            made = types[name].tensor_type
            if shape is None and not made.HasField("shape"):
                raise ExportError(f"ONNX cannot tell the rank of {operator}'s result: give shape=")
            sizes = tuple(
                axis.dim_value if axis.HasField("dim_value") else axis.dim_param or None
                for axis in made.shape.dim
            )
            dtype = helper.tensor_dtype_to_np_dtype(made.elem_type)
            results.append(Tensor(self, name, dtype, sizes if shape is None else shape))
        self.nodes.append(node)
        return results

    def tensor(self, value: Operand, dtype: DTypeLike | None = None) -> Tensor:
        """`value` as a tensor. Anything else than one becomes a constant, which is stored once."""
        if isinstance(value, Tensor):
            if value.graph is not self:
                raise ExportError(f"{value} belongs to another export")
            return value if dtype is None else value.astype(dtype)
        parameter = value if isinstance(value, Parameter) else None
        array = np.asarray(to_host(value if parameter is None else parameter.value))
        if array.dtype.kind not in "biuf":
            raise ExportError(f"a constant holds real numbers, not {type(value).__name__}")
        kind = np.dtype(array.dtype.name if dtype is None else dtype)
        array = np.asarray(array, self.real if kind.kind == "f" else kind, order="C")
        identity = (
            id(parameter)
            if parameter is not None
            else hashlib.sha256(array.reshape(-1).data).digest()
        )
        key = identity, array.dtype, array.shape
        if key not in self._stored:
            self._bytes += array.nbytes
            if self._bytes > MOST_BYTES:
                raise ExportError(f"the weights pass {MOST_BYTES:,} bytes, all that a file holds")
            name = self.fresh(self._names.get(id(value), dotted(self.path, "constant")))
            self.constants[name] = numpy_helper.from_array(array, name)
            # The parameter is kept, so that its id stays its own.
            self._stored[key] = Tensor(self, name, array.dtype, array.shape), parameter
        return self._stored[key][0]

    def sizes(self, x: Tensor) -> list[Size]:
        """Each axis's size: a number if it is fixed, else a tensor. Both allow arithmetic."""
        sizes: list[Size] = []
        for axis, size in enumerate(x.shape):
            if isinstance(size, int):
                sizes.append(size)
            else:
                sizes.append(free := self.node("Gather", self.node("Shape", x), axis))
                self._labels[free.name] = size
        return sizes

    def reshape(self, x: Tensor, sizes: Sequence[Size]) -> Tensor:
        """`x` in another shape. Take what is free from `sizes`; there is no −1."""
        shape = tuple(self._labels.get(n.name) if isinstance(n, Tensor) else int(n) for n in sizes)
        if any(isinstance(size, int) and size < 0 for size in shape):
            raise ExportError(f"cannot reshape to {shape}: compute each size from graph.sizes")
        parts = [self.node("Unsqueeze", n, [0]) if isinstance(n, Tensor) else [n] for n in sizes]
        target = self.node("Concat", *parts, axis=0) if parts else np.zeros(0, np.int64)
        return self.node("Reshape", x, target, allowzero=1, shape=shape)

    def arange(self, size: Size) -> Tensor:
        label = self._labels.get(size.name) if isinstance(size, Tensor) else size
        return self.node("Range", 0, size, 1, shape=(label,))

    def fresh(self, name: str) -> str:
        """`name`, or if that is taken, `name` with a number."""
        self._uses[name] += 1
        return name if self._uses[name] == 1 else self.fresh(f"{name}_{self._uses[name]}")

    def _infer(self, node: onnx.NodeProto, inputs: list[Tensor]) -> dict[str, onnx.TypeProto]:
        types = {x.name: helper.make_tensor_type_proto(x.element_type, x.shape) for x in inputs}
        known = (x.name for x in inputs if x.ndim < 2 and x.name in self.constants)
        values = {name: self.constants[name] for name in known}
        try:
            return onnx.shape_inference.infer_node_outputs(
                onnx.defs.get_schema(node.op_type, OPSET),
                node,
                types,
                values,
                opset_imports=[helper.make_opsetid("", OPSET)],
            )
        except (
            onnx.defs.SchemaError,
            onnx.checker.ValidationError,
            onnx.shape_inference.InferenceError,
        ) as error:
            raise ExportError(f"ONNX refuses {node.op_type} of {inputs}: {error}") from error
