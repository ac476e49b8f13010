"""Traces a function of kernels once, and replays it as a program for the CPU or the GPU."""
