"""Turns loops that are written in Python into machine code, through LLVM."""
