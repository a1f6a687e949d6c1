"""Tuning constants, tabulated on the host against σ so that a kernel can take a traced σ."""

from functools import cache
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.interpolate import make_interp_spline
from scipy.special import roots_hermitenorm

from jaxsample.spd._engine.arrays import Tensor
from jaxsample.spd._spectrum.density import compute_pair_coth

_LOG_STEP = 0.05
_COLUMNS_PER_KNOT = 4


class Table(NamedTuple):
    """Columns of `values` belong to the `sigmas` of `make_sigma_grid`, and are constant outside."""

    sigmas: np.ndarray
    values: np.ndarray

    def interpolate(self, sigma: Array) -> Array:
        """Interpolate at σ of shape (lanes,), to shape (rows, lanes)."""
        last = len(self.sigmas) - 1
        position = jnp.clip(jnp.log(sigma / float(self.sigmas[0])) / _LOG_STEP, 0, last)
        left = jnp.minimum(position.astype(jnp.int32), last - 1)
        values = jnp.asarray(self.values, sigma.dtype)
        fraction = (position - left.astype(sigma.dtype))[None]
        return values[:, left] * (1 - fraction) + values[:, left + 1] * fraction


def make_sigma_grid(low: float, high: float) -> np.ndarray:
    return low * np.exp(_LOG_STEP * np.arange(2 + np.log(high / low) // _LOG_STEP))


def make_full_grid(n: int) -> np.ndarray:
    """From σ where r is nearly a Hermite spectrum to σ where it is nearly a shifted Gaussian."""
    return make_sigma_grid(0.3 / n**0.5, 8.0)


def compute_mode_scale(sigma: Tensor) -> Tensor:
    """The mode grows like σ at first and like σ² in the end."""
    return sigma * (1 + sigma)


def find_mode(start: np.ndarray, sigma: float, beta: int) -> np.ndarray:
    """Newton's method for the mode of ordered r, where the density is log-concave.

    The mode is its own mirror image, so only its lower half is solved for.
    """
    r, half = start, len(start) // 2
    for _ in range(100):
        coth = compute_pair_coth(r, np.arange(half))
        gradient = beta / 2 * coth.sum(1) - r[:half] / sigma**2
        coupling = beta / 4 * np.maximum(coth**2 - 1, 0)
        folded = coupling[:, :half] - coupling[:, ::-1][:, :half]
        lower = np.linalg.solve(np.diag(coupling.sum(1) + sigma**-2) - folded, gradient)
        step = np.r_[lower, np.zeros(len(r) % 2), -lower[::-1]]
        # No gap may lose more than half its width, which keeps the order.
        r = r + step / max(1, 2 * np.max(-np.diff(step) / np.diff(r)))
        if gradient @ lower < 5e-5:
            break
    return r


@cache
def build_mode_table(n: int, beta: int) -> Table:
    """The ascending mode over `compute_mode_scale`. A spline interpolates most columns."""
    sigmas = make_full_grid(n)
    knots = np.geomspace(sigmas[0], sigmas[-1], len(sigmas) // _COLUMNS_PER_KNOT)
    modes = [roots_hermitenorm(n)[0] * (beta**0.5)]
    for sigma in knots:
        modes.append(
            find_mode(modes[-1] * compute_mode_scale(sigma), sigma, beta)
            / compute_mode_scale(sigma)
        )
    return Table(sigmas, make_interp_spline(np.log(knots), modes[1:], 5)(np.log(sigmas)).T)
