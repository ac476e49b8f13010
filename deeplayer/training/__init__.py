"""Training loops, and the replay that makes them fast."""
