"""Kernels that slide a window over images."""
