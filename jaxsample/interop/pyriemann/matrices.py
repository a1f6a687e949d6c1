"""Random matrices of pyRiemann's twelve kinds."""

import numpy as np

from jaxsample._core.checks import check_count
from jaxsample.interop._numpy_draws import Generator, Seed, make_generator
from jaxsample.interop.pyriemann.sampling import check_matrix_count
from jaxsample.spd._linalg.products import adjoint, compose_from_eigenpairs, hermitian_part

_REAL_KINDS = ("real", "inv", "orth", "sym", "spd", "spsd")
_COMPLEX_KINDS = ("comp", "cinv", "unit", "herm", "hpd", "hpsd")
_NULL_EIGENVALUE = 1e-10


def sample_entries(
    rng: Generator, shape: tuple[int, ...], is_complex: bool, mean: float = 0, std: float = 1
) -> np.ndarray:
    real = rng.normal(mean, std, shape)
    return real + 1j * rng.normal(mean, std, shape) if is_complex else real


def make_matrices(
    n_matrices: int,
    n_dim: int | list[int],
    kind: str,
    rs: Seed = None,
    return_params: bool = False,
    evals_low: float = 0.5,
    evals_high: float = 2.0,
    eigvecs_same: bool = False,
    eigvecs_mean: float = 0.0,
    eigvecs_std: float = 1.0,
) -> np.ndarray | tuple[np.ndarray, ...]:
    """Generate random matrices. An integer seed gives pyRiemann's values, up to rounding.

    Args:
        n_matrices: The number of matrices.
        n_dim: n, or for "real" and "comp" a list with the shape of one matrix.
        kind: Real or complex, in pairs: general ("real", "comp"), invertible ("inv", "cinv"),
            unitary ("orth", "unit"), Hermitian ("sym", "herm"), positive definite ("spd", "hpd")
            or positive semi-definite ("spsd", "hpsd").
        rs: A seed or a NumPy generator, or None for NumPy's global state.
        return_params: Whether the last two pairs of kinds return their eigendecomposition too.
        evals_low: The lower bound of their uniform eigenvalues.
        evals_high: The upper bound.
        eigvecs_same: Whether they share their eigenvectors.
        eigvecs_mean: The mean of the underlying normal entries.
        eigvecs_std: Their standard deviation.

    Returns:
        An array of shape `(n_matrices, n, n)`, then the eigenvalues and eigenvectors if requested.

    Examples:
        >>> from jaxsample.interop.pyriemann import make_matrices
        >>> make_matrices(4, 3, "hpd", rs=0).shape
        (4, 3, 3)
    """
    count, rng, is_complex = (
        check_matrix_count(n_matrices, 0),
        make_generator(rs),
        kind in _COMPLEX_KINDS,
    )
    if kind not in _REAL_KINDS + _COMPLEX_KINDS:
        raise ValueError(f"kind must be one of {_REAL_KINDS + _COMPLEX_KINDS}, got {kind!r}.")
    real_kind = _REAL_KINDS[_COMPLEX_KINDS.index(kind)] if is_complex else kind
    if isinstance(n_dim, list | tuple):
        if real_kind != "real":
            raise ValueError(f'A list as n_dim needs kind="real" or "comp", got {kind!r}.')
        return sample_entries(rng, (count, *n_dim), is_complex)
    n = check_count("n_dim", n_dim)
    if real_kind == "inv":  # a normal matrix is invertible with probability 1
        return sample_entries(rng, (count, n, n), is_complex)
    entries = sample_entries(rng, (count, n, n), is_complex, eigvecs_mean, eigvecs_std)
    if real_kind in ("real", "sym"):
        return entries if real_kind == "real" else entries + adjoint(entries)
    vectors = np.linalg.qr(entries[0] if eigvecs_same and real_kind != "orth" else entries).Q
    if real_kind == "orth":
        return vectors
    if not 0 < evals_low < evals_high:
        raise ValueError(f"Expected 0 < evals_low < evals_high, got {evals_low} and {evals_high}.")
    values = rng.uniform(evals_low, evals_high, (count, n))
    if real_kind == "spsd":
        values[:, -1] = _NULL_EIGENVALUE
    x = hermitian_part(compose_from_eigenpairs(vectors, values))
    return (x, values, vectors) if return_params else x
