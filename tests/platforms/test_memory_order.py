"""The thread pool's shared fields are accessed atomically, which Arm's weak ordering requires."""

import re

import pytest

from deeplayer.compiler.cpu import workers
from deeplayer.compiler.cpu.llvm.pointer import Pointer
from tests.platforms.cross import emit_assembly

ROUTINES = [workers.emit_share, workers.emit_serve]
# Written before the thread starts, and never again.
CONSTANT_FIELDS = {workers._POOL, workers._INDEX}


def find_unordered_accesses(text):
    """Plain stores outside the stack, plain loads of mutable fields, and relaxed atomics."""
    stack, offsets = set(re.findall(r"(%\w+) = alloca", text)), {}
    for name, base, index in re.findall(r"(%\w+) = getelementptr i64, ptr (\S+), i64 (\S+)", text):
        offsets[name] = offsets.get(base, 0) + (int(index) if index.isdecimal() else 0)
    stores = [name for name in re.findall(r"store i64 \S+, ptr (%\w+)", text) if name not in stack]
    loads = [
        name
        for name in re.findall(r"load i64, ptr (%\w+)", text)
        if offsets.get(name, 0) >= workers._OWNED and offsets[name] not in CONSTANT_FIELDS
    ]
    return stores + loads + re.findall(r"monotonic|unordered", text)


@pytest.mark.parametrize("emit", ROUTINES)
def test_shared_fields_have_acquire_and_release_ordering(emit):
    text = emit().text("routine")
    assert not find_unordered_accesses(text)
    assembly = emit_assembly(re.sub(r".*@llvm\.x86\.sse2\.pause.*", "", text), "linux")
    instructions = set(re.findall(r"^\t(\w+)", assembly, re.MULTILINE))
    assert instructions >= {"ldar", "stlr", "casal", "swpal"}
    assert ("ldaddal" in instructions) == (emit is workers.emit_serve)


@pytest.mark.parametrize("emit", ROUTINES)
@pytest.mark.parametrize(
    ("method", "plain"),
    [("watch", Pointer.load), ("publish", lambda pointer, x: pointer.__setitem__(0, x))],
)
def test_a_planted_plain_access_is_found(emit, method, plain, monkeypatch):
    monkeypatch.setattr(Pointer, method, plain)
    assert find_unordered_accesses(emit().text("routine"))
