"""Pieces of the density of the log-eigenvalues r.

    p(r) ∝ exp(−|r|² / 2σ²) · ∏_{i<j} sinh(|rᵢ − rⱼ| / 2)^β

Throughout this package a block of spectra has shape (n, lanes): with the draws on the last axis,
every operation vectorizes, however small n is. `xp` is NumPy for planning and jax.numpy in kernels.
"""

import jax.numpy as jnp
import numpy as np

from jaxsample.spd._engine.arrays import Namespace, Tensor


def count_pairs(n: int) -> int:
    return n * (n - 1) // 2


def compute_half_gaps(r: Tensor) -> Tensor:
    """(rⱼ − rᵢ) / 2 for every i < j, along the first axis."""
    lower, upper = np.triu_indices(len(r), 1)
    return (r[upper] - r[lower]) / 2


def compute_log_repulsion(x: Tensor, xp: Namespace = jnp) -> Tensor:
    """log(2 sinh x) − x for x > 0: the part of log sinh that vanishes for wide gaps."""
    return xp.log(-xp.expm1(-2 * x))


def compute_repulsion_gradient(r: Tensor, xp: Namespace = jnp) -> Tensor:
    """The gradient of Σ_{i<j} log sinh(|rᵢ − rⱼ| / 2), for distinct r of shape (n, lanes)."""
    is_self = np.eye(len(r), dtype=bool)[..., None]
    x = xp.where(is_self, 1, (r[:, None] - r[None]) / 2)
    return xp.where(is_self, 0, 0.5 / xp.tanh(x)).sum(1)


def compute_pair_coth(r: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """coth((rᵢ − rⱼ) / 2) for i in `rows` and all j, along the last axis, and 0 where i = j."""
    with np.errstate(divide="ignore"):
        coth = 1 / np.tanh((r[..., rows, None] - r[..., None, :]) / 2)
    coth[..., np.arange(len(rows)), rows] = 0
    return coth
