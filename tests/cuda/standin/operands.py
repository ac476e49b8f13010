"""The memory that a library is given by address."""

import ctypes
from typing import NamedTuple

import numpy as np

from tests.cuda.standin import state

BFLOAT16 = np.dtype(np.uint16)


class Operand(NamedTuple):
    name: str
    address: int
    dtype: np.dtype
    shape: tuple
    steps: tuple

    def view(self):
        span = 1 + sum((n - 1) * step for n, step in zip(self.shape, self.steps, strict=True))
        state.require_memory(self.address, span * self.dtype.itemsize, self.name)
        memory = (ctypes.c_char * (span * self.dtype.itemsize)).from_address(self.address)
        strides = [step * self.dtype.itemsize for step in self.steps]
        return np.ndarray(self.shape, self.dtype, memory, 0, strides)

    def read(self, tf32=False):
        values = self.view()
        if self.dtype == BFLOAT16:
            return (values.astype(np.uint32) << 16).view(np.float32)
        # TF32 keeps 10 of the 23 bits.
        return (values.view(np.int32) + 0x1000 & ~0x1FFF).view(np.float32) if tf32 else values

    def write(self, values):
        if self.dtype == BFLOAT16:
            bits = np.asarray(values, np.float32).view(np.uint32)
            values = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        self.view()[...] = values


def overwrite_workspace(address, size):
    state.require_memory(address, size, "the workspace")
    ctypes.memset(address, 0xFF, size)
