"""Device-neutral rewrites. Each is a function from a graph to a graph."""
