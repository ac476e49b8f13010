"""The built-in losses. Each holds its target, and its auxiliary data is its derivative."""
