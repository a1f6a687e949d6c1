"""Warmup as pure functions, which run in NumPy on the host and in JAX under a trace."""
