"""NumPy's functions, expressed in primitives. Importing a module installs its functions."""
