"""Gaussian matrices in pyRiemann's parameterization."""

from numbers import Integral

import numpy as np

from jaxsample._core.checks import check_scalar
from jaxsample.interop._numpy_draws import Seed, draw_matrices, make_generator
from jaxsample.spd._inputs import (
    Numbers,
    as_floats,
    as_matrices,
    check_hermitian,
    check_sigma,
    translate_linalg_errors,
)
from jaxsample.spd._linalg.coordinates import count_coordinates, get_beta
from jaxsample.spd._linalg.dense import prepare_mean
from jaxsample.spd._linalg.products import hermitian_part
from jaxsample.spd._spectrum.plan import select_routes
from jaxsample.spd.wrapped import as_covariance


def check_matrix_count(n_matrices: object, minimum: int) -> int:
    """As in pyRiemann, a float is a ValueError even if it is whole."""
    if not isinstance(n_matrices, Integral) or int(n_matrices) < minimum:
        raise ValueError(f"n_matrices must be a positive integer, got {n_matrices!r}.")
    return int(n_matrices)


def check_mean(mean: Numbers) -> np.ndarray:
    """Check a matrix at the precision that it came in, then widen it."""
    matrix = np.asarray(as_matrices("mean", mean))
    if not np.issubdtype(np.asarray(mean).dtype, np.inexact):
        matrix = np.asarray(mean, float)
    if matrix.ndim != 2:
        raise ValueError(f"mean must be one square matrix, got shape {matrix.shape}.")
    with translate_linalg_errors(mean=matrix):
        prepare_mean(matrix, matrix.dtype)  # which remembers the means that passed
    return matrix.astype(np.promote_types(matrix.dtype, np.float64))


def _convert_complex_covariance(sigma: Numbers, n: int) -> np.ndarray:
    """The covariance of `log_map`'s real coordinates, from E[z zᴴ] of pyRiemann's complex ones.

    The entries of z from the diagonal are real. Given those, the others are circularly symmetric.
    """
    check_hermitian("sigma", sigma := np.asarray(as_floats("sigma", sigma), complex))
    is_diagonal = np.equal(*np.triu_indices(n))
    cross = sigma[:, is_diagonal]
    if abs(cross[is_diagonal].imag).max() > 1e-6 * abs(sigma).max():
        raise ValueError(
            "sigma must be real among the coordinates of the diagonal, which is real in a "
            f"Hermitian matrix. Those are rows and columns {np.flatnonzero(is_diagonal).tolist()}."
        )
    pseudo_covariance = cross @ np.linalg.pinv(cross[is_diagonal].real, hermitian=True) @ cross.T
    total, difference = sigma + pseudo_covariance, sigma - pseudo_covariance
    parts = np.block([[total.real, -difference.imag], [total.imag, difference.real]]) / 2
    is_kept = np.r_[np.ones_like(is_diagonal), ~is_diagonal]
    return hermitian_part(parts[is_kept][:, is_kept])


def sample_gaussian(
    n_matrices: int,
    mean: Numbers,
    sigma: Numbers,
    random_state: Seed = None,
    n_jobs: int = 1,
    sampling_method: str = "auto",
) -> np.ndarray:
    """Draw SPD matrices around `mean`, or HPD ones if it is complex.

    Args:
        n_matrices: The number of draws.
        mean: Of shape `(n, n)`.
        sigma: A scalar is the spread of a Riemannian Gaussian, whose own σ is sigma / √n. A matrix
            is the covariance E[z zᴴ] of a wrapped Gaussian, where z is pyRiemann's tangent vector.
            For a complex mean it may also be that of `spd.log_map`'s n² real coordinates.
        random_state: A seed or a NumPy generator, or None for NumPy's global state.
        n_jobs: Ignored.
        sampling_method: "auto", "rejection" or "slice".

    Returns:
        An array of shape `(n_matrices, n, n)`.

    Examples:
        >>> from jaxsample.interop.pyriemann import sample_gaussian
        >>> sample_gaussian(5, np.eye(2), 1.0, random_state=0).shape
        (5, 2, 2)
    """
    count, mean = check_matrix_count(n_matrices, minimum=0), check_mean(mean)
    n = len(mean)
    if np.ndim(sigma) not in (0, 2):
        raise ValueError(f"sigma must be a scalar or a matrix, got shape {np.shape(sigma)}.")
    if np.iscomplexobj(mean) and np.shape(sigma) == (count_coordinates(n, beta=1),) * 2:
        sigma = _convert_complex_covariance(sigma, n)
    if np.ndim(sigma):
        scale = as_covariance(np.asanyarray(sigma), n, mean.dtype, "sigma")
    else:
        scale = check_sigma(check_scalar("sigma", sigma, above=0) / n**0.5, mean.dtype)
        select_routes(n, scale, get_beta(mean), sampling_method)  # raises if the method cannot work
    return draw_matrices(make_generator(random_state), count, mean, scale, sampling_method)


sample_gaussian_spd = sample_gaussian
