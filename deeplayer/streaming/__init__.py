"""Models that carry state from one chunk of a sequence to the next, and text generation."""
