"""Mixtures of Riemannian or wrapped Gaussians."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array

from jaxsample._core.checks import check_count, check_key, check_scalar, check_shape, is_traced
from jaxsample._core.pytree import pytree, set_fields
from jaxsample.spd._engine.arrays import Tensor, get_namespace, is_numpy
from jaxsample.spd._engine.derivatives import forbid_derivative
from jaxsample.spd._engine.dispatch import convert_output, run_compiled
from jaxsample.spd._fit import em
from jaxsample.spd._fit.components import ComponentConfig, Components
from jaxsample.spd._inputs import (
    Numbers,
    as_matrices,
    as_reals,
    canonicalize_precision,
    check_output_size,
    check_positive_definite,
    compute_and_validate,
    match_field,
)
from jaxsample.spd._linalg.coordinates import count_coordinates, get_beta
from jaxsample.spd._linalg.covariance import Covariance, LowRank, correlate_noise, get_batch_shape
from jaxsample.spd._linalg.dense import compute_exp_map, count_nan_matrices, factorize_mean
from jaxsample.spd._spectrum.draws import Shape
from jaxsample.spd.fitting import Rank, as_stack, check_rank, check_shrinkage
from jaxsample.spd.gaussian import log_prob, sample_gaussian
from jaxsample.spd.wrapped import (
    as_covariance,
    mask_unresolved,
    raise_for_invalid_wrapped_draws,
    sample_standard_noise,
    wrapped_log_prob,
)

LAWS = ("wrapped", "riemannian")

_NO_WEIGHT_DERIVATIVE = (
    "A mixture's draws have no derivative in its weights. Pass them through "
    "jax.lax.stop_gradient, and add the score-function term from Mixture.log_prob."
)


def _draw_labels(key: Array, weights: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    label_key, key = jax.random.split(key)
    return key, jax.random.choice(label_key, len(weights), shape, p=weights).astype(jnp.int32)


def _draw_wrapped(key: Array, means: Array, covs: Covariance, labels: Array) -> tuple[Array, Array]:
    """One noise vector takes each component's covariance, which costs less than gathering those."""
    centers = factorize_mean(means, is_symmetric=True)
    axis = labels.ndim
    noise = sample_standard_noise(key, covs, (*labels.shape, 1, *means.shape[1:-2]))
    t = mask_unresolved(correlate_noise(noise, covs), covs, centers)
    t = jnp.take_along_axis(t, jnp.expand_dims(labels, range(axis, t.ndim)), axis).squeeze(axis)
    x = compute_exp_map(t, jax.tree.map(lambda field: field[labels], centers))
    return x, count_nan_matrices(x)


def _copy_to_host(values: Tensor) -> Tensor:
    """Each eager JAX operation would compile."""
    return values if is_traced(values) else np.asarray(values)


def _marginalize_components(joint: Tensor) -> Tensor:
    return (scipy.special if is_numpy(joint) else jax.nn).logsumexp(joint, axis=-1)


