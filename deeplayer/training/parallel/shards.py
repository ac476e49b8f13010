"""Data-parallel steps: each rank works out the adjustment of its rows, and all apply the mean."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from deeplayer.backend import random
from deeplayer.backend.arrays import Array
from deeplayer.backend.devices import to_host
from deeplayer.losses.report import LossReport, as_report
from deeplayer.optimizers.lbfgs import LBFGS
from deeplayer.replay.step import weigh_step
from deeplayer.training.data.examples import count_examples, take_examples
from deeplayer.training.data.position import LossTotals, Position
from deeplayer.training.parallel.batch_norm import StatisticsExchange
from deeplayer.training.parallel.packing import (
    EXAMPLES,
    FLAG_COUNT,
    LOSS,
    MASS,
    Packet,
    Signature,
)
from deeplayer.training.parallel.rank_step import AdjustmentLayout, GradientStep, RankStep
from deeplayer_protocols import Layer, StructureError

if TYPE_CHECKING:
    from deeplayer.training.parallel.ranks import Ranks

# Ranks with iterables do not know each other's sizes, and only need random numbers of their own.
_ROWS_PER_RANK = 1 << 24


class Shards:
    """The `Runner` for several ranks. They must call it in step with each other."""

    def __init__(self, step: GradientStep, model: Layer) -> None:
        self._rank_step, self._has_terms = RankStep(step, model), False
        self._model = model

    def join(self, group: Ranks) -> Shards:
        """Start a run. The ranks have yet to agree on what they send."""
        self._group, self._agreed = group, Packet(())
        self._form: AdjustmentLayout | None = None
        self._rank_step.reset()
        group.cleanup.callback(self._rank_step.reset)  # It would keep the examples alive.
        self._exchange = StatisticsExchange(self._model, self._rank_step.step, group)
        group.cleanup.callback(self._exchange.restore_layers)
        return self

    def advance(
        self, data: Any, order: Array, start: int, size: int, most: int, at: Position
    ) -> None:
        each, extra = divmod(size, self._group.size)
        rank = self._group.rank
        first, count = rank * each + min(rank, extra), each + (rank < extra)
        # A rank with no rows works on one that counts for nothing, to keep its stream in step.
        own_start = start + first if count else start
        self._step(
            lambda: self._rank_step.packer(data, order, own_start, count)(), count, first, at
        )

    def take(self, batch: Any, at: Position) -> bool:
        count = 0 if batch is None else count_examples(batch=batch)
        pack = batch and (
            lambda: self._rank_step.pack(take_examples(batch, np.arange(count)), count)
        )
        return self._step(pack, count, self._group.rank * _ROWS_PER_RANK, at)

    def _step(self, pack: Any, count: int, first: int, at: Position) -> bool:
        optimizer, stream = self._rank_step.step.optimizer, random.get_stream().copy()
        totals, sparse, own = self._evaluate(pack, count, first)
        if not totals[EXAMPLES]:
            return False
        assert self._form is not None
        if isinstance(optimizer, LBFGS):
            optimizer._descend(
                self._get_means(totals, sparse, own),
                lambda: self._get_means(*self._evaluate(pack, count, first)),
                stream,
            )
        else:
            weigh_step(optimizer, LossReport(0.0, totals[MASS], {}), None)
            self._rank_step.update(self._form, sparse)
        at.steps += 1
        if self._has_terms:
            for rank_totals in self._group.gather(own):
                at.merge(rank_totals)
        else:
            at.merge(LossTotals(int(totals[EXAMPLES]), totals[LOSS], totals[MASS]))
        return True

    def _get_means(self, totals: list[float], sparse: Any, _own: LossTotals) -> tuple[float, Any]:
        """The loss and the adjustment of all ranks' rows."""
        assert self._form is not None
        return totals[LOSS] / (totals[MASS] or 1), self._rank_step.unpack(self._form, sparse)

    def _evaluate(self, pack: Any, count: int, first: int) -> tuple[list[float], Any, LossTotals]:
        """Sum the ranks' packets. Returns their head, the sparse parts and this rank's loss."""
        error, sparse, own = None, {}, LossTotals()
        try:
            random.FIRST_ROW[...] = first
            with self._exchange.run_step(count > 0):
                packed = pack and pack()
            if packed:
                self._form, sparse, loss = packed
                packed[0].packet.fetch()
                report = as_report(loss, count)
                self._has_terms = bool(report.terms)
                if count:
                    own.add_batch(count, report)
            elif self._form is not None:
                self._form.packet.flat.fill(0)
        except Exception as raised:
            error = raised
        finally:
            random.FIRST_ROW[...] = 0
        totals = self._sum(error, (0, count, own.mass, own.total))
        if totals[EXAMPLES] and self._form is not None and self._form.has_sparse:
            share = own.mass / totals[MASS] if totals[MASS] else 0.0
            sparse = self._join_sparse(sparse if count else {}, share)
        return totals, sparse, own

    def _sum(self, error: Exception | None, head: tuple[float, ...]) -> list[float]:
        """The step's one all-reduce. It also flags an error or a new layout, handled afterwards."""
        group, packet = self._group, self._agreed
        is_new = self._form is None or self._form.packet is not packet
        packet.head[:] = (1, *head[1:]) if error is not None or is_new else head
        group.add(packet.flat)
        totals: list[float] = packet.head.tolist()
        if not totals[FLAG_COUNT]:
            return totals
        group.share(error)
        signatures = group.gather(self._form and self._form.packet.signature)
        with group.together():
            _require_one(signatures)
        assert self._form is not None
        self._agreed = self._form.packet
        return self._sum(None, head)

    def _join_sparse(self, own: dict[str, Any], share: float) -> Any:
        """The mean of the sparse parts. Only the rows that some rank has touched are sent."""
        sent = {
            name: (to_host(part.rows), to_host(part.values) * share, part.height, type(part))
            for name, part in own.items()
        }
        received = [parts for parts in self._group.gather(sent) if parts]
        joined = {}
        for name in received[0]:
            rows, values, heights, kinds = zip(*(parts[name] for parts in received), strict=True)
            joined[name] = kinds[0](np.concatenate(rows), np.concatenate(values), heights[0])
        return joined


def _require_one(signatures: list[Signature | None]) -> None:
    for rank, signature in enumerate(signatures):
        if signature is None:
            raise StructureError(f"the iterable of rank {rank} gave no batch")
        if signature != signatures[0]:
            odd = sorted(set(signature) ^ set(signatures[0] or ()))
            raise StructureError(f"the adjustments of ranks 0 and {rank} differ in {odd}")
