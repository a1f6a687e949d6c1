"""Argument checks. Concrete values raise here; traced ones pass, and kernels turn them to NaN."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

lazy from jaxsample._core.memory import get_available_memory


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_tracing(*trees: Any) -> bool:
    """Whether a leaf is traced, or `jit` is staging every operation."""
    return is_traced(trees, jax.device_put(np.int32(0)))


def check_key(key: Any) -> Array:
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    typed = dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    if not (typed or dtype == np.uint32) or shape is None:
        raise TypeError(f"key must be a JAX random key, got {key!r}. Use jax.random.key(seed).")
    if len(shape) != (0 if typed else 1):
        raise ValueError(f"key must be one key, got shape {shape}. Use jax.vmap for several.")
    return key


def check_count(name: str, value: Any, minimum: int = 1) -> int:
    """Accept any integral value, 1e4 included."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        value = int(value)
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a concrete integer, got {value!r}.") from None
    if count < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {count}.")
    return count


def check_shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, Sequence) else np.atleast_1d(shape)
    return tuple(check_count("each entry of shape", size, minimum=0) for size in sizes)


def check_scalar(
    name: str, value: Any, *, above: float = -math.inf, at_most: float = math.inf
) -> Any:
    """Return a finite real in (above, at_most] as a Python float, or a traced scalar as it is."""
    array = value if is_traced(value) else np.asarray(value)
    if not hasattr(array, "dtype") or array.dtype.kind not in "iufV":
        raise TypeError(f"{name} must be a real number, got {value!r}.")
    if array.ndim:
        raise ValueError(
            f"{name} must be a scalar, got shape {array.shape}. Use jax.vmap for several values."
        )
    if is_traced(value):
        return value
    number = float(array)
    if not (math.isfinite(number) and above < number <= at_most):
        requirement = "positive and finite" if above == 0 else "finite"
        limits = f", in ({above:g}, {at_most:g}]" if at_most < math.inf else ""
        raise ValueError(f"{name} must be {requirement}{limits}, got {number!r}.")
    return number


def check_devices(devices: Sequence[Any] | None) -> tuple[Any, ...] | None:
    if devices is None:
        return None
    selected = tuple(np.ravel(devices))
    if not all(isinstance(d, jax.Device) for d in selected) or not 0 < len(selected) == len(
        set(selected)
    ):
        raise ValueError(f"devices must be distinct devices from jax.devices(), got {devices!r}.")
    return selected


def check_memory(subject: str, num_bytes: float, remedy: str, devices: Sequence[Any] = ()) -> None:
    """For arrays on the host, or spread over these local `devices`."""
    if num_bytes < 2**26:
        return
    free, where = get_available_memory(devices)
    if num_bytes > free:
        raise ValueError(
            f"{subject} need {num_bytes / 1e9:,.1f} GB of memory, but "
            f"{max(free, 0) / 1e9:,.1f} GB is free {where}. {remedy}"
        )


def convert_position(position: Any) -> Any:
    """Make every leaf an array of a definite dtype, so that a step keeps the types it was given."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), position)
