"""`save`, and a file's contents."""

from __future__ import annotations

from typing import Any

import numpy as np

from deeplayer.backend.models import walk
from deeplayer.backend.random import get_stream
from deeplayer.backend.selection import Globs
from deeplayer.checkpoints import file
from deeplayer.checkpoints.atomic import PathLike, resolve_path
from deeplayer.checkpoints.capture import Capture
from deeplayer.checkpoints.file import CheckpointError
from deeplayer.checkpoints.nodes import Stored
from deeplayer.checkpoints.parts import take_selection
from deeplayer.checkpoints.tensors import transfer
from deeplayer.checkpoints.weights import require_finite_weights
from deeplayer_protocols import Layer, Optimizer, named_leaves
from deeplayer_protocols.errors import brief


def save(
    path: PathLike,
    model: Any,
    optimizer: Any = None,
    *,
    metadata: Any = None,
    select: Globs | None = None,
) -> None:
    """Write the model's state, the optimizer's and the random stream to a safetensors file.

    The path holds the whole old file or the whole new one, whatever happens meanwhile, and weights
    that are not finite never replace a file. State that cannot be stored is a `CheckpointError`.
    `metadata` is any JSON value, such as a vocabulary. `select` keeps only the part of the model
    whose names match its globs.

    >>> import deeplayer as dl, tempfile
    >>> model, twin = dl.Dense(3, 2), dl.Dense(3, 2)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     dl.save(f"{directory}/model.safetensors", model, metadata={"classes": ["no", "yes"]})
    ...     dl.load(f"{directory}/model.safetensors", twin)
    {'classes': ['no', 'yes']}
    >>> bool((twin.weight.value == model.weight.value).all())
    True
    """
    require_arguments("save", model, optimizer)
    stored = describe(model, optimizer, metadata)
    if select is not None:
        stored = take_selection(stored, select)
    if resolve_path(path).exists():
        require_finite_weights([*walk(model), *list_optimizers(model, optimizer)], path)
    file.write(path, *stored)


def require_arguments(function_name: str, model: Any, optimizer: Any) -> None:
    if next(walk(model), None) is None:
        raise CheckpointError(
            f"the path comes first, and then a layer or a dict of layers; got {brief(model)}"
        )
    if isinstance(optimizer, dict | list | tuple | Layer):
        hint = "; other values go in metadata=" if function_name == "save" else ""
        raise CheckpointError(
            f"optimizer must be one optimizer, got a {type(optimizer).__name__}. Give several "
            f"models and their optimizers as one dict, the models first: dl.{function_name}(path, "
            f'{{"generator": g, "critic": c, "g_optimizer": g_adam, "c_optimizer": c_adam}}){hint}'
        )


def list_optimizers(model: Any, optimizer: Any) -> list[tuple[str, Any]]:
    """`optimizer`, and the optimizers in a dict of models, each with its name."""
    leaves = [] if isinstance(model, Layer) else named_leaves(model)
    found = [(name, leaf) for name, leaf in leaves if isinstance(leaf, Optimizer)]
    return found if optimizer is None else [*found, ("optimizer", optimizer)]


def describe(
    model: Any, optimizer: Any, metadata: Any = None, training: Any = None, *, lenient: bool = False
) -> Stored:
    """A file's contents and tensors. `training` is the state of the training loop."""
    captured, loop = Capture(model, lenient=lenient), Capture({})
    contents = {
        "model": captured.model,
        "optimizer": None if optimizer is None else captured.optimizer(optimizer),
        "random": transfer(get_stream()).tolist(),
        "training": loop.encode(training, "training:"),
        "metadata": convert_to_json(metadata),
    }
    return Stored(contents, captured.tensors | loop.tensors)


def convert_to_json(value: Any, name: str = "metadata") -> Any:
    """`value` with NumPy scalars as Python's. What JSON cannot hold is a `CheckpointError`."""
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):  # JSON would silently convert it to a string.
                raise CheckpointError(f"the keys of {name} must be strings, got {key!r}")
        return {key: convert_to_json(part, f"{name}[{key!r}]") for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [convert_to_json(part, f"an item of {name}") for part in value]
    if (
        isinstance(value, np.generic | np.ndarray)
        and not value.ndim
        and value.dtype.kind in "biufU"
    ):
        value = value.item()
    if not isinstance(value, str | int | float | None):
        hint = "; convert it with tolist()" if isinstance(value, np.ndarray) else ""
        raise CheckpointError(
            f"{name} is a {type(value).__name__}, which is not a JSON value{hint}"
        )
    return value
