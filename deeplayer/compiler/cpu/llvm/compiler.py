"""Compiles `Code`, and keeps the machine code on disk under a digest of all that went into it."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from deeplayer.backend import system
from deeplayer.backend.cache import get_cache_directory
from deeplayer.compiler.cpu.llvm import functions, instructions  # noqa: F401 (they register NumPy's functions)
from deeplayer.compiler.cpu.llvm.code import Code
from deeplayer.compiler.cpu.llvm.target import target

_ANNOUNCE_AFTER_SECONDS = 0.25
_DIGEST_BYTES = 32

_lock = threading.Lock()
system.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)
_addresses: dict[str, int] = {}
_seconds_compiling = 0.0


def address_of(code: Code, label: str) -> int:
    """The address of the compiled function. It stays valid for the life of the process."""
    from llvmlite import binding

    recipe = (
        f"{binding.llvm_version_info} {binding.get_process_triple()} {target()} {code.text('f')}"
    )
    name = f"{label}_{hashlib.sha256(recipe.encode()).hexdigest()[:32]}"
    with _lock:
        if name not in _addresses:
            path = get_cache_directory() / f"{name}.o"
            machine_code = _read(path) or _write(path, _compile(code.text(name)))
            _engine().add_object_file(binding.ObjectFileRef.from_data(machine_code))
            _engine().finalize_object()
            _addresses[name] = _engine().get_function_address(name)
        return _addresses[name]


def _read(path: Path) -> bytes | None:
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        # Running a damaged file would crash the process.
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    return None


def _write(path: Path, machine_code: bytes) -> bytes:
    with contextlib.suppress(OSError):  # With no writable folder, each process compiles anew.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Leaving the block removes the temporary file, unless it has been renamed.
        with tempfile.NamedTemporaryFile(dir=path.parent, delete_on_close=False) as file:
            file.write(hashlib.sha256(machine_code).digest() + machine_code)
            file.close()
            os.replace(file.name, path)
    return machine_code


def optimize_module(text: str, machine: Any) -> Any:
    """Parse LLVM IR, and optimise it for the target `machine`."""
    from llvmlite import binding

    module = binding.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The loops are already vectorised and unrolled as they should be.
    options = binding.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_unrolling = options.loop_interleaving = False
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


def _compile(text: str) -> bytes:
    global _seconds_compiling
    started, machine = time.perf_counter(), _machine()
    machine_code: bytes = machine.emit_object(optimize_module(text, machine))
    before = _seconds_compiling
    _seconds_compiling += time.perf_counter() - started
    if before < _ANNOUNCE_AFTER_SECONDS <= _seconds_compiling:
        with contextlib.suppress(OSError, ValueError):  # A closed log must not end a run.
            print("deeplayer: compiling kernels for this processor, once", file=sys.stderr)
    return machine_code


def _new_machine() -> Any:
    from llvmlite import binding

    processor = target()
    return binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        cpu=processor.name, features=processor.features, opt=2, jit=True
    )


_machine = functools.cache(_new_machine)


@functools.cache
def _engine() -> Any:
    from llvmlite import binding

    binding.check_jit_execution()  # An error where a security policy would end the process.
    for name, address in system.get_missing_c_functions().items():
        binding.add_symbol(name, address)
    return binding.create_mcjit_compiler(binding.parse_assembly(""), _new_machine())
