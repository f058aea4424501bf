"""The CPU backend of the tuned engine: density fitting and XC quadrature in Numba kernels."""
