"""A strict stand-in for a GPU: the parts of CuPy, cuBLAS and cuDNN that are used, on the host.

`host` builds the CUDA text with AddressSanitizer and runs its grid. `state` holds the memory and
the streams. `arrays` and `module` stand for CuPy, and `cublas` and `cudnn` for those libraries.
"""
