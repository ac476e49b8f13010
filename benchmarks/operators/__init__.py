"""What `benchmarks.kernels` times: each kernel and layer, and its counterpart in PyTorch."""
