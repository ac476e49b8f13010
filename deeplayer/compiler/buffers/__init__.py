"""The low-level IR: buffers, strides, accesses and lifetimes."""
