"""Checks: each keeps a snapshot of some of one object's contents, to compare or restore later."""

from __future__ import annotations

import random
import weakref
from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from deeplayer.backend.parameter import Parameter
from deeplayer.compiler.guards.errors import Origin
from deeplayer.compiler.guards.table import Table
from deeplayer_protocols import Layer, Optimizer

type Snapshot = dict[Any, Any]

_MISSING = object()
_NUMBER_TYPES = (int, float, complex, np.number, np.bool_)


class WeakValue(weakref.ref[Any]):
    """Stands for an object that may own the plan, which must not keep its owner alive."""

    __slots__ = ()


def is_plan_owner(value: object) -> bool:
    cls = type(value)
    return Layer in cls.__mro__ or Optimizer in cls.__mro__ or hasattr(cls, "_guarded_names")


def _dereference(value: Any) -> Any:
    return value() if type(value) is WeakValue else value


def _is_same_value(old: Any, new: Any) -> bool:
    if _dereference(old) is new:
        return True
    if type(old) is not type(new):
        return False
    if type(old) is tuple:
        return len(old) == len(new) and all(map(_is_same_value, old, new))
    if isinstance(old, _NUMBER_TYPES):
        return repr(old) == repr(new)  # Unlike ==, it separates 0.0 from -0.0, and NaN equals NaN.
    return type(old) in (str, bytes) and old == new


class Check:
    """`names` selects what to read from `holder`. Library code has no `origin`."""

    def __init__(self, holder: Any, names: Any = None, origin: Origin | None = None) -> None:
        self._holder, self.names, self.origin = holder, names, origin
        self.snapshot = self.read(holder)

    @property
    def holder(self) -> Any:
        return _dereference(self._holder)

    def read(self, holder: Any) -> Snapshot:
        raise NotImplementedError

    def add_to(self, table: Table) -> bool:
        """Add the native comparison, and return whether there is one."""
        return False

    def restore(self, key: Any) -> None:
        """Undo the change at `key`, where that is possible."""

    def find_changed_keys(self) -> list[Any]:
        old, new = self.snapshot, self.read(self.holder)
        return [
            key
            for key in old | new
            if not _is_same_value(old.get(key, _MISSING), new.get(key, _MISSING))
        ]

    def weaken(self) -> list[Any]:
        """Replace references to plan owners by weak ones, and return those owners."""
        owners = [each for each in (self.holder, *self.snapshot.values()) if is_plan_owner(each)]
        if owners:
            weak = {id(owner): WeakValue(owner) for owner in owners}
            self._holder = weak.get(id(self.holder), self._holder)
            self.snapshot = {
                key: weak.get(id(value), value) for key, value in self.snapshot.items()
            }
        return owners

    def _restore_item(self, mapping: Any, key: Any) -> None:
        if key in self.snapshot:
            mapping[key] = self.snapshot[key]
        else:
            mapping.pop(key, None)


class Items(Check):
    """Some string keys of a dict, such as a module's globals."""

    def read(self, holder: Any) -> Snapshot:
        return {key: holder[key] for key in self.names if key in holder}

    def add_to(self, table: Table) -> bool:
        for key in self.names:
            table.add_item(self.holder, key)
        return True

    def restore(self, key: Any) -> None:
        self._restore_item(self.holder, key)


class Attributes(Check):
    """An instance's class, its attributes in `names`, and those that are layers or parameters."""

    names: Container[str]

    def read(self, holder: Any) -> Snapshot:
        names = self.names
        return {"__class__": type(holder)} | {
            name: value
            for name, value in vars(holder).items()
            if name in names or (self.origin is None and isinstance(value, Layer | Parameter))
        }

    def add_to(self, table: Table) -> bool:
        table.add_attributes(self.holder, self.snapshot)
        return True

    def restore(self, key: Any) -> None:
        self._restore_item(vars(self.holder), key)


class ClassAttributes(Check):
    """What `names` resolve to in a class, and the definitions that `super()` would find."""

    def read(self, holder: Any) -> Snapshot:
        names = self.names
        return {
            (base, name): value
            for base in holder.__mro__[:-1]
            for name, value in vars(base).items()
            if name in names
        }

    def add_to(self, table: Table) -> bool:
        return table.add_class(self.holder)

    def restore(self, key: Any) -> None:
        if key in self.snapshot:
            setattr(key[0], key[1], self.snapshot[key])
        elif key[1] in vars(key[0]):
            delattr(*key)


class Fields(Check):
    """Fields of a C struct: slots, a cell's contents, or a function's code and defaults."""

    def read(self, holder: Any) -> Snapshot:
        snapshot = {}
        for name in self.names:
            try:
                snapshot[name] = object.__getattribute__(holder, name)
            except (AttributeError, ValueError):  # An empty slot or cell.
                continue
        return snapshot

    def add_to(self, table: Table) -> bool:
        table.add_fields(self.holder)
        return True

    def restore(self, key: Any) -> None:
        if key in self.snapshot:
            object.__setattr__(self.holder, key, self.snapshot[key])
        elif key in self.read(self.holder):
            object.__delattr__(self.holder, key)


class Contents(Check):
    """All items of a list, set, deque or mapping, in order."""

    def read(self, holder: Any) -> Snapshot:
        if isinstance(holder, Mapping):
            return dict(enumerate(each for item in holder.items() for each in item))
        return dict(enumerate(holder))

    def add_to(self, table: Table) -> bool:
        if isinstance(self.holder, list):
            table.add_list(self.holder)
        elif type(self.holder) is dict:
            table.add_dict(self.holder)
        else:
            return False
        return True

    def restore(self, key: Any) -> None:
        holder, items = self.holder, list(self.snapshot.values())
        if hasattr(holder, "clear") and self.find_changed_keys():
            holder.clear()
            if isinstance(holder, Mapping):
                holder.update(dict(zip(items[::2], items[1::2], strict=True)))  # type: ignore[attr-defined]
            else:
                (holder.update if isinstance(holder, set) else holder.extend)(items)


class ArrayContents(Check):
    """The values of an array that the trace may have read on the host."""

    def read(self, holder: Any) -> Snapshot:
        return {"values": (holder.shape, holder.dtype.str, holder.tobytes())}

    def add_to(self, table: Table) -> bool:
        array = self.holder
        if array.flags.forc:
            table.add_fields(array)
            table.add_memory(array.ctypes.data, array.nbytes)
        return bool(array.flags.forc)

    def restore(self, key: Any) -> None:
        shape, _, content = self.snapshot[key]
        if self.holder.flags.writeable and self.holder.shape == shape:
            self.holder[...] = np.frombuffer(content, self.holder.dtype).reshape(shape)


class ContextValue(Check):
    """A context variable, such as the training mode."""

    def read(self, holder: Any) -> Snapshot:
        try:
            return {"value": holder.get()}
        except LookupError:
            return {}


class RandomState(Check):
    """The state of a NumPy or standard-library generator, which only a draw or a seed changes."""

    def read(self, holder: Any) -> Snapshot:
        if isinstance(holder, random.Random):
            return {"state": holder.getstate()}
        state = holder.get_state(legacy=False) if hasattr(holder, "get_state") else holder.state
        self._state = getattr(self, "_state", state)
        with np.printoptions(threshold=1 << 20):
            return {"state": repr(state)}

    def restore(self, key: Any) -> None:
        if isinstance(self.holder, random.Random):
            self.holder.setstate(self.snapshot[key])
        elif hasattr(self.holder, "set_state"):
            self.holder.set_state(self._state)
        else:
            self.holder.state = self._state
