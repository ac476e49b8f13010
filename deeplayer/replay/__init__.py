"""The training step, fused chains and `compile`."""
