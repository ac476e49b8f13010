"""Feeding an exported model to a runtime, and checking what comes out."""

from __future__ import annotations

import importlib.util
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike

from deeplayer.backend.arrays import Array
from deeplayer.backend.devices import to_host
from deeplayer.checkpoints.atomic import PathLike
from deeplayer.interop.onnx.models import Free, to_onnx
from deeplayer.interop.onnx.values import as_input, named_arrays, output_of
from deeplayer_protocols import Layer, map_leaves, training


def feeds(x: Any, dtype: DTypeLike = np.float32) -> dict[str, Array]:
    """A model's input as its export takes it, for `session.run(None, feeds(x))`.

    >>> import deeplayer as dl
    >>> from deeplayer.interop.onnx import feeds
    >>> {name: x.tolist() for name, x in feeds(dl.Ragged.from_lists([[4, 1], [2]])).items()}
    {'input': [[4, 1], [2, 0]], 'input.lengths': [2, 1]}
    """
    return named_arrays(as_input(x), "input", dtype)


def open_session(exported: onnx.ModelProto | PathLike) -> Any:
    """A runtime for an export or its file, with `run(output_names, feeds)`.

    It is onnxruntime on one thread if that is installed, and otherwise `onnx.reference`.

    >>> import deeplayer as dl, numpy as np
    >>> from deeplayer.interop.onnx import feeds, open_session, to_onnx
    >>> open_session(to_onnx(dl.ReLU(), np.ones((1, 2)))).run(None, feeds(np.array([[-1.0, 2.0]])))
    [array([[0., 2.]], dtype=float32)]
    """
    if not isinstance(exported, onnx.ModelProto):
        exported = onnx.load(exported)
    if not importlib.util.find_spec("onnxruntime"):
        from deeplayer.interop.onnx.reference import create_evaluator

        return create_evaluator(exported)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # A pool would take longer to start than a check to run.
    return onnxruntime.InferenceSession(
        exported.SerializeToString(), options, ["CPUExecutionProvider"]
    )


def check_export(
    model: Layer, example: Any, *others: Any, free: Free = None, tolerance: float = 1e-4
) -> None:
    """Export on `example`, and raise `AssertionError` unless the export agrees with the model.

    They are compared on the example, on `others`, and without `free` on a batch of another size.
    Each result may be off by `tolerance` times (1 + its size).

    >>> import deeplayer as dl, numpy as np
    >>> from deeplayer.interop.onnx import check_export
    >>> check_export(dl.Dense(4, 3) >> dl.GELU(), np.ones((2, 4)))
    """
    exported = to_onnx(model, example, free=free)
    onnx.checker.check_model(exported, full_check=True)
    session = open_session(exported)
    inputs = [to_host(as_input(x)) for x in (example, *others)]
    if free is None:
        inputs.append(map_leaves(_another_batch, inputs[0]))
    for x in inputs:
        with training(False):
            expected = named_arrays(output_of(model, x), "output", np.float32)
        for name, result in zip(expected, session.run(list(expected), feeds(x)), strict=True):
            shapes = {name: array.shape for name, array in feeds(x).items()}
            heading = f"the export's {name} is not the model's, for {shapes}"
            if result.shape != expected[name].shape:
                raise AssertionError(f"{heading}: shape {result.shape}, not {expected[name].shape}")
            np.testing.assert_allclose(
                result, expected[name], tolerance, tolerance, err_msg=heading
            )


def _another_batch(x: Any) -> Any:
    """The first row once more, and the rows in reverse."""
    return x[np.array([0, *reversed(range(len(x)))])] if getattr(x, "shape", ()) and len(x) else x
