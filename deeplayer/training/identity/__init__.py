"""What distinguishes one run from another: its data, settings and code, and its live model."""
