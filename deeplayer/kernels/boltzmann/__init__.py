"""The kernels of restricted Boltzmann machines."""
