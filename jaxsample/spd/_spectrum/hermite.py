"""The Hermite (GOE, GUE) spectrum, ∝ exp(−|h|²/2) ∏|hᵢ − hⱼ|^β.

It comes from the tridiagonal model of Dumitriu and Edelman (2002), at O(n) variates a draw.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxsample._core.loops import materialize_tree
from jaxsample._core.math import compute_positive_log
from jaxsample._core.random import convert_to_normal_pairs, sample_uniform_pairs, unpack_pairs
from jaxsample.spd._linalg.products import sum_rows
from jaxsample.spd._linalg.sturm import compute_eigenvalues


class HermiteDraw(NamedTuple):
    """Under 0.3% of draws fail, and are not finite. The others follow the distribution exactly."""

    traceless: Array  # (n, lanes), ascending
    mean: Array  # (1, lanes): N(0, 1/n), independent of the rest
    log_uniform: Array  # (lanes,), for the caller's acceptance test


class HermiteMatrix(NamedTuple):
    """A draw whose eigenvalues are not yet found."""

    diagonal: Array  # (n, lanes), traceless
    off_square: Array  # (n − 1, lanes)
    mean: Array
    log_uniform: Array

    def solve(self) -> HermiteDraw:
        traceless = materialize_tree(compute_eigenvalues(self.diagonal, self.off_square))
        return HermiteDraw(traceless, self.mean, self.log_uniform)


def _sample_gamma(shape: np.ndarray, normals: Array, uniforms: Array) -> Array:
    """Two rounds of Marsaglia and Tsang (2000), and infinity where both fail: it needs no loop."""
    d = jnp.asarray(shape - 1 / 3, normals.real.dtype)[:, None]

    def try_candidate(z: Array, u: Array, otherwise: Array | float) -> Array:
        cube = (1 + z * (9 * d) ** -0.5) ** 3
        is_kept = (cube > 0) & (
            compute_positive_log(u) < z * z / 2 + d * (1 - cube + compute_positive_log(cube))
        )
        return jnp.where(is_kept, d * cube, otherwise)

    return try_candidate(
        normals.real, uniforms.real, try_candidate(normals.imag, uniforms.imag, jnp.inf)
    )


def _draw_pair(seeds: Array, beta: int, dtype: DTypeLike) -> HermiteDraw:
    """At n = 2, the squared half gap is Gamma((β + 1)/2)."""
    uniforms = materialize_tree(sample_uniform_pairs(seeds, 2, dtype))
    normals = convert_to_normal_pairs(uniforms[:1])
    half_gap = materialize_tree(
        jnp.sqrt((beta - 1) * normals.imag**2 / 2 - compute_positive_log(uniforms[1:].imag))
    )
    signs = np.array([[-1], [1]], dtype)
    return HermiteDraw(
        signs * half_gap, normals.real / 2**0.5, compute_positive_log(uniforms[1].real)
    )


def draw_matrix(seeds: Array, n: int, beta: int, dtype: DTypeLike) -> HermiteMatrix:
    # The squared off-diagonal entries are Gamma(βk/2). Shapes 1/2 and 1 have closed forms.
    shapes = beta * np.arange(1, n) / 2
    general, num_plain = shapes[shapes > 1], n + (beta == 1)
    plain_rows = -(-num_plain // 2)
    normal_rows = plain_rows + len(general)
    uniforms = materialize_tree(sample_uniform_pairs(seeds, normal_rows + len(general) + 1, dtype))
    normals = convert_to_normal_pairs(uniforms[:normal_rows])
    plain = unpack_pairs(normals[:plain_rows], num_plain)
    off_square = [
        plain[n:] ** 2 / 2,
        -compute_positive_log(uniforms[-1:].imag),
        _sample_gamma(general, normals[plain_rows:], uniforms[normal_rows:-1]),
    ]
    mean = sum_rows(plain[:n])[None] / n
    diagonal, band = materialize_tree((plain[:n] - mean, jnp.concatenate(off_square)))
    return HermiteMatrix(diagonal, band, mean, compute_positive_log(uniforms[-1].real))


def draw_hermite(seeds: Array, n: int, beta: int, dtype: DTypeLike) -> HermiteDraw:
    return _draw_pair(seeds, beta, dtype) if n == 2 else draw_matrix(seeds, n, beta, dtype).solve()
