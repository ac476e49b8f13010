"""How far a pass over the examples has come, with the sums from which its mean loss follows."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Protocol

from deeplayer.backend.arrays import Array
from deeplayer.losses.report import LossReport, as_report


@dataclass
class LossTotals:
    """`total` is Σ mass · loss and `mass` is Σ mass. `terms` has that pair for each term."""

    examples: int = 0
    total: float = 0.0
    mass: float = -1.0
    terms: dict[str, list[float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.mass < 0:  # A version 1 checkpoint has no mass: each example counted once.
            self.mass = float(self.examples)

    def add_batch(self, row_count: int, report: LossReport) -> None:
        mass = float(report.mass)
        self.examples += row_count
        self.total += mass * float(report.value)
        self.mass += mass
        for name, (value, term_mass) in report.terms.items():
            self._add_term(name, float(value) * float(term_mass), float(term_mass))

    def merge(self, other: LossTotals) -> None:
        self.examples += other.examples
        self.total += other.total
        self.mass += other.mass
        for name, (total, mass) in other.terms.items():
            self._add_term(name, total, mass)

    def _add_term(self, name: str, total: float, mass: float) -> None:
        before = self.terms.get(name, (0.0, 0.0))
        self.terms[name] = [before[0] + total, before[1] + mass]

    @property
    def mean_terms(self) -> dict[str, float]:
        return {name: total / mass if mass else 0.0 for name, (total, mass) in self.terms.items()}

    @property
    def mean_loss(self) -> float:
        """With named terms, the sum of their means, since each may have a mass of its own."""
        if self.terms:
            return sum(self.mean_terms.values())
        return self.total / self.mass if self.mass else 0.0


@dataclass
class Position(LossTotals):
    """How far an epoch has come: the steps so far, with their examples and losses."""

    steps: int = 0

    def add_step(self, row_count: int, report: Any) -> None:
        self.steps += 1
        self.add_batch(row_count, as_report(report, row_count))


class Runner(Protocol):
    """Takes steps, and counts those that succeed in `at`."""

    def advance(
        self, data: Any, order: Array, start: int, size: int, most: int, at: Position
    ) -> None:
        """Take from one to `most` steps, each on the next `size` examples of `order[start:]`, or
        on those that are left."""

    def take(self, batch: Any, at: Position) -> bool:
        """Step on a batch of an iterable, or `None` after its last. Says if the epoch goes on."""
