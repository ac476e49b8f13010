"""A built-in loss as plain data, so that a new target does not need a new trace."""

from __future__ import annotations

from typing import Any

from deeplayer_protocols import Layer


def flatten_loss(loss: Layer) -> Any:
    """A tuple for `unflatten_loss`, or `loss` itself if it must run in Python."""
    # A subclass may keep anything, such as a number that differs in each batch.
    if type(loss) is not loss._declarer or not loss._replayable or loss.children():
        return loss
    return type(loss), " ".join(vars(loss)), *vars(loss).values()


def unflatten_loss(data: Any) -> Layer:
    if type(data) is not tuple:
        return data  # type: ignore[no-any-return]
    cls, names, *values = data
    loss: Layer = object.__new__(cls)
    vars(loss).update(zip(names.split(), values, strict=True))
    return loss
