"""`load` and `read_metadata`."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from deeplayer.backend.models import walk
from deeplayer.backend.parameter import Parameter
from deeplayer.backend.random import get_stream
from deeplayer.backend.selection import Globs
from deeplayer.checkpoints import file
from deeplayer.checkpoints.atomic import PathLike
from deeplayer.checkpoints.capture import Capture
from deeplayer.checkpoints.decoder import ABSENT, Decoder
from deeplayer.checkpoints.file import CheckpointError
from deeplayer.checkpoints.nodes import Stored, rename_paths, replace_prefix
from deeplayer.checkpoints.parts import (
    PartialLoadWarning,
    list_parameter_names,
    take_prefix,
    take_selection,
)
from deeplayer.checkpoints.regrouping import align_paths, list_branch_sizes
from deeplayer.checkpoints.restore import Restore
from deeplayer.checkpoints.saving import list_optimizers, require_arguments
from deeplayer.checkpoints.tensors import transfer
from deeplayer.optimizers.rule import Rule


def load(
    path: PathLike,
    model: Any,
    optimizer: Any = None,
    *,
    select: Globs | None = None,
    prefix: str = "",
) -> Any:
    """Put a saved state into a model that is built like the saved one, and return the metadata.

    Parameters keep their live arrays. With an optimizer, the random stream is restored too. A file
    that is damaged or does not fit changes nothing: the `CheckpointError` names each mismatch.

    `prefix` takes the file's submodel at that path as the whole. `select` then loads only the
    names that match its globs, and a `PartialLoadWarning` lists the parameters that were left out.

    >>> import deeplayer as dl, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     dl.save(f"{directory}/model.safetensors", dl.Dense(3, 2))
    ...     dl.load(f"{directory}/model.safetensors", dl.Dense(3, 4))  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    deeplayer.checkpoints.file.CheckpointError: ... does not fit, so nothing was changed:
      outputs: the file has 2, the model has 4
      weight: the file has shape (2, 3) of float32, the model has shape (4, 3) of float32
      bias: the file has shape (2,) of float32, the model has shape (4,) of float32
    """
    require_arguments("load", model, optimizer)
    if not isinstance(prefix, str):
        raise CheckpointError(f"prefix must be a dotted path such as 'generator.', got {prefix!r}")
    stored = Stored(*file.read(path))
    errors = []
    with file.malformed_as_error(path):
        if prefix:
            stored = take_prefix(stored, prefix)
        for candidate in _list_nestings(stored, model, optimizer):
            try:
                part = candidate if select is None else take_selection(candidate, select)
                plan = plan_restore(path, part, model, optimizer)
                if candidate is not stored:
                    plan.check_optimizer_names()
                plan.require_fit(path)
                break
            except CheckpointError as error:
                errors.append(error)
        else:
            raise errors[0 if select is not None else -1]
        if "selected" in part.contents["model"]:
            _report_omissions(path, model, candidate, part, plan)
    plan.commit(path)
    return stored.contents.get("metadata")


def read_metadata(path: PathLike) -> Any:
    """The `metadata` that was saved, without a model: enough to build the one that will load it.

    >>> import deeplayer as dl, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     dl.save(f"{directory}/model.safetensors", dl.Dense(3, 2), metadata={"inputs": 3})
    ...     dl.read_metadata(f"{directory}/model.safetensors")
    {'inputs': 3}
    """
    return file.read_contents(path).get("metadata")


def plan_restore(source: PathLike, stored: Stored, model: Any, optimizer: Any) -> Restore:
    """The changes that undo `describe`. With an optimizer they include the random stream."""
    with file.malformed_as_error(source):
        plan = Restore(model, stored.contents["model"], stored.tensors)
        if optimizer is not None:
            plan.optimizer(optimizer, stored.contents["optimizer"])
        if list_optimizers(model, optimizer):
            stream = np.array(stored.contents["random"], np.uint64).reshape(2)
            plan.writes.append(functools.partial(transfer, stream, get_stream()))
    return plan


def read_training_state(stored: Stored) -> Any:
    """The `training` argument of `describe`."""
    decoder = Decoder(Capture({}), stored.tensors)
    training = decoder.decode(stored.contents["training"], ABSENT, "training:")
    if decoder.problems:
        raise CheckpointError(f"a callback's state cannot be rebuilt: {decoder.problems[0]}")
    return training


def _list_nestings(stored: Stored, model: Any, optimizer: Any) -> Iterator[Stored]:
    """`stored` as it is, and then with its chains nested as in `model`, if they differ."""
    yield stored
    described, present = stored.contents["model"], Capture(model, lenient=True).model
    if "forks" not in described or list(described["layers"]) == list(present["layers"]):
        return
    sizes = zip(list_branch_sizes(described), list_branch_sizes(present), strict=False)
    paths = align_paths(described, present)
    is_moved = any(paths[p] != p and paths[p] in present["layers"] for p in described["layers"])
    if not is_moved or any(first != second for first, second in sizes):
        return
    regrouped = rename_paths(stored, paths)
    if isinstance(optimizer, Rule) and optimizer.model is model and stored.contents["optimizer"]:
        state = regrouped.contents["optimizer"]["state"].get("state", {"keys": []})
        state["keys"] = [replace_prefix(name, paths) for name in state["keys"]]
    yield regrouped


def _report_omissions(
    path: PathLike, model: Any, whole: Stored, part: Stored, plan: Restore
) -> None:
    parameters = {name: each for name, each in walk(model) if isinstance(each, Parameter)}
    unloaded = [name for name, parameter in parameters.items() if id(parameter) not in plan.filled]
    stored = list_parameter_names(*whole.contents["model"]["state"].values())
    unused = [name for name in stored if name not in part.tensors]
    if unloaded or unused:
        warnings.warn(PartialLoadWarning(path, unloaded, unused), stacklevel=3)
