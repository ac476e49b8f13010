"""The high-level IR: pure primitives, and scalar expressions."""
