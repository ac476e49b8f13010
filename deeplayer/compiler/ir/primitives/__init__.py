"""The primitives, each declared once with its shape rule and its NumPy reference."""
