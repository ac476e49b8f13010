"""The array operations on which the NumPy front end and the derivative rules are written."""
