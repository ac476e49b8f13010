"""The sum of one loss for each output of a model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from deeplayer import kernels
from deeplayer.losses.report import (
    LossReport,
    add_scalars,
    as_report,
    count_rows,
    evaluate_loss,
)
from deeplayer_protocols import Layer, Loss, StructureError
from deeplayer_protocols.trees import containers, outline
from deeplayer_protocols.values import scale


class LossSum(Loss[Any], replayable=True):
    """Σ coefficientᵢ · lossᵢ(outputᵢ), with one named term for each output.

    `losses` is keyed by the outputs' names, or for a tuple of losses by their indices.
    """

    def __init__(self, losses: dict[Any, Layer], coefficients: Sequence[float]) -> None:
        self.losses, self.coefficients = losses, coefficients

    def children(self) -> tuple[Layer, ...]:
        return tuple(self.losses.values())

    def inspectable_apply(self, outputs: Any, /) -> tuple[float, Any]:
        report, derivative = self.compute_terms(outputs)
        return report.value, derivative

    def compute_terms(self, outputs: Any, /) -> tuple[LossReport, Any]:
        terms, masses, derivatives = {}, [], {}
        keys = match_keys(list(self.losses), outputs, "the model's output")
        entries = zip(self.losses.items(), self.coefficients, keys, strict=True)
        for (key, loss), coefficient, output_key in entries:
            output = get_part(outputs, output_key)
            result, derivative = evaluate_loss(loss, output)
            report, name = as_report(result, count_rows(output)), get_term_name(key)
            inner_terms = {f"{name}_{inner}": term for inner, term in report.terms.items()}
            for term_name, (value, mass) in (inner_terms or {name: report[:2]}).items():
                terms[term_name] = _multiply(value, coefficient), mass
            masses.append(report.mass)
            derivatives[output_key] = (
                derivative if coefficient == 1 else scale(derivative, coefficient)
            )
        container = containers[type(outputs)]
        assert container is not None
        all_keys = container.keys(outputs)
        total = add_scalars(value for value, _ in terms.values())
        return (
            LossReport(total, add_scalars(masses), terms),
            container.build(all_keys, [derivatives[key] for key in all_keys]),
        )

    def __repr__(self) -> str:
        return f"the losses {list(self.losses)}"


def get_term_name(key: Any) -> str:
    return key if isinstance(key, str) else f"loss_{key}"


def match_keys(keys: list[Any], tree: Any, description: str) -> list[Any]:
    """The key in `tree` for each of `keys`: by name if both have names, and else by position."""
    container = containers[type(tree)]
    own_keys = [] if container is None else list(container.keys(tree))
    if set(own_keys) == set(keys):
        return keys
    is_positional = type(tree) in (tuple, list) or keys == list(range(len(keys)))
    if len(own_keys) == len(keys) and is_positional and not isinstance(tree, dict):
        return own_keys
    raise StructureError(
        f"loss has the parts {keys}, so {description} must have the same, got {outline(tree)}"
    )


def get_part(tree: Any, key: Any) -> Any:
    is_attribute = isinstance(key, str) and not isinstance(tree, dict)
    return getattr(tree, key) if is_attribute else tree[key]


def split_outputs(keys: list[Any], tree: Any, description: str) -> list[Any]:
    """The part of `tree` for each of `keys`. `None` stands for `None` in each part."""
    if tree is None:
        return [None] * len(keys)
    return [get_part(tree, key) for key in match_keys(keys, tree, description)]


def _multiply(value: Any, coefficient: float) -> Any:
    if coefficient == 1:
        return value
    return kernels.elementwise(np.multiply, value, coefficient, dtype=np.float64)
