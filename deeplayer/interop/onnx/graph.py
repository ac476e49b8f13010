"""`Graph`: what a layer's exporter is given."""

from __future__ import annotations

from typing import Any

from numpy.typing import DTypeLike

from deeplayer.backend.models import walk
from deeplayer.interop.onnx.builder import Builder
from deeplayer.interop.onnx.errors import ExportError
from deeplayer.interop.onnx.padded import Padded
from deeplayer.interop.onnx.registry import find_exporter, nearest
from deeplayer.interop.onnx.tensor import Tensor
from deeplayer_protocols import Layer, flatten
from deeplayer_protocols.errors import locate
from deeplayer_protocols.trees import dotted
from deeplayer_protocols.watch import sublayers


class Graph(Builder):
    """An ONNX graph being built. A layer adds itself in a method `to_onnx(self, graph, x)`.

    `x` has the structure of the layer's input, with a `Tensor` for each array and a `Padded` for
    each `Ragged`. So has the result.

    >>> import deeplayer as dl, numpy as np
    >>> from deeplayer.interop.onnx import Graph, Tensor, check_export
    >>> class Running(dl.PreservingFunction[None]):
    ...     def inspectable_apply(self, x): return x.cumsum(1) / 2, None
    ...     def backprop(self, x, aux, gradient): return gradient[:, ::-1].cumsum(1)[:, ::-1] / 2
    ...     def to_onnx(self, graph: Graph, x: Tensor) -> Tensor:
    ...         return graph.node("CumSum", x, 1) / 2
    >>> check_export(dl.Dense(3, 4) >> Running(), np.ones((2, 3)))
    """

    def __init__(self, model: Layer, real: DTypeLike) -> None:
        super().__init__(real, {id(part): name for name, part in walk(model)})
        self._paths: dict[int, str] = {}

    def export(self, layer: Layer, x: Any) -> Any:
        """Add a layer, such as a child of the one being exported, and return its output."""
        outer, path = (self.path, self._paths), self._paths.get(id(layer), "")
        self.path = dotted(self.path, path)
        self._paths = {id(child): name for name, child in reversed(sublayers(layer))}
        try:
            result = find_exporter(layer)(layer, self, x)
            leaves = flatten(result)[0]
            if not leaves or not all(isinstance(leaf, Tensor | Padded) for leaf in leaves):
                raise ExportError(f"its export must give tensors, not {result!r}")
            return result
        except ValueError as error:
            raise locate(error, layer, path)  # noqa: B904 (locate keeps the cause)
        except (TypeError, AttributeError) as error:
            failure = ExportError(f"it cannot be exported for the input {x}: {error}")
            raise locate(failure, layer, path) from error
        finally:
            self.path, self._paths = outer

    def export_as(self, kind: type[Layer], layer: Layer, x: Any) -> Any:
        """Add what the base class `kind` would compute for `layer`: an exporter's `super()`."""
        return nearest(kind)[1](layer, self, x)
