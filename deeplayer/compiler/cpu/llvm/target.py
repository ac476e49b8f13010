"""The processor that code is generated for."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from deeplayer.compiler.buffers.symbol import CHECK_BOUNDS as CHECK_BOUNDS


@dataclass(frozen=True)
class Target:
    """A processor's name and features as LLVM spells them, and its vector registers."""

    name: str
    features: str
    x86: bool
    vector_bytes: int
    registers: int

    @property
    def has_bfloat16(self) -> bool:
        """Whether it has a dot product of bfloat16 pairs."""
        return not {"+avx512bf16", "+bf16"}.isdisjoint(self.features.split(","))

    @property
    def family(self) -> str:
        """The register file that tiles are chosen for. SSE has the same 16 registers as AVX2."""
        return "avx2" if self.registers == 16 else "neon" if self.vector_bytes == 16 else "avx512"


@functools.cache
def target() -> Target:
    """The host, or the lesser processor that `DEEPLAYER_CPU` names: `avx2` or `generic`."""
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    # Not `platform.machine()`, which names the host when Windows on Arm emulates an x86 Python.
    x86 = binding.get_process_triple().startswith("x86_64")
    host = binding.get_host_cpu_features()
    choice = os.environ.get("DEEPLAYER_CPU", "host")
    if choice == "generic":
        return Target("generic", "", x86, 16, 16 if x86 else 32)
    if choice == "avx2" and host.get("avx2") and host.get("fma"):
        return Target("haswell", "", x86, 32, 16)
    if choice != "host":
        raise ValueError(
            f"DEEPLAYER_CPU is 'host', 'generic' or, on a processor that has it, 'avx2'; "
            f"got {choice!r}"
        )
    width = 64 if host.get("avx512f") else 32 if host.get("avx2") else 16
    registers = 16 if x86 and width < 64 else 32
    return Target(binding.get_host_cpu_name(), host.flatten(), x86, width, registers)


def lanes_of(dtype: np.dtype[Any]) -> int:
    """How many elements one vector register holds."""
    return target().vector_bytes // max(dtype.itemsize, 4)
