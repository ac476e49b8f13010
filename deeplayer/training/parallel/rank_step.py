"""A rank's work on either side of the all-reduce: filling the packet, and applying its sums."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Real
from typing import Any, Protocol

import numpy as np

from deeplayer import kernels
from deeplayer.backend.arrays import Array
from deeplayer.backend.devices import to_device
from deeplayer.backend.models import device_of_model, walk
from deeplayer.backend.parameter import Parameter
from deeplayer.compiler.ir.inputs import as_array, float_type
from deeplayer.compiler.ir.recording import RECORDING
from deeplayer.compiler.replay import Replay
from deeplayer.derivatives.numbers import collect_numbers, map_numbers
from deeplayer.kernels.sequences.sparse import SparseRows
from deeplayer.losses.report import as_report
from deeplayer.optimizers.divergence import defer_update_checks
from deeplayer.optimizers.rule import Rule
from deeplayer.training.data.examples import take_batch, take_examples
from deeplayer.training.parallel.packing import EXAMPLES, MASS, Packet, Signature
from deeplayer_protocols import Layer, Optimizer


class GradientStep(Protocol):
    """A step that stops before the optimizer's."""

    optimizer: Optimizer

    @property
    def replayable(self) -> bool: ...

    def adjust(self, *batch: Any) -> tuple[Any, Any]:
        """The adjustment of the optimizer's model for a batch, and its loss or `LossReport`."""


class AdjustmentLayout:
    """One structure of adjustment: an example of it with no numbers, and the packet for them."""

    def __init__(self, adjustment: Any, packet: Packet) -> None:
        self.packet = packet
        self.kinds = {
            n: (_dtype(v), isinstance(v, Real)) for n, v in collect_numbers(adjustment).items()
        }
        self.has_sparse = not self.kinds.keys() <= packet.names
        self.blank = map_numbers(lambda *_: 0.0, adjustment)


_Packed = tuple[AdjustmentLayout, dict[str, Any], Any]
"""A rank's part of a step: the form whose packet it filled, its sparse rows, and its loss."""


