"""Arrays, streams, and their transfer to the GPU."""
