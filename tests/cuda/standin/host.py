"""CUDA text, built for the host with AddressSanitizer and run over its launch grid."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from deeplayer.backend.cache import get_cache_directory

HERE = Path(__file__).parent
# Only the heap and shared memory are watched: a kernel's own arrays have constant indices.
SANITIZED = ("-fsanitize=address", "-fsanitize-recover=address", "--param=asan-stack=0")
KERNEL = re.compile(
    r'extern "C" __global__ void (?:__launch_bounds__\((\d+)\S* )?(\w+)\((.*?)\) \{'
)


class Fault(AssertionError):
    """Something that a GPU would refuse, or would get wrong without a word."""


class Parameter(NamedTuple):
    type: str
    pointer: bool


def built(text, *command):
    """The path of a shared library. It is kept, under a digest of all that went into it."""
    digest = hashlib.sha256(f"{command}{text}".encode()).hexdigest()[:32]
    path = get_cache_directory() / "emulated" / f"{digest}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        fresh = path.with_suffix(f".{os.getpid()}")
        arguments = [*command, "-shared", "-fPIC", "-pipe", "-", "-o", str(fresh)]
        done = subprocess.run(arguments, input=text, text=True, capture_output=True)
        if done.returncode:
            raise Fault(f"the text does not compile:\n{done.stderr[:2000]}")
        fresh.replace(path)
    return str(path)


class Runtime:
    def __init__(self):
        grid = built((HERE / "grid.c").read_text(), "gcc", "-O1", "-U_FORTIFY_SOURCE", "-x", "c")
        self.grid = ctypes.CDLL(grid, ctypes.RTLD_GLOBAL)
        self.grid.run_grid.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_uint] * 2
        found = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True)
        self.sanitizer = ctypes.CDLL(found.strip())
        self.sanitizer["__asan_init"]()
        self.allocate = self.sanitizer["memalign"]
        self.allocate.argtypes, self.allocate.restype = [ctypes.c_size_t] * 2, ctypes.c_void_p
        self.reports = []
        self._hear = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(self.reports.append)
        self.sanitizer["__asan_set_error_report_callback"](self._hear)


runtime = functools.cache(Runtime)


def seed_thread_order(seed):
    ctypes.c_uint.in_dll(runtime().grid, "order_seed").value = seed


class HostKernel:
    def __init__(self, library, name, most_threads, parameters, text):
        self.name, self.parameters, self.text = name, parameters, text
        self.most_threads = int(most_threads or 1024)
        self._entry = library[f"{name}_entry"]

    def run(self, blocks, threads, values):
        """`values` are each argument's bytes."""
        held = [ctypes.create_string_buffer(value) for value in values]
        table = (ctypes.c_void_p * len(held))(*map(ctypes.addressof, held))
        diverged = runtime().grid.run_grid(self._entry, table, blocks, threads)
        reports, runtime().reports[:] = list(runtime().reports), []
        if reports:
            raise Fault(f"{reports[0].decode()[:400]}\n{self.text}")
        if diverged:
            raise Fault(
                f"the threads of a block did not all reach one barrier or shuffle\n{self.text}"
            )


def kernels_in(text):
    """Each kernel of a module, by name."""
    runtime()
    heads, entries, signatures = list(KERNEL.finditer(text)), [], []
    for head in heads:
        declarations = head[3].replace(" __restrict__", "").split(",")
        types = [each.strip().rpartition(" ")[0] for each in declarations if each]
        values = ", ".join(f"*({kind}*)a[{index}]" for index, kind in enumerate(types))
        entries.append(f'extern "C" void {head[2]}_entry(void** a) {{ {head[2]}({values}); }}')
        signatures.append(
            [Parameter(t.removeprefix("const ").rstrip("*"), t.endswith("*")) for t in types]
        )
    poisoned = re.sub(
        r"__shared__ char shared\[\d+\];", r"\g<0> poison_shared(shared, sizeof shared);", text
    )
    whole = "\n".join([(HERE / "prelude.h").read_text(), poisoned, *entries])
    library = ctypes.CDLL(built(whole, "gcc", "-O0", "-std=c++17", *SANITIZED, "-x", "c++"))
    ends = [head.start() for head in heads[1:]] + [len(text)]
    return {
        head[2]: HostKernel(library, head[2], head[1], signature, text[head.start() : end])
        for head, signature, end in zip(heads, signatures, ends, strict=True)
    }
