"""From a model's adjustment to one gradient for each weight, and from their changes to moves."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from deeplayer.backend.parameter import Parameter
from deeplayer.compiler.guards.plans import Memo
from deeplayer.compiler.ir.expressions import unchanged
from deeplayer.compiler.ir.inputs import as_array, float_type
from deeplayer.compiler.ir.recording import RECORDING
from deeplayer.compiler.ir.structure import holds_only_arrays, unflatten_tree
from deeplayer.compiler.ir.tree_code import Flattener
from deeplayer.compiler.plan import trace
from deeplayer.compiler.replay import Replay
from deeplayer.derivatives.numbers import collect_numbers, map_numbers, weights_for
from deeplayer.kernels.sequences.sparse import SparseRows
from deeplayer.optimizers.accumulation import describe_zeros
from deeplayer.optimizers.changes import Entry, compute_changes, each
from deeplayer.optimizers.divergence import require_finite_update, select_checked
from deeplayer_protocols import LayerError, is_replayable, ties
from deeplayer_protocols.errors import locate
from deeplayer_protocols.layer import has_declared_methods
from deeplayer_protocols.trees import dotted

if TYPE_CHECKING:
    from deeplayer.optimizers.rule import Rule

ByLayer = dict[str, dict[str, Any]]


class Router:
    """Takes a rule's steps. Built-in layers move inside the replayed program; the others get their
    changes afterwards, through the model's own `move`."""

    _guarded_names = ("_rule_reference", "_layers", "observers")

    def __init__(self, rule: Rule) -> None:
        self._rule_reference = weakref.ref(rule)  # The rule owns its router.
        self._structure = Memo(self._analyze_model)
        self._flattener = Flattener()
        self._builders: dict[Hashable, Callable[[Any], Any] | None] = {}
        self.next_mass = np.ones(())
        """The weight of the next adjustment among those that are accumulated."""
        self.make_zero_adjustment: Callable[[], Any] | None = None
        self.observers: tuple[Any, ...] = ()
        """Objects whose `update()` is traced after the built-in layers have moved."""
        self._advance = Replay(self._apply_update)
        self._whole = Replay(self._build_and_move)

    @property
    def _rule(self) -> Any:
        return self._rule_reference()

    def _build_and_move(self, build: Callable[[Any], Any], updates: bool, *leaves: Any) -> Any:
        return self.moves(build(leaves), updates)

    def step(self, adjustment: Any, updates: bool) -> None:
        build = None
        if self.traces_whole and RECORDING.get() is None:
            # The bookkeeping costs more than a small model's update, so it too is done only once.
            leaves, structure = self._flattener.flatten(adjustment)
            form = structure, *map(type, leaves)
            if form not in self._builders:
                plain = holds_only_arrays(adjustment)
                self._builders[form] = partial(unflatten_tree, structure) if plain else None
            build = self._builders[form]
        moves = self._whole(build, updates, *leaves) if build else self.moves(adjustment, updates)
        if moves is not None:
            self._rule.model.move(moves)

    @property
    def traces_whole(self) -> bool:
        """Whether `moves` may be traced, given an adjustment that holds only arrays."""
        return self._structure.get()

    def _analyze_model(self) -> bool:
        model = self._rule.model
        layers_by_path = list(ties.walk(model))
        self._paths = {id(layer): path for path, layer in reversed(layers_by_path)}
        self._layers = {self._paths[id(layer)]: layer for _, layer in layers_by_path}
        self._has_own_move = ties.has_own_move(model)
        # A user's `split` may compute, and the weights that decay may be plain floats.
        return all(has_declared_methods(x) for _, x in layers_by_path if x._is_composite) and (
            not self._rule.has_weight_decay or is_replayable(model)
        )

    def moves(self, adjustment: Any, updates: bool) -> Any:
        """Take the step, and return what is left for the model's `move`, if anything."""
        leaves = ties.leaf_adjustments(self._rule.model, adjustment)
        self._structure.get()
        if any(id(x) not in self._paths for x, _ in leaves):
            self._analyze_model()
        if not updates:
            self.make_zero_adjustment = describe_zeros(adjustment)
        named = [(self._paths[id(layer)], layer, part) for layer, part in leaves]
        built_in, others, weights = {}, {}, {}
        for name, layer, part in named:
            if is_replayable(layer) and not self._has_own_move:
                built_in[name] = _with_arrays(part)
                continue
            found = collect_numbers(part)
            others[name] = {path: _as_gradient(number) for path, number in found.items()}
            if self._rule.has_weight_decay:
                weights[name] = {p: _as_weight(w) for p, w in weights_for(layer, found).items()}
        changes = self._advance(built_in, others, weights, updates)
        moves = {
            id(layer): map_numbers(lambda path, old: _convert_like(old, changes[name][path]), part)  # noqa: B023
            for name, layer, part in named
            if name in changes
        }
        return ties.with_leaf_adjustments(self._rule.model, adjustment, moves) if moves else None

    def _apply_update(
        self, built_in: dict[str, Any], others: ByLayer, weights: ByLayer, updates: bool
    ) -> ByLayer:
        """Move the built-in layers, and return the others' changes."""
        gradients = {name: collect_numbers(part) for name, part in built_in.items()} | others
        for name, part in built_in.items():
            if not weights_for(self._layers[name], gradients[name]):
                # A dry run, so that a refused adjustment changes no optimizer state.
                trace(partial(self._move, name, part), [])
        entries = self._collect_entries(gradients, weights)
        changes = compute_changes(self._rule, entries, updates)
        if not updates:
            return {}

        def change(name: str, path: str, gradient: Any) -> Any:
            own = changes.get(dotted(name, path))  # A shared `Parameter` moves at its first path.
            return each(np.zeros_like, gradient) if own is None else own

        for name, part in built_in.items():
            self._move(name, map_numbers(partial(change, name), part))
        for observer in self.observers:
            observer.update()
        unmoved = {dotted(name, path) for name, part in others.items() for path in part}
        require_finite_update(
            {
                key: own if key in unmoved else select_checked(own, entries[key].weight)
                for key, own in changes.items()
            }
        )
        return {
            name: {p: change(name, p, g) for p, g in part.items()} for name, part in others.items()
        }

    def _move(self, name: str, adjustment: Any) -> None:
        try:
            self._layers[name].move(adjustment)
        except ValueError as error:
            raise locate(error, self._layers[name], name)  # noqa: B904 (it keeps the cause)

    def _collect_entries(self, gradients: ByLayer, values: ByLayer) -> dict[str, Entry]:
        """Each gradient with its weight, by dotted name. Those of one `Parameter` are added."""
        entries: dict[str, Entry] = {}
        first: dict[int, str] = {}
        for name, layer in self._layers.items():
            found = weights_for(layer, gradients[name]) if name in gradients else {}
            for path, gradient in gradients.get(name, {}).items():
                key = dotted(name, path)
                weight: Any = found.get(path)
                if self._rule.has_weight_decay and weight is None:
                    problem = (
                        "weight decay cannot find its weights: declare them as Parameters, or name "
                        "the adjustment's keys or fields after the attributes that they adjust"
                    )
                    raise locate(LayerError(problem), layer, name)
                declared = isinstance(weight, Parameter)
                if declared and not weight.trainable:
                    continue
                dtype = weight.dtype if declared else float_type(gradient)
                if gradient.dtype != dtype:
                    gradient = each(unchanged, gradient, dtype=dtype)
                if declared and (key := first.setdefault(id(weight), key)) in entries:
                    gradient = _sum(entries[key].gradient, gradient)
                value = values.get(name, {}).get(path)
                value = weight.value if value is None and declared else value
                entries[key] = Entry(gradient, value, weight)
        return entries


def _sum(first: Any, second: Any) -> Any:
    if isinstance(first, SparseRows):
        return first + second
    return second + first if isinstance(second, SparseRows) else each(np.add, first, second)


def _as_weight(weight: Any) -> Any:
    return as_array(weight.value if isinstance(weight, Parameter) else weight)


def _as_gradient(number: Any) -> Any:
    return number if isinstance(number, SparseRows) else as_array(number, "a gradient")


def _with_arrays(adjustment: Any) -> Any:
    """A built-in layer's adjustment, where a list of numbers is an array."""
    if type(adjustment) is not dict:
        return adjustment
    return {n: as_array(v) if isinstance(v, list | float) else v for n, v in adjustment.items()}


def _convert_like(old: Any, new: Any) -> Any:
    """A change, as the kind of number that its gradient was."""
    if not isinstance(old, Real):
        return new
    return type(old)(new) if isinstance(old, np.floating) else float(new)
