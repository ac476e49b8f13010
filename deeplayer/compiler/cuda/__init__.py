"""Kernels for NVIDIA GPUs: CUDA C written from the same formulas, cuBLAS, and CUDA graphs."""
