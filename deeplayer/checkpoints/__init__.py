"""Saving and loading. docs/checkpoints.md specifies the format."""
