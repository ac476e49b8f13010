"""Ragged and sparse values, and the kernels for words and sequences."""
