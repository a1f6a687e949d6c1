"""A mass matrix for one chain of a network, from the gradients of its examples.

A network's chains lie in different basins, and take far too few draws for a covariance. So the mass
matrix is Σ gᵢgᵢᵀ at the chain's position plus the prior's precision: a diagonal plus low rank.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample._core.backend import compute_product
from jaxsample._core.compilation import bounded_jit
from jaxsample._core.dispatch import call_linalg, fetch_tree, get_namespace
from jaxsample.posterior.kernels.mass_matrix import MassMatrix
from jaxsample.posterior.model.data import sum_data
from jaxsample.posterior.model.model import Model

OVERSAMPLING = 8  # probes beyond the rank
_MAX_ROWS = 2048
_BLOCK_ENTRIES, _MAX_LOW_RANK_ENTRIES = 2**21, 2**19  # more would exceed a CPU's cache
_MIN_RANK, _MAX_RANK = 8, 64
_MAX_COST_SHARE, _ENTRY_COST = 0.1, 0.15  # of a gradient's cost; of one entry of an eigenvector
# An inactive ReLU has zero Fisher information but can activate within one step, so this share of
# the mean is added to the diagonal.
_DIAGONAL_FLOOR = 0.1


def init_mass_matrix(num_chains: int, size: int, gradient_cost: float) -> MassMatrix:
    """The identity, with the largest rank that costs little compared with a gradient."""
    limit = max(_MAX_COST_SHARE * gradient_cost, 2000) / (_ENTRY_COST * size)
    rank = int(min(_MAX_RANK, limit, _MAX_LOW_RANK_ENTRIES / size, size))
    scales = np.ones((num_chains, size), np.float32)
    if rank < min(_MIN_RANK, size):
        return MassMatrix(scales)
    return MassMatrix(
        scales, None, np.zeros((num_chains, rank, size)), np.zeros((num_chains, rank))
    )


@bounded_jit
def compute_fisher_products(
    model: Model, position: Array, probes: Array
) -> tuple[Array, Array, Array]:
    """The diagonal of (λ/n) Σ gᵢgᵢᵀ, its products with `probes`, and the prior's precision."""

    def compute_loss(x: Array, example: Any) -> Array:
        return model.losses(x, jax.tree.map(lambda leaf: leaf[None], example))[0]

    def block_sum(examples: Any, is_counted: Array) -> tuple[Array, Array, Array]:
        gradients = jax.vmap(jax.grad(compute_loss), (None, 0))(position, examples)
        gradients = jnp.where(is_counted[:, None], gradients, 0)
        products = compute_product(compute_product(probes, gradients.T), gradients)
        return (gradients**2).sum(0), products, jnp.sum(is_counted)

    block = int(np.clip(_BLOCK_ENTRIES // len(position), 2, 256))
    stride = max(1, model.n // min(_MAX_ROWS, 128 * block))
    data = model.sized(position, copies=2)
    squares, products, count = sum_data(block_sum, data, position, size=block, stride=stride)
    # Moving only the informed coordinates keeps a hierarchical prior's scale out of the difference.
    gradient, precision = jax.grad(model.prior_energy), jnp.zeros_like(position)
    for is_moved in (squares > 0, squares == 0):
        difference = gradient(position + 0.1 * is_moved) - gradient(position - 0.1 * is_moved)
        precision += jnp.where(is_moved & (difference > 0), difference / 0.2, 0)
    weight = model.inverse_temperature / count
    return weight * squares, weight * products, precision


def estimate_fisher_mass_matrix(
    model: Model, position: Any, previous_scales: Any, gradient_variances: Any, probes: Any
) -> MassMatrix:
    """`probes` are random rows, `OVERSAMPLING` more than the rank, or none for a diagonal.

    `gradient_variances` are those of the last window, or NaN. They set the overall size, which
    Σ gᵢgᵢᵀ gets right only for a negative log-likelihood.
    """
    xp, dtype, rank = get_namespace(position), position.dtype, len(probes) - OVERSAMPLING

    def measure(probes: Any) -> list[Any]:
        found = fetch_tree(compute_fisher_products(model, position, probes.astype(dtype)))
        return [xp.nan_to_num(part.astype(float), posinf=0, neginf=0) for part in found]

    squares, products, prior = measure(probes)
    excess = xp.maximum(
        ((gradient_variances - prior) * (squares > 0) * previous_scales**2).sum(), 0
    )
    factor = xp.clip(excess / (squares * previous_scales**2).sum(), 0.3, 1e6)
    factor = xp.where(xp.isnan(factor), 1, factor)
    # A parameter that only the prior reads has no Fisher information of its own.
    prior = xp.where(squares > 0, prior, xp.fmax(prior, gradient_variances))
    squares = factor * squares
    floor = xp.where(squares.any(), _DIAGONAL_FLOOR * squares.mean(), 1e-2)
    scales = (squares + prior + floor) ** -0.5
    if rank <= 0:
        return MassMatrix(scales.astype(dtype))
    basis = call_linalg("qr", (products * scales).T)[0].T
    products = factor * measure(basis * scales)[1] * scales
    # The Nyström approximation of the scaled matrix, from its products with the basis.
    values, vectors = call_linalg("eigh", basis @ products.T)
    root = (vectors / xp.sqrt(xp.maximum(values, 1e-6 * values[-1] + 1e-30))).T @ products
    values, vectors = (x[..., -rank:] for x in call_linalg("eigh", root @ root.T))
    values = xp.maximum(values, 1e-12)
    remainder = values[0] + (scales**2 * prior).mean() + _DIAGONAL_FLOOR / 3
    gains = xp.sqrt(remainder / (remainder + values - values[0])) - 1
    eigenvectors = (vectors / xp.sqrt(values)).T @ root
    return MassMatrix(scales.astype(dtype), None, eigenvectors.astype(dtype), gains.astype(dtype))
