"""Timings of deeplayer beside its peers. Start with `python -m benchmarks --help`."""