class RankStep:
    _guarded_names = ("step", "_statistics")

    def __init__(self, step: GradientStep, model: Layer) -> None:
        self.step, self._model = step, model
        self._forms: dict[tuple[Signature, tuple[str, ...], str], AdjustmentLayout] = {}
        # A lone number would be frozen into a CUDA graph, and each step would need another graph.
        self._next = np.zeros(2, np.int64)[0, ...]
        self._statistics: dict[str, Parameter] = {}
        self._packed, self._put = Replay(self._pack), Replay(self._put_all)
        self._gathered, self._applied = Replay(self._gather_and_pack), Replay(self._apply)

    def reset(self) -> None:
        self._device = device_of_model(self._model)
        self._packer: tuple[Any, ...] = (None,)
        self._applier: tuple[Any, ...] = (None,)
        statistics = {
            f"statistic {name}": part
            for name, part in walk(self._model)
            if isinstance(part, Parameter) and not part.trainable and part.dtype.kind == "f"
        }
        if statistics != self._statistics:  # Another dict would fail the plans' guards.
            self._statistics = statistics

    def packer(self, data: Any, order: Array, start: int, count: int) -> Callable[[], _Packed]:
        """What packs the examples `order[start : start + count]`, or one that weighs nothing."""
        self._next[...] = start
        key = id(data), id(order), count, self._is_native
        if self._packer[0] != key:
            self._packer = key, self._packer_for(data, order, max(count, 1), count)
        pack: Callable[[], _Packed] = self._packer[1]
        return pack

    def _packer_for(self, data: Any, order: Array, rows: int, count: int) -> Callable[[], _Packed]:
        """It binds one plan where it can, as a lookup is measurable in a small model's step."""
        if not self._is_native:

            def pack() -> _Packed:
                start = int(self._next)
                return self.pack(take_examples(data, order[start : start + rows]), count)

            return pack
        return self._gathered.bind(data, order, rows, count)

    @property
    def _is_native(self) -> bool:
        return self.step.replayable and RECORDING.get() is None

    def pack(self, batch: Any, count: int) -> _Packed:
        packed: _Packed = (self._packed if self._is_native else self._pack)(batch, count)
        return packed

    def _gather_and_pack(self, data: Any, order: Array, rows: int, count: int) -> _Packed:
        return self._pack(take_batch(data, order, self._next, rows), count)

    def update(self, form: AdjustmentLayout, sparse: dict[str, Any]) -> None:
        optimizer = self.step.optimizer
        sparse = self._send_sums(form, sparse)
        if sparse or not self._is_native:
            return self._apply(form, sparse, None)
        assert isinstance(optimizer, Rule)
        optimizer.prepare(1)
        key = form, optimizer.phase
        if self._applier[0] != key:
            self._applier = key, self._applied.bind(form, {}, key[1])
        self._applier[1]()

    def unpack(self, form: AdjustmentLayout, sparse: dict[str, Any]) -> Any:
        """The mean adjustment, for an optimizer that evaluates a batch repeatedly."""
        sparse = self._send_sums(form, sparse)
        self._update_statistics(form)
        return _compute_mean_adjustment(form, sparse)

    def _send_sums(self, form: AdjustmentLayout, sparse: dict[str, Any]) -> Any:
        form.packet.send()
        return sparse if self._device == "cpu" else to_device(sparse, self._device)

    def _pack(self, batch: Any, count: int) -> _Packed:
        before = {name: kernels.copy(part.value) for name, part in self._statistics.items()}
        try:
            adjustment, loss = self.step.adjust(*batch)
            # Changes are averaged, not values, so that frozen statistics keep their bits.
            changes = {
                name: kernels.elementwise(np.subtract, part.value, before[name])
                for name, part in self._statistics.items()
            }
        finally:
            for name, part in self._statistics.items():
                kernels.assign(part.value, before[name])
        found = collect_numbers(adjustment)
        sparse = {name: part for name, part in found.items() if isinstance(part, SparseRows)}
        dense = {name: as_array(part) for name, part in found.items() if name not in sparse}
        signature = tuple((n, a.shape, _dtype(a).name) for n, a in (dense | changes).items())
        key = signature, tuple(sparse), self._device
        if key not in self._forms:
            self._forms[key] = AdjustmentLayout(adjustment, Packet(signature, self._device))
        mass = as_report(loss, count).mass if count else 0.0
        self._put(self._forms[key], dense, changes, as_array(mass), count)
        return self._forms[key], sparse, loss

    def _put_all(
        self,
        form: AdjustmentLayout,
        dense: dict[str, Array],
        changes: dict[str, Array],
        mass: Array,
        count: int,
    ) -> None:
        for weight, arrays in ((count, changes), (mass, dense)):
            for name, array in arrays.items():
                form.packet.put(name, array, weight)

    def _apply(self, form: AdjustmentLayout, sparse: dict[str, Any], _phase: bool | None) -> None:
        self._update_statistics(form)  # First, as in one process: the update may include an EMA.
        with defer_update_checks():
            self.step.optimizer.step(_compute_mean_adjustment(form, sparse))

    def _update_statistics(self, form: AdjustmentLayout) -> None:
        for name, part in self._statistics.items():
            kernels.update(np.add, [part.value], form.packet.mean(name, EXAMPLES, part.dtype))


def _compute_mean_adjustment(form: AdjustmentLayout, sparse: dict[str, Any]) -> Any:
    def compute_mean(name: str, _: Any) -> Any:
        if name in sparse:
            return sparse[name]
        dtype, is_float = form.kinds[name]
        array = form.packet.mean(name, MASS, dtype)
        return float(array) if is_float else array

    return map_numbers(compute_mean, form.blank)


def _dtype(number: Any) -> np.dtype[Any]:
    return float_type(number) if hasattr(number, "dtype") else np.dtype(np.float64)
