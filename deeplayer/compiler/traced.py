"""Functions that are traced once for each set of shapes, then replayed."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from deeplayer.backend.devices import is_array, on_gpu
from deeplayer.backend.random import get_stream_index
from deeplayer.compiler.cache import PlanTable
from deeplayer.compiler.cpu.llvm.interpreter import compile_layout_key
from deeplayer.compiler.guards.plans import create_guarded_plan, weaken_method
from deeplayer.compiler.ir.inputs import as_array, is_foreign_array
from deeplayer.compiler.ir.recording import RECORDING
from deeplayer.compiler.ir.structure import unflatten_tree
from deeplayer.compiler.ir.tree_code import Flattener
from deeplayer.compiler.padding.history import ShapeHistory, find_bucket
from deeplayer.compiler.padding.plans import BucketPlan
from deeplayer.compiler.padding.samples import Sample
from deeplayer.compiler.plan import Plan, trace
from deeplayer.compiler.reference import reference

_PADDED = object()  # Starts the keys of buckets, and of the shapes that use them.


class Traced(PlanTable):
    """Replays `function`, which may only call kernels and take views, as one native program.

    Arguments and results are arrays, or any nesting of them. Other leaves are settings: each
    value, like each new shape, layout or dtype, is traced once. Arrays that the function finds
    for itself, such as weights, are read and written in place on every run, unless `constant`
    promises that nothing else changes them.
    """

    _guarded_names = ("function",)
    _most_variables = 2  # A batch size and a length.

    def __init__(self, function: Callable[..., Any], constant: bool = False) -> None:
        super().__init__()
        self.function, self._constant = weaken_method(function), constant
        self._history, self._flattener = ShapeHistory(self._most_variables), Flattener()

    def __call__(self, *arguments: Any) -> Any:
        if RECORDING.get() is not None:
            return self.function(*arguments)
        plan, values = self.plan(*arguments)
        return plan.run(values)

    def plan(self, *arguments: Any) -> tuple[Plan, list[Any]]:
        """The plan for these arguments, and the values to run it on."""
        values, structure = self._flattener.flatten(arguments, len(arguments))
        try:
            key = self.context(), structure, compile_layout_key()(tuple(values))
            plan = self.plans.get(key) or self.shortcuts[_PADDED, key]
            if plan.guard():
                return plan, values
        except (KeyError, TypeError):  # Neither a subclass of ndarray nor CuPy's is hashable.
            pass
        values = [as_array(v) if is_array(v) or is_foreign_array(v) else v for v in values]
        function, layouts = self.function, tuple(map(_describe_layout, values))
        plan = self.get_plan(
            (self.context(), structure, compile_layout_key()(layouts)),
            lambda *leaves: function(*unflatten_tree(structure, leaves)),
            values,
        )
        return plan, values

    def run_with_shortcut(self, key: Hashable, *arguments: Any) -> Any:
        """Run on flat `arguments`. If they needed no conversion, `key` then leads to the plan."""
        plan, values = self.plan(*arguments)
        if all(map(operator.is_, values, arguments)):
            self.add_shortcut(key, plan)
        return plan.run(values)

    def context(self) -> Hashable:
        """Whatever else the function's work depends on."""
        return get_stream_index()

    def get_plan(
        self, key: tuple[Any, ...], function: Callable[..., Any], values: Sequence[Any]
    ) -> Any:
        """The valid plan under `key`, which is created from `function` if there is none. The
        last item of `key` is the layout of `values`."""
        plan = self.plans.get(key) or self.shortcuts.get((_PADDED, key))
        if plan is not None and plan.guard():
            return plan
        if plan is not None:
            self._remove_stale_plans()
        if (plan := self._bind_bucket(key, function, values)) is not None:
            self.add_shortcut((_PADDED, key), plan)
            return plan

        def create_plan() -> Plan:
            return Plan(trace(function, values), values, self._constant)

        plan = self._guard(create_plan, function, values)
        self.add_plan(key, plan)
        return plan

    def _remove_stale_plans(self) -> None:
        """Those for other shapes would keep replaced weights alive."""
        self.remove_plans({id(plan) for plan in list(self.plans.values()) if not plan.guard()})

    def _bind_bucket(
        self, key: tuple[Any, ...], function: Callable[..., Any], values: Sequence[Any]
    ) -> Any:
        """What runs a padded plan on `values`, once their sizes have been seen to vary."""
        kinds = [(type(x), x.dtype, x.ndim) if is_array(x) else (type(x), x) for x in values]
        family, arrays = (key[:-1], *kinds), list(filter(is_array, values))
        found = self._history.find_pattern(family, tuple([n for x in arrays for n in x.shape]))
        if found is None or (bounds := find_bucket(found[1]))[0] == bounds[1] or 0 in found[1]:
            return None
        (pattern, sizes), axes = found, iter(found[0])
        if self._most_variables == 1 and min(pattern[: arrays[0].ndim], default=0) >= 0:
            return None  # What varies in a kernel is likely a weight, which each call would copy.
        fixed = [x for x in arrays if min([next(axes) for _ in x.shape], default=0) >= 0]
        settings = [x for x in values if not is_array(x)]
        layout = compile_layout_key()((*settings, *map(_describe_layout, fixed)))
        key = _PADDED, family, pattern, bounds, layout

        def sample(values: Sequence[Any]) -> Any:
            return self._guard(lambda: Sample(function, values), function, values)

        bucket = self.plans.get(key)
        if bucket is None or not bucket.guard():
            if bucket is not None:
                self._remove_stale_plans()
            bucket = BucketPlan(sample, values, pattern, bounds, self._constant)
            self.add_plan(key, bucket)
        return bucket.bind(sample, values, sizes)

    def _guard(
        self, create: Callable[[], Any], function: Callable[..., Any], values: Sequence[Any]
    ) -> Any:
        roots = [self.function, *(value for value in values if not is_array(value))]
        return create_guarded_plan(create, roots, self.create_fallback(function))

    def create_fallback(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """What runs in place of a plan that could be stale. A formula must not be compiled."""
        return reference()(function)


def _describe_layout(value: Any) -> Any:
    """What the native layout key gives for a NumPy array, for one on the GPU."""
    if on_gpu(value):
        return type(value), value.shape, value.strides, value.dtype, value.data.device_id
    return value