@pytree
class Mixture:
    """K Gaussians of one family. Give `sigmas` for Riemannian ones, or `covs` for wrapped ones.

    For filter banks of shape `(..., bands, n, n)`, `means`, `sigmas` and `covs` have a band axis
    after the first. The bands are independent within a component.

    Args:
        weights: Of shape `(K,)`, summing to 1.
        means: Of shape `(K, n, n)`.
        sigmas: Of shape `(K,)`.
        covs: Of shape `(K, D, D)`, or a `LowRank` with K rows.

    Examples:
        >>> pair = js.spd.Mixture([0.5, 0.5], [np.eye(2), 9 * np.eye(2)], sigmas=[0.3, 0.3])
        >>> pair.responsibilities(np.eye(2)).round(3).tolist()
        [1.0, 0.0]
    """

    weights: Tensor
    means: Tensor
    sigmas: Tensor | None = None
    covs: Covariance | None = None

    def __post_init__(self) -> None:
        weights, means = as_reals("weights", self.weights), as_matrices("means", self.means)
        if (self.sigmas is None) == (self.covs is None):
            raise ValueError("Give either sigmas, for Riemannian Gaussians, or covs, for wrapped.")
        if self.covs is None:
            scales = {"sigmas": as_reals("sigmas", self.sigmas)}
            batch_shape = scales["sigmas"].shape
        else:
            scales = {"covs": as_covariance(self.covs, means.shape[-1], means.dtype, "covs")}
            batch_shape = get_batch_shape(scales["covs"])
        if (
            weights.shape != batch_shape[:1]
            or means.shape[:-2] != batch_shape
            or len(batch_shape) not in (1, 2)
        ):
            raise ValueError(
                f"weights, means and {next(iter(scales))} need one row for each component, but "
                f"their leading shapes are {weights.shape}, {means.shape[:-2]} and {batch_shape}."
            )
        if not is_traced(weights) and not (weights.min() >= 0 and abs(weights.sum() - 1) < 1e-4):
            raise ValueError(f"weights must be non-negative and sum to 1, got {weights}.")
        set_fields(self, weights=weights, means=means, **scales)

    def _compute_log_joint(self, x: Numbers) -> Tensor:
        densities = compute_component_log_probs(self, x)
        weights = _copy_to_host(self.weights).astype(densities.dtype)
        xp = get_namespace(densities, weights)
        with np.errstate(divide="ignore"):
            return densities + xp.broadcast_to(xp.log(weights), densities.shape)

    def log_prob(self, x: Numbers) -> Array:
        """The log density of matrices of shape `(..., n, n)`, against the Riemannian volume."""
        return convert_output(_marginalize_components(self._compute_log_joint(x)))

    def log_responsibilities(self, x: Numbers) -> Array:
        """The log probability of each component given each matrix, of shape `(..., K)`."""
        joint = self._compute_log_joint(x)
        return convert_output(joint - _marginalize_components(joint)[..., None])

    def responsibilities(self, x: Numbers) -> Array:
        """The probability of each component given each matrix, of shape `(..., K)`."""
        logs = _copy_to_host(self.log_responsibilities(x))
        return convert_output(get_namespace(logs).exp(logs))

    @property
    def num_parameters(self) -> int:
        """The number of free parameters, with no allowance for shrinkage."""
        size = count_coordinates(self.means.shape[-1], get_beta(self.means))
        if isinstance(self.covs, LowRank):
            rank = 0 if self.covs.factor is None else self.covs.factor.shape[-1]
            scale = min(size * (rank + 1) - rank * (rank - 1) // 2, size * (size + 1) // 2)
        else:
            scale = 1 if self.covs is None else size * (size + 1) // 2
        return len(self.weights) - 1 + math.prod(self.means.shape[:-2]) * (size + scale)

    def bic(self, x: Numbers) -> Array:
        """The Bayesian information criterion on the matrices `x`. Lower is better."""
        densities = _marginalize_components(self._compute_log_joint(x))
        return convert_output(self.num_parameters * math.log(densities.size) - 2 * densities.sum())

    def sample(self, key: Array, shape: Shape = ()) -> tuple[Array, Array]:
        """Draw matrices of shape `(*shape, n, n)`, and give the component of each."""
        shape, means = (
            check_shape(shape),
            canonicalize_precision(self.means, key, self, stages=True),
        )
        check_output_size(math.prod(shape), means[0].size * means.dtype.itemsize * len(means))
        weights = forbid_derivative(self.weights, _NO_WEIGHT_DERIVATIVE).astype(np.float32)
        key, labels = run_compiled(_draw_labels, check_key(key), weights, shape=shape)
        if self.covs is None:
            indices = _copy_to_host(labels)
            xp = get_namespace(indices)
            chosen = (xp.take(_copy_to_host(part), indices, 0) for part in (means, self.sigmas))
            return sample_gaussian(key, *chosen), labels
        covs = as_covariance(self.covs, means.shape[-1], means.dtype, "covs")
        x, invalid_count = run_compiled(_draw_wrapped, key, means, covs, labels)
        if not is_traced(invalid_count) and int(invalid_count):
            raise_for_invalid_wrapped_draws(means, covs, int(invalid_count), "covs")
        return convert_output(x), labels


def compute_component_log_probs(mixture: Mixture, x: Numbers) -> Tensor:
    """The log density under each component, of shape `(..., K)`."""
    x, row_shape = canonicalize_precision(as_matrices("x", x), mixture), mixture.means.shape[1:]
    if x.shape[-len(row_shape) :] != row_shape:
        raise ValueError(f"x has shape {x.shape}, which does not match the means' {row_shape}.")
    x = match_field("x", x, mixture.means).reshape(*x.shape[: -len(row_shape)], 1, *row_shape)
    if mixture.covs is None:
        log_probs = _copy_to_host(log_prob(x, mixture.means, mixture.sigmas))
    else:
        log_probs = _copy_to_host(wrapped_log_prob(x, mixture.means, mixture.covs))
    return log_probs.sum(-1) if len(row_shape) > 2 else log_probs


class MixtureInfo(NamedTuple):
    """How `fit_mixture` ended.

    Attributes:
        log_likelihood: The mean over the matrices, before the last step.
        num_steps: Of the restart that was kept.
        is_converged: Whether it met the tolerance.
    """

    log_likelihood: float
    num_steps: int
    is_converged: bool


def check_component_config(
    x: Tensor, count: int, law: str, rank: Rank, shrinkage: Numbers
) -> ComponentConfig:
    if law not in LAWS:
        raise ValueError(f"law must be one of {LAWS}, got {law!r}.")
    is_wrapped = law == "wrapped"
    return ComponentConfig(
        is_wrapped, check_rank(rank, x, count) if is_wrapped else 0, check_shrinkage(shrinkage)
    )


def as_mixture(
    components: Components, model: ComponentConfig, band_shape: tuple[int, ...]
) -> Mixture:
    means, scales = jax.tree.map(
        lambda x: x.reshape(len(components.weights), *band_shape, *x.shape[1:]),
        (components.means, components.scales),
    )
    return Mixture(components.weights, means, **{"covs" if model.is_wrapped else "sigmas": scales})


def check_component_count(num_components: int, row_count: int) -> int:
    count = check_count("The number of components", num_components)
    if count > row_count:
        raise ValueError(
            f"{count} components need at least as many matrices, got n_samples={row_count}."
        )
    return count


def fit_mixture_with_rng(
    rng: np.random.Generator,
    x: np.ndarray,
    weights: np.ndarray,
    count: int,
    law: str,
    rank: Rank,
    shrinkage: Numbers,
    num_restarts: int,
    max_steps: int,
    tolerance: float,
) -> tuple[Mixture, MixtureInfo]:
    """Fit `count` components to valid rows `x`, of shape `(rows, [bands,] n, n)`."""
    banks = x.reshape(len(x), -1, *x.shape[-2:])
    model = check_component_config(x, count * banks.shape[1], law, rank, shrinkage)
    limits = (
        check_count("The number of restarts", num_restarts),
        check_count("The number of steps", max_steps),
        check_scalar("The tolerance", tolerance),
    )
    with np.errstate(all="ignore"):
        end = compute_and_validate(
            lambda: em.run_em(rng, banks, weights, count, model, *limits), x=x
        )
    info = MixtureInfo(end.log_likelihood, end.num_steps, end.is_converged)
    return as_mixture(end.components, model, x.shape[1:-2]), info


def fit_mixture(
    key: Array,
    x: Numbers,
    num_components: int,
    *,
    law: str = "riemannian",
    rank: Rank = "auto",
    shrinkage: Numbers = "auto",
    num_restarts: int = 4,
    max_steps: int = 200,
    tolerance: float = 1e-4,
) -> tuple[Mixture, MixtureInfo]:
    """Fit a mixture by expectation-maximization, from k-means in a tangent space.

    Each restart takes a few steps, and the most likely continues. The loop runs on the host, so the
    arguments must be concrete. A new number of matrices does not compile again.

    Args:
        key: A JAX random key, for the starts.
        x: Positive-definite matrices, of shape `(..., n, n)`.
        num_components: K.
        law: "riemannian" for isotropic components, which suit clustering, or "wrapped" for a
            covariance in each, which fits real densities far better.
        rank: Of the wrapped Gaussians' covariances, as in `fit_wrapped`.
        shrinkage: As in `fit_wrapped`.
        num_restarts: The number of starts to try.
        max_steps: The most steps to take from one start.
        tolerance: It stops when the mean log-likelihood changes by less.

    Returns:
        The `Mixture`, and a `MixtureInfo` with `log_likelihood`, `num_steps` and `is_converged`.

    Examples:
        >>> x = np.exp([0.0, 0.1, 0.2, 5.0, 5.1]).reshape(5, 1, 1)
        >>> mixture, info = js.spd.fit_mixture(jax.random.key(0), x, 2)
        >>> sorted(mixture.weights.round(2).tolist())
        [0.4, 0.6]
    """
    if is_traced(key, x, shrinkage):
        raise TypeError(
            "fit_mixture needs concrete arguments, and has no derivative. Call it outside jit, "
            "grad and vmap, or differentiate fit_wrapped with the responsibilities as weights."
        )
    rng = np.random.default_rng(np.asarray(jax.random.key_data(check_key(key))))
    options = law, rank, shrinkage, num_restarts, max_steps, tolerance
    check_positive_definite("x", x := np.asarray(as_stack(x)))
    x = x.reshape(-1, *x.shape[-2:])
    count = check_component_count(num_components, len(x))
    mixture, info = fit_mixture_with_rng(rng, x, np.ones(len(x), x.real.dtype), count, *options)
    return convert_output(mixture), info
