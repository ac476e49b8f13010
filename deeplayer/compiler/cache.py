"""The plan cache: each traced function owns its plans, and all of them share one budget of bytes.

The oldest plans go first, so that a cache hit has no bookkeeping to do.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

from deeplayer.backend import threads

BUDGET_BYTES = 256 << 20
# The budget grows to hold this many of the largest plan, so a few huge ones never evict each other.
_LEAST_PLAN_COUNT = 4
_FILL_AFTER_EVICTION = 0.75
_MOST_SHORTCUTS = 4096


class PlanTable:
    """One function's plans, by key. Read `plans` and `shortcuts` directly.

    A shortcut is a key that is cheaper to compute, with whatever runs one of the plans. Shortcuts
    are dropped whenever a plan is.
    """

    def __init__(self) -> None:
        self.plans: dict[Hashable, Any] = {}
        self.shortcuts: dict[Hashable, Any] = {}

    def add_plan(self, key: Hashable, plan: Any) -> None:
        if key in self.plans:
            self.shortcuts.clear()
        self.plans[key] = plan
        PLAN_CACHE.add(self, plan)

    def add_shortcut(self, key: Hashable, target: Any) -> None:
        if len(self.shortcuts) >= _MOST_SHORTCUTS:
            self.shortcuts.clear()
        self.shortcuts[key] = target

    def clear_plans(self) -> None:
        self.shortcuts.clear()
        self.plans.clear()

    def remove_plans(self, plan_ids: set[int]) -> None:
        self.shortcuts.clear()
        for key, plan in list(self.plans.items()):
            if id(plan) in plan_ids:
                self.plans.pop(key, None)


class _Entry(NamedTuple):
    table: weakref.ref[PlanTable]
    plan: weakref.ref[Any]
    nbytes: int


class PlanCache:
    """It refers to plans weakly, so those of a deleted model are freed with it."""

    def __init__(self) -> None:
        self._entries: dict[object, _Entry] = {}
        self._nbytes = self._largest = 0  # Upper bounds: some plans may have been freed.

    def add(self, table: PlanTable, plan: Any) -> None:
        self._entries[object()] = _Entry(weakref.ref(table), weakref.ref(plan), plan.nbytes)
        self._nbytes, self._largest = self._nbytes + plan.nbytes, max(self._largest, plan.nbytes)
        if self._nbytes > max(BUDGET_BYTES, _LEAST_PLAN_COUNT * self._largest):
            self._evict(_FILL_AFTER_EVICTION)

    def clear(self) -> None:
        self._evict(0)

    def _evict(self, fill: float) -> None:
        """Keep the newest plans that fit in the fraction `fill` of the budget."""
        live = []
        for token, entry in list(self._entries.items()):
            table, plan = entry.table(), entry.plan()
            if table is None or plan is None:
                self._entries.pop(token, None)
            else:
                live.append((token, table, plan))
        sizes = [plan.nbytes for _, _, plan in live]
        self._nbytes, self._largest = sum(sizes), max(sizes, default=0)
        limit = fill * max(BUDGET_BYTES, _LEAST_PLAN_COUNT * self._largest)
        evicted: dict[PlanTable, set[int]] = {}
        for token, table, plan in live:
            if self._nbytes > limit:
                evicted.setdefault(table, set()).add(id(plan))
                self._entries.pop(token, None)
                self._nbytes -= plan.nbytes
        for table, plan_ids in evicted.items():
            table.remove_plans(plan_ids)


PLAN_CACHE = PlanCache()
threads.on_change.append(PLAN_CACHE.clear)  # A plan's tasks are cut for one thread count.
