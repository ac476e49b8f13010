"""NVIDIA's own compiler, which needs no GPU."""

import re

from deeplayer.compiler.cuda.source import PREAMBLE

# What CuPy adds to every module.
OPTIONS = ("-ftz=true", "--std=c++17", "--device-as-default-execution-space")
# Any warning is an error, but for those of unused variables and of comparisons that are constant.
QUIET = ("--diag-suppress=177,550,186",)


def compiled(text, architecture, *extra_options):
    """The PTX of `text`. Naming a real architecture makes NVRTC go on to machine code."""
    from cuda.bindings import nvrtc

    def checked(status, *results):
        assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, status
        return results[0] if results else None

    def read(size_of, fill):
        buffer = bytearray(checked(*size_of(program)))
        checked(*fill(program, buffer))
        return buffer

    options = [
        each.encode() for each in (f"-arch={architecture}", *OPTIONS, *QUIET, *extra_options)
    ]
    program = checked(*nvrtc.nvrtcCreateProgram(text.encode(), b"kernels.cu", 0, [], []))
    try:
        [status] = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode().strip("\0 \n")
        assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log[:2000]
        assert not log, log[:2000]
        assert read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN).startswith(b"\x7fELF")
        return read(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).decode()
    finally:
        checked(*nvrtc.nvrtcDestroyProgram(program))


def check(text):
    """The modules in `text` compile for sm_90. Their float32 chains compile for sm_75 too, and have
    no float64 instruction."""
    text = PREAMBLE + text.replace(PREAMBLE, "")
    names = re.findall(r"__global__ void \S+ (\w+)\(", text)
    assert set(names) <= set(
        re.findall(r"\.entry (\w+)", compiled(text, "sm_90", "--Ofast-compile=max"))
    )
    ptx = compiled(text, "sm_75", "-DFLOAT32_ONLY")
    wide = [line for line in re.findall(r".*\.f64\b.*", ptx) if ".param" not in line]
    assert not wide, f"a float32 chain has float64 instructions: {wide[:3]}"
