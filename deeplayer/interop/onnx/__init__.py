"""Export to ONNX, with a free batch size. It needs the `onnx` extra."""

from deeplayer.interop.onnx import (  # noqa: F401 (they register)
    attention,
    combinators,
    derived,
    images,
    rows,
    sequences,
)
from deeplayer.interop.onnx.errors import ExportError
from deeplayer.interop.onnx.graph import Graph
from deeplayer.interop.onnx.models import export, to_onnx
from deeplayer.interop.onnx.padded import Padded
from deeplayer.interop.onnx.registry import exporter
from deeplayer.interop.onnx.running import check_export, feeds, open_session
from deeplayer.interop.onnx.tensor import Tensor

__all__ = [
    "ExportError",
    "Graph",
    "Padded",
    "Tensor",
    "check_export",
    "export",
    "exporter",
    "feeds",
    "open_session",
    "to_onnx",
]
