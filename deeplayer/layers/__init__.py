"""The built-in layers. Each calls only kernels, so runs of them are fused and replayed."""
