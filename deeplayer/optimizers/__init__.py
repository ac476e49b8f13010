"""Optimizers. Each is one formula, which `Rule` applies to any adjustment."""
