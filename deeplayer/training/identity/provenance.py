"""What this process has done to a live model, so that resuming never undoes or skips training."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from deeplayer.backend.models import walk
from deeplayer.backend.parameter import Parameter
from deeplayer.checkpoints.weights import list_weights, read_weight
from deeplayer.training.identity.digests import compute_digest
from deeplayer_protocols import Layer


class _Exit(NamedTuple):
    """How a call with a checkpoint left one layer or parameter."""

    digest: str
    has_returned: bool


class Provenance(NamedTuple):
    """A model's relation to one run."""

    is_from_run: bool
    """All of its weights took part in the run, in this process."""
    is_modified: bool
    """Some weights have changed since the run left them."""
    has_returned: bool
    """The last call on that run ended without an exception."""


_exits: dict[int, dict[str, _Exit]] = {}  # by the part's id, and then by the run's


def _get_exits(part: Any) -> dict[str, _Exit]:
    if id(part) not in _exits:
        weakref.finalize(part, _exits.pop, id(part))
    return _exits.setdefault(id(part), {})


def count_set_parameters(model: Layer) -> int:
    """How many trainable parameters hold other values than their initializers gave."""
    parts = (part for _, part in walk(model, skip_frozen=True))
    return sum(isinstance(p, Parameter) and p.trainable and not p.holds_first_draw() for p in parts)


def record_exit(model: Layer, run_id: str, *, has_returned: bool) -> None:
    for part, weights in _list_weighted_parts(model):
        _get_exits(part)[run_id] = _Exit(_digest_weights(weights), has_returned)


def get_provenance(model: Layer, run_id: str) -> Provenance:
    parts = [(_get_exits(part).get(run_id), w) for part, w in _list_weighted_parts(model)]
    known = [(exit_, weights) for exit_, weights in parts if exit_ is not None]
    is_from_run = bool(known) and len(known) == len(parts)
    return Provenance(
        is_from_run,
        any(exit_.digest != _digest_weights(weights) for exit_, weights in known),
        is_from_run and all(exit_.has_returned for exit_, _ in known),
    )


def _list_weighted_parts(model: Layer) -> Iterator[tuple[Any, list[Any]]]:
    for name, part in walk(model, skip_frozen=True):
        if weights := [weight for _, weight in list_weights([(name, part)])]:
            yield part, weights


def _digest_weights(weights: list[Any]) -> str:
    return compute_digest(list(map(read_weight, weights)))
