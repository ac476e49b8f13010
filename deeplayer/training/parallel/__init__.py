"""Data-parallel training on MPI."""
