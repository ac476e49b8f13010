"""Tuned loops for the CPU, and the programs that string them together."""
