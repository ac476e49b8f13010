"""`Kernel`: the groups of one launch, as CUDA C."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from deeplayer.backend.threads import get_num_threads
from deeplayer.compiler.buffers.symbol import Buffer, Symbol
from deeplayer.compiler.cuda.blocks import GroupWriter
from deeplayer.compiler.cuda.elements import UNROLL, ChainWriter
from deeplayer.compiler.cuda.gpu import gpu
from deeplayer.compiler.cuda.groups import Group
from deeplayer.compiler.cuda.memory import Bases
from deeplayer.compiler.cuda.source import PREAMBLE, THREADS, Source, Storage

# Offsets are 32-bit while everything is under this, which leaves room for a loop's last step.
NARROW_OFFSETS = 1 << 30
_MODULE_CHARACTERS = 40_000  # NVRTC takes several times longer for so many than it takes to start.

# Modules stay loaded for the life of the process: a captured graph does not keep its kernels alive.
_compiled: dict[str, Any] = {}


class Kernel:
    """`fleeting` buffers never leave the registers, and `private` ones never leave their group."""

    def __init__(
        self,
        groups: Sequence[Group],
        stopped: Symbol,
        storage: Storage,
        fleeting: Collection[Buffer],
        private: Collection[Buffer],
    ) -> None:
        chains = [chain for group in groups for chain in group.chains]
        reach = max(
            max(work.reach, work.like.size + UNROLL * THREADS)
            for chain in chains
            for work in chain.works
        )
        reach = max(reach, *(access.symbol.span for chain in chains for access in chain.accesses))
        code = Source(np.dtype(np.int32 if reach < NARROW_OFFSETS else np.int64), storage)
        self.block_count = 0
        for group in groups:
            blocks, block = GroupWriter(group, private), code.block - self.block_count
            self.block_count += blocks.block_count
            is_own = (block >= 0) & (block < blocks.block_count) if len(groups) > 1 else None
            with code.when(is_own):
                blocks.write(ChainWriter(code, stopped, fleeting), block)
        has_tiles = not all(chain.is_plain for chain in chains)
        self.name, self.text = code.finish(1 if groups[0].resident else 2 if has_tiles else 0)
        self.slots = list(code.slots.values())

    def __call__(self, bases: Bases) -> None:
        arguments = [
            bases.setting(slot.symbol, slot.dtype)
            if slot.by_value
            else bases.array(slot.symbol, slot.span, slot.dtype)
            for slot in self.slots
        ]
        _compiled[self.name]((self.block_count,), (THREADS,), tuple(arguments))


def compile_kernels(kernels: Iterable[Kernel]) -> None:
    """Run NVRTC on those that are new, on several threads. CuPy keeps the result on disk."""
    texts = {kernel.name: kernel.text for kernel in kernels if kernel.name not in _compiled}
    names, device = sorted(texts, key=lambda name: len(texts[name])), gpu()
    count = min(
        get_num_threads(), len(names), 1 + sum(map(len, texts.values())) // _MODULE_CHARACTERS
    )

    def load_module(index: int) -> None:
        device.cupy.cuda.runtime.setDevice(device.number)
        own = names[index::count]
        module = device.cupy.RawModule(code="\n".join([PREAMBLE, *map(texts.__getitem__, own)]))
        _compiled.update({name: module.get_function(name) for name in own})

    def load_modules() -> None:
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(load_module, range(count)))

    if names:
        device.retry_after_freeing(load_modules)
