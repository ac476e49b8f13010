"""Index work for ragged and sparse values: where sequences start, and which keys are equal."""

from __future__ import annotations

from deeplayer.compiler.buffers.copies import laid_out
from deeplayer.compiler.buffers.graph import graph
from deeplayer.compiler.buffers.nodes import Access
from deeplayer.compiler.buffers.symbol import Symbol
from deeplayer.compiler.cpu.llvm.instructions import where
from deeplayer.compiler.cpu.llvm.value import FLOAT32, INT64, Value
from deeplayer.compiler.cpu.routine import Call, Routine
from deeplayer.compiler.cpu.stage import Stage

_GOLDEN = 0x1E3779B97F4A7C15  # Odd, with well-mixed bits: Fibonacci hashing's multiplier, halved.
_SPREAD = 4  # Slots for each key, at least. Collisions are mispredicted branches, so few are best.
_CYCLES_A_KEY = 10


def _indices(count: int) -> Symbol:
    return Symbol.new((count,), INT64)


def lay_out(lengths: Symbol, capacity: int) -> tuple[Symbol, Symbol]:
    def make() -> tuple[Symbol, Symbol]:
        offsets, owners = _indices(len(lengths) + 1), _indices(capacity)
        sizes = {"sequences": len(lengths), "capacity": capacity}
        pointers = {
            "lengths": Access(laid_out(lengths, (0,))),
            "offsets": Access(offsets, writes=True),
        }
        graph().add(Stage([Call(_offsets, FLOAT32, (), pointers, {**sizes})], 1, len(lengths)))
        pointers = {"offsets": Access(offsets), "owners": Access(owners, writes=True)}
        graph().add(Stage([Call(_owners, FLOAT32, (), pointers, {**sizes})], 1, capacity / 4))
        return offsets, owners

    return graph().derived(lengths, ("lay out", capacity), make)


def _offsets(code: Routine) -> None:
    lengths, offsets, total = code.pointers["lengths"], code.pointers["offsets"], code.variable(0)
    offsets[0] = 0
    for sequence in code.loop(code.integers["sequences"]):
        total.value += (
            lengths[sequence].astype(INT64).clip(0, code.integers["capacity"] - total.value)
        )
        offsets[sequence + 1] = total.value


def _owners(code: Routine) -> None:
    offsets, owners, lanes = code.pointers["offsets"], code.pointers["owners"], code.lanes
    for sequence in code.loop(code.integers["sequences"]):
        stop = offsets[sequence + 1]
        for token in code.loop(stop, offsets[sequence], lanes):
            (owners + token).store(sequence.spread(lanes), code.first(stop - token, lanes))


def group(keys: Symbol, count: Symbol, most: int) -> tuple[Symbol, Symbol, Symbol, Symbol]:
    """A hash table numbers the keys, and a counting sort brings equal ones together. The table's
    size follows the live count, so neither the capacity nor the keys' range costs anything."""
    capacity = len(keys)
    results = {
        "distinct": _indices(most),
        "offsets": _indices(most + 1),
        "order": _indices(capacity),
        "found": Symbol.new((), INT64),
    }
    scratch = {"numbers": _indices(capacity), "table": _indices(2 * _SPREAD * capacity + 1)}
    pointers = {name: Access(x, writes=True) for name, x in (results | scratch).items()}
    pointers |= {"keys": Access(laid_out(keys, (0,))), "count": Access(count)}
    call = Call(_group, FLOAT32, (), pointers, {"capacity": capacity, "most": most})
    graph().add(Stage([call], 1, _CYCLES_A_KEY * capacity / 2))
    return results["distinct"], results["offsets"], results["order"], results["found"]


def _group(code: Routine) -> None:
    keys, distinct, offsets, order, numbers, table = (
        code.pointers[name] for name in ("keys", "distinct", "offsets", "order", "numbers", "table")
    )
    count = code.pointers["count"].load().clip(0, code.integers["capacity"])
    most = code.integers["most"]
    size, shift = code.variable(1), code.variable(63)
    with code.while_(lambda: size.value < _SPREAD * count):
        size.value, shift.value = 2 * size.value, shift.value - 1
    for slot in code.loop(size.value):
        table[slot] = -1
    for number in code.loop(count.clip(max=most) + 1):
        offsets[number] = 0

    # A slot holds the place of a key's first occurrence. A new key claims it with no branch.
    found = code.variable(0)
    for place in code.loop(count):
        key = keys[place].astype(INT64)
        probe = code.variable((key * _GOLDEN >> shift.value) & (size.value - 1))

        def first() -> Value:
            held = table[probe.value]  # noqa: B023
            return where(held < 0, place, held)  # type: ignore[no-any-return]  # noqa: B023

        with code.while_(lambda: keys[first()].astype(INT64) != key):  # noqa: B023
            probe.value = (probe.value + 1) & (size.value - 1)
        earliest = table[probe.value] = first()
        numbers[place] = found.value.clip(max=most - 1)
        own = numbers[place] = numbers[earliest]
        distinct[own] = key
        offsets[own + 1] += 1
        found.value = found.value.clip(min=own + 1)

    # Each entry starts as its group's start, and ends as the next one's.
    total = code.variable(0)
    for number in code.loop(found.value):
        members = offsets[number + 1]
        offsets[number + 1] = total.value
        total.value += members
    for place in code.loop(count):
        following = offsets + numbers[place] + 1
        free = following.load()
        order[free] = place
        following.store(free + 1)
    code.pointers["found"].store(found.value)
