"""One transition, the kernels built on it, and the exact check."""
