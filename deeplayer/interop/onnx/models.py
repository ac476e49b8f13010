"""From a model and an example of its input to an ONNX file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper

from deeplayer.backend.arrays import Array
from deeplayer.checkpoints.atomic import PathLike, open_atomic
from deeplayer.interop.onnx.builder import OPSET
from deeplayer.interop.onnx.errors import ExportError
from deeplayer.interop.onnx.graph import Graph
from deeplayer.interop.onnx.padded import Padded
from deeplayer.interop.onnx.tensor import Tensor
from deeplayer.interop.onnx.values import as_input, lengths_name, named_arrays, output_of
from deeplayer.kernels.sequences.ragged import Ragged
from deeplayer_protocols import Layer, flatten, named_leaves, training, unflatten
from deeplayer_protocols.layer import require_layer

type Free = Mapping[int, str] | Sequence[Mapping[int, str]] | None


def export(
    path: PathLike, model: Layer, example: Any, *, free: Free = None, dtype: DTypeLike = np.float32
) -> None:
    """Write `to_onnx(model, example)` to `path`, atomically.

    >>> import deeplayer as dl, numpy as np
    >>> from deeplayer.interop.onnx import export
    >>> export("model.onnx", dl.Dense(4, 3) >> dl.Softmax(), np.ones((1, 4)))
    """
    contents = to_onnx(model, example, free=free, dtype=dtype).SerializeToString()
    with open_atomic(path) as file:
        file.write(contents)


def to_onnx(
    model: Layer, example: Any, *, free: Free = None, dtype: DTypeLike = np.float32
) -> onnx.ModelProto:
    """What `model` computes outside the training mode, on inputs like `example`, in opset 18.

    The batch size is free. To choose the free axes, name them: `free={0: "batch", 1: "steps"}`,
    or give such a mapping for each array of the input. Floats are of `dtype`. The graph's input is
    "input" and its output "output"; the parts of a tuple or a dict add their dotted paths. A
    `Ragged` is a padded array and "input.lengths", and its steps are free.

    >>> import deeplayer as dl, numpy as np
    >>> from deeplayer.interop.onnx import to_onnx
    >>> exported = to_onnx(dl.Dense(4, 3) >> dl.ReLU(), np.ones((1, 4)))
    >>> [node.op_type for node in exported.graph.node]
    ['Gemm', 'Relu', 'Identity']
    """
    require_layer(model)
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise ExportError(f"a graph is float32 or float64, not {np.dtype(dtype)}")
    graph, example = Graph(model, dtype), as_input(example)
    x, inputs = _declare(graph, example, free)
    with training(False):
        # This also refuses an example that does not fit, in the layers' own words.
        result = output_of(model, example)
        outputs = _outputs(graph, graph.export(model, x))
    _require_alike(outputs, named_arrays(result, "output", dtype))
    return _assemble(graph, type(model).__name__, inputs, outputs)


def _declare(graph: Graph, example: Any, free: Free) -> tuple[Any, list[Tensor]]:
    arrays, leaves = named_arrays(example, "input", graph.real), named_leaves(example, "input")
    choices = [free] * len(leaves) if free is None or isinstance(free, Mapping) else free
    if len(choices) != len(leaves) or not all(isinstance(c, Mapping | None) for c in choices):
        raise ExportError(
            f"free maps axes to names, as {{0: 'batch'}} does, or lists such a mapping for each of "
            f"the {len(leaves)} inputs; got {free}"
        )
    inputs: list[Tensor] = []

    def declare(name: str, axes: Mapping[int, str]) -> Tensor:
        shape: list[Any] = list(arrays[name].shape)
        for axis, label in axes.items():
            if axis not in range(-len(shape), len(shape)) or not isinstance(label, str):
                raise ExportError(
                    f"{name} of shape {arrays[name].shape} has no axis {axis} to name {label!r}"
                )
            shape[axis] = label
        inputs.append(Tensor(graph, graph.fresh(name), arrays[name].dtype, tuple(shape)))
        return inputs[-1]

    tensors: list[Tensor | Padded] = []
    for (name, leaf), choice in zip(leaves, choices, strict=True):
        axes = choice if choice is not None else {0: "batch"} if arrays[name].ndim else {}
        if isinstance(leaf, Ragged):
            values = declare(name, {1: f"{name}.steps", **axes})
            lengths = declare(lengths_name(name), {0: axes[0]} if 0 in axes else {})
            # Callers pad with anything, even with numbers that no word has.
            tensors.append(Padded(Padded(values, lengths).filled(), lengths))
        else:
            tensors.append(declare(name, axes))
    return unflatten(flatten(example)[1], tensors), inputs


def _outputs(graph: Graph, y: Any) -> dict[str, Tensor]:
    outputs: dict[str, Tensor] = {}
    for name, leaf in named_leaves(y, "output"):
        is_padded = isinstance(leaf, Padded)
        outputs |= (
            {name: leaf.filled(), lengths_name(name): leaf.lengths} if is_padded else {name: leaf}
        )
    return outputs


def _require_alike(outputs: dict[str, Tensor], expected: dict[str, Array]) -> None:
    def fits(tensor: Tensor, array: Array) -> bool:
        pairs = zip(tensor.shape, array.shape, strict=False)
        return tensor.ndim == array.ndim and all(a == b for a, b in pairs if isinstance(a, int))

    if outputs.keys() != expected.keys() or not all(fits(outputs[n], expected[n]) for n in outputs):
        shapes = [{name: x.shape for name, x in side.items()} for side in (outputs, expected)]
        raise ExportError(f"the graph gives {shapes[0]}, but the model {shapes[1]}")


def _list_inputs(node: onnx.NodeProto) -> list[str]:
    """With those of the nodes in its subgraphs, which may read the enclosing graph."""
    inner = (child for attribute in node.attribute for child in attribute.g.node)
    return [*node.input, *(name for child in inner for name in _list_inputs(child))]


def _assemble(
    graph: Graph, title: str, inputs: list[Tensor], outputs: dict[str, Tensor]
) -> onnx.ModelProto:
    nodes = [helper.make_node("Identity", [x.name], [name]) for name, x in outputs.items()]
    needed = {x.name for x in outputs.values()}
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.output):
            needed.update(_list_inputs(node))
            nodes.append(node)
    body = helper.make_graph(
        nodes[::-1],
        title,
        [x.describe() for x in inputs],
        [helper.make_tensor_value_info(n, x.element_type, x.shape) for n, x in outputs.items()],
        [constant for name, constant in graph.constants.items() if name in needed],
    )
    # The oldest file format that has the opset, so that older runtimes read it too.
    return helper.make_model_gen_version(
        body, opset_imports=[helper.make_opsetid("", OPSET)], producer_name="deeplayer"
    )
