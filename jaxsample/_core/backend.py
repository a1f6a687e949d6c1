"""The one switch between the CPU's variants of a kernel and an accelerator's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

_is_forced = False


def is_accelerator() -> bool:
    return _is_forced or jax.default_backend() != "cpu"


def get_full_precision() -> str:
    """Of products. A CPU's default is full already, and "highest" slows its gradients up to 10x."""
    return "highest" if is_accelerator() else "default"


def compute_product(a: Any, b: Any) -> Any:
    """`a @ b` at full precision. NumPy arrays stay on the host."""
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a @ b
    return jax.numpy.matmul(a, b, precision=get_full_precision())


@contextmanager
def use_full_precision() -> Iterator[None]:
    """Left to their defaults, a GPU or TPU would round the products in a user's functions."""
    with jax.default_matmul_precision(get_full_precision()):
        yield


def has_float64() -> bool:
    """Whether the default device computes in float64 and complex128, as a TPU does not."""
    return jax.default_backend() in ("cpu", "gpu")


@contextmanager
def simulate_accelerator() -> Iterator[None]:
    """Take the GPU and TPU branches on any machine, to test them. Traces are not shared."""
    global _is_forced
    before, _is_forced = _is_forced, True
    jax.clear_caches()
    try:
        yield
    finally:
        _is_forced = before
        jax.clear_caches()
