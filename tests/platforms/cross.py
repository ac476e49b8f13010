"""Compiling routines for Arm on any host.

As a plugin, `pytest -p tests.platforms.cross`, it gives the host NEON's vector width and tiles, and
also compiles each routine that the tests run for macOS on Apple silicon.
"""

import dataclasses
import functools
import math
import os
import re
import tempfile

from llvmlite import binding

from deeplayer.compiler.cpu.llvm import compiler, target

MACHINES = {
    "linux": ("aarch64-linux-gnu", "neoverse-n1"),
    "macos": ("arm64-apple-darwin", "apple-m1"),
}
# Python's C API, and the functions of C99 that libSystem exports.
MATH = "|".join([*dir(math), "rint", "fmax", "fmin"])
ALLOWED_SYMBOLS = re.compile(rf"_(Py\w+|({MATH})f?|mem(cmp|cpy|set|move)|bzero|__sincosf?_stret)")


@functools.cache
def create_machine(triple, cpu):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple(triple).create_target_machine(cpu=cpu, opt=2, jit=True)


def emit_assembly(text, system):
    """`system` is a key of `MACHINES`, or a triple and a processor."""
    machine = create_machine(*MACHINES.get(system, system))
    return machine.emit_assembly(compiler.optimize_module(text, machine))


def find_called_symbols(assembly):
    return set(re.findall(r"^\tbl?\t(_\w+)", assembly, re.MULTILINE)) | set(
        re.findall(r"\s(_\w+)@GOTPAGE\b", assembly)
    )


def pytest_configure(config):
    cache = tempfile.TemporaryDirectory()
    config.add_cleanup(cache.cleanup)
    os.environ["DEEPLAYER_CACHE_DIR"] = cache.name
    neon = dataclasses.replace(target.target(), vector_bytes=16, registers=32)
    vars(target.target()).update(vars(neon))
    compile_for_host = compiler._compile

    def compile_for_both(text):
        portable = re.sub(r".*@llvm\.x86\.sse2\.pause.*", "", text)
        for symbol in find_called_symbols(emit_assembly(portable, "macos")):
            assert ALLOWED_SYMBOLS.fullmatch(symbol), f"a routine calls {symbol}"
        return compile_for_host(text)

    compiler._compile = compile_for_both
